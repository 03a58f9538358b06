# darknet's YOLOv4, from yolov4.cfg and yolov4.weights, at 416 pixels.
_base_ = 'ported_darknet_base.py'

model = dict(backbone=dict(num_parameters=64_329_949), test_cfg=dict(nms=dict(type='greedynms')))
