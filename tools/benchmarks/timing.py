"""The timer of all benchmarks, and a script that measures one peer evaluator.

This module must not import detcurves_mm, because a peer can run in another interpreter.
"""

import contextlib
import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT_REPEATS = 7

Job = Callable[[], object]


class PeerMeasurement(NamedTuple):
    """The 12 COCO metrics of a peer, and its time from loaded data and from files."""

    metrics: list[float]
    loaded_seconds: float
    file_seconds: float


class _PycocotoolsAdapter:
    """Runs a package that implements the pycocotools API."""

    def __init__(self, package: str) -> None:
        self._module = importlib.import_module(package)

    def read_files(self, gt_path: str, detections_path: str) -> tuple[Any, Any]:
        ground_truth = self._module.COCO(gt_path)
        return ground_truth, ground_truth.loadRes(detections_path)

    def preload_detections(self, detections: Any) -> Any:
        return detections

    def compute_metrics(self, ground_truth: Any, detections: Any) -> Any:
        evaluation = self._module.COCOeval(ground_truth, detections, 'bbox')
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        return evaluation.stats


class _VernierAdapter:
    """Runs vernier through its native API, on all cores."""

    def __init__(self) -> None:
        self._module = importlib.import_module('vernier.instance')
        self._evaluator = self._module.Evaluator(iou=self._module.Bbox(), parity_mode='strict')

    def read_files(self, gt_path: str, detections_path: str) -> tuple[Any, Any]:
        ground_truth = self._module.CocoDataset.from_json(Path(gt_path).read_bytes())
        return ground_truth, Path(detections_path).read_bytes()

    def preload_detections(self, detections: bytes) -> Any:
        """Parse the JSON into an array, because vernier has no separate reader for detections."""
        import numpy as np

        rows = json.loads(detections)
        table = [(row['image_id'], *row['bbox'], row['score'], row['category_id']) for row in rows]
        return np.array(table, float)

    def compute_metrics(self, ground_truth: Any, detections: Any) -> Any:
        return self._evaluator.evaluate(ground_truth, detections, num_threads=os.cpu_count()).stats


def measure_median_seconds(job: Job, repeats: int = DEFAULT_REPEATS) -> float:
    """Return the median wall time of `repeats` runs of `job`, after one warm-up run."""
    job()
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def measure_peer(package: str, gt_path: str, detections_path: str) -> PeerMeasurement:
    """Measure `package` on a COCO annotation file and a COCO results file."""
    peer = _VernierAdapter() if package == 'vernier' else _PycocotoolsAdapter(package)
    ground_truth, detections = peer.read_files(gt_path, detections_path)
    detections = peer.preload_detections(detections)
    return PeerMeasurement(
        metrics=[float(value) for value in peer.compute_metrics(ground_truth, detections)],
        loaded_seconds=measure_median_seconds(
            lambda: peer.compute_metrics(ground_truth, detections)
        ),
        file_seconds=measure_median_seconds(
            lambda: peer.compute_metrics(*peer.read_files(gt_path, detections_path))
        ),
    )


if __name__ == '__main__':
    with contextlib.redirect_stdout(sys.stderr):
        measurement = measure_peer(*sys.argv[1:])
    print(f'\n{json.dumps(measurement)}')
