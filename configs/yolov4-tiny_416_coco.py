# darknet's YOLOv4-tiny, from yolov4-tiny.cfg and yolov4-tiny.weights.
_base_ = 'ported_darknet_base.py'

model = dict(backbone=dict(num_parameters=6_053_502), test_cfg=dict(nms=dict(type='greedynms')))
