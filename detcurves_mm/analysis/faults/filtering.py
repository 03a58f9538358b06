"""Filter faults: detections that a threshold, a limit or NMS removed.

A reference run shows which detections were removed. Without one, their effect is extrapolated from
the lowest-scoring detections that remain.
"""

# Only a comparison of runs needs this module.
__lazy_modules__ = ['detcurves_mm.analysis.faults.filter_rules']

from collections.abc import Iterable, Sequence

import numpy as np

from ...evaluation.curves import TRUE_POSITIVE
from ...evaluation.result import Result
from ...utils.arrays import BoolArray
from ...utils.sorting import group_by
from ..detection_matching import DetectionMatches
from .base import Correction, Fault, RunPair
from .filter_rules import (
    MIN_RULE_PRECISION,
    FilterRule,
    UnmatchedDetections,
    build_limit_rules,
    build_nms_rule,
)
from .hypotheses import Hypothesis, format_hypothesis

# Against the ground truth.
MIN_THRESHOLD_AP_LOSS = 0.02
MIN_LIMIT_AP_LOSS = 0.015
MIN_TP_COUNT = 10
MAX_EXTRAPOLATED_RECALL = 0.85  # The remaining objects are the hardest, so extrapolation fails.

# Against another run.
SAME_BOX_IOU = 0.97
RESIDUAL_FRACTION = 0.02  # The fraction of detections that an approximate correction misses.
MIN_LOG_LIKELIHOOD_RATIO = 6.0


def check_score_threshold(result: Result) -> Hypothesis | None:
    """Check whether a score threshold ends the curve of `result` while recall is increasing."""
    curve, threshold = result.curve, float(result.detections.score.min(initial=1))
    if len(curve.score) < 3 or not 0 < threshold < curve.score[0] <= 1:
        return None
    last_point = curve.select_points(np.array([-1]))
    recall, precision = float(last_point.recall[0]), float(last_point.precision[0])
    # Assume that the true-positive density in a band above the threshold continues below it.
    band_width = min(threshold, (1 - threshold) / 2)
    band_start = int(np.count_nonzero(curve.score >= threshold + band_width))
    tp_count = curve.totals.tp
    if band_start > 0:
        tp_count -= int(curve.tp[band_start - 1])
    lost_recall = min(tp_count / max(curve.gt_count, 1) * threshold / band_width, 1 - recall)
    if (
        tp_count < MIN_TP_COUNT
        or recall > MAX_EXTRAPOLATED_RECALL
        or lost_recall * precision < MIN_THRESHOLD_AP_LOSS
    ):
        return None
    return format_hypothesis(
        'curve_ends_at_threshold',
        threshold=threshold,
        recall=recall,
        precision=precision,
        tp_count=tp_count,
        band_end=threshold + band_width,
        run='the run',
        target='about 0.001 to measure AP',
    )


