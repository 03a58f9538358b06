"""The entry points: run the fault searches, and measure each fault by evaluating its correction."""

# Only a comparison of runs needs this module.
__lazy_modules__ = ['detcurves_mm.analysis.faults.score_transform']

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ...evaluation.pipeline import reevaluate
from ...evaluation.result import Result
from ...utils.errors import Finding
from ..detection_matching import DetectionMatches, match_detections
from .base import (
    Correction,
    Fault,
    RunPair,
    apply_corrections,
    collect_corrections,
    select_run_corrections,
)
from .box_search import (
    check_box_range,
    find_box_fault_against_ground_truth,
    find_box_faults_between_runs,
)
from .class_mapping import find_label_fault_against_ground_truth, find_label_faults_between_runs
from .correspondences import GroundTruthSample
from .filtering import check_detection_limit, check_score_threshold, find_filter_faults_between_runs
from .hypotheses import Hypothesis
from .score_transform import find_score_faults_between_runs

MIN_METRIC_DELTA = 5e-5  # A smaller difference is invisible at four decimals.
MIN_METRIC_GAIN = 0.002
MIN_BOX_METRIC_RATIO = 1.1  # A fitted box transform also improves a correct run slightly.


@dataclass(frozen=True)
class Cause:
    """A likely cause of the difference between two runs.

    Attributes:
        kind: The category of the fault, such as `score_floor`.
        message: The evidence, the effect and the remedy.
        share: Its fraction of the difference in the primary metric; None if the runs are tied.
    """

    kind: str
    message: str
    share: float | None


def add_pipeline_findings(result: Result) -> Result:
    """Check `result` for pipeline faults. The operation is idempotent.

    Args:
        result: An evaluation.

    Returns:
        A copy with the same metrics, whose findings start with those of `find_pipeline_faults`.
    """
    findings = (*find_pipeline_faults(result), *result.findings)
    return replace(result, findings=tuple(dict.fromkeys(findings)))


def find_pipeline_faults(result: Result) -> list[Finding]:
    """Find pipeline faults by comparing the detections of `result` with its ground truth.

    Args:
        result: An evaluation.

    Returns:
        The box and label faults that a second evaluation confirms. If there are none, a finding
        for implausible coordinates, or else for a score threshold or a detection limit.
    """
    sample = GroundTruthSample.from_result(result)
    with np.errstate(all='ignore'):  # NaN marks unknown image sizes and failed fits.
        faults = _find_ground_truth_faults(sample)
    if faults and (confirmation := _confirm_faults(result, faults)):
        return [_make_finding(fault.hypothesis, confirmation) for fault in faults]
    if hypothesis := check_box_range(sample):
        return [_make_finding(hypothesis)]
    hypotheses = check_score_threshold(result), check_detection_limit(result)
    return [_make_finding(hypothesis) for hypothesis in hypotheses if hypothesis is not None]


def find_difference_causes(
    first: Result, second: Result, names: tuple[str, str] = ('A', 'B')
) -> list[Cause]:
    """Find the faults that explain the difference between two runs. Either run can be faulty.

    Args:
        first: The evaluation of the baseline run.
        second: The evaluation of another run, with the same ground truth and protocol.
        names: The names of the two runs in messages.

    Returns:
        The causes, by descending effect on the primary metric. The list is empty unless the
        corrected runs appear to come from the same model.
    """
    run_pair = RunPair(first.ground_truth, (first.detections, second.detections), names)
    delta = second.primary_value - first.primary_value
    is_second_better = delta > 0 if first.protocol.primary_spec.higher_is_better else delta < 0
    with np.errstate(all='ignore'):  # NaN marks absent pairs and failed fits.
        faults = _find_run_faults(run_pair, worse_run_index=0 if is_second_better else 1)
    faults = _merge_faults_by_kind(faults)
    effects = _measure_effects((first, second), faults)

    causes = []
    for fault in sorted(faults, key=lambda fault: -round(abs(effects[fault]), 6)):
        share = effects[fault] / delta if abs(delta) >= MIN_METRIC_DELTA else None
        outcome = _format_effect(first.protocol.primary_metric, effects[fault], delta, share)
        joint_kinds = [
            other.hypothesis.kind
            for other in faults
            if other is not fault and other.corrections == fault.corrections
        ]
        if joint_kinds:
            outcome += f', together with {" and ".join(joint_kinds)}'
        hypothesis = fault.hypothesis
        message = f'{hypothesis.evidence}. {hypothesis.correction} {outcome}. {hypothesis.remedy}'
        causes.append(Cause(hypothesis.kind, message, share))
    return causes


def _evaluate_corrections(result: Result, corrections: tuple[Correction, ...]) -> float:
    """Return the primary metric of `result` after applying `corrections` to its detections."""
    if corrections:
        result = reevaluate(result, apply_corrections(result.detections, corrections))
    return result.primary_value


def _find_ground_truth_faults(sample: GroundTruthSample) -> list[Fault]:
    faults = []
    # Boxes are corrected first, because they determine the ground truth that a label refers to.
    if box_fault := find_box_fault_against_ground_truth(sample):
        faults.append(box_fault)
        detections = apply_corrections(sample.detections, box_fault.corrections)
        sample = replace(sample, detections=detections)
    if label_fault := find_label_fault_against_ground_truth(sample):
        faults.append(label_fault)
    return faults


