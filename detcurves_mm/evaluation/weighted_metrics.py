"""Sums, curves and AP as they would be with each image repeated an integer number of times.

Repeating an image changes no match. Each class here is prepared once, and is then called with
(images, W) uint8 weights to evaluate W weightings in one pass.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..structures.records import Records
from ..utils.arrays import Array, BoolArray, FloatArray, IndexArray
from ..utils.jit import jit_kernel
from ..utils.sorting import group_by
from .average_precision import Interpolation, TableKey, find_recall_points, integrate_precision
from .curves import IGNORED, Curve, ScoreSteps
from .match_result import MatchResult
from .protocols.base import CurveSpec

_UNROLLED_REPEATS = 4  # bootstrap weights rarely exceed this


class WeightedPrefixSums:
    """The weighted sums of `values[:end]` for each of `ends`.

    Args:
        images: (N,) image index of each value.
        values: (N,) values.
        ends: (K,) ascending prefix lengths.
    """

    def __init__(self, images: IndexArray, values: Array, ends: Array) -> None:
        rows = np.flatnonzero(values)
        self._images = images[rows]
        self._values = values[rows].astype(np.float64 if values.dtype.kind == 'f' else np.int32)
        self._ends = np.searchsorted(rows, ends).astype(np.int32)

    def __call__(self, weights: Array) -> Array:
        """Return the (W, K) sums."""
        return _compute_prefix_sums(self._images, self._values, self._ends, weights)


class WeightedClassSums:
    """The weighted sums, per class, of the (N,) `values` of the (N,) `rows` of `records`."""

    def __init__(self, records: Records, rows: Array | slice, values: Array) -> None:
        order, offsets = group_by(records.label[rows], records.catalog.class_count)
        self._prefix_sums = WeightedPrefixSums(records.image[rows][order], values[order], offsets)

    def __call__(self, weights: Array) -> Array:
        """Return the (W, classes) sums."""
        return np.diff(self._prefix_sums(weights))


class WeightedCurve:
    """A weighted curve, without the points inside runs of false positives.

    Args:
        result: The matches.
        spec: One of the protocol's curves.
        order: (N,) detection indices by descending score.
        score_steps: If given, the curve has only these points. They do not depend on the weights.
    """

    def __init__(
        self,
        result: MatchResult,
        spec: CurveSpec,
        order: IndexArray,
        score_steps: ScoreSteps | None = None,
    ) -> None:
        increments = result.get_tp_increments(result.protocol.get_slice_index(spec.slice_name))
        order = order[increments[order] != IGNORED]
        images, scores = result.detections.image[order], result.detections.score[order]
        tp_values = result.iou_increments[order] if spec.sums_iou else increments[order]
        ends = 1 + np.flatnonzero(np.diff(scores, append=-np.inf))
        if score_steps:
            ends = ends[score_steps.find_points(scores[ends - 1])]
        elif len(ends):
            changes_tp = np.diff(np.cumsum(tp_values != 0)[ends - 1], prepend=0) > 0
            ends = ends[changes_tp | np.append(changes_tp[1:], True)]
        self._scores = scores[ends - 1]
        self._tp = WeightedPrefixSums(images, tp_values, ends)
        self._fp = WeightedPrefixSums(images, 1 - increments[order], ends)

    def __call__(self, weights: Array, gt_counts: Array) -> Iterator[Curve]:
        """Yield W curves, given their (W,) ground-truth counts."""
        for tp, fp, gt_count, image_count in zip(
            self._tp(weights), self._fp(weights), gt_counts, weights.sum(axis=0), strict=True
        ):
            start = len(tp) - np.count_nonzero(tp + fp)  # skip leading detections of weight 0
            yield Curve(
                self._scores[start:], tp[start:], fp[start:], int(gt_count), int(image_count)
            )


class _MatchEntries(NamedTuple):
    """One entry per match and threshold, ordered by threshold, class and descending score.

    A tie is a run of equal scores within one image and class, which repeats as a whole. That
    affects the precision only if the tie contains a false positive.
    """

    images: IndexArray
    prefix_indices: IndexArray  # into the prefix sums of false-positive candidates
    is_tp: BoolArray
    is_candidate: BoolArray
    tie_ends: IndexArray  # the end of the tie's entries if it has a false positive, else 0
    tie_preceding_fp: IndexArray
    tie_fp: IndexArray
    offsets: Array  # (thresholds, classes + 1) into the entries
    class_prefix_indices: Array  # (classes + 1,) into the prefix sums


class WeightedAP:
    """The weighted AP for one slice and one `max_dets` limit."""

    def __init__(self, result: MatchResult, key: TableKey) -> None:
        matches, detections = result.matches, result.detections
        bits = np.zeros((2, len(detections)), np.int64)
        bits[0, matches.detection_indices] = matches.tp_bits[:, key.slice_index]
        bits[1, matches.detection_indices] = matches.ignored_bits[:, key.slice_index]
        is_valid = result.detection_valid[key.slice_index]
        is_included = (is_valid | (bits[0] != 0)) & (result.class_ranks < key.max_dets)
        order = result.score_order[is_included[result.score_order]]
        rows, class_offsets = group_by(detections.label, detections.catalog.class_count, order)
        images, scores, is_candidate = (
            detections.image[rows],
            detections.score[rows],
            is_valid[rows],
        )
        matched = np.flatnonzero((bits[0] | bits[1])[rows])
        prefix_ends = np.sort(np.append(matched, class_offsets))

        starts_tie = np.ones(len(rows) + 1, np.bool_)
        starts_tie[1:-1] = (images[1:] != images[:-1]) | (scores[1:] != scores[:-1])
        starts_tie[class_offsets] = True
        tie_offsets = np.flatnonzero(starts_tie)
        ties = np.searchsorted(tie_offsets, matched, side='right') - 1
        candidate_sums = np.append(0, np.cumsum(is_candidate))
        preceding_candidates = candidate_sums[matched] - candidate_sums[tie_offsets[ties]]
        tie_candidates = candidate_sums[tie_offsets[ties + 1]] - candidate_sums[tie_offsets[ties]]

        shifts = np.arange(len(result.protocol.thresholds))[:, None]
        is_tp, is_ignored = (bits[:, None, rows[matched]] >> shifts & 1).astype(np.bool_)
        is_matched_candidate = (is_tp | is_ignored) & is_candidate[matched]
        thresholds, entries = np.nonzero(is_tp | is_matched_candidate)
        is_matched_candidate = is_matched_candidate[thresholds, entries]
        tie_starts, tie_ends = _find_run_bounds(thresholds * len(tie_offsets) + ties[entries])
        matched_sums = np.append(0, np.cumsum(is_matched_candidate))
        preceding_fp = preceding_candidates[entries] - (
            matched_sums[:-1] - matched_sums[tie_starts]
        )
        tie_fp = tie_candidates[entries] - (matched_sums[tie_ends] - matched_sums[tie_starts])
        self._entries = _MatchEntries(
            images=images[matched][entries],
            prefix_indices=np.searchsorted(prefix_ends, matched).astype(np.int32)[entries],
            is_tp=is_tp[thresholds, entries],
            is_candidate=is_matched_candidate,
            tie_ends=np.where(tie_fp > 0, tie_ends, 0).astype(np.int32),
            tie_preceding_fp=preceding_fp.astype(np.int32),
            tie_fp=tie_fp.astype(np.int32),
            offsets=np.searchsorted(
                thresholds * len(rows) + matched[entries], shifts * len(rows) + class_offsets
            ),
            class_prefix_indices=np.searchsorted(prefix_ends, class_offsets),
        )
        self._candidate_sums = WeightedPrefixSums(images, is_candidate, prefix_ends)

    def __call__(
        self, weights: Array, gt_counts: Array, interpolation: Interpolation
    ) -> FloatArray:
        """Return the (W, classes, thresholds) AP; NaN where the (W, classes) `gt_counts` are 0."""
        table = np.full((*gt_counts.shape, len(self._entries.offsets)), np.nan)
        _fill_weighted_ap_table(
            self._entries,
            np.ascontiguousarray(weights.T),
            self._candidate_sums(weights),
            gt_counts.astype(np.int64),
            interpolation,
            np.empty(gt_counts.max(initial=0) + _UNROLLED_REPEATS),
            table,
        )
        return table


def _find_run_bounds(keys: Array) -> tuple[Array, Array]:
    """Return the (N,) start and end of the run of equal values around each of the sorted `keys`."""
    offsets = np.flatnonzero(np.diff(keys, prepend=-1, append=-1))
    lengths = np.diff(offsets)
    return offsets[:-1].repeat(lengths), offsets[1:].repeat(lengths)


@jit_kernel
def _compute_prefix_sums(
    images: IndexArray, values: Array, ends: IndexArray, weights: Array
) -> Array:
    weighting_count = weights.shape[1]
    sums = np.empty((weighting_count, len(ends)), values.dtype)
    totals = np.zeros(weighting_count, values.dtype)
    start = 0
    for prefix, end in enumerate(ends):
        for row in range(start, end):
            value, image_weights = values[row], weights[images[row]]
            for weighting in range(weighting_count):
                totals[weighting] += value * image_weights[weighting]
        for weighting in range(weighting_count):
            sums[weighting, prefix] = totals[weighting]
        start = end
    return sums


@jit_kernel
def _fill_weighted_ap_table(
    entries: _MatchEntries,
    weights: Array,
    candidate_sums: IndexArray,
    gt_counts: Array,
    interpolation: Interpolation,
    precision: FloatArray,
    table: FloatArray,
) -> None:
    """Fill `table`, for (W, images) `weights`. `precision` is a scratch buffer."""
    tp_indices = np.empty(len(interpolation.recall_points), np.int64)
    for label in range(table.shape[1]):
        for weighting in range(len(table)):
            gt_count = gt_counts[weighting, label]
            if gt_count == 0:
                continue
            image_weights, sums = weights[weighting], candidate_sums[weighting]
            find_recall_points(gt_count, interpolation, tp_indices)
            for threshold in range(len(entries.offsets)):
                tp, fp = _fill_precision(entries, threshold, label, image_weights, sums, precision)
                table[weighting, label, threshold] = integrate_precision(
                    precision[:tp], tp / max(tp + fp, 1), gt_count, interpolation, tp_indices
                )


@jit_kernel
def _fill_precision(
    entries: _MatchEntries,
    threshold: int,
    label: int,
    image_weights: Array,
    candidate_sums: IndexArray,
    precision: FloatArray,
) -> tuple[int, int]:
    """Write the precision at each true positive. Return the final TP and FP counts."""
    entry, end = entries.offsets[threshold, label], entries.offsets[threshold, label + 1]
    # The candidates that are matched, or that belong to earlier classes.
    excluded_count = np.int64(candidate_sums[entries.class_prefix_indices[label]])
    tp = 0
    while entry < end:
        index = np.uint32(entry)
        repeat_count = np.int64(image_weights[np.uint32(entries.images[index])])
        fp = candidate_sums[np.uint32(entries.prefix_indices[index])] - excluded_count
        if entries.tie_ends[index] == 0 and repeat_count <= _UNROLLED_REPEATS:
            # The monotone envelope gives all repeats the precision of the last. Writing a fixed
            # number of values, and multiplying by the flags, avoids mispredicted branches.
            next_tp = tp + repeat_count * entries.is_tp[index]
            value = next_tp / (next_tp + fp)
            for repeat in range(_UNROLLED_REPEATS):
                precision[np.uint32(tp + repeat)] = value
            excluded_count += repeat_count * entries.is_candidate[index]
            tp, entry = next_tp, entry + 1
            continue
        tie_end = max(entries.tie_ends[index], entry + 1)
        fp -= repeat_count * entries.tie_preceding_fp[index]
        for _ in range(repeat_count):
            for member in range(entry, tie_end):
                if entries.is_candidate[member]:
                    excluded_count += 1
                if entries.is_tp[member]:
                    tp += 1
                    precision[tp - 1] = tp / (tp + fp + entries.tie_preceding_fp[member])
            fp += entries.tie_fp[index]
        entry = tie_end
    return tp, candidate_sums[entries.class_prefix_indices[label + 1]] - excluded_count
