# YOLOv5m, from the yolov5m.pt of releases 6.0 to 7.0.
_base_ = 'ported_yolov5_base.py'

model = dict(backbone=dict(num_parameters=21_172_173))