def _confirm_faults(result: Result, faults: list[Fault]) -> str | None:
    """Return a sentence that reports the corrected metric, or None if it improves too little."""
    corrections = collect_corrections(faults)
    original, corrected = result.primary_value, _evaluate_corrections(result, corrections)
    min_ratio = 1.0
    if any('boxes' in correction.columns for correction in corrections):
        min_ratio = MIN_BOX_METRIC_RATIO
    if result.protocol.primary_spec.higher_is_better:
        gain = corrected - min_ratio * original
    else:
        gain = original - min_ratio * corrected
    if gain <= MIN_METRIC_GAIN:
        return None
    subject = 'both faults' if len(faults) > 1 else 'this fault'
    metric_key = result.protocol.primary_metric
    return f'With {subject} corrected, {metric_key} is {corrected:.4f} instead of {original:.4f}'


def _make_finding(hypothesis: Hypothesis, *extra_evidence: str) -> Finding:
    message = '. '.join([hypothesis.evidence, *extra_evidence, hypothesis.remedy])
    return Finding(hypothesis.ground_truth_kind or hypothesis.kind, message)


def _find_run_faults(run_pair: RunPair, worse_run_index: int) -> list[Fault]:
    """Align boxes, scores and labels in that order, then explain the unmatched detections."""
    faults: list[Fault] = []
    has_detections = all(len(run) > 0 for run in run_pair.runs)
    if has_detections:
        faults += find_box_faults_between_runs(run_pair, worse_run_index)
        faults += find_score_faults_between_runs(run_pair.correct_faults(faults))
        faults += find_label_faults_between_runs(run_pair.correct_faults(faults))
    aligned = run_pair.correct_faults(faults)
    pairs = match_detections(*aligned.runs)
    if has_detections and not _is_same_model(aligned, pairs):
        return []
    min_scores = [float(run.score.min(initial=np.inf)) for run in run_pair.runs]
    is_relabeled = any(fault.hypothesis.kind == 'class_mapping' for fault in faults)
    return faults + find_filter_faults_between_runs(aligned, pairs, min_scores, is_relabeled)


def _is_same_model(run_pair: RunPair, pairs: DetectionMatches) -> bool:
    """Test whether two aligned runs appear to come from the same network.

    Different models also agree on easy objects, but not to the pixel, not on low-scoring boxes,
    and not on scores.
    """
    first, second = run_pair.runs
    if len(pairs.iou) < 0.1 * min(len(first), len(second)):
        return False
    if np.median(pairs.iou) >= 0.97:
        return True
    first_scores, second_scores = first.score[pairs.a], second.score[pairs.b]
    low_score_ious = pairs.iou[np.maximum(first_scores, second_scores) < 0.3]
    if len(low_score_ious) >= 50 and np.median(low_score_ious) >= 0.86:
        return True
    differences = np.abs(first_scores - second_scores) / np.minimum(first_scores, 1 - first_scores)
    differences = differences[(first_scores > 0.01) & (first_scores < 0.99)]
    return bool(len(differences) >= 10 and np.median(differences) <= 0.05)


def _merge_faults_by_kind(faults: list[Fault]) -> list[Fault]:
    merged: dict[str, Fault] = {}
    for fault in faults:
        kind = fault.hypothesis.kind
        previous = merged.setdefault(kind, fault)
        if previous is not fault:
            evidence = f'{previous.hypothesis.evidence}. {fault.hypothesis.evidence}'
            hypothesis = Hypothesis(kind, evidence, previous.hypothesis.remedy)
            merged[kind] = Fault(hypothesis, collect_corrections([previous, fault]))
    return list(merged.values())


def _measure_effects(results: tuple[Result, Result], faults: list[Fault]) -> dict[Fault, float]:
    """Measure each fault's contribution to the delta: the mean of correcting it first and last."""

    @cache
    def evaluate_run(run_index: int, corrections: tuple[Correction, ...]) -> float:
        return _evaluate_corrections(results[run_index], corrections)

    def compute_delta(corrections: tuple[Correction, ...]) -> float:
        first_value = evaluate_run(0, select_run_corrections(corrections, 0))
        return evaluate_run(1, select_run_corrections(corrections, 1)) - first_value

    all_corrections = collect_corrections(faults)
    effects = {}
    for fault in faults:
        other_corrections = tuple(
            correction for correction in all_corrections if correction not in fault.corrections
        )
        effect_if_first = compute_delta(()) - compute_delta(fault.corrections)
        effect_if_last = compute_delta(other_corrections) - compute_delta(all_corrections)
        effects[fault] = (effect_if_first + effect_if_last) / 2
    return effects


def _format_effect(metric_key: str, effect: float, delta: float, share: float | None) -> str:
    if abs(effect) < MIN_METRIC_DELTA:
        return f'leaves {metric_key} unchanged'
    if share is not None and 0.005 <= share < 1.005:
        return f'removes {share:.0%} of the {metric_key} difference'
    if share is not None and 1 < share < 2:
        return f'removes the entire {metric_key} difference, and {abs(effect - delta):.2g} more'
    return f'changes the {metric_key} difference of {delta:+.4f} by {-effect:+.4f}'
