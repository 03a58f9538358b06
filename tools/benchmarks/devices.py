"""Timings of the same predictions on the CPU and on a GPU, through the metric and `Evaluator`."""

import statistics
import time
from functools import partial
from typing import Any

import detcurves_mm as dc

from .data import CocoFiles
from .tensors import ImageDicts, iterate_batches, make_data_samples, run_evaluator, run_metric_epoch
from .timing import DEFAULT_REPEATS, measure_median_seconds


def compare_devices(files: CocoFiles, device: str) -> None:
    """Print each timing for predictions on the CPU and on `device`."""
    ground_truth, detections = files.read()
    columns = []
    for target in 'cpu', device:
        metric = dc.DetCurvesMetric(ann_file=files.ground_truth)
        data_samples = make_data_samples(detections, target)
        run_epoch = partial(
            run_metric_epoch, metric, data_samples, ground_truth.catalog.class_names
        )
        batches = list(iterate_batches(ground_truth, detections, target, 16))
        columns.append(
            {
                'an epoch through the metric': measure_median_seconds(run_epoch),
                'its wait in evaluate()': _measure_evaluate_seconds(metric, data_samples),
                'Evaluator, 16 images per call': measure_median_seconds(
                    partial(run_evaluator, batches)
                ),
            }
        )
    print(f'  {"predictions on":30}{"cpu":>10}{device:>10}')
    for name, cpu_seconds in columns[0].items():
        seconds = columns[1][name]
        print(f'  {name:30}{cpu_seconds:8.4f} s{seconds:8.4f} s{cpu_seconds / seconds:7.2f}x')


def _measure_evaluate_seconds(metric: Any, data_samples: ImageDicts) -> float:
    """Return the median time of `evaluate`, without the `process` calls before it."""
    durations = []
    for _ in range(DEFAULT_REPEATS):
        for sample in data_samples:
            metric.process(None, [sample])
        start = time.perf_counter()
        metric.evaluate(len(data_samples))
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)
