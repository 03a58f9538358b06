"""Selection of the box transform that explains a run.

Ground-truth boxes differ from correct detections by several pixels, so that search fits only
global parameters and selects by IoU. Two runs of one model agree almost exactly, so that search
also fits per-image parameters and selects by the penalized loss on held-out pairs.
"""

# This module is needed only after a fault is found.
__lazy_modules__ = ['detcurves_mm.analysis.faults.box_description']

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from ...structures.records import Detections, GroundTruth
from ...utils.arrays import Array, BoolArray, FloatArray
from ..detection_matching import iterate_overlaps
from .base import Fault, RunPair, get_image_sizes
from .box_description import describe_ground_truth_transform, describe_run_transform
from .box_transform import (
    BOX_FORMATS,
    FRAMES,
    IDENTITY_MODEL,
    BoxModel,
    BoxPairs,
    BoxTransform,
    ScaleOffset,
    Scope,
    convert_to_xywh,
    convert_to_xyxy,
    fit_box_transform,
    make_box_correction,
)
from .correspondences import (
    MIN_SAMPLE_SIZE,
    GroundTruthSample,
    TopKDetections,
    compute_box_distances,
    compute_pair_ious,
    gather_matched,
    match_by_box,
    match_by_class_rank,
    match_by_rank,
    match_by_score,
    sample_common_images,
)
from .hypotheses import Hypothesis, format_hypothesis
from .robust_fit import compute_fit_loss, is_significant

# Against the ground truth. `_compute_match_quality` defines the quality.
MAX_FAULTY_QUALITY = 0.8
MAX_COMBINED_FAULT_QUALITY = 0.1  # Above this, the format and the frame are not both incorrect.
MIN_QUALITY_GAIN = 0.08
MIN_QUALITY_RATIO = 1.05  # A less common candidate must exceed the best by this factor.
CHANCE_MARGIN = 1.5
REFINEMENT_ROUNDS = 2
MIN_GT_PAIRS = 8
MIN_VOTE_IOU = 0.6
LOG_SCALE_BIN_WIDTH = 0.08
OFFSET_BIN_WIDTH = 8.0  # In pixels.
COMMON_FORMATS = ('xywh', 'xyxy', 'cxcywh', 'yxyx', 'cxcywh_read_as_xyxy')

# Against another run. Penalties are in the unit of `compute_fit_loss`.
MIN_RUN_PAIRS = 6
MIN_MEAN_IOU_DIFFERENCE = 0.05
BOX_NOISE = 0.03  # In pixels.
SCOPE_PENALTIES: dict[Scope, float] = {'none': 0.0, 'global': 0.5, 'per_image': 0.7}
FORMAT_PENALTY = 0.08
BOX_RELATIVE_PENALTY = 0.6
UNVALIDATED_PENALTY = 1.0
EXACT_LOSS = np.log(BOX_NOISE) + SCOPE_PENALTIES['global']  # Below this, no parameter can help.
# A fault leaves at least one of box, score, label and rank unchanged.
RUN_MATCHERS = (match_by_box, match_by_score, match_by_class_rank, match_by_rank)


def find_box_fault_against_ground_truth(sample: GroundTruthSample) -> Fault | None:
    """Find a box transform whose inverse significantly improves the overlap with the ground truth.

    Args:
        sample: The detections on which candidates are evaluated.

    Returns:
        One fault that describes all components of the transform, or None.
    """
    if sample.detections.ellipses is not None or len(sample) == 0:
        return None
    initial_quality = _compute_match_quality(sample, sample.boxes)
    if initial_quality.mean() > MAX_FAULTY_QUALITY:
        return None

    best_transform, best_quality = BoxTransform(), initial_quality
    combine_faults = bool(initial_quality.mean() < MAX_COMBINED_FAULT_QUALITY)
    candidates = _propose_transforms(sample, combine_faults)
    for _ in range(1 + REFINEMENT_ROUNDS):
        for transform in candidates:
            quality = _compute_match_quality(sample, _invert_sample(sample, transform))
            if quality.mean() > MIN_QUALITY_RATIO * best_quality.mean():
                best_transform, best_quality = transform, quality
        if best_transform.model == IDENTITY_MODEL:
            return None
        candidates = _refine_transform(sample, best_transform)

    gains = best_quality - initial_quality
    if gains.mean() < MIN_QUALITY_GAIN or not is_significant(gains):
        return None
    chance_quality = _compute_chance_quality(sample, _invert_sample(sample, best_transform))
    if not is_significant(best_quality - CHANCE_MARGIN * chance_quality):
        return None
    correction = make_box_correction(best_transform, sample.detections)
    return Fault(describe_ground_truth_transform(best_transform), (correction,))


