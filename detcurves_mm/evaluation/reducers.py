"""Reducers, which compute a metric from the matches, with optional image weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from ..utils.arrays import Array, FloatArray, IndexArray
from .accumulator import Accumulator, ImageWeights
from .average_precision import Interpolation, find_recall_points, integrate_precision
from .curves import IGNORED, Curve, ScoreSteps
from .match_result import MatchResult
from .protocols.base import MetricSpec, Protocol


class Reducer(ABC):
    """Computes one metric. Subclasses are frozen dataclasses.

    Attributes:
        uses_curves: If False, it reads only the AP and recall tables, and can run concurrently with
            the reducers that build curves.
        uses_ap_table: Whether it calls `Accumulator.get_ap`.
    """

    uses_curves: ClassVar[bool] = True
    uses_ap_table: ClassVar[bool] = False

    @abstractmethod
    def compute(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> Array:
        """Compute the metric.

        Args:
            spec: The metric's specification.
            accumulator: The statistics of the matches.
            weights: W weightings of the images. By default W is 1, and each image counts once.

        Returns:
            (W,) values.
        """

    def compute_per_class(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> FloatArray | None:
        """Return the (W, classes) values, NaN where undefined; None if there is only a total."""
        return None


class ClassMeanReducer(Reducer):
    """A metric that is the mean of its defined per-class values."""

    @abstractmethod
    def compute_per_class(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> FloatArray: ...

    def compute(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> Array:
        values = self.get_class_values(spec, accumulator, weights)
        is_included = ~np.isnan(values)
        if spec.class_slice:
            is_included &= spec.class_slice.get_mask(accumulator.match_result.ground_truth.catalog)
        rows = [row[mask] for row, mask in zip(values, is_included, strict=True)]
        empty_value = accumulator.protocol.empty_value
        return np.array([row.sum() / len(row) if len(row) else empty_value for row in rows])

    def get_class_values(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> FloatArray:
        """Return the cached result of `compute_per_class`."""
        return accumulator.memoize(
            spec.key, lambda: self.compute_per_class(spec, accumulator, weights), weights
        )


class APReducer(ClassMeanReducer):
    """An AP definition, which the diagnosis also applies to hypothetical matches."""

    @abstractmethod
    def compute_from_increments(
        self, result: MatchResult, order: IndexArray, tp_increments: Array, gt_count: int
    ) -> float:
        """Compute one class's AP at the curves' IoU threshold.

        Args:
            result: The source of the scores and the image count.
            order: (N,) indices of the class's detections, by descending score.
            tp_increments: (D,) values to use instead of `result.tp_increments`.
            gt_count: The number of valid ground-truth objects, above 0.
        """


@dataclass(frozen=True)
class AveragePrecision(APReducer):
    """AP with one PR point per detection, averaged over IoU thresholds and classes.

    Attributes:
        recall_points: The recalls at which precision is sampled. Empty selects the exact area.
        uses_trapezoid: If True, integrate the samples by the trapezoid rule, down to (1, 0).
        absent_class_ap: The AP of a class without ground truth. None excludes it from the mean.
    """

    recall_points: tuple[float, ...] = ()
    uses_trapezoid: bool = False
    absent_class_ap: float | None = None
    uses_curves = False
    uses_ap_table = True

    def compute_per_class(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> FloatArray:
        ap = accumulator.get_ap(spec, self._interpolation, weights)
        return ap if self.absent_class_ap is None else np.nan_to_num(ap, nan=self.absent_class_ap)

    def compute_from_increments(
        self, result: MatchResult, order: IndexArray, tp_increments: Array, gt_count: int
    ) -> float:
        increments = tp_increments[order]
        increments = increments[increments != IGNORED]
        tp_ranks = np.flatnonzero(increments) + 1
        precision = np.arange(1, len(tp_ranks) + 1) / tp_ranks
        final_precision = len(tp_ranks) / max(len(increments), 1)
        tp_indices = np.empty(len(self.recall_points), np.int64)
        find_recall_points(gt_count, self._interpolation, tp_indices)
        return integrate_precision(
            precision, final_precision, gt_count, self._interpolation, tp_indices
        )

    @cached_property
    def _interpolation(self) -> Interpolation:
        return Interpolation(np.array(self.recall_points, np.float64), self.uses_trapezoid)


@dataclass(frozen=True)
class AverageRecall(ClassMeanReducer):
    """The recall with all detections, averaged over IoU thresholds and classes."""

    uses_curves = False

    def compute_per_class(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> FloatArray:
        return accumulator.get_recall(spec, weights)


@dataclass(frozen=True)
class CurveAveragePrecision(APReducer):
    """AP with one PR point per distinct score, averaged over classes.

    Attributes:
        score_step_count: If above 0, use this many evenly spaced score thresholds instead.
    """

    score_step_count: int = 0

    def compute_per_class(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> FloatArray:
        def compute_values() -> FloatArray:
            steps = self._get_score_steps(accumulator.match_result)
            values = [
                [
                    curve.compute_average_precision() if curve.gt_count else np.nan
                    for curve in curves
                ]
                for curves in accumulator.iterate_class_curves(spec.curve_name, weights, steps)
            ]
            return _stack_class_values(values, weights)

        return accumulator.memoize((self, spec.curve_name), compute_values, weights)

    def compute_from_increments(
        self, result: MatchResult, order: IndexArray, tp_increments: Array, gt_count: int
    ) -> float:
        detections = result.detections
        curve = Curve.from_increments(
            order, detections.score, tp_increments, gt_count, detections.catalog.image_count
        )
        if steps := self._get_score_steps(result):
            curve = curve.select_points(steps.find_points(curve.score))
        return curve.compute_average_precision()

    def _get_score_steps(self, result: MatchResult) -> ScoreSteps | None:
        if not self.score_step_count:
            return None
        # The range starts from (1, 0) in the WIDER FACE tools.
        extremes = result.detections.score[
            result.score_order[:: max(len(result.detections) - 1, 1)]
        ]
        return ScoreSteps(self.score_step_count, extremes.min(initial=1), extremes.max(initial=0))


class CurveReducer(Reducer):
    """A metric that is read from the pooled curve, and per class from each class's curve.

    Attributes:
        requires_ground_truth: If True, it is undefined for a class without ground truth.
    """

    requires_ground_truth: ClassVar[bool] = False

    @abstractmethod
    def read_curve(self, curve: Curve, protocol: Protocol) -> float:
        """Return the metric's value for `curve`."""

    def compute(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> Array:
        curves = accumulator.get_pooled_curves(spec.curve_name, weights)
        return np.array([self.read_curve(curve, accumulator.protocol) for curve in curves])

    def compute_per_class(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> FloatArray:
        def read_class_curve(curve: Curve) -> float:
            if self.requires_ground_truth and not curve.gt_count:
                return math.nan
            return self.read_curve(curve, accumulator.protocol)

        class_curves = accumulator.iterate_class_curves(spec.curve_name, weights)
        values = [list(map(read_class_curve, curves)) for curves in class_curves]
        return _stack_class_values(values, weights)


@dataclass(frozen=True)
class RocAuc(CurveReducer):
    """The normalized area under the ROC curve, up to the protocol's `max_fppi`."""

    def read_curve(self, curve: Curve, protocol: Protocol) -> float:
        return curve.compute_auc(protocol.max_fppi)


@dataclass(frozen=True)
class BestF1(CurveReducer):
    """The highest F1 over all score thresholds."""

    def read_curve(self, curve: Curve, protocol: Protocol) -> float:
        return curve.best_f1.f1


@dataclass(frozen=True)
class BestF1Threshold(CurveReducer):
    """The highest score threshold that gives the highest F1."""

    def read_curve(self, curve: Curve, protocol: Protocol) -> float:
        return curve.best_f1.threshold


# Every protocol reports these after its own metrics.
COMMON_METRICS = (
    MetricSpec('auc', RocAuc()),
    MetricSpec('best_f1', BestF1()),
    MetricSpec('best_f1_threshold', BestF1Threshold(), higher_is_better=None, has_interval=False),
)


class WeightedMetrics:
    """Evaluates metrics under many image weightings, without matching again. It is thread-safe.

    Args:
        match_result: The matches.
        keys: The metrics to compute. The default is all those with `has_interval`.
    """

    def __init__(self, match_result: MatchResult, keys: Collection[str] | None = None) -> None:
        self._accumulator = Accumulator(match_result)
        self._specs = [
            spec
            for spec in match_result.protocol.metrics
            if (spec.has_interval if keys is None else spec.key in keys)
        ]
        # Fill the accumulator's cache now, so that threads only read it.
        self(np.zeros((match_result.detections.catalog.image_count, 1), np.uint8))

    def __call__(self, weights: Array) -> dict[str, Array]:
        """Return the (W,) values of each metric, for (images, W) uint8 `weights`."""
        image_weights = ImageWeights(weights)
        return {
            spec.key: spec.reducer.compute(spec, self._accumulator, image_weights)
            for spec in self._specs
        }


def _stack_class_values(values: list[list[float]], weights: ImageWeights | None) -> FloatArray:
    """Convert one list of W values per class to a (W, classes) array."""
    weighting_count = 1 if weights is None else weights.values.shape[1]
    return np.array(values, np.float64).reshape(len(values), weighting_count).T
