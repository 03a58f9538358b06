"""TIDE error analysis (Bolya et al., 2020): six error kinds, and the AP lost to each."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..evaluation.curves import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE
from ..evaluation.protocols.base import CURVE_AP_KEY
from ..evaluation.result import Result
from ..ops.box_iou import BoxIoU
from ..ops.iou_function import PairIoUs
from ..utils.arrays import Array, BoolArray, FloatArray, IndexArray
from ..utils.jit import jit_kernel
from ..utils.sorting import group_by
from .detection_matching import iterate_overlaps

ERROR_KINDS = {
    'class': 'the box matches an object of another class',
    'localization': 'the class is correct, but the IoU is too low',
    'both': 'the class is incorrect, and the IoU is too low',
    'duplicate': 'another detection already matched the object',
    'background': 'the box overlaps no object',
    'missed': 'an undetected object that no class or box fix would match',
}
CLASS, LOCALIZATION, BOTH, DUPLICATE, BACKGROUND, MISSED = range(len(ERROR_KINDS))
BACKGROUND_IOU = 0.1
SAME_CLASS, OTHER_CLASS = 0, 1  # indices on the first axis of `NearestGroundTruth`


@dataclass(frozen=True)
class APLoss:
    """The effect of one error kind.

    Attributes:
        count: The number of false positives or, for `missed`, of ground-truth objects.
        ap: The increase in mean AP if only this kind is fixed.
        per_class: The increase in AP of each class that has ground truth.
    """

    count: int
    ap: float
    per_class: dict[str, float]


class NearestGroundTruth(NamedTuple):
    """The highest-IoU ground truth of N detections, in the `SAME_CLASS` and in any `OTHER_CLASS`.

    Attributes:
        indices: (2, N) ground-truth indices; -1 where there is none.
        ious: (2, N) IoUs; 0 where there is none.
    """

    indices: IndexArray
    ious: FloatArray


def compute_lost_ap(result: Result) -> dict[str, APLoss]:
    """Measure how much AP each error kind costs, at the curves' IoU threshold.

    Args:
        result: An evaluation. Its protocol defines the matches and the AP.

    Returns:
        The loss for each key of `ERROR_KINDS`.
    """
    matches, gt_labels = result.match_result, result.ground_truth.label
    order, class_count = matches.score_order, result.ground_truth.catalog.class_count
    fp_indices = order[matches.tp_increments[order] == FALSE_POSITIVE]
    fp_kinds, targets = _classify_false_positives(result, fp_indices)
    # Only the highest-scoring error on an unmatched object can become a true positive.
    is_target_unavailable = np.append(matches.gt_matched, True)[targets]
    fixable = find_first_occurrences(np.where(is_target_unavailable, -1, targets))
    is_missed = matches.gt_valid[0] & ~matches.gt_matched
    is_missed[targets[fixable]] = False
    gt_counts = matches.gt_counts[0]

    def compute_fixed_ap(kind: int) -> FloatArray:
        tp_increments, labels = matches.tp_increments.copy(), result.detections.label.copy()
        fixed = fixable[fp_kinds[fixable] == kind]
        tp_increments[fp_indices[fp_kinds == kind]] = IGNORED
        tp_increments[fp_indices[fixed]] = TRUE_POSITIVE
        labels[fp_indices[fixed]] = gt_labels[targets[fixed]]
        fixed_gt_counts = gt_counts
        if kind == MISSED:
            fixed_gt_counts = gt_counts - np.bincount(gt_labels[is_missed], minlength=class_count)
        return _compute_class_ap(result, tp_increments, labels, fixed_gt_counts)

    base_ap = _compute_class_ap(result, matches.tp_increments, result.detections.label, gt_counts)
    averaged_class_count = sum(ap >= 0 for ap in result.get_class_values(CURVE_AP_KEY).values())
    error_counts = [*np.bincount(fp_kinds, minlength=MISSED).tolist(), int(is_missed.sum())]
    losses = {}
    for kind, kind_name in enumerate(ERROR_KINDS):
        deltas = compute_fixed_ap(kind) - base_ap
        classes = zip(result.class_names, deltas.clip(0).tolist(), gt_counts, strict=True)
        losses[kind_name] = APLoss(
            count=error_counts[kind],
            ap=max(float(deltas.sum()), 0) / max(averaged_class_count, 1),
            per_class={name: delta for name, delta, gt_count in classes if gt_count},
        )
    return losses


def find_nearest_ground_truth(
    result: Result, detection_indices: IndexArray, gt_mask: BoolArray, min_iou: float
) -> NearestGroundTruth:
    """Find the ground truth that each detection overlaps most. Other shapes use their boxes.

    Args:
        result: An evaluation.
        detection_indices: (N,) indices into `result.detections`.
        gt_mask: (G,) ground truth to search.
        min_iou: Pairs with a lower IoU are skipped.

    Returns:
        (2, N) indices and IoUs, in the order of `detection_indices`.
    """
    detections, ground_truth = result.detections, result.ground_truth
    iou_function = result.protocol.iou_function
    box_iou = iou_function if isinstance(iou_function, BoxIoU) else BoxIoU()
    by_image = group_by(detections.image, detections.catalog.image_count, detection_indices).indices
    gt_indices, shape = np.flatnonzero(gt_mask).astype(np.int32), (2, len(detections))
    nearest = NearestGroundTruth(np.full(shape, -1, np.int32), np.zeros(shape))
    for pairs in iterate_overlaps(
        detections, by_image, ground_truth, gt_indices, min_iou, True, box_iou
    ):
        _update_nearest(pairs, detections.label, ground_truth.label, nearest)
    return NearestGroundTruth(
        nearest.indices[:, detection_indices], nearest.ious[:, detection_indices]
    )


def find_first_occurrences(values: Array) -> Array:
    """Return the index of the first occurrence of each non-negative value in the (N,) `values`."""
    indices = np.flatnonzero(values >= 0)
    return indices[np.unique(values[indices], return_index=True)[1]]


def _classify_false_positives(result: Result, fp_indices: IndexArray) -> tuple[Array, IndexArray]:
    """Return the (N,) error kinds, and the ground truth that each would match if fixed, or -1."""
    matches, iou_thr = result.match_result, result.protocol.curve_iou
    gt_indices, (same_class_iou, other_class_iou) = find_nearest_ground_truth(
        result, fp_indices, matches.gt_valid[0], min(BACKGROUND_IOU, iou_thr)
    )
    # A high box IoU alone is not enough: the protocol's IoU function may have rejected the pair.
    is_gt_matched = np.append(matches.gt_matched, False)[gt_indices[SAME_CLASS]]
    is_duplicate = (same_class_iou > iou_thr) & is_gt_matched
    conditions = {  # The first true condition applies, in TIDE's order.
        LOCALIZATION: (same_class_iou > 0) & ~is_duplicate,
        CLASS: other_class_iou >= iou_thr,
        DUPLICATE: is_duplicate,
        BACKGROUND: other_class_iou <= BACKGROUND_IOU,
    }
    kinds = np.select(list(conditions.values()), list(conditions), BOTH)
    targets = np.select(
        [kinds == LOCALIZATION, kinds == CLASS],
        [gt_indices[SAME_CLASS], gt_indices[OTHER_CLASS]],
        -1,
    )
    return kinds, targets


def _compute_class_ap(
    result: Result, tp_increments: Array, labels: IndexArray, gt_counts: Array
) -> FloatArray:
    """Return the (classes,) AP for the (D,) `tp_increments` and `labels`; 0 if `gt_counts` is 0."""
    order, offsets = group_by(labels, len(gt_counts), result.match_result.score_order)
    class_ap = np.zeros(len(gt_counts))
    for label, (start, end) in enumerate(pairwise(offsets)):
        if gt_counts[label]:
            class_ap[label] = result.protocol.ap_reducer.compute_from_increments(
                result.match_result, order[start:end], tp_increments, int(gt_counts[label])
            )
    return class_ap


@jit_kernel
def _update_nearest(
    pairs: PairIoUs, labels: IndexArray, gt_labels: IndexArray, nearest: NearestGroundTruth
) -> None:
    """Store in `nearest` each of `pairs` whose IoU exceeds the stored one."""
    for pair, iou in enumerate(pairs.ious):
        index, gt_index = pairs.detection_indices[pair], pairs.gt_indices[pair]
        row = SAME_CLASS if labels[index] == gt_labels[gt_index] else OTHER_CLASS
        if iou > nearest.ious[row, index]:
            nearest.indices[row, index], nearest.ious[row, index] = gt_index, iou
