"""The text and tables of a diagnosis, shared by the terminal output and the HTML report."""

from dataclasses import astuple

from ..analysis.diagnosis import Diagnosis
from ..analysis.tide import ERROR_KINDS
from ..utils.text import sanitize_text
from .tables import Cell, Table, format_table

MAX_MISCLASSIFICATION_ROWS = 10
MIN_REPORTED_LOST_AP = 0.0005  # a smaller value is 0.000 when rounded


def format_diagnosis(diagnosis: Diagnosis, classwise: bool = False) -> str:
    """Format a diagnosis for the terminal.

    Args:
        diagnosis: The diagnosis to format.
        classwise: If True, include the score thresholds of each class.
    """
    blocks = [
        format_recommendation(diagnosis),
        *build_threshold_blocks(diagnosis, classwise),
        format_lost_ap_note(diagnosis),
        build_lost_ap_table(diagnosis),
    ]
    if diagnosis.confusion.misclassifications:
        blocks += [
            f'Most frequent misclassifications at score threshold {diagnosis.confusion.threshold}:',
            build_misclassification_table(diagnosis, MAX_MISCLASSIFICATION_ROWS),
        ]
    blocks.append(format_calibration_note(diagnosis))
    return '\n\n'.join(
        sanitize_text(block) if isinstance(block, str) else format_table(block) for block in blocks
    )


def format_recommendation(diagnosis: Diagnosis) -> str:
    """Describe the best-F1 operating point and the error type with the largest lost AP."""
    point = diagnosis.thresholds['best_f1']
    if point is None:
        return 'There are no true positives.'
    text = (
        f'The best F1 is at score threshold {point.threshold}, with precision '
        f'{point.precision:.2f} and recall {point.recall:.2f}.'
    )
    kind, loss = max(diagnosis.lost_ap.items(), key=lambda item: item[1].ap)
    if loss.ap < MIN_REPORTED_LOST_AP:
        return text
    return (
        f'{text} The error type with the largest lost AP is "{kind}" ({loss.ap:.3f} at IoU '
        f'{diagnosis.iou_thr:g}): {ERROR_KINDS[kind]}.'
    )


def format_lost_ap_note(diagnosis: Diagnosis) -> str:
    """Explain the values of `build_lost_ap_table`."""
    return (
        f'Lost AP is the gain in mean AP at IoU {diagnosis.iou_thr:g} (currently '
        f'{diagnosis.ap:.4f}) if only that error type is fixed. The gains are not additive.'
    )


def format_calibration_note(diagnosis: Diagnosis) -> str:
    """State and define the calibration error, or explain why it is undefined."""
    if diagnosis.calibration.error is None:
        return 'The calibration error is undefined: there are no scores or some are outside [0, 1].'
    return (
        f'The calibration error is {diagnosis.calibration.error:.4f}: the mean absolute difference '
        'between the score and the fraction of true positives in each score bin.'
    )


def build_threshold_blocks(diagnosis: Diagnosis, classwise: bool) -> list[str | Table]:
    """Build the table of pooled operating points and, if `classwise`, the table per class."""
    targets = [
        'best F1',
        f'precision >= {diagnosis.wanted_precision:g}',
        f'FP per image <= {diagnosis.max_fppi:g}',
    ]
    columns = ['threshold', 'precision', 'recall', 'F1', 'FP per image']
    rows = [
        [target, *(astuple(point) if point else [None] * len(columns))]
        for target, point in zip(targets, diagnosis.thresholds.values(), strict=True)
    ]
    # An empty format spec prints a threshold exactly; rounding would change the kept detections.
    pooled_table = Table(['target', *columns], rows, {'threshold': ''})
    if not classwise:
        return [pooled_table]
    class_rows = []
    for name, points in diagnosis.class_thresholds.items():
        row: list[Cell] = [name]
        for point in points.values():
            row += [point.threshold, point.recall] if point else [None, None]
        class_rows.append(row)
    columns = [column for target in targets for column in (target, 'recall')]
    return [
        pooled_table,
        'Per-class score threshold and recall for each target; n/a if no threshold meets it.',
        Table(['class', *columns], class_rows, dict.fromkeys(targets, '')),
    ]


def build_lost_ap_table(diagnosis: Diagnosis) -> Table:
    """Build a table with the lost AP, count and description of each error type."""
    rows = [
        (kind, loss.ap, loss.count, ERROR_KINDS[kind]) for kind, loss in diagnosis.lost_ap.items()
    ]
    return Table(['error type', 'lost AP', 'count', 'description'], rows)


def build_misclassification_table(diagnosis: Diagnosis, max_rows: int) -> Table:
    """Build a table of the `max_rows` most frequently confused class pairs."""
    rows = diagnosis.confusion.misclassifications[:max_rows]
    return Table(['ground truth', 'predicted as', 'count'], rows)
