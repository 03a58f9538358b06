# A YOLOX that trains on a CPU in about a minute. `detcurves demo` generates its dataset.
_base_ = 'mmdet::_base_/default_runtime.py'

custom_imports = dict(imports=['detcurves_mm'])
val_evaluator = dict(type='DetCurvesMetric', classwise=True)
test_evaluator = val_evaluator

epochs = 6
metainfo = dict(classes=('disc', 'square', 'triangle'))

model = dict(
    type='YOLOX',
    data_preprocessor=dict(type='DetDataPreprocessor', mean=[64] * 3, std=[64] * 3),
    backbone=dict(
        type='CSPDarknet',
        deepen_factor=0.33,
        widen_factor=0.125,
        out_indices=(2, 3),
        norm_cfg=dict(type='BN', momentum=0.1),
    ),
    neck=dict(
        type='YOLOXPAFPN',
        in_channels=[32, 64],
        out_channels=32,
        num_csp_blocks=1,
        norm_cfg=dict(type='BN', momentum=0.1),
    ),
    bbox_head=dict(
        type='YOLOXHead',
        num_classes=3,
        in_channels=32,
        feat_channels=32,
        strides=(8, 16),
        norm_cfg=dict(type='BN', momentum=0.1),
    ),
    train_cfg=dict(assigner=dict(type='SimOTAAssigner', center_radius=2.5)),
    test_cfg=dict(score_thr=0.01, nms=dict(type='nms', iou_threshold=0.5)),
)

base_pipeline = [
    dict(type='LoadImageFromFile'),
    dict(type='LoadAnnotations', with_bbox=True),
    dict(type='Resize', scale=(128, 128), keep_ratio=True),
]
base_dataset = dict(type='CocoDataset', metainfo=metainfo, data_root='work_dirs/demo/data')
train_dataloader = dict(
    batch_size=8,
    sampler=dict(type='DefaultSampler', shuffle=True),
    dataset=dict(
        **base_dataset,
        ann_file='train.json',
        data_prefix=dict(img='train/'),
        pipeline=[*base_pipeline, dict(type='RandomFlip', prob=0.5), dict(type='PackDetInputs')],
    ),
)
val_dataloader = dict(
    batch_size=8,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        **base_dataset,
        ann_file='val.json',
        data_prefix=dict(img='val/'),
        test_mode=True,
        pipeline=[*base_pipeline, dict(type='PackDetInputs')],
    ),
)
test_dataloader = val_dataloader

train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=epochs, val_interval=1)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
optim_wrapper = dict(optimizer=dict(type='AdamW', lr=0.005, weight_decay=0.01))
param_scheduler = [dict(type='CosineAnnealingLR', T_max=epochs, convert_to_iter_based=True)]
default_hooks = dict(
    logger=dict(interval=20), checkpoint=dict(max_keep_ckpts=1, save_best='detcurves/mAP')
)
randomness = dict(seed=0)
