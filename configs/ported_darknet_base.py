# The base of the darknet configs: the settings of `darknet detector valid` on COCO val2017.
# The layers, anchors and masks are read from the model.pth that `detcurves port` writes.
# See docs/model_zoo.md.
custom_imports = dict(imports=['detcurves_mm'])
default_scope = 'mmdet'

model = dict(
    type='PortedYOLO',
    backbone=dict(type='PortedNetwork'),
    bbox_head=dict(type='PortedYOLOHead'),
    test_cfg=dict(score_floor=0.001, nms=dict(type='iou', iou_threshold=0.6)),
)

ann_file = 'data/coco/annotations/instances_val2017.json'
test_dataloader = dict(
    batch_size=8,
    num_workers=2,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='AnnotatedImages',
        ann_file=ann_file,
        data_prefix=dict(img='data/coco/val2017'),
        num_classes=80,
        test_mode=True,
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='DarknetResize', size=416),
            dict(
                type='PackDetInputs',
                meta_keys=('img_id', 'img_path', 'ori_shape', 'placement', 'scale_factor'),
            ),
        ],
    ),
)
test_evaluator = dict(type='DetCurvesMetric', ann_file=ann_file)
test_cfg = dict(type='TestLoop')

default_hooks = dict(visualization=dict(type='DetVisualizationHook'))
visualizer = dict(type='DetLocalVisualizer', vis_backends=[dict(type='LocalVisBackend')])
