"""Candidate filters that would remove detections of one run, to explain why another lacks them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...ops.box_iou import BoxIoU
from ...structures.records import Detections
from ...utils.arrays import Array, BoolArray, FloatArray, IndexArray
from ...utils.errors import format_values
from ...utils.sorting import argsort_descending, group_by
from ..detection_matching import DetectionMatches, argsort_by_image_and_score, iterate_overlaps
from .base import RunPair
from .hypotheses import Hypothesis, format_hypothesis

MIN_RULE_PRECISION = 0.8  # The fraction of a rule's dropped detections that must be unmatched.
MAX_NOISE_COUNT = 50  # Noise does not move this many detections across a threshold.
MAX_SCORE_BINS = 20
MIN_SCORE_BIN_SIZE = 20
MAX_EXAMPLES = 3
MIN_RANK_LIMITED_GROUPS = 3
MIN_NMS_IOU = 0.05
MIN_CLASS_AGNOSTIC_NMS_IOU = 0.2
NMS_IOU_TOLERANCE = 0.005
MIN_NMS_COUNT = 4


@dataclass(frozen=True, eq=False)
class UnmatchedDetections:
    """The N detections of one run, the superset, and which of them the other run lacks.

    Attributes:
        run_pair: Two runs whose boxes, scores and labels are aligned.
        run_index: The index of the superset run.
        pairs: The matched detections, with the superset run first.
    """

    run_pair: RunPair
    run_index: int
    pairs: DetectionMatches

    @property
    def superset(self) -> Detections:
        return self.run_pair.runs[self.run_index]

    @property
    def subset(self) -> Detections:
        return self.run_pair.runs[1 - self.run_index]

    @cached_property
    def mask(self) -> BoolArray:
        """(N,) True for the superset detections that have no match."""
        mask = np.ones(len(self.superset), np.bool_)
        mask[self.pairs.a] = False
        return mask

    @cached_property
    def score_differences(self) -> FloatArray:
        """(P,) absolute score difference of each matched pair."""
        return np.abs(self.superset.score[self.pairs.a] - self.subset.score[self.pairs.b])

    @cached_property
    def score_tolerances(self) -> FloatArray:
        """(N,) score noise of each superset detection, estimated from pairs of similar score."""
        scores = self.superset.score
        matched_scores = scores[self.pairs.a]
        if len(matched_scores) == 0:
            return np.zeros(len(scores))
        bin_count = min(MAX_SCORE_BINS, len(matched_scores) // MIN_SCORE_BIN_SIZE + 1)
        bins = np.array_split(np.argsort(matched_scores), bin_count)
        centers = [np.median(matched_scores[indices]) for indices in bins]
        spreads = [np.quantile(self.score_differences[indices], 0.8) for indices in bins]
        return 3 * np.interp(scores, centers, spreads) + 1e-5 * np.abs(scores)

    def describe_filter(self, hypothesis_name: str, **values: object) -> Hypothesis:
        """Format a hypothesis in which the subset run is faulty."""
        names = self.run_pair.names
        return format_hypothesis(
            hypothesis_name,
            run=names[1 - self.run_index],
            reference=names[self.run_index],
            **values,
        )


class FilterRule(NamedTuple):
    """A candidate filter, and the superset detections that it removes.

    Attributes:
        hypothesis: The description of the filter.
        dropped: (N,) True for the detections that the filter removes.
        definitely_dropped: (N,) those that it removes regardless of noise.
        possibly_dropped: (N,) those that it can remove under noise.
        log_hypothesis_count: The logarithm of the number of filters that it was selected from.
        min_count: The number of unmatched detections that only this rule must explain.
        is_certain: If True, the subset run is known to apply the filter. Its detections are then
            no evidence for another rule, even if this one is not reported.
    """

    hypothesis: Hypothesis
    dropped: BoolArray
    definitely_dropped: BoolArray
    possibly_dropped: BoolArray
    log_hypothesis_count: float = 0.0
    min_count: int = 2
    is_certain: bool = False


def build_limit_rules(
    unmatched: UnmatchedDetections, original_min_score: float
) -> list[FilterRule]:
    """Build the rules that remove images, classes, low scores, or detections above a count.

    Args:
        unmatched: The detections to explain. At least one must be unmatched.
        original_min_score: The lowest score of the subset run before any score correction.

    Returns:
        The rules, simplest explanation first.
    """
    superset, subset = unmatched.superset, unmatched.subset
    catalog = superset.catalog
    image_rule = _build_missing_group_rule(
        unmatched, 'missing_images', superset.image, subset.image, catalog.image_ids
    )
    class_rule = _build_missing_group_rule(
        unmatched, 'missing_classes', superset.label, subset.label, catalog.unique_class_names
    )
    rules = [image_rule._replace(min_count=1), class_rule]
    if any(finding.kind == 'unknown_classes' for finding in subset.findings):
        rules.reverse()
    if len(subset) == 0:
        return rules

    groupings = [_Grouping.from_groups('image', superset.image, subset.image)]
    if catalog.class_count > 1:
        groupings.append(_group_by_image_and_class(superset, subset))
    return [
        *rules,
        _build_threshold_rule(unmatched, original_min_score),
        *(_build_count_limit_rule(unmatched, grouping) for grouping in groupings),
        *(_build_rank_limit_rule(unmatched, grouping) for grouping in groupings),
    ]


def build_nms_rule(
    unmatched: UnmatchedDetections, is_unexplained: BoolArray, class_agnostic: bool
) -> FilterRule:
    """Build the NMS rule whose IoU threshold best separates unmatched from matched detections.

    Args:
        unmatched: The detections to explain.
        is_unexplained: (N,) True for the superset detections that no other rule removes.
        class_agnostic: If True, a detection of any class can suppress another.

    Returns:
        The rule. It removes nothing if no threshold separates the two sets.
    """
    ious = _compute_suppressor_ious(unmatched, class_agnostic)
    candidates = np.flatnonzero(is_unexplained & (ious > 0))
    candidates = candidates[np.argsort(-ious[candidates])]
    # Suppressing a matched detection costs twice as much as suppressing an unmatched one gains.
    objective = np.append(0, np.cumsum(np.where(unmatched.mask[candidates], 1, -2)))
    suppressed_count = int(objective.argmax())
    iou_thr = ious[candidates[suppressed_count - 1]] if suppressed_count > 0 else np.inf
    dropped = definitely_dropped = ious >= iou_thr
    if suppressed_count < MAX_NOISE_COUNT:
        definitely_dropped = ious > min(iou_thr + NMS_IOU_TOLERANCE, 1 - NMS_IOU_TOLERANCE)
    hypothesis = unmatched.describe_filter(
        'class_agnostic_nms' if class_agnostic else 'stricter_nms',
        count=np.count_nonzero(dropped & unmatched.mask),
        iou=iou_thr,
    )
    return FilterRule(
        hypothesis,
        dropped,
        definitely_dropped,
        possibly_dropped=ious > iou_thr - NMS_IOU_TOLERANCE,
        log_hypothesis_count=math.log(len(candidates) + 1),
        min_count=MIN_NMS_COUNT,
    )


def _compute_suppressor_ious(unmatched: UnmatchedDetections, class_agnostic: bool) -> FloatArray:
    """Return the (N,) highest IoU with a matched detection of equal or higher score."""
    run = unmatched.superset
    min_iou = MIN_CLASS_AGNOSTIC_NMS_IOU if class_agnostic else MIN_NMS_IOU
    max_ious = np.zeros(len(run))
    for indices, suppressors, ious in iterate_overlaps(
        run,
        argsort_by_image_and_score(run),
        run,
        unmatched.pairs.a,
        min_iou,
        class_agnostic,
        BoxIoU(),
    ):
        can_suppress = (run.score[suppressors] >= run.score[indices]) & (indices != suppressors)
        np.maximum.at(max_ious, indices[can_suppress], ious[can_suppress])
    return max_ious


def _build_missing_group_rule(
    unmatched: UnmatchedDetections,
    hypothesis_name: str,
    superset_groups: IndexArray,
    subset_groups: IndexArray,
    group_names: tuple[object, ...],
) -> FilterRule:
    """Build the rule that removes the images or classes in which the subset has no detections."""
    dropped = ~np.isin(superset_groups, subset_groups)
    missing_groups, counts = np.unique(superset_groups[dropped], return_counts=True)
    missing_groups = missing_groups[np.argsort(-counts, kind='stable')]
    hypothesis = unmatched.describe_filter(
        hypothesis_name,
        group_count=len(missing_groups),
        total_count=len(group_names),
        examples=format_values((group_names[group] for group in missing_groups), MAX_EXAMPLES),
        count=dropped.sum(),
    )
    group_count = np.count_nonzero(np.bincount(superset_groups))
    log_combination_count = (
        math.lgamma(group_count + 1)
        - math.lgamma(len(missing_groups) + 1)
        - math.lgamma(group_count - len(missing_groups) + 1)
    )
    return FilterRule(hypothesis, dropped, dropped, dropped, log_combination_count)


def _build_margin_rule(
    unmatched: UnmatchedDetections, hypothesis: Hypothesis, margins: FloatArray
) -> FilterRule:
    """Build the rule that removes a detection if its score margin, of (N,) `margins`, is < 0."""
    dropped = margins < 0
    definitely_dropped = margins < -unmatched.score_tolerances
    explained = dropped & unmatched.mask
    if np.count_nonzero(explained) >= max(MAX_NOISE_COUNT, MIN_RULE_PRECISION * dropped.sum()):
        definitely_dropped |= explained
    possibly_dropped = margins <= unmatched.score_tolerances
    return FilterRule(hypothesis, dropped, definitely_dropped, possibly_dropped)


def _build_threshold_rule(unmatched: UnmatchedDetections, original_min_score: float) -> FilterRule:
    margins = unmatched.superset.score - unmatched.subset.score.min()
    hypothesis = unmatched.describe_filter(
        'score_threshold',
        threshold=_format_threshold(original_min_score),
        count=np.count_nonzero(unmatched.mask & (margins < 0)),
        target=f'that of {unmatched.run_pair.names[unmatched.run_index]}',
    )
    return _build_margin_rule(unmatched, hypothesis, margins)._replace(is_certain=True)


def _format_threshold(min_score: float) -> str:
    """Format the round score threshold that would produce `min_score`.

    >>> _format_threshold(0.05004), _format_threshold(0.9991)
    ('0.05', '0.9991')
    """
    tolerance = 0.005 * min(abs(min_score), abs(1 - min_score))
    for digit_count in range(1, 7):
        rounded = float(f'{min_score:.{digit_count}g}')
        if abs(rounded - min_score) <= tolerance:
            return f'{rounded:.7g}'
    return f'{min_score:.7g}'


class _Grouping(NamedTuple):
    """The G groups that a limit applies to: each detection's group, and (G,) detection counts."""

    name: str
    superset_groups: IndexArray
    subset_groups: IndexArray
    superset_counts: Array
    subset_counts: Array

    @classmethod
    def from_groups(
        cls, name: str, superset_groups: IndexArray, subset_groups: IndexArray
    ) -> '_Grouping':
        group_count = max(superset_groups.max(), subset_groups.max()) + 1
        superset_counts = np.bincount(superset_groups, minlength=group_count)
        subset_counts = np.bincount(subset_groups, minlength=group_count)
        return cls(name, superset_groups, subset_groups, superset_counts, subset_counts)