def check_box_range(sample: GroundTruthSample) -> Hypothesis | None:
    """Check for implausible coordinates in a `sample` that no known transform corrects."""
    if len(sample) == 0:
        return None
    if np.abs(sample.boxes).max() <= 2 < np.median(sample.pair_gt_boxes[:, 2:]):
        return format_hypothesis('normalized').prefix_evidence('The boxes appear to be')
    outside_count = int((sample.boxes[:, :2] >= sample.image_sizes).any(axis=1).sum())
    if outside_count < max(len(sample), MIN_SAMPLE_SIZE) / 4:
        return None
    return format_hypothesis('outside_image', count=outside_count, total_count=len(sample))


def _invert_sample(sample: GroundTruthSample, transform: BoxTransform) -> FloatArray:
    """Return the (N, 4) corrected `xywh` boxes. Where the inverse is unknown, keep the input."""
    boxes = transform.invert(sample.boxes, np.arange(len(sample)), sample.image_sizes)
    return np.where(np.isfinite(boxes), boxes, sample.boxes)


def _compute_match_quality(sample: GroundTruthSample, boxes: FloatArray) -> FloatArray:
    """Approximate the (N,) fraction of COCO's IoU thresholds that each `xywh` box reaches."""
    return np.maximum(2 * sample.match_boxes(boxes).ious - 0.9, 0)


def _compute_chance_quality(sample: GroundTruthSample, boxes: FloatArray) -> FloatArray:
    """Compute the (N,) match quality after permuting the `xywh` boxes among the detections.

    In an image with many large objects, almost any large box matches one of them.
    """
    scales = np.tile(np.nan_to_num(sample.image_sizes, nan=1.0), 2)
    permutations = (np.roll(boxes / scales, shift, axis=0) * scales for shift in (1, 2, 3))
    return np.mean([_compute_match_quality(sample, permuted) for permuted in permutations], axis=0)


def _propose_transforms(sample: GroundTruthSample, combine_faults: bool) -> Iterator[BoxTransform]:
    """Yield each box format, then each frame with one fitted parameter, most common first."""
    for box_format in BOX_FORMATS:
        if box_format != 'xywh':
            yield BoxTransform(BoxModel(box_format))
    for box_format in COMMON_FORMATS if combine_faults else ('xywh',):
        models = [BoxModel(box_format, frame, scale_scope='global') for frame in FRAMES]
        models.insert(1, BoxModel(box_format, offset_scope='global'))
        for model in models:
            inliers = _vote_for_pairs(sample, model)
            if len(inliers) > 0:
                pairs = _make_gt_pairs(
                    sample, sample.pair_sample_indices[inliers], sample.pair_gt_indices[inliers]
                )
                yield fit_box_transform(model, pairs)


def _vote_for_pairs(sample: GroundTruthSample, model: BoxModel) -> Array:
    """Select the candidate pairs that agree on the free parameter of `model`, by Hough voting.

    Returns:
        (M,) indices of the pairs at the peak. It is empty if too few pairs can vote.
    """
    frame_map = FRAMES[model.frame].compute_map(sample.image_sizes)
    reference = ScaleOffset(*map(sample.expand_to_pairs, frame_map)).apply(sample.pair_gt_boxes)
    observed = sample.expand_to_pairs(convert_to_xywh(sample.boxes, model.box_format))
    if model.scale_scope == 'global':
        scales = (observed[:, :2] + observed[:, 2:]) / (reference[:, :2] + reference[:, 2:])
        pair_maps, votes = ScaleOffset(scales, np.zeros(2)), np.log(scales) / LOG_SCALE_BIN_WIDTH
    else:
        offsets = observed[:, :2] - reference[:, :2] + (observed[:, 2:] - reference[:, 2:]) / 2
        pair_maps, votes = ScaleOffset(np.ones(2), offsets), offsets / OFFSET_BIN_WIDTH

    # A pair votes only if its own estimate aligns its two boxes.
    is_aligned = compute_pair_ious(pair_maps.invert(observed), reference) > MIN_VOTE_IOU
    voters = np.flatnonzero(is_aligned & np.isfinite(votes[:, 0] + votes[:, 1]))
    if len(voters) < MIN_GT_PAIRS:
        return voters[:0]
    votes = votes[voters]
    bins = np.round(votes)
    bin_keys = bins[:, 0] * 2**24 + bins[:, 1]
    _, first_indices, counts = np.unique(bin_keys, return_index=True, return_counts=True)
    peak_bin = bins[first_indices[counts.argmax()]]
    return voters[(np.abs(votes - peak_bin) <= 1.5).all(axis=1)]


