"""One-to-one matching of the detections of two runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..ops.box_iou import BoxIoU
from ..ops.iou_function import PairIoUs
from ..structures.records import Detections, GroundTruth, Records
from ..utils.arrays import BoolArray, FloatArray, IndexArray
from ..utils.jit import jit_kernel
from ..utils.sorting import argsort_descending, group_by

# Near-identical boxes are matched first, so that an adjacent box cannot displace them.
MATCH_IOU_THRESHOLDS = (0.97, 0.85, 0.5)
# Real files contain zero-area boxes. With one pixel added, two equal ones have an IoU of 1.
_PADDED_IOU = BoxIoU(size_offset=1.0)
_CLASS_MISMATCH_COST = 0.02


@dataclass(frozen=True, eq=False)
class DetectionMatches:
    """M matches between two runs. Each detection occurs at most once.

    Attributes:
        a: (M,) detection indices in the first run.
        b: (M,) detection indices in the second run.
        iou: (M,) IoUs, with one pixel added to each width and height.
    """

    a: IndexArray
    b: IndexArray
    iou: FloatArray

    @property
    def swapped(self) -> 'DetectionMatches':
        """The same matches with the two runs exchanged."""
        return DetectionMatches(self.b, self.a, self.iou)

    def select(self, mask: BoolArray) -> 'DetectionMatches':
        """Return the matches for which the (M,) `mask` is True."""
        return DetectionMatches(self.a[mask], self.b[mask], self.iou[mask])


class _CostColumns(NamedTuple):
    """The columns of one run that the matching cost reads, besides the IoU."""

    score: FloatArray
    label: IndexArray


class _MatchState(NamedTuple):
    b_indices: IndexArray  # (A,) match of each detection of the first run, or -1
    ious: FloatArray  # (A,)
    is_b_matched: BoolArray  # (B,)


def match_detections(
    a: Detections,
    b: Detections,
    iou_thresholds: tuple[float, ...] = MATCH_IOU_THRESHOLDS,
    class_agnostic: bool = False,
) -> DetectionMatches:
    """Greedily match each detection of `a` to the one of `b` with the most similar box and score.

    Args:
        a: The first run, which is processed by descending score.
        b: The second run, with the same images.
        iou_thresholds: The minimum IoU of each pass over the unmatched detections.
        class_agnostic: If True, detections of different classes can match.

    Returns:
        The matches, by ascending index in `a`.
    """
    state = _MatchState(np.full(len(a), -1, np.int32), np.zeros(len(a)), np.zeros(len(b), np.bool_))
    a_columns, b_columns = _CostColumns(a.score, a.label), _CostColumns(b.score, b.label)
    order = argsort_by_image_and_score(a)
    for min_iou in iou_thresholds:
        a_unmatched = order[state.b_indices[order] < 0]
        b_unmatched = np.flatnonzero(~state.is_b_matched).astype(np.int32)
        for pairs in iterate_overlaps(a, a_unmatched, b, b_unmatched, min_iou, class_agnostic):
            _match_nearest(pairs, a_columns, b_columns, state)
    a_indices = np.flatnonzero(state.b_indices >= 0).astype(np.int32)
    return DetectionMatches(a_indices, state.b_indices[a_indices], state.ious[a_indices])


def argsort_by_image_and_score(detections: Detections) -> IndexArray:
    """Return the (D,) indices of `detections` by image, then by descending score."""
    by_score = argsort_descending(detections.score, np.arange(len(detections), dtype=np.int32))
    return group_by(detections.image, detections.catalog.image_count, by_score).indices


def iterate_overlaps(
    detections: Detections,
    detection_indices: IndexArray,
    targets: Records,
    target_indices: IndexArray,
    min_iou: float,
    class_agnostic: bool = False,
    iou_function: BoxIoU = _PADDED_IOU,
) -> Iterator[PairIoUs]:
    """Find the overlapping (detection, target) pairs in each image. Negative sizes count as 0.

    Args:
        detections: The first elements of the pairs.
        detection_indices: (N,) rows of `detections` to include, grouped by image.
        targets: The second elements: ground truth or detections, with the same images.
        target_indices: (M,) rows of `targets` to include.
        min_iou: The minimum IoU of a pair, above 0.
        class_agnostic: If True, include pairs of different classes.
        iou_function: The IoU definition.

    Yields:
        Chunks of pairs in the order of `detection_indices`. `gt_indices` are rows of `targets`.
    """

    def select_columns(records: Records, indices: IndexArray) -> dict[str, Any]:
        boxes = records.boxes.take(indices, axis=0)
        for sizes in boxes.T[2:]:
            np.maximum(sizes, 0, out=sizes)
        labels = np.zeros(len(indices), np.int32) if class_agnostic else records.label[indices]
        return {'image': records.image[indices], 'label': labels, 'boxes': boxes}

    queries = Detections(
        catalog=detections.catalog,
        score=detections.score[detection_indices],
        **select_columns(detections, detection_indices),
    )
    references = GroundTruth(
        catalog=detections.catalog,
        area=np.zeros(len(target_indices)),
        is_ignored=np.zeros(len(target_indices), np.bool_),
        **select_columns(targets, target_indices),
    )
    pair_source = iou_function.bind_host(references, queries, min_iou)
    for pairs in pair_source(np.arange(len(queries), dtype=np.int32)):
        yield PairIoUs(
            detection_indices[pairs.detection_indices], target_indices[pairs.gt_indices], pairs.ious
        )


@jit_kernel
def _match_nearest(pairs: PairIoUs, a: _CostColumns, b: _CostColumns, state: _MatchState) -> None:
    """Match each detection in `pairs` to its unmatched candidate with the lowest cost."""
    a_indices, b_indices, ious = pairs
    best_pair, min_cost = -1, np.inf
    for pair, a_index in enumerate(a_indices):
        b_index = b_indices[pair]
        a_score, b_score = a.score[a_index], b.score[b_index]
        cost = 1 - ious[pair]
        if a.label[a_index] != b.label[b_index]:
            cost += _CLASS_MISMATCH_COST
        cost += abs(a_score - b_score) / (abs(a_score) + abs(b_score) + 1e-300)
        if cost < min_cost and not state.is_b_matched[b_index]:
            best_pair, min_cost = pair, cost
        is_last_candidate = pair + 1 == len(a_indices) or a_indices[pair + 1] != a_index
        if is_last_candidate and best_pair >= 0:
            state.b_indices[a_index], state.ious[a_index] = b_indices[best_pair], ious[best_pair]
            state.is_b_matched[b_indices[best_pair]] = True
            best_pair, min_cost = -1, np.inf
