"""Chart specifications that plotly.js renders in the HTML reports."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np

from ..analysis.bootstrap import Interval
from ..analysis.confusion_matrix import ConfusionMatrix
from ..analysis.diagnosis import Calibration
from ..evaluation.curves import Curve
from ..utils.text import sanitize_text, truncate_name

# A page must stay below 10 MB. plotly.js takes almost half of that, and a point about 17 bytes.
MAX_POINTS_PER_PAGE, MAX_POINTS_PER_CURVE = 100_000, 1200
MAX_MATRIX_CLASSES = 24
BLUE, GREEN, RED = '#2563a8', '#2e8b57', '#c8402f'


@dataclass(frozen=True)
class Chart:
    """A plotly.js chart. User-provided text in it must be escaped with `_escape_label`.

    Attributes:
        traces: The plotly.js traces.
        layout: The plotly.js layout, with plain strings as titles.
        is_wide: If True, the chart takes the full width of the page.
    """

    traces: Sequence[Mapping[str, Any]]
    layout: Mapping[str, Any] = field(default_factory=dict)
    is_wide: bool = False


@dataclass(frozen=True)
class CurveCharts:
    """A row of ROC, PR and F1 charts, with tooltips and a menu that selects a view.

    Attributes:
        views: The curves to overlay, by view name and curve name, as in
            `{'all classes': {'A': a.curve, 'B': b.curve}, 'class: cat': {...}}`. The first view
            has the highest resolution.
    """

    views: Mapping[str, Mapping[str, Curve]]

    def serialize_views(self) -> list[list[dict[str, Any]]]:
        """Return the subsampled curves of each view, in the format that page.js reads."""
        curve_count = max(sum(map(len, self.views.values())), 1)
        max_points = min(MAX_POINTS_PER_PAGE // curve_count, MAX_POINTS_PER_CURVE)
        return [
            [
                _serialize_curve(name, curve, max_points if index else MAX_POINTS_PER_CURVE)
                for name, curve in curves.items()
            ]
            for index, curves in enumerate(self.views.values())
        ]


def build_bar_chart(title: str, values: Mapping[str, float], axis_title: str) -> Chart:
    """Build a horizontal bar chart.

    Args:
        title: The chart's title.
        values: The length of each bar by label, from top to bottom.
        axis_title: The title of the value axis.
    """
    bars = dict(
        type='bar',
        orientation='h',
        x=list(values.values()),
        y=list(range(len(values))),
        texttemplate='%{x:.4f}',
        hoverinfo='skip',
        marker=dict(color=BLUE),
    )
    y_axis = _build_label_axis(list(values), autorange='reversed', zeroline=False)
    layout = dict(title=_escape_label(title), xaxis=dict(title=axis_title), yaxis=y_axis)
    return Chart([bars], layout)


def build_waterfall_chart(
    start_label: str,
    start_value: float,
    steps: Mapping[str, Interval],
    end_label: str,
    axis: str,
    higher_is_better: bool = True,
) -> Chart:
    """Build a waterfall chart with confidence intervals.

    Args:
        start_label: The label of the first bar.
        start_value: Its value.
        steps: The delta of each step, by label.
        end_label: The label of the last bar.
        axis: The title of the value axis.
        higher_is_better: Whether an increase has the color of an improvement.
    """
    labels = [start_label, *steps, end_label]
    deltas, lows, highs = np.array(list(map(astuple, steps.values())), float).reshape(-1, 3).T
    levels = start_value + np.append(0, deltas.cumsum())
    texts = [f'{start_value:.4f}', *(f'{delta:+.4f}' for delta in deltas), f'{levels[-1]:.4f}']
    tooltips = [
        f'{_escape_label(label)}: {text}' for label, text in zip(labels, texts, strict=True)
    ]
    for index, (low, high) in enumerate(zip(lows, highs, strict=True), 1):
        tooltips[index] += f' (95% CI {low:+.4f} to {high:+.4f})'
    bars = dict(
        type='waterfall',
        x=list(range(len(labels))),
        y=[start_value, *deltas, 0],
        measure=['absolute', *['relative'] * len(steps), 'total'],
        hovertext=tooltips,
        hoverinfo='text',
        increasing=dict(marker=dict(color=GREEN if higher_is_better else RED)),
        decreasing=dict(marker=dict(color=RED if higher_is_better else GREEN)),
        totals=dict(marker=dict(color=BLUE)),
        connector=dict(line=dict(color='#999', width=1)),
    )
    error_bars = dict(
        x=list(range(1, len(steps) + 1)),
        y=levels[1:],
        error_y=dict(array=highs - deltas, arrayminus=deltas - lows, color='#222', thickness=1.2),
        mode='markers',
        marker=dict(size=1, color='#222'),
        hoverinfo='skip',
    )
    # The y range need not include 0, because the deltas are small relative to the totals.
    y_values = np.concatenate([levels, levels[:-1] + lows, levels[:-1] + highs])
    padding = 0.2 * np.ptp(y_values) or 0.01
    annotations = dict(
        x=bars['x'],
        y=np.full(len(labels), y_values.max() + padding / 2),
        text=texts,
        mode='text',
        hoverinfo='skip',
    )
    y_axis = dict(title=axis, range=[y_values.min() - padding, y_values.max() + padding])
    layout = dict(xaxis=_build_label_axis(labels), yaxis=y_axis, showlegend=False)
    return Chart([bars, error_bars, annotations], layout, is_wide=True)


def build_confusion_chart(confusion: ConfusionMatrix) -> Chart:
    """Build a row-normalized heatmap of up to `MAX_MATRIX_CLASSES` classes of `confusion`."""
    class_names, counts = confusion.matrix(MAX_MATRIX_CLASSES)
    gt_names, predicted_names = [*class_names, 'background'], [*class_names, 'missed']
    heatmap = dict(
        type='heatmap',
        z=counts / counts.sum(axis=1, keepdims=True).clip(1),
        zmin=0,
        zmax=1,
        text=[[str(count or '') for count in row] for row in counts],
        texttemplate='%{text}',
        hovertext=[
            [
                _escape_label(f'{gt_name} \N{RIGHTWARDS ARROW} {predicted_name}: {count:,}')
                for predicted_name, count in zip(predicted_names, row, strict=True)
            ]
            for gt_name, row in zip(gt_names, counts, strict=True)
        ],
        hoverinfo='text',
        colorscale=[[0, '#f7f9fb'], [1, BLUE]],
        colorbar=dict(title=dict(text='row fraction'), thickness=12),
        xgap=1,
        ygap=1,
    )
    x_axis = _build_label_axis(predicted_names, title='Predicted as', zeroline=False)
    y_axis = _build_label_axis(gt_names, title='Ground truth', zeroline=False, autorange='reversed')
    layout = dict(xaxis=x_axis, yaxis=y_axis, height=max(300, 160 + 21 * len(counts)))
    return Chart([heatmap], layout, is_wide=len(class_names) > MAX_MATRIX_CLASSES / 3)


def build_calibration_chart(calibration: Calibration) -> Chart:
    """Build the reliability diagram of `calibration`, with a diagonal if scores are in [0, 1]."""
    diagonal = dict(
        x=[0, 1], y=[0, 1], mode='lines', line=dict(color='#999', dash='dash'), hoverinfo='skip'
    )
    bins = dict(
        x=calibration.score,
        y=calibration.precision,
        customdata=calibration.detections,
        mode='lines+markers',
        line=dict(color=BLUE),
        hovertemplate='%{customdata:,} detections<br>mean score %{x:.3f}<br>'
        'precision %{y:.2f}<extra></extra>',
    )
    layout = dict(
        xaxis=dict(title='Mean score'),
        yaxis=dict(title='Fraction of true positives', range=[-0.02, 1.02]),
        showlegend=False,
    )
    return Chart([bins] if calibration.error is None else [diagonal, bins], layout)


def _escape_label(label: str) -> str:
    """Escape `label`, because plotly.js interprets HTML tags and entities in all text."""
    return html.escape(sanitize_text(label), quote=False)


def _build_label_axis(labels: Sequence[str], **options: Any) -> dict[str, Any]:
    """Build a numeric axis with `labels` as ticks; a category axis would merge equal labels."""
    texts = [_escape_label(truncate_name(label)) for label in labels]
    return dict(tickvals=list(range(len(labels))), ticktext=texts, showgrid=False, **options)


def _serialize_curve(name: str, curve: Curve, max_points: int) -> dict[str, Any]:
    curve = _subsample_curve(curve, max_points)
    return dict(
        name=_escape_label(name),
        score=[float(f'{score:.6g}') for score in curve.score.tolist()],
        tp=curve.tp.round(2),  # fractional in FDDB's continuous curve
        fp=curve.fp,
        gtCount=curve.gt_count,
        imageCount=curve.image_count,
    )


def _subsample_curve(curve: Curve, max_points: int) -> Curve:
    """Select about `max_points` points evenly by arc length, with the endpoints and the best F1."""
    if len(curve.score) <= max_points:
        return curve
    distances = [
        np.abs(np.diff(values, prepend=values[0])) / (np.ptp(values) or 1)
        for values in (curve.recall, curve.precision, np.log1p(curve.fp), curve.score)
    ]
    arc_lengths = np.sum(distances, axis=0).cumsum()
    targets = np.linspace(0, arc_lengths[-1], max_points, endpoint=False)
    indices = np.searchsorted(arc_lengths, targets)
    return curve.select_points(np.union1d(indices, [curve.f1.argmax(), len(arc_lengths) - 1]))