def _refine_transform(sample: GroundTruthSample, transform: BoxTransform) -> Iterator[BoxTransform]:
    """Yield a scale and offset fit in each frame, to the matches that `transform` produces."""
    gt_indices = sample.match_boxes(_invert_sample(sample, transform)).gt_indices
    sample_indices = np.flatnonzero(gt_indices >= 0)
    if len(sample_indices) < MIN_GT_PAIRS:
        return
    pairs = _make_gt_pairs(sample, sample_indices, gt_indices[sample_indices])
    for frame in FRAMES:
        model = BoxModel(transform.model.box_format, frame, 'global', 'global')
        yield fit_box_transform(model, pairs)


def _make_gt_pairs(sample: GroundTruthSample, sample_indices: Array, gt_indices: Array) -> BoxPairs:
    return BoxPairs(
        reference=sample.ground_truth.boxes[gt_indices, None],
        observed=sample.boxes[sample_indices, None],
        image_sizes=sample.image_sizes[sample_indices],
    )


class _ScoredModel(NamedTuple):
    model: BoxModel
    cost: float


def find_box_faults_between_runs(run_pair: RunPair, worse_run_index: int) -> list[Fault]:
    """Find the simplest transform that maps the boxes of one run to those of the other.

    Args:
        run_pair: Two non-empty runs.
        worse_run_index: The run to treat as faulty if both overlap the ground truth equally well.

    Returns:
        One fault per component of the transform. They share one correction.
    """
    top_detections = [TopKDetections.from_detections(run) for run in run_pair.runs]
    sampled_images = sample_common_images(*top_detections)
    if len(sampled_images) == 0:
        return []
    first_iou, second_iou = (
        _compute_mean_gt_iou(run_pair.ground_truth, run, top.indices[sampled_images, 0])
        for run, top in zip(run_pair.runs, top_detections, strict=True)
    )
    run_index = worse_run_index
    if abs(first_iou - second_iou) > MIN_MEAN_IOU_DIFFERENCE:
        run_index = 0 if first_iou < second_iou else 1

    image_sizes = get_image_sizes(run_pair.ground_truth.catalog)
    transform = _search_run_transform(
        top_detections[1 - run_index], top_detections[run_index], image_sizes, sampled_images
    )
    if transform is None:
        return []
    corrections = (make_box_correction(transform, run_pair.runs[run_index], run_index),)
    run_name, reference_name = run_pair.names[run_index], run_pair.names[1 - run_index]
    subject = f"Relative to {reference_name}, {run_name}'s boxes are"
    return [
        Fault(hypothesis.prefix_evidence(subject), corrections)
        for hypothesis in describe_run_transform(transform, image_sizes)
    ]


def _compute_mean_gt_iou(ground_truth: GroundTruth, run: Detections, indices: Array) -> float:
    """Average the highest ground-truth IoU, of any class, over the detections at `indices`."""
    best_ious = np.zeros(len(run))
    gt_indices = np.arange(len(ground_truth), dtype=np.int32)
    for rows, _, ious in iterate_overlaps(
        run, indices, ground_truth, gt_indices, 0.1, class_agnostic=True
    ):
        np.maximum.at(best_ious, rows, ious)
    return float(best_ious[indices].mean())


def _search_run_transform(
    reference: TopKDetections,
    observed: TopKDetections,
    image_sizes: FloatArray,
    sampled_images: Array,
) -> BoxTransform | None:
    """Select a matcher and a model on `sampled_images`, then fit the model on all images."""
    sampled_runs = reference.select_images(sampled_images), observed.select_images(sampled_images)
    candidates = {}
    for matcher in RUN_MATCHERS:
        pairs = _make_run_pairs(*sampled_runs, matcher(*sampled_runs), image_sizes[sampled_images])
        candidates[matcher] = candidate = _select_model(pairs)
        if candidate.cost - _compute_penalty(candidate.model) < EXACT_LOSS:
            break
    matcher = min(candidates, key=lambda matcher: candidates[matcher].cost)
    model = candidates[matcher].model
    if model == IDENTITY_MODEL:
        return None

    # After an approximate correction, matching by box is more reliable than the first matcher.
    pairs = _make_run_pairs(reference, observed, matcher(reference, observed), image_sizes)
    image_indices = np.arange(len(image_sizes))[:, None]
    boxes = fit_box_transform(model, pairs).invert(observed.boxes, image_indices, image_sizes)
    matches = match_by_box(reference, observed._replace(boxes=boxes))
    pairs = _make_run_pairs(reference, observed, matches, image_sizes)
    model = _select_model(pairs.select_images(sampled_images)).model
    return None if model == IDENTITY_MODEL else fit_box_transform(model, pairs)


