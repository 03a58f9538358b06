"""The host kernels and the torch operations must give bit-identical IoUs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from detcurves_mm.evaluation.protocols.registry import build_protocol
from detcurves_mm.ops import torch_backend
from detcurves_mm.ops.raster_iou import RasterIoU
from detcurves_mm.structures.geometry import Ellipses, compute_ellipse_boxes
from tests.support.devices import DEVICES, list_pairs, make_records


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('protocol', ['coco', 'voc12', 'yolov5'])
def test_box_iou_is_identical_for_arrays_tensors_and_kernel(protocol, device):
    rng, iou_function = np.random.default_rng(0), build_protocol(protocol).iou_function
    gt_boxes, boxes = rng.uniform([0, 0, -5, -5], [50, 50, 90, 90], (2, 3000, 4))
    is_ignored = rng.random(3000) < 0.1
    expected = iou_function.compute_aligned(boxes, gt_boxes, is_ignored)
    assert expected.dtype == iou_function.dtype
    tensors = [torch.tensor(column, device=device) for column in (boxes, gt_boxes, is_ignored)]
    assert iou_function.compute_aligned(*tensors).tolist() == expected.tolist()
    rows, gt_rows = np.tile(np.arange(3000, dtype=np.int32), (2, 1))
    is_crowd = is_ignored & iou_function.ignored_is_crowd
    pairs = iou_function.filter_pairs(rows, gt_rows, boxes, gt_boxes, is_crowd, 1e-30)
    assert pairs.detection_indices.tolist() == np.flatnonzero(expected).tolist()
    assert pairs.ious.tolist() == expected[pairs.detection_indices].tolist()


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('image_sizes', [(), ((90, 70), (60, 100))], ids=['unclipped', 'clipped'])
@pytest.mark.parametrize('gt_shape', ['rectangle', 'ellipse'])
@pytest.mark.parametrize('seed', range(3))
def test_raster_iou_is_identical_for_tensors_and_kernel(
    seed, gt_shape, image_sizes, device, monkeypatch
):
    monkeypatch.setattr(torch_backend, 'PAIRS_PER_CHUNK', [1 << 21, 20_000][seed % 2])
    rng = np.random.default_rng(seed)
    boxes = rng.integers([-60, -60, -20, -20], [220, 220, 120, 120], (200, 4)) / 2
    ellipses = rng.uniform([0, 0, -4, -30, -30], [40, 25, 4, 130, 130], (60, 5))
    ground_truth, detections = make_records(compute_ellipse_boxes(ellipses), boxes, rng)
    if gt_shape == 'ellipse':
        ground_truth = replace(ground_truth, geometry=Ellipses(ellipses))
    ground_truth = ground_truth.replace_catalog(image_sizes=image_sizes)
    expected = list_pairs(RasterIoU(), ground_truth, detections, 1e-300)
    assert len(expected) > 50
    assert list_pairs(RasterIoU(), ground_truth, detections, 1e-300, device) == expected
