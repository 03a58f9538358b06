"""ROC, PR and F1 plots, including those of the face benchmarks and of several runs.

Each `plot_*` function returns an (H, W, 3) uint8 RGB array.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from ..evaluation.curves import Curve
from ..evaluation.protocols.base import CONTINUOUS_CURVE, CURVE_AP_KEY, Protocol
from ..evaluation.protocols.faces import FDDB_FP_COUNTS
from ..evaluation.result import Result
from ..formats.fddb_roc import PublishedCurve
from ..utils.arrays import Array, FloatArray
from ..utils.errors import Finding
from ..utils.text import truncate_name
from . import canvas

GRID_SIZE = 1500  # the decimation grid of a line; finer than a plot's pixels
BACKGROUND_GRID_SIZE = 100  # coarser, because the many gray lines dominate the rendering time
MAX_LEGEND_CLASSES = 9
EXTREME_CLASS_COUNT = 3  # with more classes, the legend has this many with the highest/lowest AP
CLASS_COLORS = [colormaps['tab10'](index) for index in (0, 2, 9, 1, 3, 6, 4, 5, 8)]
FDDB_MAX_FP_COUNT, FDDB_LEGEND_FP_COUNT = FDDB_FP_COUNTS[-1], 1000


@dataclass(frozen=True)
class PlotData:
    """The attributes of a `Result` that the plots read, which are cheap to pickle."""

    protocol: Protocol
    metrics: dict[str, float]
    findings: tuple[Finding, ...]
    curve: Curve
    mean_curve_ap: float
    other_curves: dict[str, Curve]
    class_curves: dict[str, Curve]
    per_class: dict[str, dict[str, float]]

    @classmethod
    def from_result(cls, result: Result) -> 'PlotData':
        """Copy the plotted attributes of `result`."""
        return cls(*(getattr(result, field.name) for field in fields(cls)))


PlotSource = Result | PlotData
PlotFunction = Callable[[PlotSource], Array]


class Line(NamedTuple):
    """The (N,) coordinates of a polyline's vertices."""

    x: FloatArray
    y: FloatArray


def compute_roc_line(curve: Curve, grid_size: int = GRID_SIZE) -> Line:
    """Compute the ROC line of a curve.

    Args:
        curve: The curve to decimate.
        grid_size: The number of decimation cells along each axis.

    Returns:
        The false positives per image and the true positive rate, starting at (0, 0).
    """
    curve = curve.drop_collinear_points()
    fppi, recall = np.append(0.0, curve.fppi), np.append(0.0, curve.recall)
    indices = _decimate_points(np.log1p(np.append(0, curve.fp)), recall, grid_size)
    return Line(fppi[indices], recall[indices])


def compute_pr_line(curve: Curve, grid_size: int = GRID_SIZE) -> Line:
    """Compute the PR line of a curve.

    Args:
        curve: The curve to decimate.
        grid_size: The number of decimation cells along each axis.

    Returns:
        Recall and precision as a step function, because linear interpolation would show
        precisions that no threshold gives.
    """
    curve = curve.drop_collinear_points()
    indices = _decimate_points(curve.recall, curve.precision, grid_size)
    recall = np.append(0.0, curve.recall[indices])
    return Line(recall.repeat(2)[1:-1], curve.precision[indices].repeat(2))


def compute_f1_line(curve: Curve, grid_size: int = GRID_SIZE) -> Line:
    """Compute the F1 line of a curve.

    Args:
        curve: The curve to decimate.
        grid_size: The number of decimation cells along each axis.

    Returns:
        The score threshold and F1, which is constant from each score down to the next.
    """
    f1 = curve.f1
    indices = _decimate_points(curve.score, f1, grid_size)
    return Line(curve.score[indices].repeat(2)[1:], f1[indices].repeat(2)[:-1])


def plot_roc(result: PlotSource) -> Array:
    """Plot the pooled and per-class ROC curves of `result`."""
    [axes] = _create_class_panels(result)
    _draw_roc(axes, result)
    return canvas.render_pixels(axes)


