"""Support for running the torch IoU path on CUDA tensors, and on CPU tensors without a GPU."""

import numpy as np
import pytest

import detcurves_mm as dc
from detcurves_mm.evaluation import streaming
from detcurves_mm.ops.torch_backend import DeviceColumns
from detcurves_mm.structures.records import Catalog

DEVICES = ['cpu', pytest.param('cuda', marks=pytest.mark.cuda)]


def enable_torch_path(monkeypatch, device):
    """Make predictions on `device` use the torch path. CUDA predictions use it by default."""
    if device == 'cpu':
        monkeypatch.setattr(streaming, 'IOU_DEVICE_TYPES', ('cpu',))


def make_records(gt_boxes, boxes, rng):
    """Distribute xywh boxes over two images and two classes. A tenth of `gt_boxes` is ignored."""
    catalog = Catalog((1, 2), ('', ''), (1, 2), ('a', 'b'))

    def make_fields(record_boxes):
        image, label = rng.integers(0, 2, (2, len(record_boxes)))
        return dict(catalog=catalog, image=image, label=label, boxes=record_boxes)

    is_ignored = rng.random(len(gt_boxes)) < 0.1
    return (
        dc.GroundTruth(**make_fields(gt_boxes), area=np.ones(len(gt_boxes)), is_ignored=is_ignored),
        dc.Detections(**make_fields(boxes), score=rng.random(len(boxes))),
    )


def list_pairs(iou_function, ground_truth, detections, min_iou, device=None):
    """Return sorted (detection, ground truth, IoU) triples, from torch if `device` is given."""
    indices = detections.group_by_image().indices
    if device is None:
        chunks = iou_function.bind_host(ground_truth, detections, min_iou)(indices)
    else:
        pair_source = iou_function.bind_device(ground_truth, min_iou, device)
        chunks = pair_source(detections, DeviceColumns(device), indices)
    return sorted(
        triple
        for chunk in chunks
        for triple in zip(*(column.tolist() for column in chunk), strict=True)
    )
