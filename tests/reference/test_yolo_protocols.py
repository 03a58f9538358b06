"""The YOLO protocols against val.py's recorded metrics and a naive reference implementation."""

import json

import numpy as np
import pytest

import detcurves_mm as dc
from detcurves_mm.structures.records import Catalog
from tests.support.cases import get_finding_kinds

VAL_PY_KEY_BY_METRIC = {'precision': 'P', 'recall': 'R', 'mAP_50': 'mAP50', 'mAP': 'mAP50_95'}
CLASS_NAMES = ('a', 'b', 'c', 'd')
LABELS_WITH_GT = range(3)


def make_random_records(seed, image_count=12, gt_count=60, detection_count=200):
    """Generate ground truth and jittered detections. The last class has no ground truth."""
    rng, class_count = np.random.default_rng(seed), len(CLASS_NAMES)
    catalog = Catalog(
        tuple(range(image_count)), ('',) * image_count, tuple(range(class_count)), CLASS_NAMES
    )
    boxes = rng.uniform((0, 0, 20, 20), (30, 30, 40, 40), (gt_count, 4))
    ground_truth = dc.GroundTruth(
        catalog=catalog,
        image=rng.integers(image_count, size=gt_count),
        label=rng.integers(len(LABELS_WITH_GT), size=gt_count),
        boxes=boxes,
        area=boxes[:, 2] * boxes[:, 3],
        is_ignored=rng.random(gt_count) < 0.1,
    )
    gt_indices = rng.integers(gt_count, size=detection_count)
    has_gt_label = rng.random(detection_count) < 0.8
    random_labels = rng.integers(class_count, size=detection_count)
    detections = dc.Detections(
        catalog=catalog,
        image=ground_truth.image[gt_indices],
        label=np.where(has_gt_label, ground_truth.label[gt_indices], random_labels),
        boxes=boxes[gt_indices] + rng.normal(0, 2, (detection_count, 4)),
        score=rng.random(detection_count),
    )
    return ground_truth, detections


def compute_reference_pr_curve(ground_truth, detections, label, iou_threshold):
    """Return the recall and precision after every detection of one class, by descending score.

    A detection is a false positive if its highest-IoU ground truth is already matched.
    """
    gt_rows = np.flatnonzero((ground_truth.label == label) & ~ground_truth.is_ignored)
    gt_boxes = ground_truth.boxes[gt_rows]
    rows = sorted(np.flatnonzero(detections.label == label), key=lambda row: -detections.score[row])
    matched_gt, tp_counts = set(), []
    for row in rows:
        box = detections.boxes[row]
        top_left = np.maximum(box[:2], gt_boxes[:, :2])
        bottom_right = np.minimum(box[:2] + box[2:], gt_boxes[:, :2] + gt_boxes[:, 2:])
        intersections = (bottom_right - top_left).clip(0).prod(axis=1)
        ious = intersections / (box[2:].prod() + gt_boxes[:, 2:].prod(axis=1) - intersections)
        ious[ground_truth.image[gt_rows] != detections.image[row]] = 0
        if ious.max() > iou_threshold:
            matched_gt.add(ious.argmax())
        tp_counts.append(len(matched_gt))
    return np.divide(tp_counts, len(gt_rows)), np.divide(tp_counts, np.arange(1, len(rows) + 1))


def compute_precision_envelope(precision):
    return np.maximum.accumulate(precision[::-1])[::-1]


@pytest.mark.parametrize('gt_name', ['labels', 'instances.json'])
@pytest.mark.parametrize('case', ['rect_640_b32', 'rect_640_b1', 'square_640', 'square_416'])
def test_yolov5_matches_val_py(reference_data, case, gt_name):
    root = reference_data / 'yolo'
    expected = json.loads((root / 'expected.json').read_text())[f'yolov5/yolov5n/{case}']
    input_size = None if expected['imgsz'] == 640 else expected['imgsz']
    gt_path, detections_path = root / 'coco_mini' / gt_name, root / expected['detections']
    result = dc.evaluate(gt_path, detections_path, 'yolov5', input_size=input_size)
    for key, val_py_key in VAL_PY_KEY_BY_METRIC.items():
        # val.py rounds the scores in its JSON file to five decimals.
        assert result.metrics[key] == pytest.approx(expected['val'][val_py_key], abs=1e-5)
    assert ('input_size' in get_finding_kinds(result)) == (input_size is None)


def test_yolo_labels_match_coco_annotations_without_crowds(reference_data):
    root = reference_data / 'yolo/coco_mini'
    detections_path = reference_data / 'yolo/yolov5/val_square_640.json.gz'
    coco_gt = dc.read_ground_truth(root / 'instances.json')
    non_crowd_gt = coco_gt.select_rows(np.flatnonzero(~coco_gt.is_ignored))
    expected = dc.evaluate(non_crowd_gt, detections_path)
    result = dc.evaluate(root / 'labels', detections_path)
    assert result.counts == expected.counts
    assert result.metrics['mAP_50'] == pytest.approx(expected.metrics['mAP_50'], abs=1e-12)
    assert list(result.per_class) == list(expected.per_class)


@pytest.mark.parametrize('seed', range(5))
def test_darknet_map_averages_over_all_classes(seed):
    ground_truth, detections = make_random_records(seed)
    class_aps = []
    for label in LABELS_WITH_GT:
        recall, precision = compute_reference_pr_curve(ground_truth, detections, label, 0.5)
        class_aps.append(np.diff(recall, prepend=0) @ compute_precision_envelope(precision))
    metrics = dc.evaluate(ground_truth, detections, 'darknet').metrics
    assert metrics['mAP'] == pytest.approx(sum(class_aps) / len(CLASS_NAMES), abs=1e-12)
    assert metrics['tp@0.25'] + metrics['fp@0.25'] == np.count_nonzero(detections.score > 0.25)
    assert metrics['tp@0.25'] + metrics['fn@0.25'] == np.count_nonzero(~ground_truth.is_ignored)


@pytest.mark.parametrize('seed', range(5))
def test_yolov5_map_uses_trapezoidal_integration(seed):
    records = make_random_records(seed)
    class_aps = []
    for iou_threshold in np.linspace(0.5, 0.95, 10):
        for label in LABELS_WITH_GT:
            recall, precision = compute_reference_pr_curve(*records, label, iou_threshold)
            envelope = compute_precision_envelope(np.r_[1, precision, 0])
            samples = np.interp(np.linspace(0, 1, 101), np.r_[0, recall, 1], envelope)
            class_aps.append((samples[1:] + samples[:-1]).mean() / 2)
    actual = dc.evaluate(*records, 'yolov5').metrics['mAP']
    assert actual == pytest.approx(np.mean(class_aps), rel=1e-9)


def test_yolov5_removes_duplicate_ground_truth():
    ground_truth, detections = make_random_records(0)
    duplicated_gt = ground_truth.select_rows(np.arange(2 * len(ground_truth)) // 2)
    expected = dc.evaluate(ground_truth, detections, 'yolov5').metrics
    assert dc.evaluate(duplicated_gt, detections, 'yolov5').metrics == expected