def plot_pr(result: PlotSource) -> Array:
    """Plot the pooled and per-class PR curves of `result`."""
    [axes] = _create_class_panels(result)
    _draw_pr(axes, result)
    return canvas.render_pixels(axes)


def plot_roc_and_pr(result: PlotSource) -> Array:
    """Plot the ROC and PR curves of `result` in two panels."""
    roc_axes, pr_axes = _create_class_panels(result, 2)
    _draw_roc(roc_axes, result)
    _draw_pr(pr_axes, result)
    return canvas.render_pixels(pr_axes)


def plot_f1(result: PlotSource) -> Array:
    """Plot the pooled and per-class F1 of `result` against the score threshold."""
    best_f1, threshold = result.metrics['best_f1'], result.metrics['best_f1_threshold']
    [axes] = _create_class_panels(result)
    pooled_label = f'best F1 {best_f1:.3f} at {threshold:.3g}'
    _draw_class_lines(axes, result, compute_f1_line, pooled_label, 'best_f1', 'best F1')
    scores = result.curve.score
    if len(scores):
        axes.plot(threshold, best_f1, 'o', color='black', markersize=5, zorder=5, clip_on=False)
    axes.set_xlim(scores.min(initial=0), scores.max(initial=1))
    canvas.configure_axes(axes, f'F1 at IoU {result.protocol.curve_iou:g}', 'Score threshold', 'F1')
    return canvas.render_pixels(axes)


PLOT_FUNCTIONS: dict[str, PlotFunction] = {'roc': plot_roc, 'pr': plot_pr, 'f1': plot_f1}


def plot_roc_comparison(results: Mapping[str, Result]) -> Array:
    """Plot the pooled ROC curves of `results`, which are keyed by label, baseline first."""
    lines = {
        f'{label}: AUC {result.metrics["auc"]:.3f}': compute_roc_line(result.curve)
        for label, result in results.items()
    }
    axes, baseline = _draw_run_lines(lines), next(iter(results.values()))
    canvas.configure_roc_axes(axes, baseline.protocol, baseline.curve.image_count)
    return canvas.render_pixels(axes)


def plot_pr_comparison(results: Mapping[str, Result]) -> Array:
    """Plot the pooled PR curves of `results`, which are keyed by label, baseline first."""
    lines = {
        f'{label}: AP {result.mean_curve_ap:.3f}': compute_pr_line(result.curve)
        for label, result in results.items()
    }
    axes = _draw_run_lines(lines)
    canvas.configure_pr_axes(axes, next(iter(results.values())).protocol)
    return canvas.render_pixels(axes)


def get_face_plot_functions(
    result: PlotSource, published: Sequence[PublishedCurve]
) -> dict[str, PlotFunction]:
    """Select the face benchmark plots that apply to a result.

    Args:
        result: The result, whose protocol's curves determine the plots.
        published: The curves of other methods, for the FDDB plots.

    Returns:
        The plot functions by file stem. It is empty for a protocol with only the main curve.
    """
    if result.protocol.subset_names:
        return {'pr_subsets': plot_subset_pr}
    if CONTINUOUS_CURVE not in result.other_curves:
        return {}
    return {
        f'roc_{kind}': partial(plot_fddb_roc, kind=kind, published=published)
        for kind in ('discrete', CONTINUOUS_CURVE)
    }


