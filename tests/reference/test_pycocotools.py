"""The `coco` protocol against pycocotools."""

import gzip
import json

import numpy as np
import pytest

import detcurves_mm as dc
from tests.support.cases import (
    COCO_KEYS,
    CocoCase,
    assert_metrics_close,
    get_all_area_evaluations,
    get_finding_kinds,
    make_random_case,
)

REAL_RESULT_NAMES = [
    *(f'darknet/valid_{case}_libjpeg' for case in ('stretch', 'letterbox', 'scalexy', 'plainnms')),
    'darknet/valid_stretch',
    *(f'yolov5/val_{case}' for case in ('rect_640_b1', 'rect_640_b32', 'square_640', 'square_416')),
]


@pytest.mark.parametrize('seed', range(40))
def test_coco_with_ties_crowds_and_empty_classes(seed, tmp_path):
    case = make_random_case(seed, ties=seed % 4 > 0)
    assert_metrics_close(case.evaluate(tmp_path).metrics, case.compute_reference_metrics())


@pytest.mark.parametrize('seed', range(5))
def test_coco_with_dense_images_exceeding_max_dets(seed, tmp_path):
    # An image can also have more ground truth boxes than a 64-bit mask has bits.
    case = make_random_case(
        seed, image_count=3, class_count=2, max_detections=400, max_gt_boxes=150
    )
    result = case.evaluate(tmp_path)
    assert result.counts['over_cap'] > 0
    assert_metrics_close(result.metrics, case.compute_reference_metrics())


@pytest.mark.parametrize('seed', range(8))
def test_coco_with_fractional_and_degenerate_boxes(seed, tmp_path):
    case, rng = make_random_case(seed), np.random.default_rng(seed)
    scale, offset = rng.uniform(0.01, 3), rng.choice([0, -500, 1e6])
    for row in *case.ground_truth['annotations'], *case.detections:
        row['bbox'] = (np.array(row['bbox']) * scale + [offset, offset, 0, 0]).tolist()
        if rng.random() < 0.15:
            row['bbox'][rng.integers(2, 4)] *= float(rng.choice([0, -1, 1e9]))
        row['ignore'] = int(rng.random() < 0.3)
    for row in case.detections:
        row['score'] = (row['score'] - 0.5) * 30
    assert_metrics_close(case.evaluate(tmp_path).metrics, case.compute_reference_metrics())


@pytest.mark.parametrize('seed', range(4))
def test_coco_with_custom_max_dets_and_iou_thresholds(seed, tmp_path):
    case = make_random_case(seed, image_count=3, class_count=2, max_detections=400, max_gt_boxes=60)
    max_dets, iou_thresholds = [5, 100, 150], [0.1, 0.5, 0.8, 1.0]
    result = case.evaluate(tmp_path, max_dets=max_dets, iou_thrs=iou_thresholds, iou_thr=0.3)
    expected = case.run_pycocotools(maxDets=max_dets, iouThrs=np.array(iou_thresholds)).stats
    assert list(result.metrics.values())[:12] == pytest.approx(expected.tolist(), abs=1e-12, rel=0)


@pytest.mark.parametrize('seed', range(4))
def test_coco_string_ids_break_ties_lexicographically(seed, tmp_path):
    case = make_random_case(seed)
    for image in case.ground_truth['images']:
        image['id'] = str(image['id'])
    for row in *case.ground_truth['annotations'], *case.detections:
        row['image_id'] = str(row['image_id'])
    assert_metrics_close(case.evaluate(tmp_path).metrics, case.compute_reference_metrics())


def test_coco_drops_and_reports_unknown_ids(tmp_path):
    case = make_random_case(0)
    annotations = case.ground_truth['annotations']
    annotations.append({**annotations[0], 'id': 999, 'image_id': 999})
    case.detections.append({**case.detections[0], 'category_id': 999})
    result = case.evaluate(tmp_path)
    assert_metrics_close(result.metrics, case.compute_reference_metrics())
    assert get_finding_kinds(result) == ['orphan_annotations', 'unknown_classes']


@pytest.mark.parametrize('seed', range(4))
def test_coco_per_class_metrics_and_counts(seed, tmp_path):
    case = make_random_case(seed)
    per_class = case.evaluate(tmp_path).per_class
    for category in case.ground_truth['categories']:
        actual = per_class[category['name']]
        evaluation = case.run_pycocotools(catIds=[category['id']])
        assert_metrics_close(actual, dict(zip(COCO_KEYS, evaluation.stats, strict=True)))
        tp_flags = [
            gt_id > 0
            for image in get_all_area_evaluations(evaluation)
            for gt_id in image['dtMatches'][0][image['dtIgnore'][0] == 0]
        ]
        assert (actual['tp'], actual['fp']) == (sum(tp_flags), len(tp_flags) - sum(tp_flags))


@pytest.mark.parametrize('result_name', REAL_RESULT_NAMES)
def test_coco_with_real_detections(result_name, reference_data):
    gt_path = reference_data / 'yolo/coco_mini/instances.json'
    detections_path = reference_data / f'yolo/{result_name}.json.gz'
    case = CocoCase(
        json.loads(gt_path.read_text()), json.loads(gzip.decompress(detections_path.read_bytes()))
    )
    result = dc.evaluate(gt_path, detections_path)
    assert_metrics_close(result.metrics, case.compute_reference_metrics())