def check_detection_limit(result: Result) -> Hypothesis | None:
    """Check whether a per-image limit ends the curve of `result` while recall is increasing."""
    detections, curve, match_result = result.detections, result.curve, result.match_result
    if len(detections) == 0 or curve.totals.tp > MAX_EXTRAPOLATED_RECALL * curve.gt_count:
        return None
    counts = np.bincount(detections.image, minlength=curve.image_count)
    limit = int(counts.max())
    is_full = counts == limit
    # A limit causes a significant spike at the end of the histogram of counts.
    full_count = int(is_full.sum())
    baseline_count = np.bincount(counts)[max(limit - 3, 0) : limit].max(initial=0)
    if full_count - baseline_count < 3 * np.sqrt(full_count + baseline_count):
        return None

    order, offsets = group_by(detections.image, curve.image_count, match_result.score_order)
    # One row per full image, which contains the lower-scoring half of its detections.
    tail_indices = order[offsets[:-1][is_full, None] + np.arange(limit // 2, limit)]
    is_tp = match_result.tp_increments[tail_indices] == TRUE_POSITIVE
    missed_images = result.ground_truth.image[match_result.gt_valid[0] & ~match_result.gt_matched]
    missed_counts = np.bincount(missed_images, minlength=curve.image_count)[is_full]
    # Assume as many true positives beyond the limit as in the tail, at no higher precision.
    lost_tp_count = np.minimum(is_tp.sum(axis=1), missed_counts).sum()
    if lost_tp_count < MIN_TP_COUNT:
        return None
    last_score = np.median(detections.score[tail_indices[is_tp.any(axis=1), -1]])
    point_index = np.count_nonzero(curve.score >= last_score) - 1
    precision = curve.select_points(np.array([point_index])).precision[0]
    if lost_tp_count / curve.gt_count * precision < MIN_LIMIT_AP_LOSS:
        return None
    return format_hypothesis(
        'curve_ends_at_limit',
        image_count=full_count,
        limit=limit,
        tp_count=is_tp.sum(),
        missed_count=missed_counts.sum(),
        run='the run',
    )


def find_filter_faults_between_runs(
    run_pair: RunPair,
    pairs: DetectionMatches,
    original_min_scores: Sequence[float],
    is_relabeled: bool,
) -> list[Fault]:
    """Find the filters that explain the detections that only one run has.

    Args:
        run_pair: Two runs whose boxes, scores and labels are aligned.
        pairs: The matched detections of the two runs.
        original_min_scores: The lowest score of each run before any score correction.
        is_relabeled: Whether a label correction was applied to `run_pair`.

    Returns:
        The filters of either run that each explain detections that no other filter explains.
    """
    # A pair that differs in both box and score consists of two distinct, adjacent detections.
    initial = UnmatchedDetections(run_pair, 0, pairs)
    has_equal_score = initial.score_differences <= 3 * initial.score_tolerances[pairs.a]
    pairs = pairs.select(has_equal_score | (pairs.iou > SAME_BOX_IOU))
    unmatched_by_run = (
        UnmatchedDetections(run_pair, 0, pairs),
        UnmatchedDetections(run_pair, 1, pairs.swapped),
    )

    rules_by_run: list[list[FilterRule]] = [[], []]
    for run_index, unmatched in enumerate(unmatched_by_run):
        if unmatched.mask.any():
            rules_by_run[run_index] = [
                rule
                for rule in build_limit_rules(unmatched, original_min_scores[1 - run_index])
                if rule.is_certain or _is_precise(unmatched, rule.dropped)
            ]
    residual_count = RESIDUAL_FRACTION * len(pairs.a) if is_relabeled else 0
    _append_nms_rule(unmatched_by_run, rules_by_run, residual_count, class_agnostic=False)
    if run_pair.ground_truth.catalog.class_count > 1:
        _append_nms_rule(unmatched_by_run, rules_by_run, residual_count, class_agnostic=True)

    faults = []
    for unmatched, rules in zip(unmatched_by_run, rules_by_run, strict=True):
        for rule in _select_necessary_rules(unmatched, rules):
            correction = Correction(unmatched.run_index, drop_mask=rule.dropped & unmatched.mask)
            faults.append(Fault(rule.hypothesis, (correction,)))
    return faults


def _append_nms_rule(
    unmatched_by_run: Sequence[UnmatchedDetections],
    rules_by_run: Sequence[list[FilterRule]],
    residual_count: float,
    class_agnostic: bool,
) -> None:
    """Append an NMS rule for the run that has a significant surplus of unexplained detections."""
    unexplained_masks, counts = [], []
    for unmatched, rules in zip(unmatched_by_run, rules_by_run, strict=True):
        is_unexplained = _mask_unexplained(unmatched, rules)
        unexplained_masks.append(is_unexplained)
        counts.append(np.count_nonzero(is_unexplained & unmatched.mask))
    # Noise changes borderline NMS decisions in both directions, so only a surplus is evidence.
    if abs(counts[0] - counts[1]) <= 2 * np.sqrt(sum(counts)) + residual_count:
        return
    run_index = int(np.argmax(counts))
    unmatched, is_unexplained = unmatched_by_run[run_index], unexplained_masks[run_index]
    rule = build_nms_rule(unmatched, is_unexplained, class_agnostic)
    if _is_precise(unmatched, rule.dropped & is_unexplained):
        rules_by_run[run_index].append(rule)


def _is_precise(unmatched: UnmatchedDetections, dropped: BoolArray) -> bool:
    """Test whether enough of the detections in the (N,) mask `dropped` are unmatched."""
    return bool(dropped.any() and unmatched.mask[dropped].mean() >= MIN_RULE_PRECISION)


def _mask_unexplained(unmatched: UnmatchedDetections, rules: Iterable[FilterRule]) -> BoolArray:
    """Return an (N,) mask of the superset detections that none of `rules` can remove."""
    is_unexplained = np.ones_like(unmatched.mask)
    for rule in rules:
        is_unexplained &= ~rule.possibly_dropped
    return is_unexplained


def _select_necessary_rules(
    unmatched: UnmatchedDetections, rules: list[FilterRule]
) -> list[FilterRule]:
    """Eliminate rules from last to first, unless they add significant explanatory power."""
    is_undecided = _mask_unexplained(unmatched, (rule for rule in rules if rule.is_certain))
    active_rules = [
        rule for rule in rules if rule.is_certain or (rule.definitely_dropped & is_undecided).any()
    ]
    necessary_rules: list[FilterRule] = []
    for rule in active_rules[::-1]:
        other_rules = [other for other in active_rules if other is not rule]
        if _is_necessary(unmatched, rule, other_rules):
            necessary_rules.insert(0, rule)
        elif not rule.is_certain:
            active_rules = other_rules
    return necessary_rules


def _is_necessary(
    unmatched: UnmatchedDetections, rule: FilterRule, other_rules: list[FilterRule]
) -> bool:
    """Test whether `rule` explains more than chance does, beyond what `other_rules` explain."""
    is_unexplained = _mask_unexplained(unmatched, other_rules)
    is_exclusive = is_unexplained & rule.definitely_dropped
    explained_count = np.count_nonzero(is_exclusive & unmatched.mask)
    control_group = unmatched.mask[is_unexplained & ~rule.possibly_dropped]
    chance_rate = (control_group.sum() + 0.01) / (len(control_group) + 1)
    log_likelihood_ratio = -explained_count * np.log(chance_rate) - rule.log_hypothesis_count
    # An NMS rule is approximate, so the detections that it misses are no evidence for this rule.
    exact_rules = (other for other in other_rules if other.hypothesis.kind != 'nms')
    is_exclusive_without_nms = rule.definitely_dropped & _mask_unexplained(unmatched, exact_rules)
    min_count = max(rule.min_count, RESIDUAL_FRACTION * np.count_nonzero(is_exclusive_without_nms))
    return bool(
        explained_count >= min_count
        and _is_precise(unmatched, is_exclusive)
        and log_likelihood_ratio >= MIN_LOG_LIKELIHOOD_RATIO
    )
