"""Diagnosis of a detector: operating points, error kinds and score calibration."""

import json
from dataclasses import asdict, dataclass
from decimal import ROUND_CEILING, Decimal
from numbers import Real
from typing import Any

import numpy as np

from ..evaluation.curves import Curve
from ..evaluation.result import Result
from ..utils.arrays import Array, BoolArray
from ..utils.errors import Finding, InputError
from .confusion_matrix import ConfusionMatrix, compute_confusion_matrix
from .faults.attribution import find_pipeline_faults
from .tide import APLoss, compute_lost_ap

DEFAULT_TARGET_PRECISION = 0.9
CALIBRATION_BIN_COUNT = 10


@dataclass(frozen=True)
class OperatingPoint:
    """The metrics of the detections with a score of at least `threshold`."""

    threshold: float
    precision: float
    recall: float
    f1: float
    fppi: float  # false positives per image


# By target: `best_f1`, `precision` and `fppi`. None if no threshold with a true positive meets it.
OperatingPoints = dict[str, OperatingPoint | None]


@dataclass(frozen=True)
class Calibration:
    """A reliability diagram. The lists have one entry for each nonempty score bin.

    Attributes:
        score: The mean score.
        precision: The fraction of true positives.
        detections: The number of detections.
        error: The expected calibration error; None without scores, or if any is outside [0, 1].
    """

    score: list[float]
    precision: list[float]
    detections: list[int]
    error: float | None


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The result of `diagnose`. docs/diagnosis.md has the full definitions.

    Attributes:
        iou_thr: The IoU threshold of the curves, which applies to all values.
        wanted_precision: The minimum precision of the `precision` operating point.
        max_fppi: The maximum false positives per image of the `fppi` operating point.
        thresholds: The operating points with all classes pooled.
        class_thresholds: The operating points by class name.
        ap: The mean AP over classes, which is the baseline of `lost_ap`.
        lost_ap: The AP lost to each error kind.
        confusion: The confusion matrix at the pooled best-F1 threshold.
        calibration: The calibration of the pooled scores.
        faults: The detected pipeline faults.
    """

    iou_thr: float
    wanted_precision: float
    max_fppi: float
    thresholds: OperatingPoints
    class_thresholds: dict[str, OperatingPoints]
    ap: float
    lost_ap: dict[str, APLoss]
    confusion: ConfusionMatrix
    calibration: Calibration
    faults: list[Finding]

    @property
    def metrics(self) -> dict[str, float]:
        """The lost AP under the keys `lost_ap/<kind>`."""
        return {f'lost_ap/{kind}': loss.ap for kind, loss in self.lost_ap.items()}

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON's `diagnosis` object. It omits `faults`, which are among `findings`."""
        return {key: value for key, value in asdict(self).items() if key != 'faults'}


def diagnose(result: Result, wanted_precision: float = DEFAULT_TARGET_PRECISION) -> Diagnosis:
    """Find score thresholds, and analyze the errors and the calibration of a detector.

    Args:
        result: An evaluation. Its protocol sets the IoU threshold and `max_fppi`.
        wanted_precision: The minimum precision of the `precision` operating point, in (0, 1].

    Returns:
        The diagnosis.

    Raises:
        InputError: If `wanted_precision` is out of range.
    """
    target_precision = validate_target_precision(wanted_precision)
    max_fppi = result.protocol.max_fppi
    pooled_points = find_operating_points(result.curve, target_precision, max_fppi)
    f1_point = pooled_points['best_f1'] or result.curve.best_f1
    return Diagnosis(
        iou_thr=result.protocol.curve_iou,
        wanted_precision=target_precision,
        max_fppi=max_fppi,
        thresholds=pooled_points,
        class_thresholds={
            name: find_operating_points(curve, target_precision, max_fppi)
            for name, curve in result.class_curves.items()
        },
        ap=result.mean_curve_ap,
        lost_ap=compute_lost_ap(result),
        confusion=compute_confusion_matrix(result, f1_point.threshold),
        calibration=compute_calibration(result.curve),
        faults=find_pipeline_faults(result),
    )


