"""The HTML report of one evaluation."""

from ..analysis.diagnosis import Diagnosis
from ..evaluation.result import UNDEFINED_VALUE, Result
from ..utils.errors import InputError
from ..utils.text import format_metric_label
from ..visualization.overlays import OverlayRenderer
from ..visualization.plotly_charts import (
    MAX_MATRIX_CLASSES,
    CurveCharts,
    build_bar_chart,
    build_calibration_chart,
    build_confusion_chart,
)
from .diagnosis import (
    build_lost_ap_table,
    build_misclassification_table,
    build_threshold_blocks,
    format_calibration_note,
    format_lost_ap_note,
    format_recommendation,
)
from .html import Block, EmbeddedImage, Page, Section
from .tables import CURVE_METRICS, Table, build_class_table, format_dataset_counts, to_metric_cell

MAX_OVERLAYS = 9
MAX_MISCLASSIFICATION_ROWS = 200


def build_evaluation_page(result: Result, diagnosis: Diagnosis) -> Page:
    """Build report.html for an evaluation.

    Args:
        result: The evaluation to report.
        diagnosis: The diagnosis of `result`.
    """
    title = (
        f'{format_dataset_counts(result)}, {result.counts["detections"]:,} detections. '
        f'Curves and error analysis use IoU {result.protocol.curve_iou:g}.'
    )
    lost_aps = {kind: loss.ap for kind, loss in diagnosis.lost_ap.items()}
    lost_ap_chart = build_bar_chart('', lost_aps, 'AP gain if fixed')
    calibration_chart = build_calibration_chart(diagnosis.calibration)
    metric_cells = [to_metric_cell(value) for value in result.metrics.values()]
    class_count = len(result.class_names)
    sections = [
        Section('Curves', [_build_curve_charts(result)]),
        Section(
            'Lost AP by error type',
            [format_lost_ap_note(diagnosis), lost_ap_chart, build_lost_ap_table(diagnosis)],
        ),
        Section('Score thresholds', build_threshold_blocks(diagnosis, classwise=class_count > 1)),
        Section('Per-class metrics', [_build_class_error_table(result, diagnosis)]),
        Section('Confusion matrix', _build_confusion_blocks(diagnosis, class_count)),
        Section('Calibration', [format_calibration_note(diagnosis), calibration_chart]),
        Section('Images with the most errors', _build_overlay_blocks(result)),
        Section('All metrics', [Table(list(result.metrics), [metric_cells])]),
    ]
    findings = list(dict.fromkeys([*diagnosis.faults, *result.findings]))
    summary = _format_page_summary(result, diagnosis)
    return Page(title, summary, sections, _format_metric_tiles(result), findings)


def _format_page_summary(result: Result, diagnosis: Diagnosis) -> str:
    if result.counts['ground_truth']:
        text = f'{result.protocol.primary_metric} is {result.primary_value:.4f}'
    else:
        text = 'There is no ground truth'
    if not diagnosis.faults:
        return f'{text}. {format_recommendation(diagnosis)}'
    kinds = ', '.join(fault.kind for fault in diagnosis.faults)
    return f'{text}, but a probable pipeline fault ({kinds}) degrades it. Fix the fault first.'


def _format_metric_tiles(result: Result) -> dict[str, str]:
    """Format the primary, summary and curve metrics that are defined, by label."""
    protocol = result.protocol
    directions = {spec.key: spec.higher_is_better for spec in protocol.metrics}
    return {
        format_metric_label(key, directions[key]): f'{result.metrics[key]:.4f}'
        for key in (protocol.primary_metric, *protocol.summary_metrics, *CURVE_METRICS)
        if result.metrics.get(key, UNDEFINED_VALUE) != UNDEFINED_VALUE
    }


def _build_curve_charts(result: Result) -> CurveCharts:
    subsets = {name: result.other_curves[name] for name in reversed(result.protocol.subset_names)}
    views = {'all classes': subsets or {'all classes': result.curve}}
    if len(result.class_curves) > 1:
        views |= {f'class: {name}': {name: curve} for name, curve in result.class_curves.items()}
    return CurveCharts(views)


def _build_class_error_table(result: Result, diagnosis: Diagnosis) -> Table:
    """Extend the per-class table with the lost AP of each error type."""
    table = build_class_table(result)
    rows = [
        [*row, *(loss.per_class.get(name) for loss in diagnosis.lost_ap.values())]
        for name, row in zip(result.per_class, table.rows, strict=True)
    ]
    return Table([*table.columns, *(f'lost AP: {kind}' for kind in diagnosis.lost_ap)], rows)


def _build_confusion_blocks(diagnosis: Diagnosis, class_count: int) -> list[Block]:
    note = f'The score threshold is {diagnosis.confusion.threshold}.'
    if class_count > MAX_MATRIX_CLASSES:
        note += f' The matrix shows the {MAX_MATRIX_CLASSES} most frequently confused classes.'
    blocks: list[Block] = [note, build_confusion_chart(diagnosis.confusion)]
    if diagnosis.confusion.misclassifications:
        blocks.append(build_misclassification_table(diagnosis, MAX_MISCLASSIFICATION_ROWS))
    return blocks


def _build_overlay_blocks(result: Result) -> list[Block]:
    if not any(result.ground_truth.catalog.image_paths):
        return ['No image files were found. Pass their directory as the "images" option.']
    renderer, images, error_notes = OverlayRenderer(result), [], []
    for index in renderer.rank_images_by_errors()[:MAX_OVERLAYS]:
        try:
            images.append(EmbeddedImage(renderer.draw(index), renderer.names[index]))
        except InputError as error:
            error_notes.append(f'Not shown: {error}')
    note = 'Images are ranked by false positives plus missed objects at the best-F1 threshold.'
    return [note, *images, *error_notes[:1]]
