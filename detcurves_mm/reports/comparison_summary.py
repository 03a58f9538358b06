"""The text and tables of a comparison, shared by the terminal output and the HTML report."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import TypeVar

from ..analysis.comparison import ClassDelta, Comparison, ImageDelta, PairwiseComparison
from ..analysis.faults.attribution import MIN_METRIC_DELTA
from ..evaluation.result import UNDEFINED_VALUE
from ..utils.errors import Finding
from ..utils.text import format_metric_label, sanitize_text
from .tables import Cell, Table, format_dataset_counts, format_table

INTERVAL_COLUMNS = ('difference', '95% CI low', '95% CI high')
SIGNED_FORMATS = dict.fromkeys((*INTERVAL_COLUMNS, 'contribution'), '+.4f')
MAX_TERMINAL_ROWS = 5  # in the class table and the image table
DeltaT = TypeVar('DeltaT', ClassDelta, ImageDelta)


def format_comparison(comparison: Comparison) -> str:
    """Format the verdict, causes and tables of each contrast for the terminal."""
    blocks = ['\n'.join([*format_run_lines(comparison), format_header(comparison)])]
    for contrast in comparison.contrasts:
        blocks.append(format_verdict(comparison, contrast))
        blocks += [
            f'Cause ({cause.kind}): {sanitize_text(cause.message)}' for cause in contrast.causes
        ]
        tables = build_overall_tables(comparison, contrast)
        if len(contrast.classes) > 1:
            tables.append(build_class_table(contrast.run, _select_top_deltas(contrast.classes)))
        tables.append(build_image_table(contrast.run, _select_top_deltas(contrast.images)))
        blocks += [format_table(table) for table in tables if table.rows]
    return '\n\n'.join(blocks)


def format_run_lines(comparison: Comparison) -> list[str]:
    """Format the name, detection count and source of each run."""
    lines = []
    for run in comparison.runs:
        line = f'{run.name}: {len(run.result.detections):,} detections'
        lines.append(f'{line} in {sanitize_text(run.source)}' if run.source else line)
    return lines


def format_header(comparison: Comparison) -> str:
    """Format the protocol, the dataset's size and the number of bootstrap resamples."""
    return (
        f'{format_dataset_counts(comparison.runs[0].result)}; paired 95% CIs from '
        f'{comparison.resamples:,} bootstrap resamples'
    )


def format_verdict(comparison: Comparison, contrast: PairwiseComparison) -> str:
    """Describe the verdict of `contrast`, the primary metric's difference and the likely causes."""
    spec, run = comparison.runs[0].result.protocol.primary_spec, contrast.run
    delta, margin = contrast.delta[spec.key], f'the margin of {comparison.margin:g}'
    if contrast.verdict == 'identical':
        text = f'Identical: {run} has the same detections as A.'
        if delta.value:
            text += f' The order of tied scores changes {spec.key} by {delta.value:+.2g}.'
        return text
    difference = (
        f"{run}'s {spec.key} minus A's is {delta.value:+.4f} "
        f'(95% CI {delta.low:+.4f} to {delta.high:+.4f})'
    )
    if contrast.verdict == 'equivalent':
        text = f'Equivalent: {difference}, which is within {margin}.'
    elif contrast.verdict == 'undecided':
        text = (
            f'Undecided: {difference}. The interval includes 0 but exceeds {margin}. More images '
            'would narrow it.'
        )
    elif spec.higher_is_better is None:
        text = f'Different: {difference}.'
    else:
        is_better = (delta.value > 0) == spec.higher_is_better
        text = f'Different: {run} is {"better" if is_better else "worse"}. {difference}.'
    if contrast.causes:
        noun = 'causes' if len(contrast.causes) > 1 else 'cause'
        text += f' Likely {noun}: {", ".join(cause.kind for cause in contrast.causes)}.'
    elif contrast.verdict == 'different':
        text += ' No known cause explains the difference.'
    return text


def collect_findings(comparison: Comparison) -> list[Finding]:
    """Return the distinct findings, each prefixed with its runs' names unless all runs have it."""
    run_names_by_finding: dict[Finding, list[str]] = {}
    for run in comparison.runs:
        for finding in run.result.findings:
            run_names_by_finding.setdefault(finding, []).append(run.name)
    return [
        finding
        if len(names) == len(comparison.runs)
        else Finding(finding.kind, f'{", ".join(names)}: {finding.message}')
        for finding, names in run_names_by_finding.items()
    ]


def build_overall_tables(comparison: Comparison, contrast: PairwiseComparison) -> list[Table]:
    """Build the table of metric differences and the table of detection counts of `contrast`."""
    baseline, candidate = (run.result for run in comparison.runs if run.name in ('A', contrast.run))
    directions = {spec.key: spec.higher_is_better for spec in baseline.protocol.metrics}
    rows = []
    for key, interval in contrast.delta.items():
        cells: list[Cell] = [baseline.metrics[key], candidate.metrics[key], *astuple(interval)]
        if baseline.metrics[key] == UNDEFINED_VALUE:
            cells = [None] * len(cells)
        rows.append([format_metric_label(key, directions[key]), *cells])
    return [
        Table(['metric', 'A', contrast.run, *INTERVAL_COLUMNS], rows, SIGNED_FORMATS),
        Table(['', *_get_count_columns(contrast.run)], [['detections', *astuple(contrast.boxes)]]),
    ]


def build_class_table(run_name: str, deltas: Sequence[ClassDelta]) -> Table:
    """Build a table of each class's contribution and its value in runs A and `run_name`."""
    rows = [(delta.name, delta.part, delta.a, delta.b) for delta in deltas]
    return Table(['class', 'contribution', 'A', run_name], rows, SIGNED_FORMATS)


def build_image_table(run_name: str, deltas: Sequence[ImageDelta]) -> Table:
    """Build a table of each image's contribution and its detection counts in A and `run_name`."""
    rows: list[list[Cell]] = [
        [delta.file_name or str(delta.image_id), delta.part, *astuple(delta.boxes)]
        for delta in deltas
    ]
    return Table(['image', 'contribution', *_get_count_columns(run_name)], rows, SIGNED_FORMATS)


def _get_count_columns(run_name: str) -> list[str]:
    """Return the headers for the fields of `BoxCounts`."""
    return ['unchanged', 'moved', 'rescored', 'only in A', f'only in {run_name}']


def _select_top_deltas(deltas: list[DeltaT]) -> list[DeltaT]:
    """Select the first of the sorted `deltas`, except those with a negligible contribution."""
    return [delta for delta in deltas[:MAX_TERMINAL_ROWS] if abs(delta.part) >= MIN_METRIC_DELTA]
