"""Output of an `Explanation`: a text table, a waterfall plot and an HTML page."""

from pathlib import Path

import numpy as np

from ..analysis.ablation import ORDER_NOTE, Explanation
from ..formats.staging import stage_files
from ..utils.arrays import Array
from ..utils.fileio import write_atomic
from ..utils.text import sanitize_text, truncate_name
from ..visualization import canvas
from ..visualization.plotly_charts import BLUE, GREEN, RED, build_waterfall_chart
from .html import Page, Section
from .tables import Table, format_table

EXPLANATION_FILES = ('explanation.json', 'waterfall.png', 'report.html')
_BAR_WIDTH = 0.6


def format_explanation(explanation: Explanation) -> str:
    """Return the summary and the table of steps, as terminal text."""
    paragraphs = [_format_summary(explanation)]
    if explanation.steps:
        paragraphs += [format_table(_build_table(explanation)), ORDER_NOTE]
    return '\n\n'.join(paragraphs)


def write_explanation(explanation: Explanation, output_directory: Path) -> None:
    """Write `EXPLANATION_FILES` to `output_directory`, replacing earlier ones as one set."""
    contents = (
        explanation.to_json().encode(),
        canvas.encode_png(_plot_waterfall(explanation)),
        _build_page(explanation).encode(),
    )
    with stage_files(output_directory, ()) as staging_directory:
        for name, content in zip(EXPLANATION_FILES, contents, strict=True):
            write_atomic(staging_directory / name, [content])


def _format_summary(explanation: Explanation) -> str:
    metric, gap = explanation.metric, explanation.gap
    start_name, end_name = map(sanitize_text, (explanation.start_name, explanation.end_name))
    if not explanation.steps:
        return (
            f'No setting differs between {start_name} and {end_name}. Both give {metric} '
            f'{explanation.start:.4f}.'
        )
    largest_step = max(explanation.steps, key=lambda step: abs(step.delta.value))
    return (
        f'{metric} changes from {explanation.start:.4f} ({start_name}) to {explanation.end:.4f} '
        f'({end_name}): {gap.value:+.4f}, 95% CI {gap.low:+.4f} to {gap.high:+.4f}. The largest '
        f'contribution is {largest_step.delta.value:+.4f}, from {largest_step.rule}.'
    )


def _build_table(explanation: Explanation) -> Table:
    delta_columns = (f'change in {explanation.metric}', '95% CI low', '95% CI high')
    rows: list[tuple[str | float, ...]] = [
        (
            step.rule,
            *('off' if value is None else str(value) for value in (step.before, step.after)),
            step.delta.value,
            step.delta.low,
            step.delta.high,
        )
        for step in explanation.steps
    ]
    columns = ('setting', 'from', 'to', *delta_columns)
    return Table(columns, rows, dict.fromkeys(delta_columns, '+.4f'))


def _build_page(explanation: Explanation) -> Page:
    metric, start_name, end_name = explanation.metric, explanation.start_name, explanation.end_name
    sections = []
    if explanation.steps:
        deltas = {step.rule: step.delta for step in explanation.steps}
        chart = build_waterfall_chart(
            start_name, explanation.start, deltas, end_name, metric, explanation.higher_is_better
        )
        method = f'{ORDER_NOTE} The confidence intervals are from a paired bootstrap over images.'
        blocks = chart, _build_table(explanation), method
        sections.append(Section('Contribution of each setting', blocks))
    tiles = {
        f'{metric} at the start': f'{explanation.start:.4f}',
        f'{metric} at the end': f'{explanation.end:.4f}',
    }
    return Page(f'From {start_name} to {end_name}', _format_summary(explanation), sections, tiles)


def _plot_waterfall(explanation: Explanation) -> Array:
    """Return the waterfall plot as (H, W, 3) RGB pixels."""
    steps = explanation.steps
    intervals = [(step.delta.value, step.delta.low, step.delta.high) for step in steps]
    deltas, lows, highs = np.array(intervals, float).reshape(-1, 3).T
    values = explanation.start + np.append(0, deltas.cumsum())
    x = np.arange(len(steps) + 2)
    left, right = x - _BAR_WIDTH / 2, x + _BAR_WIDTH / 2
    [axes] = canvas.create_panels(
        legend_entry_count=4
    )  # reserves space for the rotated tick labels
    colors = np.where((deltas < 0) == explanation.higher_is_better, RED, GREEN)
    for bar in axes.bar(x[1:-1], deltas, _BAR_WIDTH, values[:-1], color=colors):
        bar.sticky_edges.y.clear()
    axes.hlines(values, left[:-1], right[1:], color='0.5', linewidth=0.7)
    errors = [deltas - lows, highs - deltas]
    axes.errorbar(x[1:-1], values[1:], errors, fmt='none', ecolor='black', linewidth=0.9, capsize=2)
    # The endpoints are lines, because a bar's length is misleading on an axis that excludes 0.
    axes.hlines(values[[0, -1]], left[[0, -1]], right[[0, -1]], BLUE, linewidth=4)
    labels = [f'{values[0]:.4f}', *(f'{delta:+.4f}' for delta in deltas), f'{values[-1]:.4f}']
    label_style = dict(ha='center', va='top', fontsize=min(8, 72 / len(x)))
    for index, label in enumerate(labels):
        axes.text(index, 0.97, label, label_style, transform=axes.get_xaxis_transform())
    start_name, end_name = map(truncate_name, (explanation.start_name, explanation.end_name))
    names = [start_name, *(step.rule for step in steps), end_name]
    axes.set_xticks(
        x, names, rotation=30, ha='right', rotation_mode='anchor', fontsize=8, parse_math=False
    )
    axes.margins(0.03, 0.15)
    axes.grid(False, axis='x')
    axes.set_ylabel(explanation.metric, fontsize=10)
    axes.set_title(f'Change in {explanation.metric} per setting', fontsize=11)
    note = 'Error bars: paired 95% CI of each change. The changes depend on the order.'
    axes.annotate(
        note, (0.5, 0.015), xycoords='figure fraction', ha='center', fontsize=7, color='0.4'
    )
    return canvas.render_pixels(axes)
