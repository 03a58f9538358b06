# darknet's YOLOv3-tiny. The published weights are reported to require the commented-out masks.
_base_ = 'ported_darknet_base.py'

model = dict(
    backbone=dict(num_parameters=8_849_182),
    # bbox_head=dict(masks=[(3, 4, 5), (1, 2, 3)]),
)
