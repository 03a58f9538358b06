"""The class confusion matrix at one score threshold."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..evaluation.curves import IGNORED
from ..evaluation.pipeline import reevaluate
from ..evaluation.result import Result
from ..utils.arrays import Array
from .tide import OTHER_CLASS, find_first_occurrences, find_nearest_ground_truth


class ConfusionCell(NamedTuple):
    gt_class: str | None  # None for false positives on the background
    predicted_class: str | None  # None for missed ground truth
    instance_count: int


@dataclass(frozen=True)
class ConfusionMatrix:
    """A sparse confusion matrix.

    Attributes:
        threshold: The minimum score of the included detections.
        cells: The nonzero cells, by descending count.
    """

    threshold: float
    cells: list[ConfusionCell]

    @property
    def misclassifications(self) -> list[ConfusionCell]:
        """The cells that count objects of one class predicted as another class."""
        return [
            cell
            for cell in self.cells
            if None not in cell and cell.gt_class != cell.predicted_class
        ]

    def matrix(self, max_classes: int | None = None) -> tuple[list[str], Array]:
        """Build the dense matrix, with the classes ordered by misclassifications, then by count.

        Args:
            max_classes: The number of classes to list. Any others are merged into one more entry.

        Returns:
            names: K class names.
            counts: (K + 1, K + 1) counts by ground-truth class and predicted class. The last row
                is the background, and the last column is the missed ground truth.
        """
        error_counts: Counter[str | None] = Counter()
        for gt_class, predicted_class, count in self.misclassifications:
            error_counts.update({gt_class: count, predicted_class: count})
        cell_names = (name for cell in self.cells for name in (cell.gt_class, cell.predicted_class))
        ranking = [name for name in dict.fromkeys(cell_names) if name is not None]
        ranking.sort(key=lambda name: -error_counts[name])
        names = ranking[:max_classes]
        indices: dict[str | None, int] = {None: -1}
        indices.update((name, min(rank, len(names))) for rank, name in enumerate(ranking))
        if merged_count := len(ranking) - len(names):
            names.append(f'({merged_count:,} more)')
        counts = np.zeros((len(names) + 1, len(names) + 1), np.int64)
        for gt_class, predicted_class, count in self.cells:
            counts[indices[gt_class], indices[predicted_class]] += count
        return names, counts


def compute_confusion_matrix(result: Result, threshold: float) -> ConfusionMatrix:
    """Compute the confusion matrix, with the protocol's matches on the diagonal.

    An unmatched object is assigned the class of the highest-scoring false positive that reaches
    the curves' IoU threshold with it.

    Args:
        result: An evaluation.
        threshold: The minimum score of the included detections.

    Returns:
        The sparse matrix.
    """
    is_included = (result.detections.score >= threshold) & (result.match_result.status != IGNORED)
    result = reevaluate(result, result.detections.select_rows(np.flatnonzero(is_included)))
    matches, gt_labels = result.match_result, result.ground_truth.label.astype(np.int64)
    is_gt_valid = matches.gt_valid[0]
    fp_indices = matches.score_order[matches.is_false_positive[matches.score_order]]
    fp_labels = result.detections.label[fp_indices]
    targets = find_nearest_ground_truth(
        result, fp_indices, is_gt_valid & ~matches.gt_matched, result.protocol.curve_iou
    ).indices[OTHER_CLASS]
    misclassified = find_first_occurrences(targets)

    names, background_label = [*result.class_names, None], len(result.class_names)
    predicted_labels = np.where(matches.gt_matched, gt_labels, background_label)
    predicted_labels[targets[misclassified]] = fp_labels[misclassified]
    # A cell's index in the flattened matrix is `row * len(names) + column`.
    gt_cells = (gt_labels * len(names) + predicted_labels)[is_gt_valid]
    fp_cells = background_label * len(names) + np.delete(fp_labels, misclassified).astype(np.int64)
    flat_indices, counts = np.unique(np.append(gt_cells, fp_cells), return_counts=True)
    order = np.argsort(-counts, kind='stable')
    entries = zip(*np.divmod(flat_indices[order], len(names)), counts[order].tolist(), strict=True)
    cells = [ConfusionCell(names[row], names[column], count) for row, column, count in entries]
    return ConfusionMatrix(threshold, cells)
