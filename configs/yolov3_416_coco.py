# darknet's YOLOv3, from yolov3.cfg and yolov3.weights.
_base_ = 'ported_darknet_base.py'

model = dict(backbone=dict(num_parameters=61_922_845))
