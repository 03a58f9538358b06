"""The plot of a diagnosis: lost AP, the confusion matrix and the score calibration."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ..analysis.confusion_matrix import ConfusionMatrix
from ..analysis.diagnosis import Calibration, Diagnosis
from ..utils.arrays import Array
from ..utils.text import truncate_name
from . import canvas

MAX_MATRIX_CLASSES = 10


def plot_diagnosis(diagnosis: Diagnosis) -> Array:
    """Plot `diagnosis` in three panels, and return an (H, W, 3) uint8 RGB array."""
    lost_ap_axes, matrix_axes, calibration_axes = canvas.create_panels(3, legend_entry_count=4)
    _draw_lost_ap(lost_ap_axes, diagnosis)
    _draw_confusion_matrix(matrix_axes, diagnosis.confusion)
    _draw_calibration(calibration_axes, diagnosis.calibration)
    return canvas.render_pixels(lost_ap_axes)


def _draw_lost_ap(axes: Axes, diagnosis: Diagnosis) -> None:
    lost_aps = [loss.ap for loss in diagnosis.lost_ap.values()]
    axes.bar_label(axes.bar(list(diagnosis.lost_ap), lost_aps), fmt='%.3f', fontsize=9)
    title = f'Lost AP at IoU {diagnosis.iou_thr:g} (mean AP {diagnosis.ap:.3f})'
    canvas.configure_axes(axes, title, 'Error type', 'AP gain if only this type is fixed')
    axes.set_ylim(0, 1.15 * max(*lost_aps, 0.01))
    axes.grid(False, axis='x')


def _draw_confusion_matrix(axes: Axes, confusion: ConfusionMatrix) -> None:
    class_names, counts = confusion.matrix(MAX_MATRIX_CLASSES)
    row_fractions = counts / counts.sum(axis=1, keepdims=True).clip(1)
    title = f'Confusion matrix at score threshold {confusion.threshold}'
    canvas.configure_axes(axes, title, 'Predicted as', 'Ground truth')
    axes.imshow(row_fractions, cmap='Blues', vmin=0, vmax=1, aspect='auto')
    axes.set_ylim(len(class_names) + 0.5, -0.5)
    for row, column in zip(*np.nonzero(counts), strict=True):
        color = 'white' if row_fractions[row, column] > 0.5 else 'black'
        axes.text(column, row, counts[row, column], color=color, size=6, ha='center', va='center')
    labels, ticks = [truncate_name(name) for name in class_names], range(len(counts))
    text_style: dict[str, Any] = dict(fontsize=7, parse_math=False, usetex=False)
    axes.set_xticks(ticks, [*labels, 'missed'], rotation=30, ha='right', **text_style)
    axes.set_yticks(ticks, [*labels, 'background'], **text_style)
    axes.grid(False)
    box = axes.get_position()  # class names need a wider left margin than numeric tick labels
    axes.set_position((box.x0 + box.width / 6, box.y0, box.width * 5 / 6, box.height))


def _draw_calibration(axes: Axes, calibration: Calibration) -> None:
    title = 'Calibration'
    if calibration.error is not None:
        axes.plot([0, 1], [0, 1], '--', color='0.6', linewidth=1)
        title += f' (error {calibration.error:.3f})'
    axes.plot(calibration.score, calibration.precision, 'o-', color='black', markersize=4)
    canvas.configure_axes(axes, title, 'Mean score', 'Fraction of true positives')
