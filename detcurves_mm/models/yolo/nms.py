"""Greedy NMS in torch ops, vectorized over images and classes.

A sweep along x lists the pairs of boxes whose IoU can exceed the threshold. The greedy result is
the unique fixed point of the rule "keep a box unless it overlaps a kept box with a higher score".
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

_CPU_PAIRS_PER_CHUNK = 30_000  # keeps the temporary tensors in the CPU cache
_GPU_PAIRS_PER_CHUNK = 1 << 24
# The sweep quantizes x coordinates to integers.
_MAX_COORDINATE = 2**20
_STEPS_PER_UNIT = 256


def compute_nms_keep_mask(
    boxes_xyxy: Tensor, group_ids: Tensor, iou_threshold: float, beta: float | None
) -> Tensor:
    """Run greedy NMS within each group of boxes.

    Args:
        boxes_xyxy: (4, N) boxes, in descending score order within each group.
        group_ids: (N,) int64 IDs. Boxes of different groups do not suppress each other.
        iou_threshold: A box is suppressed if its IoU with a kept box exceeds this value.
        beta: If not None, use DIoU: subtract from the IoU the ratio of the squared center distance
            to the squared diagonal of the enclosing box, raised to the power `beta`.

    Returns:
        (N,) bool mask of the kept boxes.
    """
    x1, y1, x2, y2 = boxes_xyxy
    # A box that starts after this interval covers too little of the width to exceed the threshold.
    intervals = torch.stack([x1, torch.lerp(x2, x1, 0.999 * iou_threshold)])
    intervals.nan_to_num_(_MAX_COORDINATE).clamp_(-_MAX_COORDINATE, _MAX_COORDINATE)
    start_keys, stop_keys = intervals.mul_(_STEPS_PER_UNIT).long() + (group_ids << 32)
    start_keys, order = start_keys.sort()
    stop_indices = torch.searchsorted(start_keys, stop_keys.index_select(0, order) + 2)
    columns = [column.index_select(0, order) for column in (x1, y1, x2, y2, (x2 - x1) * (y2 - y1))]

    edge_chunks = []
    for pairs in _iterate_candidate_pairs(stop_indices):
        ious = _compute_pair_ious(columns, pairs, beta)
        overlapping = torch.nonzero(ious > iou_threshold)[:, 0]
        edge_chunks.append([indices.index_select(0, overlapping) for indices in pairs.chunk(2)])
    edges = [order.index_select(0, torch.cat(chunks)) for chunks in zip(*edge_chunks, strict=True)]
    suppressors, targets = torch.minimum(*edges), torch.maximum(*edges)

    # For speed, the mask is an integer tensor: max(0, 1 - number of kept suppressors).
    ones = keep_mask = torch.ones_like(order)
    while True:
        previous_mask = keep_mask
        keep_mask = ones.index_add(0, targets, keep_mask.index_select(0, suppressors), alpha=-1)
        if torch.equal(previous_mask, keep_mask.relu_()):
            return keep_mask.bool()


def _iterate_candidate_pairs(stop_indices: Tensor) -> Iterator[Tensor]:
    """Yield all pairs i < j < `stop_indices[i]`, in (2 * P,) chunks: P values of i, then P of j."""
    box_count, device = len(stop_indices), stop_indices.device
    pair_counts = (stop_indices - torch.arange(1, box_count + 1, device=device)).relu_()
    pair_ends = pair_counts.cumsum(0)
    shifts = stop_indices - pair_ends  # j minus the index of the pair
    chunk_size = _CPU_PAIRS_PER_CHUNK if stop_indices.is_cpu else _GPU_PAIRS_PER_CHUNK
    total_count = int(pair_ends[-1]) if box_count else 0
    boundaries = [(0, 0), (box_count, total_count)]  # (box offset, pair offset)
    if total_count > chunk_size:
        chunk_ends = torch.arange(chunk_size, total_count, chunk_size, device=device)
        last_boxes = torch.searchsorted(pair_ends, chunk_ends)
        boundaries[1:1] = zip(
            (last_boxes + 1).tolist(), pair_ends[last_boxes].tolist(), strict=True
        )
    for (start, pair_start), (stop, pair_stop) in pairwise(boundaries):
        i = torch.repeat_interleave(pair_counts[start:stop], output_size=pair_stop - pair_start)
        i.add_(start)
        j = torch.arange(pair_start, pair_stop, device=device).add_(shifts.index_select(0, i))
        yield torch.cat([i, j])


def _compute_pair_ious(columns: list[Tensor], pairs: Tensor, beta: float | None) -> Tensor:
    """Return the (P,) IoU or DIoU of `pairs`. `columns` are the (N,) x1, y1, x2, y2 and area."""
    # Each variable holds two (P,) tensors: one for box i and one for box j.
    x1, y1, x2, y2, areas = (column.index_select(0, pairs).chunk(2) for column in columns)
    axes = (x1, x2), (y1, y2)
    width, height = (torch.minimum(*high).sub_(torch.maximum(*low)).relu_() for low, high in axes)
    intersection = width.mul_(height)
    ious = intersection / torch.add(*areas).sub_(intersection)
    if beta is None:
        return ious
    diagonal_terms = [(torch.maximum(*high) - torch.minimum(*low)).square_() for low, high in axes]
    distance_terms = [((torch.sub(*low) + torch.sub(*high)) / 2).square_() for low, high in axes]
    return ious - (torch.add(*distance_terms) / torch.add(*diagonal_terms)) ** beta
