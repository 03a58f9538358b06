"""Tests of the evaluation pipeline through `dc.evaluate`: options, edge cases and validation."""

from dataclasses import replace

import numpy as np
import pytest

import detcurves_mm as dc
from detcurves_mm.structures.records import Catalog
from tests.support.cases import CocoCase, get_finding_kinds, make_grid_case, make_random_case


@pytest.mark.parametrize('protocol', ['coco', 'voc07', 'voc12'])
def test_metric_keys_are_independent_of_data(protocol, tmp_path):
    case = make_random_case(0)

    def evaluate(ground_truth, detections):
        return CocoCase(ground_truth, detections).evaluate(tmp_path, protocol=protocol)

    expected_keys = list(evaluate(case.ground_truth, case.detections).metrics)
    without_detections = evaluate(case.ground_truth, [])
    without_gt = evaluate({**case.ground_truth, 'annotations': []}, case.detections)
    without_images = evaluate({'images': [], 'categories': [], 'annotations': []}, [])
    for result in without_detections, without_gt, without_images:
        assert list(result.metrics) == expected_keys
        assert result.to_json()  # Raises on NaN.
    for key in 'mAP', 'auc', 'best_f1', 'best_f1_threshold':
        assert without_detections.metrics[key] == 0
    assert without_gt.metrics['mAP'] == (-1 if protocol == 'coco' else 0)


def test_max_dets_reports_excluded_true_positives(tmp_path):
    case = make_grid_case(150)
    truncated = case.evaluate(tmp_path)
    assert truncated.metrics['AR@100'] == pytest.approx(100 / 150)
    assert (truncated.counts['tp'], truncated.counts['over_cap']) == (100, 50)
    [finding] = truncated.findings
    assert finding.kind == 'detection_cap'
    assert 'excluded 50 ' in finding.message
    assert '`max_dets` to 150' in finding.message
    complete = case.evaluate(tmp_path, max_dets=150)
    assert (complete.metrics['mAP'], complete.metrics['AR@150'], complete.findings) == (1, 1, ())
    assert case.evaluate(tmp_path, protocol='voc12').metrics['mAP'] == 1


def test_max_dets_does_not_report_excluded_false_positives(tmp_path):
    case = make_grid_case(150)
    del case.ground_truth['annotations'][100:]
    assert get_finding_kinds(case.evaluate(tmp_path)) == []


@pytest.mark.parametrize('protocol', ['coco', 'voc12', 'fddb', 'max_iou', 'darknet', 'yolov5'])
@pytest.mark.parametrize('seed', range(3))
def test_result_is_independent_of_input_order_without_ties(seed, protocol, tmp_path):
    case = make_random_case(seed, ties=False)
    expected = case.evaluate(tmp_path, protocol=protocol).to_dict()
    reversed_gt = {**case.ground_truth, 'images': case.ground_truth['images'][::-1]}
    # NMS returns the detections of an image in descending score.
    sorted_detections = sorted(case.detections, key=lambda row: (-row['image_id'], -row['score']))
    for reordered_case in (
        CocoCase(reversed_gt, case.detections[::-1]),
        CocoCase(case.ground_truth, sorted_detections),
    ):
        assert reordered_case.evaluate(tmp_path, protocol=protocol).to_dict() == expected


@pytest.mark.parametrize('threshold_count', [15, 20])  # Only 15 fit the 16-bit match masks.
def test_map_with_many_thresholds_and_classes(threshold_count, tmp_path):
    case = make_random_case(1, class_count=130)
    iou_thresholds = np.arange(1, threshold_count + 1) / 20
    actual = case.evaluate(tmp_path, iou_thrs=iou_thresholds).metrics['mAP']
    expected = case.run_pycocotools(iouThrs=iou_thresholds).stats[0]
    assert actual == pytest.approx(expected, abs=1e-12)


def test_iou_thr_changes_voc_map_but_not_coco_map(tmp_path):
    case = make_random_case(3)
    coco_map = case.evaluate(tmp_path).metrics['mAP']
    assert case.evaluate(tmp_path, iou_thr=0.3).metrics['mAP'] == coco_map
    metrics = case.evaluate(tmp_path, protocol='voc12', iou_thrs=[0.5, 0.7]).metrics
    assert case.evaluate(tmp_path, protocol='voc12', iou_thr=0.7).metrics['mAP'] == metrics['AP70']
    assert metrics['mAP'] == pytest.approx((metrics['AP50'] + metrics['AP70']) / 2)


def test_listed_only_selects_images_with_detections(tmp_path):
    case = make_random_case(4)
    listed_ids = [image['id'] for image in case.ground_truth['images'][:3]]
    case.detections = [row for row in case.detections if row['image_id'] in listed_ids]
    assert case.evaluate(tmp_path).counts['images'] == 9
    assert case.evaluate(tmp_path, listed_only=True).metrics['mAP'] == pytest.approx(
        case.compute_reference_metrics(imgIds=listed_ids)['mAP'], abs=1e-12
    )


@pytest.mark.parametrize(
    ('parameter', 'value'),
    [
        ('protocol', 'kitti'),
        ('iou_thr', 0),
        ('iou_thr', 50),
        ('iou_thr', float('nan')),
        ('iou_thrs', np.linspace(0.01, 1, 100)),
        ('max_dets', 0),
        ('max_dets', 1.5),
        ('max_fppi', 0),
        ('max_fppi', float('inf')),
    ],
)
def test_invalid_option_error_names_parameter(parameter, value, tmp_path):
    with pytest.raises(dc.InputError, match=parameter):
        make_grid_case(1).evaluate(tmp_path, **{parameter: value})


def test_inconsistent_records_are_rejected(tmp_path):
    gt_path, detections_path = make_random_case(0).write(tmp_path / 'a')
    other_gt_path, _ = make_random_case(1).write(tmp_path / 'b')
    detections = dc.read_detections(detections_path, dc.read_ground_truth(gt_path))
    assert dc.evaluate(gt_path, detections).counts['images'] == 9
    with pytest.raises(dc.InputError, match='other images or classes'):
        dc.evaluate(other_gt_path, detections)
    with pytest.raises(dc.InputError, match='score contains NaN'):
        replace(detections, score=detections.score * np.nan)
    labels = detections.label
    for invalid_labels in labels + 4, labels + np.array([2**32]), labels / 2:
        with pytest.raises(dc.InputError, match=r'label must contain integers in \[0, 3]'):
            replace(detections, label=invalid_labels)


def test_count_limits_are_checked_before_allocation():
    catalog, row_count = Catalog((1,), ('',), (1,), ('a',)), 2**31
    zeros, boxes = np.broadcast_to(0, row_count), np.broadcast_to(0, (row_count, 4))
    with pytest.raises(dc.InputError, match='2,147,483,648 instances, and at most 2,000,000,000'):
        dc.Detections(catalog=catalog, image=zeros, label=zeros, boxes=boxes, score=zeros)
    with pytest.raises(dc.InputError, match='1,000,001 classes, and at most 1,000,000'):
        replace(catalog, class_ids=range(1_000_001))
