"""FDDB's matching: at each score threshold, the one-to-one assignment with the highest total IoU.

The official evaluator solves every score threshold separately. Here detections are added in
descending score order, and one shortest augmenting path (a step of the Hungarian method) keeps the
assignment optimal.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..ops.iou_function import PairIoUs
from ..structures.records import GroundTruth
from ..utils.arrays import Array, BoolArray, FloatArray, IndexArray
from ..utils.jit import jit_inline, jit_noalloc
from .matcher import NO_PAIRS, Matcher, Matches, MatchFunction


class _AssignmentState(NamedTuple):
    """(G,) columns. A detection is identified by its index among the shard's detections."""

    is_valid: BoolArray
    assigned_detections: IndexArray  # or -1
    assigned_ious: FloatArray
    dual_variables: FloatArray
    # The scratch buffers of the path search, which restores the first two.
    distances: FloatArray
    is_visited: BoolArray
    incoming_pairs: IndexArray
    predecessors: IndexArray


class _ShardGraph(NamedTuple):
    """The bipartite graph of a shard's N detections and P pairs."""

    pair_offsets: Array  # (N + 1,)
    gt_indices: IndexArray  # (P,)
    ious: FloatArray  # (P,)
    dual_variables: FloatArray  # (N,)
    reached_gt: IndexArray  # (P,) scratch buffer


class _AssignmentOutput(NamedTuple):
    """(N,) columns, as in `Matches`."""

    gt_indices: IndexArray
    is_ignored: Array
    tp_increments: Array
    iou_increments: FloatArray


@dataclass(frozen=True)
class OptimalMatcher(Matcher):
    """Maximizes the total IoU, for one slice and one threshold, which a match must exceed.

    A detection is ignored if its highest IoU is above the threshold, with ignored ground truth.
    """

    def get_min_iou(self, thresholds: Sequence[float]) -> float:
        return sys.float_info.min  # pairs under the threshold take part in the assignment too

    def bind(
        self,
        ground_truth: GroundTruth,
        gt_valid: BoolArray,
        thresholds: Sequence[float],
        curve_index: int,
    ) -> MatchFunction:
        [is_valid], [threshold], gt_count = gt_valid, thresholds, len(ground_truth)
        state = _AssignmentState(
            is_valid,
            assigned_detections=np.full(gt_count, -1, np.int32),
            assigned_ious=np.zeros(gt_count),
            dual_variables=np.zeros(gt_count),
            distances=np.full(gt_count, np.inf),
            is_visited=np.zeros(gt_count, np.bool_),
            incoming_pairs=np.zeros(gt_count, np.int32),
            predecessors=np.zeros(gt_count, np.int32),
        )

        def match_shard(chunks: Iterable[PairIoUs]) -> Matches:
            rows, gt_indices, ious = map(np.concatenate, zip(NO_PAIRS, *chunks, strict=True))
            is_boundary = np.ones(len(rows) + 1, np.bool_)
            is_boundary[1:-1] = rows[1:] != rows[:-1]
            offsets = np.flatnonzero(is_boundary)
            count = len(offsets) - 1
            graph = _ShardGraph(offsets, gt_indices, ious, np.zeros(count), np.empty_like(rows))
            output = _AssignmentOutput(
                gt_indices=np.full(count, -1, np.int32),
                is_ignored=np.zeros(count, np.int16),
                tp_increments=np.zeros(count, np.int16),
                iou_increments=np.zeros(count),
            )
            _assign_detections(graph, state, threshold, output)
            return Matches(
                detection_indices=rows[offsets[:count]],
                gt_indices=output.gt_indices,
                tp_bits=(output.gt_indices >= 0).astype(np.int16)[:, None],
                ignored_bits=output.is_ignored[:, None],
                tp_increments=output.tp_increments,
                iou_increments=output.iou_increments,
            )

        return match_shard


