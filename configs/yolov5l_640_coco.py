# YOLOv5l, from the yolov5l.pt of releases 6.0 to 7.0.
_base_ = 'ported_yolov5_base.py'

model = dict(backbone=dict(num_parameters=46_533_693))
