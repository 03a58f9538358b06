"""The TIDE error counts and lost AP must equal hotcoco's."""

import gzip
import json
from collections import namedtuple

import pytest

from detcurves_mm.analysis.tide import compute_lost_ap
from tests.support.cases import CocoCase, make_random_case

HOTCOCO_ERROR_KINDS = ['Cls', 'Loc', 'Both', 'Dupe', 'Bkg', 'Miss']
TideErrors = namedtuple('TideErrors', ['counts', 'lost_ap'])


def compute_errors(case, directory, iou_thr=0.5):
    losses = compute_lost_ap(case.evaluate(directory, iou_thr=iou_thr)).values()
    return TideErrors([loss.count for loss in losses], [loss.ap for loss in losses])


def compute_reference_errors(case, directory, iou_thr=0.5):
    import hotcoco

    gt_path, detections_path = map(str, case.write(directory))
    ground_truth = hotcoco.COCO(gt_path)
    evaluation = hotcoco.COCOeval(ground_truth, ground_truth.loadRes(detections_path), 'bbox')
    evaluation.evaluate()
    errors = evaluation.tide_errors(iou_thr, 0.1)
    return TideErrors(
        [errors['counts'][kind] for kind in HOTCOCO_ERROR_KINDS],
        [errors['delta_ap'][kind] for kind in HOTCOCO_ERROR_KINDS],
    )


def remove_crowds(case):
    """Drop crowd annotations, for which hotcoco, unlike tidecv, reports localization errors."""
    annotations = [row for row in case.ground_truth['annotations'] if not row['iscrowd']]
    return CocoCase({**case.ground_truth, 'annotations': annotations}, case.detections)


@pytest.mark.parametrize(
    ('run_name', 'iou_thr'), [('darknet/valid_stretch', 0.5), ('yolov5/val_rect_640_b32', 0.75)]
)
def test_tide_on_real_detections(run_name, iou_thr, reference_data, tmp_path):
    case = CocoCase(
        json.loads((reference_data / 'yolo/coco_mini/instances.json').read_text()),
        json.loads(gzip.decompress((reference_data / f'yolo/{run_name}.json.gz').read_bytes())),
    )
    actual = compute_errors(remove_crowds(case), tmp_path, iou_thr)
    expected = compute_reference_errors(remove_crowds(case), tmp_path, iou_thr)
    assert actual.counts == expected.counts
    assert actual.lost_ap == pytest.approx(expected.lost_ap, abs=1e-12)
    assert min(actual.counts) > 0

    # With crowds the kinds differ, but the number of false positives is the same.
    actual = compute_errors(case, tmp_path, iou_thr)
    expected = compute_reference_errors(case, tmp_path, iou_thr)
    assert sum(actual.counts[:5]) == sum(expected.counts[:5])


@pytest.mark.parametrize('seed', range(20))
def test_tide_on_random_cases(seed, tmp_path):
    case = remove_crowds(make_random_case(seed, ties=False))
    # Distinct sizes prevent IoU ties between ground-truth boxes.
    for number, annotation in enumerate(case.ground_truth['annotations'], 1):
        x, y, width, height = annotation['bbox']
        annotation['bbox'] = [x, y, width + number / 977, height + number / 1009]
    actual, expected = compute_errors(case, tmp_path), compute_reference_errors(case, tmp_path)
    assert actual.counts == expected.counts
    assert actual.lost_ap == pytest.approx(expected.lost_ap, abs=1e-12)
