"""The face protocols against OpenCV's rasterizer, SciPy's assignment and naive implementations."""

import numpy as np
import pytest

import detcurves_mm as dc
from detcurves_mm.ops.ellipse_raster import rasterize_ellipse, round_ellipses
from tests.support import faces
from tests.support.cases import assert_metrics_close, get_finding_kinds


@pytest.mark.parametrize('max_radius', [4, 16, 120])
def test_rasterize_ellipse_matches_opencv(max_radius):
    rng, width, height = np.random.default_rng(max_radius), 180, 150
    ellipses = rng.uniform([0, 0, -7, -20, -20], [max_radius, max_radius, 7, 200, 170], (3000, 5))
    has_multi_run_row = False
    for ellipse, rounded_ellipse in zip(ellipses, round_ellipses(ellipses), strict=True):
        runs = rasterize_ellipse(rounded_ellipse, np.array([0, 0, width - 1, height - 1]))
        mask = np.zeros((height, width), np.uint8)
        for y, first_x, last_x in runs.tolist():
            mask[y, first_x : last_x + 1] += 1
        assert (mask == faces.rasterize_shape(ellipse, (width, height))).all(), ellipse
        has_multi_run_row |= len(set(runs[:, 0])) < len(runs)
    if max_radius == 120:
        assert has_multi_run_row  # The sample covers this rare case.


@pytest.mark.parametrize('seed', range(16))
def test_fddb_assignment_is_optimal_at_every_threshold(seed, tmp_path):
    dataset = faces.make_random_fddb(
        seed, ellipse_detections=seed % 2 == 1, max_faces=5 if seed < 8 else 14
    )
    iou_threshold = 0.3 if seed % 3 == 2 else 0.5
    result = dc.evaluate(*faces.write_fddb(dataset, tmp_path), iou_thr=iou_threshold)
    scores, tp, fp, iou_sums = faces.compute_reference_fddb_curve(dataset, iou_threshold).T
    curve = result.curve
    assert np.array_equal([curve.score, curve.tp, curve.fp], [scores, tp, fp])
    assert result.other_curves['continuous'].tp == pytest.approx(iou_sums, abs=1e-12)
    gt_count = sum(len(image.ellipses) for image in dataset.values())
    pr_points = list(zip(tp / gt_count, tp / (tp + fp), strict=True))
    expected = {
        'mAP': faces.compute_interpolated_ap(pr_points),
        'tpr@50fp': tp[fp <= 50][-1] / gt_count,
        'cont_tpr@50fp': iou_sums[fp <= 50][-1] / gt_count,
    }
    assert_metrics_close(result.metrics, expected)
    match_result = result.match_result
    assert match_result.gt_matched.sum() == (match_result.status == 1).sum() == tp[-1]
    assert get_finding_kinds(result) == []


def test_fddb_with_rectangular_ground_truth(tmp_path):
    dataset = {
        name: (np.abs(image.detections[::2, :4]) + 1.5, image.detections)
        for name, image in faces.make_random_fddb(0).items()
    }
    result = dc.evaluate(*faces.write_fddb(dataset, tmp_path))
    iou_sums = faces.compute_reference_fddb_curve(dataset)[:, 3]
    assert result.other_curves['continuous'].tp == pytest.approx(iou_sums, abs=1e-12)


@pytest.mark.parametrize('seed', range(8))
def test_wider_with_unsorted_scores_and_empty_image(seed, tmp_path):
    dataset = faces.make_random_wider(seed)
    expected = {
        key: faces.compute_reference_wider_ap(dataset, level)
        for level, key in enumerate(('mAP_hard', 'mAP_medium', 'mAP_easy'), 1)
    }
    assert_metrics_close(dc.evaluate(*faces.write_wider(dataset, tmp_path)).metrics, expected)


@pytest.mark.parametrize('seed', range(8))
def test_max_iou_counts_duplicates_as_true_positives(seed, tmp_path):
    dataset = faces.make_random_wider(seed)
    matches = []
    for name, image in dataset.items():
        for detection in image.detections:
            ious = [faces.compute_iou(detection, box, size_offset=0) for box in image.gt_boxes]
            if max(ious, default=0) > 0.5:
                matches.append((name, np.argmax(ious)))
    result = dc.evaluate(*faces.write_wider(dataset, tmp_path), protocol='max_iou')
    assert result.counts['tp'] == len(matches)
    assert result.metrics['duplicates'] == len(matches) - len(set(matches))


def test_max_iou_threshold_is_exclusive_and_recall_can_exceed_one():
    gt_box, half_box = [0, 0, 10, 10], [0, 0, 10, 5]
    evaluator = dc.Evaluator('max_iou')
    evaluator.update(
        [dict(boxes=[gt_box, gt_box, gt_box, half_box], scores=[4, 3, 2, 1], labels=[0] * 4)],
        [dict(boxes=[gt_box], labels=[0])],
    )
    result = evaluator.compute()
    assert (result.curve.recall[-1], result.counts['fp'], result.metrics['duplicates']) == (3, 1, 2)