def validate_target_precision(target_precision: float) -> float:
    """Return `target_precision` as a float, or raise `InputError` if it is not in (0, 1]."""
    if not (isinstance(target_precision, Real) and 0 < target_precision <= 1):
        raise InputError(f'`wanted_precision` must be in (0, 1], got {target_precision!r}')
    return float(target_precision)


def format_metrics_json(result: Result, diagnosis: Diagnosis | None) -> str:
    """Return the text of `metrics.json`: `result`, and `diagnosis` if there is one."""
    content = result.to_dict()
    if diagnosis is not None:
        content['diagnosis'] = diagnosis.to_dict()
    return json.dumps(content, indent=2, allow_nan=False) + '\n'


def find_operating_points(
    curve: Curve, target_precision: float, max_fppi: float
) -> OperatingPoints:
    """Find the best score threshold for each target. Ties go to the highest threshold.

    Args:
        curve: The curve to search.
        target_precision: The minimum precision of the `precision` point.
        max_fppi: The maximum false positives per image of the `fppi` point.

    Returns:
        The point with the highest F1, and the point with the highest recall under each constraint.
    """
    step_indices = np.flatnonzero(np.diff(curve.tp, prepend=0) > 0)
    steps = curve.select_points(step_indices)

    def maximize(objective: Array, is_feasible: BoolArray) -> OperatingPoint | None:
        if not is_feasible.any():
            return None
        step = int(np.where(is_feasible, objective, -1).argmax())
        adjacent_scores = curve.score[step_indices[step] :][:2].tolist()
        columns = (steps.precision, steps.recall, steps.f1, steps.fppi)
        return OperatingPoint(
            round_threshold_down(*adjacent_scores), *(float(column[step]) for column in columns)
        )

    return {
        'best_f1': maximize(steps.f1, steps.tp > 0),
        'precision': maximize(steps.tp, steps.precision >= target_precision),
        'fppi': maximize(steps.tp, steps.fppi <= max_fppi),
    }


def round_threshold_down(score: float, next_score: float = -np.inf) -> float:
    """Find a short decimal threshold that selects the same detections with `>` as with `>=`.

    Args:
        score: The lowest score to include.
        next_score: The highest score to exclude.

    Returns:
        A number strictly between the two, or `score` if there is none.

    >>> round_threshold_down(0.28731, 0.2861), round_threshold_down(0.28731, 0.2873)
    (0.287, 0.287309)
    >>> round_threshold_down(0.5)
    0.499
    """
    decimal_score = Decimal(repr(score))
    for digit_count in range(3, 18):
        unit = Decimal(1).scaleb(decimal_score.adjusted() + 1 - digit_count)
        threshold = float(decimal_score.quantize(unit, ROUND_CEILING) - unit)
        if next_score < threshold < score:
            return threshold
    return score


def compute_calibration(curve: Curve) -> Calibration:
    """Compare the mean score with the precision in equal-width score bins.

    Args:
        curve: The pooled curve.

    Returns:
        The bins over [0, 1], or over the range of the scores if any score is outside [0, 1].

    >>> compute_calibration(Curve(np.array([1, 0.25]), np.array([1, 2]), np.array([1, 2]), 2, 1))
    Calibration(score=[0.25, 1.0], precision=[0.5, 0.5], detections=[2, 2], error=0.375)
    """
    if not len(curve.score):
        return Calibration([], [], [], None)
    min_score, max_score = float(curve.score[-1]), float(curve.score[0])
    is_probability = min_score >= 0 and max_score <= 1
    bin_edges = np.arange(1, CALIBRATION_BIN_COUNT) / CALIBRATION_BIN_COUNT
    if not is_probability:
        bin_edges = min_score * (1 - bin_edges) + max_score * bin_edges
    bin_indices = np.searchsorted(bin_edges, curve.score, side='right')
    point_counts = np.diff(curve.tp + curve.fp, prepend=0)
    counts = np.bincount(bin_indices, point_counts)
    is_nonempty = counts > 0
    counts = counts[is_nonempty]
    scores = np.bincount(bin_indices, point_counts * curve.score)[is_nonempty] / counts
    precision = np.bincount(bin_indices, np.diff(curve.tp, prepend=0))[is_nonempty] / counts
    error = float(np.average(abs(scores - precision), weights=counts)) if is_probability else None
    return Calibration(scores.tolist(), precision.tolist(), counts.astype(int).tolist(), error)
