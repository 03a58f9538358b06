# mmdet's YOLOv3, with DetCurvesMetric instead of CocoMetric. `ann_file` is inherited.
_base_ = 'mmdet::yolo/yolov3_d53_8xb8-ms-608-273e_coco.py'

custom_imports = dict(imports=['detcurves_mm'])
val_evaluator = dict(type='DetCurvesMetric')
test_evaluator = val_evaluator

default_hooks = dict(checkpoint=dict(save_best='detcurves/mAP'))
