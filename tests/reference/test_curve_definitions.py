"""Curve points, AUC and F1 against naive implementations of their definitions."""

from itertools import pairwise

import numpy as np
import pytest

from tests.support.cases import get_all_area_evaluations, make_random_case


def match_with_pycocotools(case, iou_threshold):
    """Return (score, is_tp) of every valid detection, and the number of valid ground truths."""
    images = get_all_area_evaluations(case.run_pycocotools(iouThrs=np.array([iou_threshold])))
    outcomes = [
        (score, gt_id > 0)
        for image in images
        for score, gt_id, is_ignored in zip(
            image['dtScores'], image['dtMatches'][0], image['dtIgnore'][0], strict=True
        )
        if not is_ignored
    ]
    gt_count = sum(not is_ignored for image in images for is_ignored in image['gtIgnore'])
    return outcomes, gt_count


def compute_reference_points(outcomes):
    """Return (threshold, tp, fp) at every distinct score, in descending order."""
    points = []
    for threshold in sorted({score for score, _ in outcomes}, reverse=True):
        tp_flags = [is_tp for score, is_tp in outcomes if score >= threshold]
        points.append((threshold, sum(tp_flags), len(tp_flags) - sum(tp_flags)))
    return points


def compute_reference_auc(points, gt_count, image_count, max_fppi):
    """Integrate the ROC curve over [0, `max_fppi`] with trapezoids, and normalize the area."""
    vertices = [(0, 0)] + [(fp / image_count, tp / gt_count) for _, tp, fp in points]
    final_fppi, final_recall = vertices[-1]
    vertices.append((max(max_fppi, final_fppi), final_recall))
    area = 0
    for (x0, y0), (x1, y1) in pairwise(vertices):
        if x0 < max_fppi and x0 < x1:
            width = min(x1, max_fppi) - x0
            end_y = y0 + (y1 - y0) * width / (x1 - x0)
            area += width * (y0 + end_y) / 2
    return area / max_fppi


@pytest.mark.parametrize('seed', range(24))
def test_curve_auc_and_f1_match_definitions(seed, tmp_path):
    case = make_random_case(seed, ties=seed % 2 == 0, max_detections=30 if seed % 8 else 400)
    iou_threshold = [0.5, 0.75, 0.33][seed % 3]
    max_fppi = [1.0, 0.05, 2.5, 1000][seed // 2 % 4]
    result = case.evaluate(tmp_path, iou_thr=iou_threshold, max_fppi=max_fppi)
    outcomes, gt_count = match_with_pycocotools(case, iou_threshold)
    points, curve = compute_reference_points(outcomes), result.curve
    assert list(zip(curve.score, curve.tp, curve.fp, strict=True)) == points
    auc = compute_reference_auc(points, gt_count, len(case.ground_truth['images']), max_fppi)
    assert result.metrics['auc'] == pytest.approx(auc, abs=1e-12)
    best_point = max((2 * tp / (tp + fp + gt_count), threshold) for threshold, tp, fp in points)
    assert (result.metrics['best_f1'], result.metrics['best_f1_threshold']) == best_point