def plot_fddb_roc(result: PlotSource, kind: str, published: Sequence[PublishedCurve]) -> Array:
    """Plot FDDB's `discrete` or `continuous` ROC curve with the `published` curves of that kind."""
    is_continuous = kind == CONTINUOUS_CURVE
    curve = result.other_curves[CONTINUOUS_CURVE] if is_continuous else result.curve
    methods = [method for method in published if method.is_continuous == is_continuous]
    [axes] = canvas.create_panels(legend_entry_count=2 + len(methods))
    detector = PublishedCurve('this detector', is_continuous, curve.fp, curve.recall)
    handles = [_draw_fddb_line(axes, detector, color='black', linewidth=2, zorder=3)]
    # The styles are indexed over both kinds, so that a method has the same style in both plots.
    method_names = list(dict.fromkeys(method.name for method in published))
    for method in sorted(methods, key=_get_legend_rate, reverse=True):
        dash_index, color_index = divmod(method_names.index(method.name) % 30, 10)
        color, line_style = colormaps['tab10'](color_index), ('-', '--', ':')[dash_index]
        handles.append(
            _draw_fddb_line(axes, method, color=color, linestyle=line_style, linewidth=1.1)
        )
    axes.set_xlim(-10, FDDB_MAX_FP_COUNT)
    canvas.configure_axes(axes, f'FDDB, {kind} score', 'False positives', 'True positive rate')
    note = f'Legend: true positive rate at {FDDB_LEGEND_FP_COUNT:,} false positives'
    if any(finding.kind == 'not_official' for finding in result.findings):
        note = f'Not official: the image sizes are unknown\n{note}'
    axes.text(0.99, 0.03, note, ha='right', fontsize=7, color='0.4', transform=axes.transAxes)
    canvas.add_legend(axes, handles)
    return canvas.render_pixels(axes)


def plot_subset_pr(result: PlotSource) -> Array:
    """Plot the PR curve of each WIDER FACE subset in a separate panel."""
    protocol = result.protocol
    subsets = protocol.subset_names[::-1]
    ap_keys = {spec.curve_name: spec.key for spec in protocol.metrics}
    panels = canvas.create_panels(len(subsets), legend_entry_count=1)
    for axes, subset in zip(panels, subsets, strict=True):
        line = compute_pr_line(result.other_curves[subset])
        label = f'AP {result.metrics[ap_keys[subset]]:.3f}'
        canvas.add_legend(axes, axes.plot(*line, color='black', linewidth=2, label=label))
        canvas.configure_pr_axes(axes, protocol, f'WIDER FACE {subset}')
    return canvas.render_pixels(panels[0])


def _decimate_points(x: FloatArray, y: FloatArray, grid_size: int) -> Array:
    """Return the first and last index of each run of the (N,) points within one grid cell."""
    if len(x) <= grid_size:
        return np.arange(len(x))
    is_boundary = np.zeros(len(x) - 1, np.bool_)
    for values in x, y:
        cells = np.floor(values * (grid_size / (np.ptp(values) or 1)))
        is_boundary |= cells[1:] != cells[:-1]
    return np.flatnonzero(np.append(True, is_boundary) | np.append(is_boundary, True))


def _partition_classes(result: PlotSource) -> tuple[list[str], list[str]]:
    """Split the classes that have ground truth into legend classes and background classes."""
    if len(result.per_class) == 1:
        return [], []
    names = [name for name, curve in result.class_curves.items() if curve.gt_count]
    if len(names) <= MAX_LEGEND_CLASSES:
        return names, []  # unsorted, so that each class has the same color in every epoch
    names.sort(key=lambda name: -result.per_class[name][CURVE_AP_KEY])
    count = EXTREME_CLASS_COUNT
    return names[:count] + names[-count:], names[count:-count]


def _create_class_panels(result: PlotSource, panel_count: int = 1) -> list[Axes]:
    """Create panels with space for the legend of `_draw_class_lines`."""
    legend_classes, background_classes = _partition_classes(result)
    return canvas.create_panels(panel_count, len(legend_classes) + (2 if background_classes else 1))


def _draw_roc(axes: Axes, result: PlotSource) -> None:
    protocol, pooled_label = result.protocol, f'AUC {result.metrics["auc"]:.3f}'
    _draw_class_lines(axes, result, compute_roc_line, pooled_label, 'auc', 'AUC')
    canvas.configure_roc_axes(axes, protocol, result.curve.image_count)
    axes.axvspan(0, protocol.max_fppi, color='tab:blue', alpha=0.05, linewidth=0, zorder=0)
    axes.annotate(
        'AUC range ', (protocol.max_fppi, 0.015), ha='right', fontsize=7, color='0.4', zorder=5
    )


