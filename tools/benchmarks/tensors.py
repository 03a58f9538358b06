"""Conversion of records to per-image tensors, and drivers for the metric and `Evaluator`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from mmengine.logging import MMLogger

import detcurves_mm as dc
from detcurves_mm.structures.geometry import xywh_to_xyxy
from detcurves_mm.structures.records import Records
from detcurves_mm.utils.arrays import Array

from .data import IMAGE_HEIGHT, IMAGE_WIDTH

ImageDicts = list[dict[str, Any]]


def make_data_samples(detections: dc.Detections, device: str) -> ImageDicts:
    """Return the data samples that mmengine passes to a metric, with tensors on `device`."""
    scores = detections.score.astype(np.float32)
    predictions = _split_by_image(detections, device, 'bboxes', scores=scores)
    return [
        dict(img_id=image_id, ori_shape=(IMAGE_HEIGHT, IMAGE_WIDTH), pred_instances=prediction)
        for image_id, prediction in zip(detections.catalog.image_ids, predictions, strict=True)
    ]


def iterate_batches(
    ground_truth: dc.GroundTruth, detections: dc.Detections, device: str, batch_size: int
) -> Iterator[tuple[ImageDicts, ImageDicts]]:
    """Yield the predictions and targets of every `Evaluator.update` call, on `device`."""
    scores = detections.score.astype(np.float32)
    predictions = _split_by_image(detections, device, 'boxes', scores=scores)
    targets = _split_by_image(
        ground_truth, device, 'boxes', area=ground_truth.area, iscrowd=ground_truth.is_ignored
    )
    for start in range(0, len(predictions), batch_size):
        yield predictions[start : start + batch_size], targets[start : start + batch_size]


def run_metric_epoch(
    metric: Any, data_samples: ImageDicts, class_names: Sequence[str]
) -> dict[str, float]:
    """Run one validation epoch of an mmengine metric, and return its metrics."""
    MMLogger.get_instance('benchmark').setLevel('ERROR')
    metric.dataset_meta = {'classes': class_names}
    for sample in data_samples:  # mmdet's configs validate with a batch size of 1.
        metric.process(None, [sample])
    return metric.evaluate(len(data_samples))


def run_evaluator(batches: Iterable[tuple[ImageDicts, ImageDicts]]) -> dc.Result:
    """Evaluate batches of predictions and targets with a new `Evaluator`."""
    evaluator = dc.Evaluator()
    for predictions, targets in batches:
        evaluator.update(predictions, targets)
    return evaluator.compute()


def _split_by_image(
    records: Records, device: str, box_key: str, **extra_columns: Array
) -> ImageDicts:
    """Return one dict of tensors per image: (N, 4) xyxy boxes, labels and `extra_columns`."""
    columns: dict[str, Array] = {
        box_key: xywh_to_xyxy(records.boxes).astype(np.float32),
        'labels': records.label.astype(np.int64),
        **extra_columns,
    }
    rows, offsets = records.group_by_image()
    return [
        {key: torch.tensor(column[image_rows], device=device) for key, column in columns.items()}
        for image_rows in np.split(rows, offsets[1:-1])
    ]
