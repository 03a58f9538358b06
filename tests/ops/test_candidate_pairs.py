"""The candidate search, on the host and on a device, must keep every pair above the threshold."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

import detcurves_mm as dc
from detcurves_mm.evaluation.protocols.registry import build_protocol
from detcurves_mm.ops import candidate_pairs, torch_backend
from detcurves_mm.utils import parallel
from tests.support.cases import make_random_case
from tests.support.devices import DEVICES, list_pairs, make_records


def list_candidates(iou_function, ground_truth, detections, min_iou):
    is_crowd = ground_truth.is_ignored & iou_function.ignored_is_crowd
    index = candidate_pairs.CandidateIndex(
        ground_truth, ground_truth.boxes, is_crowd, min_iou, iou_function.size_offset
    )
    chunks = index.iterate_pairs(detections, detections.boxes, detections.group_by_image().indices)
    return [pair for chunk in chunks for pair in zip(*chunk, strict=True)]


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('protocol', ['coco', 'voc12'])
@pytest.mark.parametrize('seed', range(12))
def test_candidates_include_all_pairs_above_threshold(seed, protocol, device, monkeypatch):
    monkeypatch.setattr(torch_backend, 'PAIRS_PER_CHUNK', [1 << 21, 5000][seed % 2])
    rng, iou_function = np.random.default_rng(seed), build_protocol(protocol).iou_function
    scale, offset = [1, 0.1, 33.3][seed % 3], [0, 1e5][seed % 2]
    min_iou = [0.5, 0.05, 1, 0.5][seed % 4]
    boxes = rng.integers([0, 0, -1, -1], [14, 14, 9, 9], (700, 4)) * scale + [offset, 0, 0, 0]
    ground_truth, detections = make_records(boxes[:300], boxes[200:], rng)
    rows, gt_rows = np.nonzero(
        (detections.image[:, None] == ground_truth.image)
        & (detections.label[:, None] == ground_truth.label)
    )
    columns = detections.boxes[rows], ground_truth.boxes[gt_rows], ground_truth.is_ignored[gt_rows]
    ious = iou_function.compute_aligned(*map(torch.from_numpy, columns)).double().numpy()
    is_expected = ious >= min_iou
    expected = list(zip(rows[is_expected], gt_rows[is_expected], ious[is_expected], strict=True))
    candidates = list_candidates(iou_function, ground_truth, detections, min_iou)
    assert expected
    assert len(candidates) == len(set(candidates))
    assert {triple[:2] for triple in expected} <= set(candidates)
    assert set(candidates) <= set(zip(rows, gt_rows, strict=True))
    assert list_pairs(iou_function, ground_truth, detections, min_iou) == expected
    assert list_pairs(iou_function, ground_truth, detections, min_iou, device) == expected


@pytest.mark.parametrize('protocol', ['coco', 'voc07', 'fddb'])
def test_result_is_independent_of_chunk_size_and_threads(protocol, tmp_path, monkeypatch):
    case = make_random_case(1, image_count=30, max_detections=60, max_gt_boxes=20)
    expected = case.evaluate(tmp_path, protocol=protocol).to_dict()
    monkeypatch.setattr(candidate_pairs, 'PAIRS_PER_CHUNK', 3)
    monkeypatch.setattr(parallel, 'MIN_ROWS_PER_THREAD', 1)
    monkeypatch.setenv('OMP_NUM_THREADS', '4')
    assert case.evaluate(tmp_path, protocol=protocol).to_dict() == expected


@pytest.mark.parametrize('device', DEVICES)
@pytest.mark.parametrize('protocol', ['coco', 'voc12', 'yolov5'])
@pytest.mark.parametrize('min_iou', [0.01, 0.25, 0.5, 1 - 1e-10])
def test_candidates_are_complete_at_any_scale_and_offset(min_iou, protocol, device):
    rng, iou_function = np.random.default_rng(0), build_protocol(protocol).iou_function
    scales = 2.0 ** rng.integers(-12, 24, (600, 1))
    gt_boxes = rng.integers(1, 9, (600, 4)) * scales
    gt_boxes[:, :2] *= 10.0 ** rng.integers(0, 7, (600, 1))
    # Each detection is inside or around its ground truth, with an IoU very close to min_iou.
    ratios = min_iou ** rng.choice([-1, 1], (600, 1)) * rng.normal(1, 1e-7, (600, 1))
    boxes = gt_boxes * np.where([0, 0, 1, 0], ratios, 1)
    ground_truth, detections = make_records(gt_boxes, boxes, rng)
    detections = replace(detections, image=ground_truth.image, label=ground_truth.label)
    ious = iou_function.compute_aligned(boxes, gt_boxes, ground_truth.is_ignored)
    expected_rows = np.flatnonzero(ious.astype(np.float64) >= min_iou)
    candidates = list_candidates(iou_function, ground_truth, detections, min_iou)
    assert len(expected_rows) > 20
    assert set(expected_rows) <= {row for row, gt_row in candidates if row == gt_row}
    for row in expected_rows[:40]:  # separately, because the device uses one scale for all boxes
        pair = ground_truth.select_rows(np.array([row])), detections.select_rows(np.array([row]))
        assert list_pairs(iou_function, *pair, min_iou, device) == [(0, 0, ious[row])]


def test_memory_does_not_grow_with_pair_count():
    boxes = np.tile([5.0, 5, 50, 50], (4000, 1))  # four million overlapping pairs
    ground_truth, detections = make_records(boxes, boxes, np.random.default_rng(0))
    dc.evaluate(ground_truth.select_images([]), detections.select_images([]))
    dc.evaluate(*make_records(boxes[:50], boxes[:50], np.random.default_rng(0)))  # compiles
    tracemalloc.start()
    result = dc.evaluate(ground_truth, detections)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.counts['tp'] == 400
    assert peak_bytes < 4_000_000  # less than one byte per pair
