"""Compares the vectorized NMS with a sequential reference implementation."""

import numpy as np
import pytest
import torch

from detcurves_mm.models.yolo import nms


def compute_reference_iou(box_a, box_b, beta):
    """Return the IoU of two xyxy boxes, or their DIoU if `beta` is not None."""
    low_a, high_a, low_b, high_b = box_a[:2], box_a[2:], box_b[:2], box_b[2:]
    intersection = np.clip(np.minimum(high_a, high_b) - np.maximum(low_a, low_b), 0, None).prod()
    iou = intersection / ((high_a - low_a).prod() + (high_b - low_b).prod() - intersection)
    squared_diagonal = ((np.maximum(high_a, high_b) - np.minimum(low_a, low_b)) ** 2).sum()
    squared_distance = (((low_a + high_a - low_b - high_b) / 2) ** 2).sum()
    return iou if beta is None else iou - (squared_distance / squared_diagonal) ** beta


def run_reference_nms(boxes, group_ids, iou_threshold, beta):
    kept_indices = []
    for index, box in enumerate(boxes):
        kept_boxes = [boxes[i] for i in kept_indices if group_ids[i] == group_ids[index]]
        if not any(compute_reference_iou(other, box, beta) > iou_threshold for other in kept_boxes):
            kept_indices.append(index)
    return kept_indices


@pytest.mark.parametrize('device', ['cpu', pytest.param('cuda', marks=pytest.mark.cuda)])
@pytest.mark.parametrize('beta', [None, 0.6, 1.5])
@pytest.mark.parametrize(('seed', 'iou_threshold'), list(enumerate([0, 0.2, 0.45, 0.6, 0.3, 0.9])))
def test_nms_matches_reference(seed, iou_threshold, beta, device, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(nms, '_CPU_PAIRS_PER_CHUNK', 30_000 if seed % 2 else 7)
    scale = rng.choice([0.01, 1, 100])
    top_left, sizes = rng.uniform(-20, 20, (120, 2)), rng.uniform(5, 40, (120, 2))
    boxes = (scale * np.hstack([top_left, top_left + sizes])).astype(np.float32)
    boxes[::7] = boxes[0]
    group_ids = rng.integers(3, size=120)
    tensors = (torch.tensor(array, device=device) for array in (boxes.T, group_ids))
    keep_mask = nms.compute_nms_keep_mask(*tensors, iou_threshold, beta)
    expected = run_reference_nms(boxes, group_ids, iou_threshold, beta)
    assert keep_mask.nonzero()[:, 0].tolist() == expected
