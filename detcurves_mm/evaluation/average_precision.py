"""Average precision and recall for every class and IoU threshold, from the sparse matches.

Precision is evaluated only at true positives, since it decreases between them. A false-positive
candidate is a detection that is a false positive unless it is matched. Counting the candidates once
per (slice, `max_dets`) table leaves only the matches to visit for each IoU threshold.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..utils.arrays import Array, BitArray, FloatArray, IndexArray
from ..utils.jit import count_trailing_zeros, jit_noalloc
from ..utils.progress import iterate_chunks_with_progress
from ..utils.sorting import take
from .match_result import MatchResult

# A detection's code has its label above 8 flag bits: one for each table of a pass, and this one.
_MATCHED_FLAG = 0x80
_TABLES_PER_PASS = 7


class TableKey(NamedTuple):
    slice_index: int
    max_dets: int


class Interpolation(NamedTuple):
    """How AP integrates the monotone precision."""

    recall_points: FloatArray  # (R,) ascending sample points; empty for the exact area
    uses_trapezoid: bool  # if True, join the samples by lines down to (1, 0); else average them


class _CandidateCounts(NamedTuple):
    preceding: IndexArray  # (..., M) candidates of the class that rank above each sorted match
    totals: IndexArray  # (..., classes)


class _APInput(NamedTuple):
    class_offsets: IndexArray  # (classes + 1,) into the sorted matches
    tp_bits: BitArray  # (M,)
    matched_candidate_bits: BitArray  # (M,) thresholds at which a candidate is matched
    candidates: _CandidateCounts
    gt_counts: Array  # (classes,)


class SortedMatches:
    """The matches by class and descending score, with the candidate counts of `table_keys`."""

    def __init__(self, result: MatchResult, table_keys: Sequence[TableKey]) -> None:
        self._result = result
        rows, class_count = result.matches.detection_indices, result.gt_counts.shape[1]
        self._class_offsets = np.zeros(class_count + 1, np.int32)
        class_sizes = np.bincount(take(result.detections.label, rows), minlength=class_count)
        self._class_offsets[1:] = class_sizes.cumsum()
        self._sorted_rows = np.empty(len(rows), np.int32)
        self._candidates: dict[TableKey, _CandidateCounts] = {}
        for start in range(0, max(len(table_keys), 1), _TABLES_PER_PASS):
            self._count_fp_candidates(table_keys[start : start + _TABLES_PER_PASS])
        match_indices = np.empty(len(result.detections), np.int32)
        match_indices[rows] = np.arange(len(rows), dtype=np.int32)
        order = take(match_indices, self._sorted_rows)
        self._tp_bits = result.matches.tp_bits.take(order, axis=0)
        self._ignored_bits = result.matches.ignored_bits.take(order, axis=0)
        self._ranks = take(result.class_ranks, self._sorted_rows)

    def compute_ap_table(self, key: TableKey, interpolation: Interpolation) -> FloatArray:
        """Return the (classes, thresholds) AP for one of `table_keys`; NaN without ground truth."""
        gt_counts = self._result.gt_counts[key.slice_index]
        threshold_count = len(self._result.protocol.thresholds)
        is_candidate = self._result.detection_valid[key.slice_index][self._sorted_rows]
        is_candidate &= self._ranks < key.max_dets
        tp_bits = self._get_tp_bits(key)
        matched_bits = tp_bits | self._ignored_bits[:, key.slice_index]
        matched_bits *= is_candidate  # faster than np.where
        table = np.full((len(gt_counts), threshold_count), np.nan)
        _fill_ap_table(
            _APInput(self._class_offsets, tp_bits, matched_bits, self._candidates[key], gt_counts),
            interpolation,
            np.empty((threshold_count, int(gt_counts.max(initial=0)))),
            np.empty((2, threshold_count), np.int64),
            np.empty(len(interpolation.recall_points), np.int64),
            table,
        )
        return table

    def compute_recall_table(self, key: TableKey) -> FloatArray:
        """Return the (classes, thresholds) recall; NaN for a class without ground truth."""
        gt_counts = self._result.gt_counts[key.slice_index]
        tp_counts = np.empty((len(gt_counts), len(self._result.protocol.thresholds)), np.int64)
        _count_bits(self._get_tp_bits(key), self._class_offsets, tp_counts)
        return tp_counts / np.where(gt_counts > 0, gt_counts, np.nan)[:, None]

    def _get_tp_bits(self, key: TableKey) -> BitArray:
        bits = self._tp_bits[:, key.slice_index].astype(np.int64)
        bits *= self._ranks < key.max_dets  # faster than np.where
        return bits

    def _count_fp_candidates(self, keys: Sequence[TableKey]) -> None:
        """Fill `_sorted_rows`, and `_candidates` for `keys`, in one pass in score order."""
        result, class_count = self._result, len(self._class_offsets) - 1
        # One small code per detection, because reading in score order misses the CPU cache.
        flags = np.zeros(len(result.detections), np.uint8)
        for bit, key in enumerate(keys):
            is_candidate = result.class_ranks < key.max_dets
            is_candidate &= result.detection_valid[key.slice_index]
            flags |= is_candidate.view(np.uint8) * np.uint8(1 << bit)
        flags[result.matches.detection_indices] |= _MATCHED_FLAG
        codes: Array = result.detections.label.astype(np.int16 if class_count <= 128 else np.int32)
        codes <<= 8
        codes |= flags
        counts = _CandidateCounts(
            np.empty((len(keys), len(self._sorted_rows)), np.int32),
            np.zeros((len(keys), class_count), np.int32),
        )
        cursors = self._class_offsets.copy()
        for chunk in iterate_chunks_with_progress('accumulating', len(codes)):
            rows = result.score_order[chunk]
            chunk_codes = take(codes, rows).astype(np.int32)
            _accumulate_fp_counts(rows, chunk_codes, cursors, self._sorted_rows, counts)
        for key, preceding, totals in zip(keys, *counts, strict=True):
            self._candidates[key] = _CandidateCounts(preceding, totals)


@jit_noalloc
def find_recall_points(gt_count: int, interpolation: Interpolation, tp_indices: Array) -> None:
    """Fill the (R,) `tp_indices` with the first true positive that reaches each recall point.

    Under the trapezoid rule it must exceed the point, as val.py interpolates over all detections.
    """
    recall_points, is_strict = interpolation
    for i in range(len(recall_points)):
        point = recall_points[i]
        index = int(point * gt_count) - 1 if point * gt_count >= 1 else 0
        while (index + 1) / gt_count < point or (is_strict and (index + 1) / gt_count == point):
            index += 1
        tp_indices[i] = index


@jit_noalloc
def integrate_precision(
    precision: FloatArray,
    final_precision: float,
    gt_count: int,
    interpolation: Interpolation,
    tp_indices: Array,
) -> float:
    """Integrate one PR curve.

    Args:
        precision: (true positives,) precision at each. It is made monotone in place.
        final_precision: The precision with all detections, where the last trapezoid starts.
        gt_count: The number of valid ground-truth objects, above 0.
        interpolation: The integration rule.
        tp_indices: (R,) result of `find_recall_points`.

    Returns:
        The average precision.
    """
    recall_points, uses_trapezoid = interpolation
    tp_count = len(precision)
    envelope = area = 0.0
    for i in range(tp_count - 1, -1, -1):
        envelope = precision[i] = precision[i] if precision[i] > envelope else envelope
        area += envelope
    if len(recall_points) == 0:
        return area / gt_count
    total = previous_height = 0.0
    for i in range(len(tp_indices)):
        point = recall_points[i]
        if tp_indices[i] < tp_count:
            height = precision[np.uint32(tp_indices[i])]
        elif uses_trapezoid:
            height = final_precision * (1 - point) / (1 - tp_count / gt_count) if point < 1 else 0.0
        else:
            break
        if not uses_trapezoid:
            total += height
        elif i:
            total += (point - recall_points[i - 1]) * (height + previous_height) / 2
        previous_height = height
    return total if uses_trapezoid else total / len(recall_points)


@jit_noalloc
def _accumulate_fp_counts(
    rows: IndexArray,
    codes: IndexArray,
    cursors: IndexArray,
    sorted_rows: IndexArray,
    counts: _CandidateCounts,
) -> None:
    preceding, totals = counts
    for i in range(len(rows)):
        label, flags = np.uint32(codes[i] >> 8), codes[i] & 0xFF
        if flags >= _MATCHED_FLAG:
            match = np.uint32(cursors[label])
            sorted_rows[match], cursors[label] = rows[i], match + 1
            for table in range(len(totals)):
                preceding[table, match] = totals[table, label]
        for table in range(len(totals)):
            totals[table, label] += flags >> table & 1


@jit_noalloc
def _fill_ap_table(
    inputs: _APInput,
    interpolation: Interpolation,
    precision: FloatArray,
    counters: Array,
    tp_indices: Array,
    table: FloatArray,
) -> None:
    """Fill `table`. The three arguments before it are scratch buffers."""
    offsets, tp_bits, matched_bits = (
        inputs.class_offsets,
        inputs.tp_bits,
        inputs.matched_candidate_bits,
    )
    tp_counts, matched_counts = counters[0], counters[1]
    for label in range(len(inputs.gt_counts)):
        gt_count = inputs.gt_counts[label]
        if gt_count == 0:
            continue
        for threshold in range(len(tp_counts)):
            tp_counts[threshold] = matched_counts[threshold] = 0
        for match in range(np.uint32(offsets[label]), np.uint32(offsets[label + 1])):
            bits = tp_bits[match] | matched_bits[match]
            while bits:
                bit, bits = np.uint8(count_trailing_zeros(bits)), bits & (bits - 1)
                if tp_bits[match] >> bit & 1:
                    tp = tp_counts[bit] + 1
                    fp = inputs.candidates.preceding[match] - matched_counts[bit]
                    precision[bit, np.uint32(tp - 1)], tp_counts[bit] = tp / (tp + fp), tp
                matched_counts[bit] += matched_bits[match] >> bit & 1
        find_recall_points(gt_count, interpolation, tp_indices)
        for threshold in range(len(tp_counts)):
            tp = tp_counts[threshold]
            fp = inputs.candidates.totals[label] - matched_counts[threshold]
            final_precision = tp / (tp + fp) if tp else 0.0
            table[label, threshold] = integrate_precision(
                precision[threshold, :tp], final_precision, gt_count, interpolation, tp_indices
            )


@jit_noalloc
def _count_bits(bits: BitArray, class_offsets: IndexArray, counts: Array) -> None:
    for label in range(len(counts)):
        for bit in range(counts.shape[1]):
            count = 0
            for match in range(
                np.uint32(class_offsets[label]), np.uint32(class_offsets[label + 1])
            ):
                count += bits[match] >> bit & 1
            counts[label, bit] = count