@jit_noalloc
def _assign_detections(
    graph: _ShardGraph, state: _AssignmentState, threshold: float, output: _AssignmentOutput
) -> None:
    offsets, gt_indices, ious = graph.pair_offsets, graph.gt_indices, graph.ious
    for detection in range(len(output.gt_indices)):
        best_iou, is_best_valid = 0.0, True
        for pair in range(offsets[detection], offsets[detection + 1]):
            if ious[pair] > best_iou:
                best_iou, is_best_valid = ious[pair], state.is_valid[gt_indices[pair]]
            if not state.is_valid[gt_indices[pair]]:
                ious[pair] = 0
        if best_iou > threshold and not is_best_valid:
            output.is_ignored[detection] = 1
        else:
            increments = _augment_matching(detection, graph, state, threshold)
            output.tp_increments[detection], output.iou_increments[detection] = increments
    for pair in range(len(gt_indices)):
        gt = gt_indices[pair]
        if state.assigned_ious[gt] > threshold:
            output.gt_indices[state.assigned_detections[gt]] = gt


@jit_inline
def _augment_matching(
    new_detection: int, graph: _ShardGraph, state: _AssignmentState, threshold: float
) -> tuple[int, float]:
    """Add one detection. Return the changes in the true positive count and in the total IoU.

    The assignment is optimal while this invariant holds: the dual variables of a pair sum to at
    least its IoU, with equality if it is assigned, and those of unassigned vertices are 0.
    """
    offsets, gt_indices, ious = graph.pair_offsets, graph.gt_indices, graph.ious
    detection_duals, gt_duals = graph.dual_variables, state.dual_variables
    distances, is_visited, assigned = state.distances, state.is_visited, state.assigned_detections
    for pair in range(offsets[new_detection], offsets[new_detection + 1]):
        reduced_iou = ious[pair] - gt_duals[gt_indices[pair]]
        detection_duals[new_detection] = max(detection_duals[new_detection], reduced_iou)
    if detection_duals[new_detection] <= 0:
        return 0, 0.0

    # Dijkstra's search. The path ends at unassigned ground truth, or at ground truth whose
    # detection becomes unassigned. With `end_gt` = -1, the new detection stays unassigned.
    end_gt, path_length = -1, detection_duals[new_detection]
    detection, current_gt, current_distance, reached_count = new_detection, -1, 0.0, 0
    while True:
        for pair in range(offsets[detection], offsets[detection + 1]):
            gt = gt_indices[pair]
            distance = current_distance + detection_duals[detection] + gt_duals[gt] - ious[pair]
            if ious[pair] > 0 and not is_visited[gt] and distance < min(distances[gt], path_length):
                if distances[gt] == np.inf:
                    graph.reached_gt[reached_count] = gt
                    reached_count += 1
                distances[gt] = distance
                state.incoming_pairs[gt], state.predecessors[gt] = pair, current_gt
        current_gt, current_distance = -1, path_length
        for i in range(reached_count):
            gt = graph.reached_gt[i]
            if not is_visited[gt] and (distances[gt], gt) < (current_distance, current_gt):
                current_gt, current_distance = gt, distances[gt]
        if current_gt < 0:
            break
        is_visited[current_gt], detection = True, assigned[current_gt]
        if detection < 0:
            end_gt, path_length = current_gt, current_distance
            break
        if current_distance + detection_duals[detection] < path_length:
            end_gt, path_length = current_gt, current_distance + detection_duals[detection]

    detection_duals[new_detection] -= path_length
    for i in range(reached_count):
        gt = graph.reached_gt[i]
        if is_visited[gt] and assigned[gt] >= 0:
            gt_duals[gt] += path_length - distances[gt]
            detection_duals[assigned[gt]] -= path_length - distances[gt]
        distances[gt], is_visited[gt] = np.inf, False

    tp_increment, iou_increment = 0, 0.0
    while end_gt >= 0:
        old_iou, new_iou = state.assigned_ious[end_gt], ious[state.incoming_pairs[end_gt]]
        tp_increment += int(new_iou > threshold) - int(old_iou > threshold)
        iou_increment += new_iou - old_iou
        predecessor = state.predecessors[end_gt]
        state.assigned_ious[end_gt] = new_iou
        assigned[end_gt] = assigned[predecessor] if predecessor >= 0 else new_detection
        end_gt = predecessor
    return tp_increment, iou_increment