def _group_by_image_and_class(superset: Detections, subset: Detections) -> _Grouping:
    class_count = superset.catalog.class_count
    keys = [run.image.astype(np.int64) * class_count + run.label for run in (superset, subset)]
    groups = np.unique(np.concatenate(keys), return_inverse=True)[1].astype(np.int32)
    return _Grouping.from_groups('image and class', *np.split(groups, [len(superset)]))


def _build_count_limit_rule(unmatched: UnmatchedDetections, grouping: _Grouping) -> FilterRule:
    """Build the rule for a limit that equals the subset's largest count per group."""
    limit, groups = int(grouping.subset_counts.max()), grouping.superset_groups
    min_scores = np.full(len(grouping.subset_counts), np.inf)
    np.minimum.at(min_scores, grouping.subset_groups, unmatched.subset.score)
    is_full = grouping.subset_counts[groups] == limit
    margins = np.where(is_full, unmatched.superset.score - min_scores[groups], np.inf)
    rule = _build_limit_rule(unmatched, 'count_limit', grouping, limit, margins)
    return rule._replace(is_certain=bool(grouping.superset_counts.max() <= limit))


def _build_rank_limit_rule(unmatched: UnmatchedDetections, grouping: _Grouping) -> FilterRule:
    """Build the rule for a limit that was applied before another filter, such as NMS."""
    scores, groups = unmatched.superset.score, grouping.superset_groups
    score_order = argsort_descending(scores, np.arange(len(scores), dtype=np.int32))
    order, offsets = group_by(groups, len(grouping.superset_counts), score_order)
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - offsets[groups[order]]
    matched_indices = unmatched.pairs.a
    has_equal_score = unmatched.score_differences <= unmatched.score_tolerances[matched_indices]
    limit = int(ranks[matched_indices[has_equal_score]].max(initial=0)) + 1

    margins = np.full(len(scores), np.inf)
    exceeds_limit = grouping.superset_counts > limit
    if np.count_nonzero(exceeds_limit) >= MIN_RANK_LIMITED_GROUPS:
        is_limited = exceeds_limit[groups]
        last_indices = order[offsets[groups[is_limited]] + limit - 1]
        margins[is_limited] = scores[is_limited] - scores[last_indices]
    return _build_limit_rule(unmatched, 'rank_limit', grouping, limit, margins)


def _build_limit_rule(
    unmatched: UnmatchedDetections,
    hypothesis_name: str,
    grouping: _Grouping,
    limit: int,
    margins: FloatArray,
) -> FilterRule:
    max_count = grouping.superset_counts.max()
    hypothesis = unmatched.describe_filter(
        hypothesis_name, limit=limit, group=grouping.name, count=max_count
    )
    rule = _build_margin_rule(unmatched, hypothesis, margins)
    if max_count <= limit:  # A limit that both runs apply does not cause a difference.
        rule = rule._replace(definitely_dropped=np.zeros_like(rule.dropped))
    is_tied = unmatched.mask & (margins == 0)
    return rule._replace(dropped=rule.dropped | is_tied)
