# mmdet's RetinaNet on WIDER FACE, with the official AP of the easy, medium and hard subsets.
_base_ = 'mmdet::wider_face/retinanet_r50_fpn_1x_widerface.py'

custom_imports = dict(imports=['detcurves_mm'])
val_evaluator = dict(
    type='DetCurvesMetric',
    protocol='wider',
    ann_file='data/WIDERFace/ground_truth',  # the directory of the four official .mat files
)
test_evaluator = val_evaluator
custom_hooks = [dict(type='DetCurvesHook')]
default_hooks = dict(checkpoint=dict(save_best='detcurves/mAP'))

# Many images have hundreds of faces, so mmdet's default max_per_img=100 would limit the recall.
model = dict(test_cfg=dict(nms_pre=5000, score_thr=0.02, max_per_img=750))
