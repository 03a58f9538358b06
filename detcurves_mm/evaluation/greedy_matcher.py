"""Greedy matching in descending score order, for all IoU thresholds and slices in one pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from ..ops.iou_function import PairIoUs
from ..structures.records import GroundTruth
from ..utils.arrays import Array, BitArray, BoolArray, FloatArray, IndexArray
from ..utils.jit import jit_noalloc
from .matcher import NO_PAIRS, Matcher, Matches, MatchFunction


class _GreedyState(NamedTuple):
    gt_valid: BoolArray  # (S, G)
    gt_exclusive: BoolArray  # (S, G) ground truth that can match only one detection
    gt_priority: IndexArray  # (G,) the higher value wins at equal IoU
    gt_matched_bits: Array  # (G, S) thresholds at which it is no longer available
    thresholds: FloatArray
    curve_bit: int
    skip_matched_gt: bool


class _GreedyOutput(NamedTuple):
    """The first four fields of `Matches`."""

    detection_indices: IndexArray
    gt_indices: IndexArray
    tp_bits: Array
    ignored_bits: Array


@dataclass(frozen=True)
class GreedyMatcher(Matcher):
    """Matches each detection, in descending score order, to its highest-IoU ground truth.

    Attributes:
        iou_tie_break: Which ground truth wins at equal IoU.
        skip_matched_gt: If True, take the best unmatched ground truth, preferring valid ones
            (COCO). If False, a detection whose best ground truth is matched is a false positive.
        one_to_one: If False, any number of detections can match one ground truth.
        strict_threshold: If True, the IoU must exceed the threshold instead of reaching it.
        match_ignored_gt: If False, drop ignored ground truth before matching (YOLO).
        threshold_dtype: The dtype in which the reference compares an IoU with a threshold.
    """

    iou_tie_break: Literal['first', 'last', 'first_valid']
    skip_matched_gt: bool = False
    one_to_one: bool = True
    strict_threshold: bool = False
    match_ignored_gt: bool = True
    threshold_dtype: str = 'float64'

    def get_min_iou(self, thresholds: Sequence[float]) -> float:
        return float(self._get_inclusive_thresholds(thresholds).min())

    def bind(
        self,
        ground_truth: GroundTruth,
        gt_valid: BoolArray,
        thresholds: Sequence[float],
        curve_index: int,
    ) -> MatchFunction:
        is_ignored = ground_truth.is_ignored
        if not self.one_to_one:
            gt_exclusive = np.zeros_like(gt_valid)
        elif self.skip_matched_gt:  # ground truth outside a slice is exclusive too; a crowd is not
            gt_exclusive = gt_valid | ~is_ignored
        else:
            gt_exclusive = gt_valid
        gt_priority = np.arange(len(ground_truth), dtype=np.int32)
        if self.iou_tie_break != 'last':
            gt_priority = ~gt_priority
        if self.iou_tie_break == 'first_valid':
            gt_priority[~is_ignored] += len(ground_truth)
        bits_dtype = np.int16 if len(thresholds) < 16 else np.int64
        state = _GreedyState(
            gt_valid,
            gt_exclusive,
            gt_priority,
            np.zeros((len(ground_truth), len(gt_valid)), bits_dtype),
            self._get_inclusive_thresholds(thresholds),
            1 << curve_index,
            self.skip_matched_gt,
        )

        def match_chunk(pairs: PairIoUs) -> Matches:
            if not self.match_ignored_gt:
                is_kept = ~is_ignored[pairs.gt_indices]
                pairs = PairIoUs._make(column[is_kept] for column in pairs)
            rows = pairs.detection_indices
            capacity = np.count_nonzero(rows[1:] != rows[:-1]) + 1
            output = _GreedyOutput(
                *np.empty((2, capacity), np.int32),
                *np.empty((2, capacity, len(gt_valid)), bits_dtype),
            )
            count = _match_pairs(pairs, np.zeros(len(rows), np.int64), state, output)
            return Matches(**output._asdict()).select_rows(slice(count))

        def match_shard(chunks: Iterable[PairIoUs]) -> Matches:
            return Matches.concatenate(list(map(match_chunk, chunks)) or [match_chunk(NO_PAIRS)])

        return match_shard

    def _get_inclusive_thresholds(self, thresholds: Sequence[float]) -> FloatArray:
        if self.strict_threshold:
            return np.nextafter(thresholds, np.inf)
        # pycocotools limits a threshold to just under 1, so that a rounded IoU of 1 matches.
        return np.minimum(thresholds, 1 - 1e-10).astype(self.threshold_dtype).astype(np.float64)


@jit_noalloc
def _match_pairs(
    pairs: PairIoUs, reached_bits: BitArray, state: _GreedyState, output: _GreedyOutput
) -> int:
    """Fill `output`, and return its row count. `reached_bits` is a zeroed (P,) scratch buffer."""
    detection_indices, gt_indices, ious = pairs
    gt_valid, matched_bits, skip_matched_gt = (
        state.gt_valid,
        state.gt_matched_bits,
        state.skip_matched_gt,
    )
    # The comparisons are used as integers here, because branches on them would be mispredicted.
    for bit in range(len(state.thresholds)):
        threshold = state.thresholds[bit]
        for pair in range(len(ious)):
            reached_bits[pair] |= (ious[pair] >= threshold) << bit
    end = count = 0
    while end < len(ious):
        start = end
        while end < len(ious) and detection_indices[end] == detection_indices[start]:
            end += 1
        output.detection_indices[count], output.gt_indices[count] = detection_indices[start], -1
        any_bits = 0
        for slice_index in range(len(gt_valid)):
            tp_bits = ignored_bits = 0
            # Each round matches the best available ground truth at all its available thresholds.
            for _ in range(end - start if skip_matched_gt else 1):
                unmatched_bits, best = ~(tp_bits | ignored_bits), start
                if end - start > 1:
                    best, best_key = -1, (False, 0.0, state.gt_priority[0])
                    for pair in range(start, end):
                        gt = np.uint32(gt_indices[pair])
                        if skip_matched_gt and not (
                            reached_bits[pair] & unmatched_bits & ~matched_bits[gt, slice_index]
                        ):
                            continue
                        is_preferred = skip_matched_gt and gt_valid[slice_index, gt]
                        key = (is_preferred, ious[pair], state.gt_priority[gt])
                        if best < 0 or key > best_key:
                            best, best_key = pair, key
                    if best < 0:
                        break
                gt = np.uint32(gt_indices[best])
                new_bits = reached_bits[best] & unmatched_bits & ~matched_bits[gt, slice_index]
                new_tp_bits = new_bits if gt_valid[slice_index, gt] else 0
                tp_bits |= new_tp_bits
                ignored_bits |= new_bits ^ new_tp_bits
                matched_bits[gt, slice_index] |= (
                    new_bits if state.gt_exclusive[slice_index, gt] else 0
                )
                if slice_index == 0 and new_tp_bits & state.curve_bit:
                    output.gt_indices[count] = gt_indices[best]
            output.tp_bits[count, slice_index] = tp_bits
            output.ignored_bits[count, slice_index] = ignored_bits
            any_bits |= tp_bits | ignored_bits
        count += any_bits != 0
    return count
