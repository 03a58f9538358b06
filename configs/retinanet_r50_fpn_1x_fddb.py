# RetinaNet, trained on WIDER FACE and evaluated on all ten FDDB folds, as is usual in papers.
_base_ = './retinanet_r50_fpn_1x_widerface.py'

val_dataloader = dict(
    dataset=dict(
        _delete_=True,
        type='FDDBDataset',
        data_root='data/FDDB/',  # contains FDDB-folds/ and originalPics/
        test_mode=True,
        pipeline=_base_.test_pipeline,
    )
)
test_dataloader = val_dataloader
val_evaluator = dict(_delete_=True, type='DetCurvesMetric', protocol='fddb')
test_evaluator = val_evaluator
