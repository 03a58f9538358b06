"""`MatchResult`: the outcome of every detection and ground-truth object, under any protocol."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..structures.records import Detections, GroundTruth
from ..utils.arrays import Array, BoolArray, FloatArray, IndexArray
from ..utils.errors import Finding
from ..utils.sorting import take
from .curves import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE, Curve
from .matcher import Matches
from .protocols.base import CurveSpec, MetricSpec, Protocol


@dataclass(frozen=True, eq=False, repr=False)
class MatchResult:
    """The matches of D detections with G ground-truth objects, in S slices.

    Unless stated otherwise, the properties describe the main curve: the first slice, at
    `protocol.curve_iou`, after the `protocol.max_dets` limit.

    Attributes:
        protocol: The protocol that was applied.
        ground_truth: The preprocessed ground truth.
        detections: The preprocessed detections.
        matches: The matched detections, at all thresholds and in all slices.
        score_order: (D,) detection indices by descending score, then by image, then by row.
        class_ranks: (D,) rank of each detection by score, within its image and class.
        gt_valid: (S, G) ground truth that is a miss unless it is matched.
        detection_valid: (S, D) detections that are false positives unless they are matched.
        gt_counts: (S, classes) number of valid ground-truth objects.
    """

    protocol: Protocol
    ground_truth: GroundTruth
    detections: Detections
    matches: Matches
    score_order: IndexArray
    class_ranks: IndexArray
    gt_valid: BoolArray
    detection_valid: BoolArray
    gt_counts: Array

    @cached_property
    def status(self) -> Array:
        """(D,) `TRUE_POSITIVE`, `FALSE_POSITIVE` or `IGNORED`, with all detections included."""
        return self._compute_status(0)

    @property
    def is_true_positive(self) -> BoolArray:
        return self.status == TRUE_POSITIVE

    @property
    def is_false_positive(self) -> BoolArray:
        return self.status == FALSE_POSITIVE

    @cached_property
    def gt_matched(self) -> BoolArray:
        """(G,) valid ground truth that a true positive matched."""
        gt_indices = self.matches.gt_indices
        is_counted = (gt_indices >= 0) & self._is_within_limit(self.protocol.max_dets)
        matched = np.zeros(len(self.ground_truth), np.bool_)
        matched[gt_indices[is_counted]] = True
        return matched

    @property
    def tp_increments(self) -> Array:
        """(D,) true positives that each detection adds when it is included, or `IGNORED`.

        It differs from `status` only if adding a detection can change other detections' matches.
        """
        return self.get_tp_increments(0)

    @cached_property
    def iou_increments(self) -> FloatArray:
        """(D,) amount that each detection adds to the sum of the matched IoUs."""
        assert self.matches.iou_increments is not None, 'the matcher does not sum IoUs'
        increments = np.zeros(len(self.detections))
        increments[self.matches.detection_indices] = self.matches.iou_increments
        return increments

    def get_tp_increments(self, slice_index: int) -> Array:
        """Return the (D,) `tp_increments` in the slice at `slice_index`."""
        return self._tp_increments[slice_index]

    def build_curve(self, spec: CurveSpec, order: IndexArray, gt_count: int) -> Curve:
        """Build a curve over a subset of the detections.

        Args:
            spec: One of the protocol's curves.
            order: (N,) detection indices by descending score.
            gt_count: The number of valid ground-truth objects in the subset.
        """
        increments = self.get_tp_increments(self.protocol.get_slice_index(spec.slice_name))
        image_count = self.detections.catalog.image_count
        curve = Curve.from_increments(
            order, self.detections.score, increments, gt_count, image_count
        )
        if not spec.sums_iou:
            return curve
        iou_sums = np.cumsum(self.iou_increments[order[increments[order] != IGNORED]])
        return replace(curve, tp=iou_sums[curve.tp + curve.fp - 1])

    def count_tp_thresholds(self, spec: MetricSpec) -> Array:
        """Count the thresholds of `spec` at which each of the (M,) matches is a true positive."""
        bits = self.matches.tp_bits[:, self.protocol.get_slice_index(spec.slice_name)]
        bits = np.where(self._is_within_limit(spec.max_dets), bits, 0)
        thresholds = np.array(self.protocol.get_threshold_range(spec.iou_thr), np.int64)
        return (bits[:, None] >> thresholds & 1).sum(axis=1)

    def get_tp_fractions(self, spec: MetricSpec) -> FloatArray:
        """Return the (D,) fraction of the thresholds of `spec` that give a true positive."""
        fractions = self.tp_increments.clip(0, 1).astype(np.float64)
        if self.matches.tp_increments is None:
            threshold_count = max(len(self.protocol.get_threshold_range(spec.iou_thr)), 1)
            fractions[self.matches.detection_indices] = (
                self.count_tp_thresholds(spec) / threshold_count
            )
        return fractions

    def check_detection_limit(self) -> tuple[Finding, ...]:
        """Return a finding if the primary metric's `max_dets` excluded a true positive."""
        max_dets = self.protocol.primary_spec.max_dets
        is_excluded = (self.matches.gt_indices >= 0) & ~self._is_within_limit(max_dets)
        rows = self.matches.detection_indices[is_excluded]
        if not len(rows):
            return ()
        images = np.flatnonzero(np.bincount(take(self.detections.image, rows)))
        message = (
            f'The limit of {max_dets} detections per image and class excluded {len(rows):,} true '
            f'positives in {len(images):,} of the images (the first is '
            f'{self.detections.catalog.image_ids[images[0]]!r}). Set `max_dets` to '
            f'{take(self.class_ranks, rows).max() + 1} or more to include them.'
        )
        return (Finding('detection_cap', message),)

    @cached_property
    def _tp_increments(self) -> dict[int, Array]:
        """The increments by slice index, for the slices that have a curve."""
        protocol, matches = self.protocol, self.matches
        indices = {protocol.get_slice_index(spec.slice_name) for spec in protocol.curves.values()}
        increments = {i: self._compute_status(i) if i else self.status for i in indices}
        if matches.tp_increments is not None:
            increments[0] = self.status.copy()
            is_valid = self.status[matches.detection_indices] != IGNORED
            increments[0][matches.detection_indices[is_valid]] = matches.tp_increments[is_valid]
        return increments

    @cached_property
    def _matched_ranks(self) -> IndexArray:
        return take(self.class_ranks, self.matches.detection_indices)

    def _is_within_limit(self, max_dets: int) -> BoolArray:
        return self._matched_ranks < max_dets

    def _compute_status(self, slice_index: int) -> Array:
        matches, max_dets = self.matches, self.protocol.max_dets
        curve_bit = 1 << self.protocol.curve_index
        status = np.full(len(self.detections), FALSE_POSITIVE, np.int16)
        status[~self.detection_valid[slice_index] | (self.class_ranks >= max_dets)] = IGNORED
        is_ignored = matches.ignored_bits[:, slice_index] & curve_bit != 0
        status[matches.detection_indices[is_ignored]] = IGNORED
        is_tp = (matches.tp_bits[:, slice_index] & curve_bit != 0) & self._is_within_limit(max_dets)
        status[matches.detection_indices[is_tp]] = TRUE_POSITIVE
        return status
