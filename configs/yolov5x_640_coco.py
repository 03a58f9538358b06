# YOLOv5x, from the yolov5x.pt of releases 6.0 to 7.0.
_base_ = 'ported_yolov5_base.py'

model = dict(backbone=dict(num_parameters=86_705_005))
