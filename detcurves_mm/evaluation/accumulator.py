"""The statistics that reducers share: counts, AP and recall tables, and curves."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from ..structures.records import Records
from ..utils.arrays import Array, BoolArray, FloatArray, IndexArray
from ..utils.sorting import group_by
from .average_precision import Interpolation, SortedMatches, TableKey
from .curves import Curve, ScoreSteps
from .match_result import MatchResult
from .protocols.base import MetricSpec
from .weighted_metrics import WeightedAP, WeightedClassSums, WeightedCurve

Value = TypeVar('Value')


@dataclass(frozen=True, eq=False)
class ImageWeights:
    """W weightings of one accumulator's images.

    Attributes:
        values: (images, W) uint8 number of times that each image counts, including 0.
        cache: The statistics that were computed for these weights.
    """

    values: Array
    cache: dict[Hashable, Any] = field(default_factory=dict)


class Accumulator:
    """Computes each statistic of a `MatchResult` once, with or without image weights.

    Every result has a leading axis of W weightings. Without weights, W is 1.
    """

    def __init__(self, match_result: MatchResult) -> None:
        self.match_result, self.protocol = match_result, match_result.protocol
        self._cache: dict[Hashable, Any] = {}
        self._curves: dict[Hashable, list[Curve]] = {}

    def memoize(
        self, key: Hashable, compute: Callable[[], Value], weights: ImageWeights | None = None
    ) -> Value:
        """Return `compute()`, cached under `key` in `weights`, or in the accumulator."""
        cache = self._cache if weights is None else weights.cache
        if key not in cache:
            cache[key] = compute()
        return cache[key]

    def release_cache(self) -> None:
        """Free the cached statistics, except for the unweighted curves."""
        self._cache = {}

    def count_rows(self, records: Records, mask: BoolArray, weights: ImageWeights | None) -> Array:
        """Return the (W,) number of rows of `records` in the (N,) `mask`."""
        if weights is None:
            return np.array([np.count_nonzero(mask)])
        return np.bincount(records.image[mask], minlength=len(weights.values)) @ weights.values

    def get_gt_counts(self, slice_index: int, weights: ImageWeights | None) -> Array:
        """Return the (W, classes) number of valid ground-truth objects in a slice."""
        result, key = self.match_result, ('gt_counts', slice_index)
        if weights is None:
            return result.gt_counts[slice_index][None]
        sums = self.memoize(
            key,
            lambda: WeightedClassSums(
                result.ground_truth, slice(None), result.gt_valid[slice_index]
            ),
        )
        return self.memoize(key, lambda: sums(weights.values), weights)

    def get_ap(
        self, spec: MetricSpec, interpolation: Interpolation, weights: ImageWeights | None
    ) -> FloatArray:
        """Return the (W, classes) AP over the thresholds of `spec`; NaN without ground truth."""
        key = self._get_table_key(spec)

        def compute_table() -> FloatArray:
            if weights is None:
                return self._get_sorted_matches().compute_ap_table(key, interpolation)[None]
            weighted_ap = self.memoize(('ap', key), lambda: WeightedAP(self.match_result, key))
            gt_counts = self.get_gt_counts(key.slice_index, weights)
            return weighted_ap(weights.values, gt_counts, interpolation)

        table = self.memoize((spec.reducer, key), compute_table, weights)
        return self._average_thresholds(table, spec)

    def get_recall(self, spec: MetricSpec, weights: ImageWeights | None) -> FloatArray:
        """Return the (W, classes) recall at the thresholds of `spec`; NaN without ground truth."""
        result, key = self.match_result, self._get_table_key(spec)
        if weights is None:
            table = self._get_sorted_matches().compute_recall_table(key)
            return self._average_thresholds(table[None], spec)
        tp_sums = self.memoize(
            ('recall', key, spec.iou_thr),
            lambda: WeightedClassSums(
                result.detections,
                result.matches.detection_indices,
                result.count_tp_thresholds(spec),
            ),
        )
        threshold_count = len(self.protocol.get_threshold_range(spec.iou_thr))
        totals = self.get_gt_counts(key.slice_index, weights) * threshold_count
        return tp_sums(weights.values) / np.where(totals > 0, totals, np.nan)

    def get_pooled_curves(self, name: str, weights: ImageWeights | None = None) -> list[Curve]:
        """Return the W curves called `name`, with all classes pooled."""
        result, spec = self.match_result, self.protocol.curves[name]
        slice_index = self.protocol.get_slice_index(spec.slice_name)
        key = ('pooled', slice_index, spec.sums_iou)
        gt_counts = self.get_gt_counts(slice_index, weights).sum(axis=1)
        if weights is not None:
            curve = self.memoize(key, lambda: WeightedCurve(result, spec, result.score_order))
            return self.memoize(key, lambda: list(curve(weights.values, gt_counts)), weights)
        if key not in self._curves:
            self._curves[key] = [result.build_curve(spec, result.score_order, int(gt_counts[0]))]
        return self._curves[key]

    def iterate_class_curves(
        self, name: str, weights: ImageWeights | None = None, score_steps: ScoreSteps | None = None
    ) -> Iterator[Iterable[Curve]]:
        """Yield the W curves called `name` for each class, sampled at `score_steps` if given."""
        result, spec = self.match_result, self.protocol.curves[name]
        slice_index = self.protocol.get_slice_index(spec.slice_name)
        key = ('per_class', slice_index, spec.sums_iou)
        gt_counts = self.get_gt_counts(slice_index, weights)
        if weights is not None:
            weighted_curves = self.memoize(
                (key, score_steps),
                lambda: [WeightedCurve(result, spec, o, score_steps) for o in self._class_orders],
            )
            for weighted_curve, counts in zip(weighted_curves, gt_counts.T, strict=True):
                yield weighted_curve(weights.values, counts)
            return
        if gt_counts.shape[1] == 1:
            self._curves[key] = self.get_pooled_curves(name)
        elif key not in self._curves:
            self._curves[key] = [
                result.build_curve(spec, order, gt_count)
                for order, gt_count in zip(self._class_orders, gt_counts[0].tolist(), strict=True)
            ]
        for curve in self._curves[key]:
            yield [
                curve.select_points(score_steps.find_points(curve.score)) if score_steps else curve
            ]

    @cached_property
    def _class_orders(self) -> list[IndexArray]:
        """Each class's detection indices, by descending score."""
        detections = self.match_result.detections
        rows, offsets = group_by(
            detections.label, detections.catalog.class_count, self.match_result.score_order
        )
        return [rows[start:end] for start, end in pairwise(offsets)]

    def _get_table_key(self, spec: MetricSpec) -> TableKey:
        return TableKey(self.protocol.get_slice_index(spec.slice_name), spec.max_dets)

    def _get_sorted_matches(self) -> SortedMatches:
        def sort_matches() -> SortedMatches:
            specs = (*self.protocol.metrics, self.protocol.curve_ap_spec)
            keys = {self._get_table_key(spec) for spec in specs if spec.reducer.uses_ap_table}
            return SortedMatches(self.match_result, sorted(keys))

        return self.memoize(SortedMatches, sort_matches)

    def _average_thresholds(self, table: FloatArray, spec: MetricSpec) -> FloatArray:
        """Reduce (W, classes, thresholds) to (W, classes); NaN for an unused `spec.iou_thr`."""
        thresholds = self.protocol.get_threshold_range(spec.iou_thr)
        if not thresholds:
            return np.full(table.shape[:2], np.nan)
        return table[..., thresholds.start : thresholds.stop].mean(axis=2)
