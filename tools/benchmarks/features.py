"""The time and peak memory of every protocol, reader, writer and report."""

import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np

import detcurves_mm as dc
from detcurves_mm.structures.records import WIDER_SUBSETS

from .data import CocoFiles
from .files import build_file_jobs
from .reports import build_report_jobs
from .tensors import iterate_batches, make_data_samples, run_evaluator, run_metric_epoch
from .timing import Job, measure_median_seconds

PROTOCOLS = ('coco', 'voc07', 'voc12', 'fddb', 'wider', 'max_iou', 'darknet', 'yolov5')


def benchmark_features(files: CocoFiles) -> None:
    """Print one row per feature, measured in this process after a warm-up run."""
    ground_truth, detections = files.read()
    subset_masks = dict.fromkeys(WIDER_SUBSETS, np.ones(len(ground_truth), np.bool_))
    gt_with_subsets = replace(ground_truth, attributes=subset_masks)
    data_samples = make_data_samples(detections, 'cpu')
    batches = list(iterate_batches(ground_truth, detections, 'cpu', 16))
    jobs: dict[str, Job] = {}
    for protocol in PROTOCOLS:
        jobs[f'{protocol}, evaluate'] = partial(dc.evaluate, gt_with_subsets, detections, protocol)
        if protocol != 'wider':  # A COCO annotation file has no WIDER FACE subsets.
            metric = dc.DetCurvesMetric(protocol, files.ground_truth)
            jobs[f'{protocol}, the metric'] = partial(
                run_metric_epoch, metric, data_samples, ground_truth.catalog.class_names
            )
    jobs['coco, Evaluator'] = partial(run_evaluator, batches)
    jobs['coco, evaluate from files'] = partial(dc.evaluate, *files)
    jobs |= build_file_jobs(ground_truth, detections, files.ground_truth.parent / 'formats')
    jobs |= build_report_jobs(dc.evaluate(ground_truth, detections))
    print('  features, in a warm process:')
    for label, job in jobs.items():
        seconds, megabytes = measure_median_seconds(job, 3), _measure_peak_megabytes(job)
        print(f'    {label:44}{seconds:9.3f} s{megabytes:7.0f} MB')


def _measure_peak_megabytes(job: Job) -> float:
    """Run `job` once, and return the peak of its Python, NumPy and numba allocations."""
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
