"""The VOC protocols against mmdet's `VOCMetric`, without tied scores."""

import pytest
import torch
from mmdet.evaluation import VOCMetric

import detcurves_mm as dc
from tests.support.cases import make_random_case
from tests.support.runners import run_metric


def make_voc_samples(case, box_scale):
    """Return data samples that include the ground truth, with crowds as difficult objects."""
    samples = []
    for image in case.ground_truth['images']:
        prediction, target = case.make_tensors(image['id'])
        prediction['bboxes'] = prediction.pop('boxes') * box_scale
        boxes, labels = target['boxes'] * box_scale, target['labels']
        is_difficult = target['iscrowd'] == 1
        samples.append(
            dict(
                img_id=image['id'],
                pred_instances=prediction,
                gt_instances=dict(bboxes=boxes[~is_difficult], labels=labels[~is_difficult]),
                ignored_instances=dict(bboxes=boxes[is_difficult], labels=labels[is_difficult]),
            )
        )
    return samples


@pytest.mark.parametrize('eval_mode', ['11points', 'area'])
@pytest.mark.parametrize('seed', range(8))
def test_voc_map_on_random_cases(seed, eval_mode):
    case = make_random_case(seed, image_count=20, ties=False, max_detections=30 if seed else 300)
    samples = make_voc_samples(case, box_scale=[1, 0.37, 0.125][seed % 3])
    options = dict(eval_mode=eval_mode, iou_thrs=[0.5, 0.25, 0.75] if seed % 2 else 0.5)
    expected = run_metric(VOCMetric(**options), samples, case.class_names)['pascal_voc/mAP']
    actual = run_metric(dc.DetCurvesMetric(**options), samples, case.class_names)['detcurves/mAP']
    assert 0 < expected < 1
    assert actual == pytest.approx(expected, abs=1e-6, rel=0)


@pytest.mark.parametrize('tp_count', [3, 6, 7])
def test_voc07_recall_rounds_below_sample_point(tp_count):
    boxes = torch.tensor([[30.0 * index, 0, 30 * index + 20, 20] for index in range(10)])
    labels = torch.zeros(10, dtype=torch.int64)
    scores = torch.linspace(0.9, 0.1, tp_count)
    sample = dict(
        pred_instances=dict(bboxes=boxes[:tp_count], labels=labels[:tp_count], scores=scores),
        gt_instances=dict(bboxes=boxes, labels=labels),
        ignored_instances=dict(bboxes=boxes[:0], labels=labels[:0]),
    )
    expected = run_metric(VOCMetric(), [sample], ['a'])['pascal_voc/mAP']
    actual = run_metric(dc.DetCurvesMetric('voc07'), [sample], ['a'])['detcurves/mAP']
    assert actual == pytest.approx(expected, abs=1e-6) == tp_count / 11
