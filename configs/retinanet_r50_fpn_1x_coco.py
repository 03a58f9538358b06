# mmdet's RetinaNet, with DetCurvesMetric instead of CocoMetric. `ann_file` is inherited.
_base_ = 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'

custom_imports = dict(imports=['detcurves_mm'])
val_evaluator = dict(type='DetCurvesMetric')
test_evaluator = val_evaluator

default_hooks = dict(checkpoint=dict(save_best='detcurves/mAP'))