def _make_run_pairs(
    reference: TopKDetections, observed: TopKDetections, matches: Array, image_sizes: FloatArray
) -> BoxPairs:
    """Pair the matched boxes, except those that only the observed run clipped to the image."""
    borders = np.hstack([np.zeros_like(image_sizes), image_sizes])[:, None]
    tolerances = 1e-5 * image_sizes.max(axis=1)[:, None, None]

    def is_on_border(boxes: FloatArray) -> BoolArray:
        return np.abs(convert_to_xyxy(boxes) - borders) < tolerances

    boxes = gather_matched(observed.boxes, matches)
    boxes[(is_on_border(boxes) & ~is_on_border(reference.boxes)).any(axis=2)] = np.nan
    return BoxPairs(reference.boxes, boxes, image_sizes)


def _compute_penalty(model: BoxModel) -> float:
    penalty = SCOPE_PENALTIES[model.scale_scope] + SCOPE_PENALTIES[model.offset_scope]
    if model.box_format != 'xywh':
        penalty += FORMAT_PENALTY
    if model.is_box_relative:
        penalty += BOX_RELATIVE_PENALTY
    return penalty


def _select_model(pairs: BoxPairs) -> _ScoredModel:
    """Select the model with the lowest penalized loss, on held-out pairs if there are enough."""
    # A box that is repeated under another class is not independent evidence.
    distances = compute_box_distances(pairs.reference, pairs.reference)
    is_repeated = np.tril(distances < 1, -1).any(axis=2)
    is_usable = ~np.isnan(pairs.observed[..., 0] + pairs.reference[..., 0]) & ~is_repeated
    if is_usable.sum() < MIN_RUN_PAIRS:
        return _ScoredModel(IDENTITY_MODEL, np.inf)

    is_held_out = is_usable & (is_usable.cumsum(axis=1) % 3 == 2)
    has_holdout = is_held_out.sum() >= MIN_RUN_PAIRS
    train_mask, test_mask = is_usable, is_usable
    if has_holdout:
        train_mask, test_mask = is_usable & ~is_held_out, is_held_out
    train_pairs = pairs._replace(observed=np.where(train_mask[..., None], pairs.observed, np.nan))
    test_boxes, test_images = pairs.observed[test_mask], test_mask.nonzero()[0]
    expected_xyxy = convert_to_xyxy(pairs.reference[test_mask])

    def score_model(model: BoxModel) -> _ScoredModel:
        if not has_holdout and model.scale_scope == model.offset_scope == 'per_image':
            return _ScoredModel(model, np.inf)  # It fits any single box exactly.
        transform = fit_box_transform(model, train_pairs)
        boxes = transform.invert(test_boxes, test_images, pairs.image_sizes)
        errors = np.abs(convert_to_xyxy(boxes) - expected_xyxy).mean(axis=1)
        cost = compute_fit_loss(errors, BOX_NOISE) + _compute_penalty(model)
        if model.is_per_image and not has_holdout:
            cost += UNVALIDATED_PENALTY
        if model != IDENTITY_MODEL:
            cost += 1 / np.sqrt(len(errors))  # The loss reduction that chance can produce.
        return _ScoredModel(model, cost)

    def select_lowest_cost(models: Iterable[BoxModel]) -> _ScoredModel:
        return min(map(score_model, models), key=lambda candidate: candidate.cost)

    identity = score_model(IDENTITY_MODEL)
    if identity.cost < EXACT_LOSS:
        return identity
    # Select the format with flexible models first, to avoid fitting every combination.
    flexible_models = (
        BoxModel(scale_scope='global', offset_scope='global'),
        BoxModel(scale_scope='per_image', offset_scope='per_image' if has_holdout else 'none'),
    )
    best_format = select_lowest_cost(
        model._replace(box_format=box_format)
        for box_format, model in product(BOX_FORMATS, flexible_models)
    ).model.box_format
    box_formats = dict.fromkeys(['xywh', best_format])
    models = [
        BoxModel(box_format, scale_scope=scale_scope, offset_scope=offset_scope)
        for box_format, scale_scope, offset_scope in product(
            box_formats, SCOPE_PENALTIES, SCOPE_PENALTIES
        )
    ]
    models += [BoxModel(box_format, is_box_relative=True) for box_format in box_formats]
    return select_lowest_cost(models)
