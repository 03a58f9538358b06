"""The duration of a validation epoch with `DetCurvesMetric` and with mmdet's `CocoMetric`."""

import contextlib
import io
import time
from typing import Any

import detcurves_mm as dc

from .data import CocoFiles
from .reports import measure_publishing_overhead
from .tensors import make_data_samples, run_metric_epoch
from .timing import measure_median_seconds


def benchmark_epoch(files: CocoFiles, device: str) -> None:
    """Measure `process` and `evaluate` of both metrics, with the predictions on `device`."""
    dc.register()
    from mmdet.evaluation import CocoMetric  # The import requires the patches of `register`.

    ground_truth, detections = files.read()
    data_samples, class_names = (
        make_data_samples(detections, device),
        ground_truth.catalog.class_names,
    )

    def measure_epoch(metric: Any, map_key: str) -> tuple[float, float]:
        start = time.perf_counter()
        metrics = run_metric_epoch(metric, data_samples, class_names)
        return time.perf_counter() - start, metrics[map_key]

    metric = dc.DetCurvesMetric(ann_file=files.ground_truth)
    first_seconds, mean_ap = measure_epoch(metric, 'detcurves/mAP')
    seconds = measure_median_seconds(lambda: run_metric_epoch(metric, data_samples, class_names))
    with contextlib.redirect_stdout(io.StringIO()):
        coco_metric = CocoMetric(ann_file=str(files.ground_truth))
        coco_seconds, coco_mean_ap = measure_epoch(coco_metric, 'coco/bbox_mAP')
    print(f'  validation epoch (process and evaluate), predictions on {device}:')
    print(f'    CocoMetric       {coco_seconds:7.2f} s  mAP {coco_mean_ap:.3f}')
    print(
        f'    DetCurvesMetric  {seconds:7.3f} s  mAP {mean_ap:.3f}  {coco_seconds / seconds:.0f}x '
        f'(first epoch, which reads the annotations: {first_seconds:.3f} s)'
    )

    work_dir = files.ground_truth.parent / 'work'
    overhead = measure_publishing_overhead(dc.evaluate(ground_truth, detections), work_dir)
    speedup = coco_seconds / (seconds + overhead)
    print(f'    plots and files delay training by another {overhead:.2f} s ({speedup:.0f}x)')
