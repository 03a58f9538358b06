"""Candidate correspondences between detections and the ground truth, or between two runs.

A fault can prevent matching by IoU and class, so neither kind relies on the evaluation's matches.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...evaluation.result import Result
from ...ops.box_iou import BoxIoU
from ...structures.records import Detections, GroundTruth
from ...utils.arrays import Array, BoolArray, FloatArray, IndexArray, expand_group_indices
from ..detection_matching import argsort_by_image_and_score
from .base import get_image_sizes
from .box_transform import convert_to_xyxy

MIN_SAMPLE_SIZE = 40
MAX_SAMPLE_SIZE = 600
MAX_CANDIDATE_PAIRS = 4000
MIN_MATCH_IOU = 0.5
TOP_K = 12
MAX_SAMPLED_IMAGES = 300

_RANK_DISTANCES = np.abs(np.subtract.outer(np.arange(TOP_K), np.arange(TOP_K)))


class SampleMatches(NamedTuple):
    """The (N,) matched ground-truth indices and their IoUs; -1 and 0 for an unmatched detection."""

    gt_indices: Array
    ious: FloatArray


@dataclass(frozen=True, eq=False)
class GroundTruthSample:
    """N high-scoring detections, each paired with all ground truth of its image, of any class.

    Attributes:
        ground_truth: All ground truth.
        detections: All detections of the run.
        detection_indices: (N,) the sampled rows of `detections`.
        pair_sample_indices: (P,) ascending index into the sample, for each candidate pair.
        pair_gt_indices: (P,) row of `ground_truth`, for each candidate pair.
        pair_offsets: (N,) the first candidate pair of each sampled detection.
    """

    ground_truth: GroundTruth
    detections: Detections
    detection_indices: Array
    pair_sample_indices: Array
    pair_gt_indices: Array
    pair_offsets: Array

    @classmethod
    def from_result(cls, result: Result) -> 'GroundTruthSample':
        """Sample the detections of `result`. The sample size does not grow with the dataset."""
        ground_truth, images = result.ground_truth, result.detections.image
        gt_order, gt_offsets = ground_truth.group_by_image()
        gt_counts = np.diff(gt_offsets)
        # Even for a weak model, the top detections up to half the ground-truth count are often
        # true positives.
        top_count = min(max(len(ground_truth) // 2, MIN_SAMPLE_SIZE), 5 * MAX_SAMPLE_SIZE)
        indices = result.match_result.score_order[:top_count]
        indices = indices[gt_counts[images[indices]] > 0]

        # Order by rank within the image, so that a few images cannot fill the sample.
        image_order = np.argsort(images[indices], kind='stable')
        ranks = _compute_ranks_in_groups(images[indices[image_order]])
        indices = indices[image_order[np.lexsort((image_order, ranks))]][:MAX_SAMPLE_SIZE]
        sample_size = np.searchsorted(gt_counts[images[indices]].cumsum(), MAX_CANDIDATE_PAIRS)
        indices = indices[: max(int(sample_size), MIN_SAMPLE_SIZE)]

        sample_indices = expand_group_indices(gt_counts[images[indices]])
        pair_offsets = np.searchsorted(sample_indices, np.arange(len(indices)))
        gt_ranks = np.arange(len(sample_indices)) - pair_offsets[sample_indices]
        gt_indices = gt_order[gt_offsets[images[indices]][sample_indices] + gt_ranks]
        return cls(
            ground_truth, result.detections, indices, sample_indices, gt_indices, pair_offsets
        )

    def __len__(self) -> int:
        return len(self.detection_indices)

    @cached_property
    def boxes(self) -> FloatArray:
        """(N, 4) boxes of the sampled detections, as they were read."""
        return self.detections.boxes[self.detection_indices]

    @cached_property
    def image_sizes(self) -> FloatArray:
        """(N, 2) image width and height for each sampled detection, with NaN where unknown."""
        image_indices = self.detections.image[self.detection_indices]
        return get_image_sizes(self.detections.catalog, image_indices)

    @cached_property
    def pair_gt_boxes(self) -> FloatArray:
        """(P, 4) `xywh` ground-truth box of each candidate pair."""
        return np.asfortranarray(self.ground_truth.boxes[self.pair_gt_indices])

    def expand_to_pairs(self, values: FloatArray) -> FloatArray:
        """Repeat (N, C) per-detection `values` as (P, C) rows, one per candidate pair.

        The result is column-major, like `pair_gt_boxes`, which speeds up per-coordinate arithmetic.
        """
        return values.T.take(self.pair_sample_indices, axis=1).T

    def match_boxes(self, boxes: FloatArray) -> SampleMatches:
        """Match each sampled detection to the ground truth that it overlaps most.

        Args:
            boxes: (N, 4) `xywh` boxes to use for the sampled detections.

        Returns:
            The matches with an IoU of at least `MIN_MATCH_IOU`. If several detections select the
            same ground truth, only the first is matched.
        """
        if len(self) == 0:
            return SampleMatches(self.pair_gt_indices, np.zeros(0))
        ious = compute_pair_ious(self.expand_to_pairs(boxes), self.pair_gt_boxes)
        best_ious = np.maximum.reduceat(ious, self.pair_offsets)
        is_best = (ious == best_ious[self.pair_sample_indices]) & (ious >= MIN_MATCH_IOU)
        candidates = np.where(is_best, self.pair_gt_indices, -1)
        gt_indices = np.maximum.reduceat(candidates, self.pair_offsets)
        is_matched = np.zeros(len(self), np.bool_)
        is_matched[np.unique(gt_indices, return_index=True)[1]] = True
        is_matched &= gt_indices >= 0
        return SampleMatches(
            np.where(is_matched, gt_indices, -1), np.where(is_matched, best_ious, 0)
        )


def compute_pair_ious(first: FloatArray, second: FloatArray) -> FloatArray:
    """Compute the (N,) row-wise IoU of two (N, 4) `xywh` arrays, with 0 where it is undefined."""
    ious = BoxIoU().compute_aligned(first, second)
    return np.where(np.isfinite(ious), ious, 0)


class TopKDetections(NamedTuple):
    """The K = `TOP_K` highest-scoring detections in each of I images, by descending score.

    Attributes:
        indices: (I, K) rows of the run, padded with -1.
        boxes: (I, K, 4) boxes, padded with NaN.
        scores: (I, K) scores, padded with NaN.
        labels: (I, K) labels. Padding entries are arbitrary.
    """

    indices: IndexArray
    boxes: FloatArray
    scores: FloatArray
    labels: Array

    @classmethod
    def from_detections(cls, detections: Detections) -> 'TopKDetections':
        """Select the top detections in every image of a non-empty run."""
        order = argsort_by_image_and_score(detections)
        images = detections.image[order]
        ranks = _compute_ranks_in_groups(images)
        is_top = ranks < TOP_K
        indices = np.full((detections.catalog.image_count, TOP_K), -1, np.int32)
        indices[images[is_top], ranks[is_top]] = order[is_top]
        # Break score ties by box position, which most faults preserve, instead of by file order.
        positions = np.where(indices < 0, np.inf, detections.boxes[indices, :2].sum(axis=2))
        scores = np.where(indices < 0, np.nan, detections.score[indices])
        indices = np.take_along_axis(indices, np.lexsort((positions, -scores)), axis=1)
        boxes = np.where(indices[..., None] < 0, np.nan, detections.boxes[indices])
        return cls(indices, boxes, scores, detections.label[indices])

    def select_images(self, image_indices: Array) -> 'TopKDetections':
        """Index the first axis of all fields."""
        return TopKDetections._make(column[image_indices] for column in self)


def sample_common_images(first: TopKDetections, second: TopKDetections) -> Array:
    """Return up to `MAX_SAMPLED_IMAGES` evenly spaced indices of images that both runs cover."""
    counts = np.minimum((first.indices >= 0).sum(axis=1), (second.indices >= 0).sum(axis=1))
    image_indices = np.flatnonzero(counts > 1)
    if len(image_indices) < MAX_SAMPLED_IMAGES:
        image_indices = np.flatnonzero(counts > 0)
    return image_indices[:: len(image_indices) // MAX_SAMPLED_IMAGES + 1]


def match_by_box(reference: TopKDetections, observed: TopKDetections) -> Array:
    """Match mutual nearest neighbors by edge distance, relative to the box size.

    Args:
        reference: The top detections of the reference run.
        observed: The top detections of the run under test, in the same images.

    Returns:
        (I, K) rank in `observed` for each entry of `reference`, or -1 if it is unmatched.
    """
    reference_xyxy, observed_xyxy = map(convert_to_xyxy, (reference.boxes, observed.boxes))
    box_sizes = np.abs(reference.boxes[..., 2:]).mean(axis=2, keepdims=True) + 1
    distances = compute_box_distances(reference_xyxy, observed_xyxy) / (4 * box_sizes)
    # One box can appear under several classes, so the label and the rank break ties.
    distances += np.where(_compare_labels(reference, observed), 0, 0.01)
    return _match_mutual_nearest(reference, observed, distances + 0.002 * _RANK_DISTANCES)


def match_by_score(reference: TopKDetections, observed: TopKDetections) -> Array:
    """Match by score, then by label and rank. See `match_by_box` for the shapes."""
    distances = _compute_distances(reference.scores, observed.scores)
    distances += np.where(_compare_labels(reference, observed), 0, 1e-4)
    return _match_mutual_nearest(reference, observed, distances + 1e-9 * _RANK_DISTANCES)


def match_by_class_rank(reference: TopKDetections, observed: TopKDetections) -> Array:
    """Match by label and by rank within the class. See `match_by_box` for the shapes."""
    class_ranks = (np.tril(_compare_labels(run, run)).sum(axis=2) for run in (reference, observed))
    is_equal = _compare_labels(reference, observed) & (_compute_distances(*class_ranks) == 0)
    return _match_mutual_nearest(reference, observed, np.where(is_equal, 0, np.inf))


def match_by_rank(reference: TopKDetections, observed: TopKDetections) -> Array:
    """Match by rank within the image. See `match_by_box` for the shapes."""
    return _match_mutual_nearest(reference, observed, _RANK_DISTANCES)


def gather_matched(column: FloatArray, matches: Array) -> FloatArray:
    """Reorder an (I, K, ...) `column` of the observed run by (I, K) `matches`; NaN if unmatched."""
    values = column[np.arange(len(matches))[:, None], matches]
    values[matches < 0] = np.nan
    return values


def compute_box_distances(first: FloatArray, second: FloatArray) -> FloatArray:
    """Compute the (I, K, K) pairwise L1 distances of two (I, K, 4) arrays in one box format."""
    distances = _compute_distances(first[..., 0], second[..., 0])
    for coordinate in range(1, 4):
        distances += _compute_distances(first[..., coordinate], second[..., coordinate])
    return distances


def _compute_ranks_in_groups(sorted_groups: Array) -> Array:
    return np.arange(len(sorted_groups)) - np.searchsorted(sorted_groups, sorted_groups)


def _compute_distances(first: Array, second: Array) -> Array:
    return np.abs(first[:, :, None] - second[:, None, :])


def _compare_labels(first: TopKDetections, second: TopKDetections) -> BoolArray:
    """Return an (I, K, K) mask that is True where the labels are equal."""
    return first.labels[:, :, None] == second.labels[:, None, :]


def _match_mutual_nearest(
    reference: TopKDetections, observed: TopKDetections, distances: Array
) -> Array:
    is_present = (reference.indices >= 0)[:, :, None] & (observed.indices >= 0)[:, None, :]
    distances = np.where(is_present & ~np.isnan(distances), distances, np.inf)
    nearest = distances.argmin(axis=2)
    is_mutual = np.take_along_axis(distances.argmin(axis=1), nearest, axis=1) == np.arange(TOP_K)
    return np.where(is_mutual & np.isfinite(distances.min(axis=2)), nearest, -1)
