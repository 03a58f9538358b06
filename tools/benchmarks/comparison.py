"""The speed of `compare` relative to hotcoco, and the coverage of its confidence intervals.

To measure the coverage, run `python -m benchmarks.comparison` in tools/.
"""

import contextlib
import io
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import detcurves_mm as dc
from detcurves_mm.analysis.bootstrap import (
    DEFAULT_RESAMPLE_COUNT,
    Interval,
    resample_primary_metric,
)

from .data import CocoFiles, DatasetShape, write_coco_files
from .timing import measure_median_seconds

POPULATION_IMAGE_COUNT = 20_000
TRIAL_COUNT = 200
RESAMPLES_PER_TRIAL = 320
CLASS_COUNTS = (1, 10, 80)
SAMPLE_IMAGE_COUNTS = (80, 500)


def benchmark_comparison(files: CocoFiles) -> None:
    """Measure the time from loaded data to the confidence intervals of the 12 COCO metrics.

    The time of `dc.compare` also includes its fault detection.
    """
    import hotcoco

    ground_truth, baseline = files.read()
    candidate = _jitter_detections(baseline)
    seconds = measure_median_seconds(lambda: dc.compare(ground_truth, baseline, candidate), 1)
    interval = dc.compare(ground_truth, baseline, candidate).delta['mAP']

    candidate_path = files.detections.with_name('candidate.json')
    dc.write_detections(candidate, candidate_path, 'coco')
    with contextlib.redirect_stdout(io.StringIO()):
        peer_gt = hotcoco.COCO(str(files.ground_truth))
        peer_runs = [peer_gt.loadRes(str(path)) for path in (files.detections, candidate_path)]
        start = time.perf_counter()  # A single measurement, because it takes minutes.
        baseline_eval, candidate_eval = (
            hotcoco.COCOeval(peer_gt, run, 'bbox') for run in peer_runs
        )
        baseline_eval.evaluate()
        candidate_eval.evaluate()
        output = hotcoco.compare(baseline_eval, candidate_eval, n_bootstrap=DEFAULT_RESAMPLE_COUNT)
        peer_seconds = time.perf_counter() - start
    peer_interval = output['ci']['AP']
    print(
        f'  comparing two runs with {DEFAULT_RESAMPLE_COUNT:,} resamples, '
        'and the 95% CI of the mAP difference'
    )
    print(
        f'  {"detcurves_mm":24}{seconds:>14.2f} s{"":8}   '
        f'{interval.low:+.5f} to {interval.high:+.5f}'
    )
    print(
        f'  {"hotcoco":24}{peer_seconds:>14.2f} s{peer_seconds / seconds:>7.1f}x   '
        f'{peer_interval["lower"]:+.5f} to {peer_interval["upper"]:+.5f}'
    )


def measure_coverage(files: CocoFiles, sample_image_count: int) -> list[float]:
    """Measure how often a sample's confidence interval contains the population's mAP difference.

    Args:
        files: The population, with `POPULATION_IMAGE_COUNT` images.
        sample_image_count: Number of images that a trial samples.

    Returns:
        The fraction of trials for a jittered candidate, and for a score-thresholded candidate.
    """
    ground_truth, baseline = files.read()
    thresholded = baseline.select_rows(np.flatnonzero(baseline.score > 0.25))
    runs = baseline, _jitter_detections(baseline), thresholded

    def evaluate_runs(image_indices: Sequence[int]) -> list[dc.Result]:
        return [
            dc.evaluate(ground_truth.select_images(image_indices), run.select_images(image_indices))
            for run in runs
        ]

    def compute_deltas(results: list[dc.Result]) -> list[float]:
        return [result.metrics['mAP'] - results[0].metrics['mAP'] for result in results[1:]]

    population_deltas = compute_deltas(evaluate_runs(range(POPULATION_IMAGE_COUNT)))
    rng, is_covered = np.random.default_rng(1), []
    for trial in range(TRIAL_COUNT):
        results = evaluate_runs(rng.choice(POPULATION_IMAGE_COUNT, sample_image_count).tolist())
        resampled_maps = resample_primary_metric(results, RESAMPLES_PER_TRIAL, trial)
        resampled_deltas = resampled_maps[1:] - resampled_maps[0]
        intervals = map(Interval.from_resamples, compute_deltas(results), resampled_deltas)
        is_covered.append(
            [
                interval.low <= delta <= interval.high
                for interval, delta in zip(intervals, population_deltas, strict=True)
            ]
        )
    return np.mean(is_covered, axis=0).tolist()


def main() -> None:
    print('classes  images  jittered  thresholded')
    for class_count in CLASS_COUNTS:
        shape = DatasetShape(POPULATION_IMAGE_COUNT, class_count, 7.5, 20)
        with tempfile.TemporaryDirectory() as directory:
            files = write_coco_files(Path(directory), shape, seed=0)
            for image_count in SAMPLE_IMAGE_COUNTS:
                jittered, thresholded = measure_coverage(files, image_count)
                row = f'{class_count:7}{image_count:8}{jittered:10.1%}{thresholded:13.1%}'
                print(row, flush=True)


def _jitter_detections(detections: dc.Detections) -> dc.Detections:
    """Simulate a slightly worse model by adding noise to the boxes and scores."""
    rng, boxes = np.random.default_rng(0), detections.boxes
    offsets = rng.normal(0, 0.02, boxes.shape) * np.tile(boxes[:, 2:], 2)
    score_factors = rng.uniform(0.8, 1, len(detections))
    return replace(detections, boxes=boxes + offsets, score=detections.score * score_factors)


if __name__ == '__main__':
    main()