def _draw_pr(axes: Axes, result: PlotSource) -> None:
    protocol = result.protocol
    is_primary_ap = protocol.primary_spec.reducer == protocol.ap_reducer
    if is_primary_ap and protocol.iou_thrs == (protocol.curve_iou,):
        metric_name = protocol.primary_metric
    else:
        metric_name = 'mean AP' if len(result.per_class) > 1 else 'AP'
    pooled_label = f'{metric_name} {result.mean_curve_ap:.3f}'
    _draw_class_lines(axes, result, compute_pr_line, pooled_label, CURVE_AP_KEY, 'AP')
    canvas.configure_pr_axes(axes, protocol)


def _draw_class_lines(
    axes: Axes,
    result: PlotSource,
    compute_line: Callable[[Curve, int], Line],
    pooled_label: str,
    metric_key: str,
    metric_name: str,
) -> None:
    """Draw the pooled line in black, legend classes in color and background classes in gray."""

    def draw_line(curve: Curve, label: str, **style: Any) -> Artist:
        line = compute_line(curve, GRID_SIZE)
        return axes.plot(*line, marker='.' if len(line.x) == 1 else '', label=label, **style)[0]

    legend_classes, background_classes = _partition_classes(result)
    pooled_name = truncate_name(*result.per_class) if len(result.per_class) == 1 else 'all classes'
    label = f'{pooled_name}: {pooled_label}'
    handles = [draw_line(result.curve, label, color='black', linewidth=2, zorder=4)]
    for name, color in zip(legend_classes, CLASS_COLORS, strict=False):
        label = f'{truncate_name(name)}: {metric_name} {result.per_class[name][metric_key]:.3f}'
        handles.append(
            draw_line(result.class_curves[name], label, color=color, linewidth=1.1, zorder=3)
        )
    if background_classes:
        lines = [
            np.column_stack(compute_line(result.class_curves[name], BACKGROUND_GRID_SIZE))
            for name in background_classes
        ]
        label = f'{len(lines)} classes with intermediate AP'
        collection = LineCollection(lines, colors='0.8', linewidths=0.4, zorder=2, label=label)
        axes.add_collection(collection, autolim=False)
        handles.insert(1 + EXTREME_CLASS_COUNT, collection)
    if not len(result.curve.score):
        axes.text(0.5, 0.5, 'No detections', ha='center', color='0.4', transform=axes.transAxes)
    canvas.add_legend(axes, handles)


def _draw_run_lines(lines: Mapping[str, Line]) -> Axes:
    """Draw `lines` by label: the first wide and the others dashed, so equal lines stay visible."""
    [axes] = canvas.create_panels(legend_entry_count=len(lines))
    for index, (label, line) in enumerate(lines.items()):
        style = dict(linewidth=1.2, dashes=(4, 1 + index)) if index else dict(linewidth=2.2)
        axes.plot(*line, color=f'C{index}', label=label, **style)
    canvas.add_legend(axes, axes.get_lines())
    return axes


def _draw_fddb_line(axes: Axes, curve: PublishedCurve, **style: Any) -> Artist:
    """Draw `curve` from (0, 0) to its first point beyond the x range."""
    point_count = np.count_nonzero(curve.false_positives <= FDDB_MAX_FP_COUNT) + 1
    x, y = (
        np.append(0, values[:point_count])
        for values in (curve.false_positives, curve.true_positive_rate)
    )
    label = f'{truncate_name(curve.name)} ({_get_legend_rate(curve):.3f})'
    return axes.plot(x, y, label=label, **style)[0]


def _get_legend_rate(curve: PublishedCurve) -> float:
    """Return the true positive rate at `FDDB_LEGEND_FP_COUNT` false positives."""
    rates = curve.true_positive_rate[curve.false_positives <= FDDB_LEGEND_FP_COUNT]
    return float(rates[-1]) if len(rates) else 0.0
