"""Metrics under image weights must equal an evaluation of the repeated images."""

from dataclasses import replace

import numpy as np
import pytest

import detcurves_mm as dc
from detcurves_mm.analysis.bootstrap import (
    BATCH_SIZE,
    Interval,
    resample_metrics,
    resample_primary_metric,
    sample_image_weights,
)
from detcurves_mm.evaluation.protocols.registry import get_protocol_names
from detcurves_mm.evaluation.reducers import WeightedMetrics
from tests.support.cases import make_random_case
from tests.support.faces import make_random_fddb, make_random_wider, write_fddb, write_wider

# val.py's P and R depend on the order of tied scores, which repeating an image changes.
TIE_SENSITIVE_KEYS = {'precision', 'recall'}


def evaluate_repeated_images(result, weights, **options):
    """Return the metrics of a real evaluation in which image i occurs `weights[i]` times."""
    images = np.repeat(np.arange(len(weights)), weights)
    ground_truth, detections = (records.select_images(images) for records in result.inputs)
    detections = replace(detections, listed_image_ids=None)
    return dc.evaluate(ground_truth, detections, result.protocol.name, **options).metrics


def assert_resamples_equal_evaluation(result, has_ties=True, **options):
    """Check the bootstrap's metrics, and through `WeightedMetrics` all the protocol's metrics."""
    [resampled] = resample_metrics([result], 100, seed=3)
    assert {'mAP', 'auc', 'best_f1'} <= set(resampled)
    assert list(resampled) == [spec.key for spec in result.protocol.metrics if spec.has_interval]
    keys = set(result.metrics) - TIE_SENSITIVE_KEYS if has_ties else set(result.metrics)
    weighted_metrics = WeightedMetrics(result.match_result, keys)
    image_count = result.counts['images']
    for resample_index in range(0, 100, 9):
        batch_index, column = divmod(resample_index, BATCH_SIZE)
        weights = sample_image_weights(image_count, 3, batch_index)
        assert weights[:, column].sum() == image_count
        expected = evaluate_repeated_images(result, weights[:, column], **options)
        for key, values in resampled.items():
            assert values[resample_index] == pytest.approx(expected[key], abs=1e-12), key
        actual = weighted_metrics(weights)
        for key in keys:
            assert actual[key][column] == pytest.approx(expected[key], abs=1e-12), key


@pytest.mark.parametrize('seed', range(3))
@pytest.mark.parametrize('has_ties', [True, False])
@pytest.mark.parametrize(
    ('protocol', 'options'),
    [
        *((name, {}) for name in get_protocol_names() if name != 'wider'),
        ('coco', dict(max_dets=[1, 3], iou_thrs=[0.3, 0.75], iou_thr=0.6)),
        ('voc12', dict(iou_thrs=[0.5, 0.7])),
    ],
)
def test_resampling_boxes(protocol, options, has_ties, seed, tmp_path):
    case = make_random_case(seed, ties=has_ties)
    if not has_ties:  # Spread the scores over (0, 1), so that fixed thresholds divide them.
        max_score = max(detection['score'] for detection in case.detections)
        for detection in case.detections:
            detection['score'] *= 0.99 / max_score
    result = case.evaluate(tmp_path, protocol=protocol, **options)
    assert_resamples_equal_evaluation(result, has_ties, **options)


@pytest.mark.parametrize('seed', range(3))
def test_resampling_fddb_ellipses(seed, tmp_path):
    assert_resamples_equal_evaluation(dc.evaluate(*write_fddb(make_random_fddb(seed), tmp_path)))


@pytest.mark.parametrize('seed', [0, 2])
def test_resampling_wider_subsets(seed, tmp_path):
    # Scores of 0 and 1 in every image give all resamples the same score thresholds.
    extreme_detections = [[500, 500, 9, 9, 0], [500, 500, 9, 9, 1]]
    dataset = {
        name: (gt_boxes, levels, np.vstack([detections, extreme_detections]))
        for name, (gt_boxes, levels, detections) in make_random_wider(seed).items()
    }
    assert_resamples_equal_evaluation(dc.evaluate(*write_wider(dataset, tmp_path)))


@pytest.mark.parametrize('protocol', ['coco', 'yolov5', 'max_iou', 'fddb'])
def test_resampling_without_detections(protocol, tmp_path):
    result = replace(make_random_case(0), detections=[]).evaluate(tmp_path, protocol=protocol)
    assert_resamples_equal_evaluation(result, has_ties=False)


def test_resamples_are_paired_across_protocols(tmp_path):
    case = make_random_case(1)
    coco_result, voc_result = (case.evaluate(tmp_path, protocol=name) for name in ('coco', 'voc07'))
    resampled = resample_primary_metric([coco_result, voc_result], 130, seed=5)
    assert resampled.shape == (2, 130)
    assert (resampled[1] == resample_primary_metric([voc_result], 130, seed=5)[0]).all()
    assert (resampled[1] != resample_primary_metric([voc_result], 130, seed=6)[0]).any()
    with pytest.raises(dc.InputError, match='same images'):
        resample_primary_metric([coco_result, make_random_case(2).evaluate(tmp_path)])


def test_interval_coverage_is_about_95_percent(tmp_path):
    case = make_random_case(0, image_count=600, class_count=1, ties=False, max_detections=10)
    population = case.evaluate(tmp_path)
    ground_truth, baseline = population.inputs
    shifted = replace(baseline, boxes=baseline.boxes + 1)
    population_delta = dc.evaluate(ground_truth, shifted).primary_value - population.primary_value
    rng, covered_count = np.random.default_rng(0), 0
    for trial in range(100):
        images = rng.choice(600, 100)
        a, b = (
            dc.evaluate(ground_truth.select_images(images), detections.select_images(images))
            for detections in (baseline, shifted)
        )
        a_samples, b_samples = resample_primary_metric([a, b], 128, seed=trial)
        interval = Interval.from_resamples(b.primary_value - a.primary_value, b_samples - a_samples)
        if interval.low <= population_delta <= interval.high:
            covered_count += 1
    assert 90 <= covered_count <= 99


@pytest.mark.parametrize(
    ('value', 'resample_mean', 'expected_bounds'),
    [
        (0, 0, (-0.95, 0.95)),
        (0, 0.25, (-1.2, 1.2)),
        (1, 1.95, (0.25, 2.9)),
        (-1, -1.95, (-2.9, -0.25)),
    ],
)
def test_interval_corrects_bias_and_preserves_sign(value, resample_mean, expected_bounds):
    interval = Interval.from_resamples(value, np.linspace(-1, 1, 2001) + resample_mean)
    assert interval.value == value
    assert (interval.low, interval.high) == pytest.approx(expected_bounds)
