"""ROC, PR and F1 curves: cumulative true and false positive counts at each distinct score."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..utils.arrays import Array, FloatArray, IndexArray
from ..utils.jit import jit_noalloc
from ..utils.progress import iterate_chunks_with_progress
from ..utils.sorting import take

# A detection's int16 status. The first two are also its true positive increment.
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = 0, 1, -(2**15)


class Totals(NamedTuple):
    tp: int
    fp: int


class F1Point(NamedTuple):
    f1: float
    threshold: float


@dataclass(frozen=True, eq=False)
class Curve:
    """Point i counts the detections with a score of at least `score[i]`.

    Attributes:
        score: (K,) descending score thresholds.
        tp: (K,) true positive counts.
        fp: (K,) false positive counts.
        gt_count: The number of valid ground-truth objects.
        image_count: The number of images.

    >>> curve = Curve(np.array([0.9, 0.4]), np.array([1, 2]), np.array([0, 1]), 2, 2)
    >>> curve.compute_auc(max_fppi=1.0), curve.best_f1
    (0.875, F1Point(f1=0.8, threshold=0.4))
    """

    score: FloatArray
    tp: Array
    fp: Array
    gt_count: int
    image_count: int

    @classmethod
    def from_increments(
        cls,
        order: IndexArray,
        scores: FloatArray,
        tp_increments: Array,
        gt_count: int,
        image_count: int,
    ) -> 'Curve':
        """Accumulate a curve.

        Args:
            order: (N,) indices of the detections to include, by descending score.
            scores: (D,) scores.
            tp_increments: (D,) int16 true positives that each detection adds, or `IGNORED`.
            gt_count: The number of valid ground-truth objects.
            image_count: The number of images.
        """
        thresholds, (tp, fp) = np.empty(len(order) + 1), np.empty((2, len(order) + 1), np.int32)
        thresholds[0], tp[0], fp[0], last = np.nan, 0, 0, 0  # a sentinel before the first point
        for chunk in iterate_chunks_with_progress('building a curve', len(order)):
            rows = order[chunk]
            last = _append_points(
                take(scores, rows), take(tp_increments, rows), last, thresholds, tp, fp
            )
        points = slice(1, last + 1)
        return cls(thresholds[points], tp[points], fp[points], gt_count, image_count)

    @property
    def recall(self) -> FloatArray:
        """(K,) recall, which is also the true positive rate."""
        return self.tp / max(self.gt_count, 1)

    @property
    def precision(self) -> FloatArray:
        return self.tp / (self.tp + self.fp)

    @property
    def fppi(self) -> FloatArray:
        """(K,) false positives per image."""
        return self.fp / max(self.image_count, 1)

    @property
    def f1(self) -> FloatArray:
        return 2 * self.tp / (self.tp + self.fp + self.gt_count)

    @property
    def totals(self) -> Totals:
        """The counts at the lowest threshold."""
        return Totals(int(self.tp[-1]), int(self.fp[-1])) if len(self.score) else Totals(0, 0)

    @cached_property
    def best_f1(self) -> F1Point:
        """The highest F1 and the highest threshold that gives it; zeros for an empty curve."""
        if not len(self.score):
            return F1Point(0.0, 0.0)
        steps = self.select_points(np.append(0, np.flatnonzero(self.tp[1:] != self.tp[:-1]) + 1))
        f1 = steps.f1
        best = int(f1.argmax())
        return F1Point(float(f1[best]), float(steps.score[best]))

    def compute_auc(self, max_fppi: float) -> float:
        """Return the mean height of the ROC curve for an FPPI from 0 to `max_fppi`."""
        max_fp = max_fppi * self.image_count
        if not max_fp or not self.gt_count:
            return 0.0
        is_outside = self.fp > min(int(max_fp), 2**31 - 1)
        end = int(is_outside.argmax()) if is_outside.any() else len(is_outside)
        x, y = (np.append(0.0, counts[: end + 1]) for counts in (self.fp, self.tp))
        last_y = np.interp(max_fp, x[end:], y[end:])  # constant after the last point
        x, y = np.append(x[: end + 1], max_fp), np.append(y[: end + 1], last_y)
        return float((np.diff(x) * (y[1:] + y[:-1])).sum() / (2 * max_fp * self.gt_count))

    def get_recall_at_fp(self, fp_count: int) -> float:
        """Return the last recall with at most `fp_count` false positives; 0 if there is none."""
        points = np.flatnonzero(self.fp <= fp_count)
        return float(self.tp[points[-1]] / self.gt_count) if len(points) and self.gt_count else 0.0

    def compute_average_precision(self) -> float:
        """Return the area under the monotone envelope of the PR curve's points."""
        precision = np.maximum.accumulate(self.precision[::-1])[::-1]
        return float((np.diff(self.recall, prepend=0) * precision).sum())

    def drop_collinear_points(self) -> 'Curve':
        """Drop the points inside runs of false positives, which keeps the ROC and PR lines."""
        is_kept = np.ones(len(self.tp), np.bool_)
        is_kept[1:-1] = (self.tp[2:] != self.tp[1:-1]) | (self.tp[1:-1] != self.tp[:-2])
        return self.select_points(np.flatnonzero(is_kept))

    def select_points(self, indices: Array) -> 'Curve':
        """Return the curve through the points at the ascending `indices`."""
        return replace(self, score=self.score[indices], tp=self.tp[indices], fp=self.fp[indices])


class ScoreSteps(NamedTuple):
    """`step_count` evenly spaced thresholds, from just under `max_score` down to `min_score`."""

    step_count: int
    min_score: float
    max_score: float

    def find_points(self, scores: FloatArray) -> Array:
        """Return the index of the last of the descending (K,) `scores` that reaches each step."""
        score_range = self.max_score - self.min_score
        # The WIDER FACE tools divide 0 by 0 if all scores are equal. Here they form one point.
        scaled = (
            (scores - self.min_score) / score_range if score_range > 0 else np.ones_like(scores)
        )
        thresholds = 1 - np.arange(1, self.step_count + 1) / self.step_count
        counts = np.searchsorted(-scaled, -thresholds, side='right')
        return counts[counts > 0] - 1


@jit_noalloc
def _append_points(
    scores: FloatArray,
    tp_increments: Array,
    last: int,
    thresholds: FloatArray,
    tp: IndexArray,
    fp: IndexArray,
) -> int:
    """Extend the points after index `last`, and return the new last index."""
    threshold, tp_count, fp_count = thresholds[last], tp[last] + 0, fp[last] + 0
    for i in range(len(scores)):
        is_valid = tp_increments[i] != IGNORED  # used as a factor: a branch would be mispredicted
        tp_count += tp_increments[i] * is_valid
        fp_count += (1 - tp_increments[i]) * is_valid
        last += is_valid & (scores[i] != threshold)
        threshold = scores[i] if is_valid else threshold
        point = np.uint32(last)
        thresholds[point], tp[point], fp[point] = threshold, tp_count, fp_count
    return last
