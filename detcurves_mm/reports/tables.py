"""Tables, and the text summary of a result."""

import unicodedata
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ..evaluation.protocols.faces import TruePositiveRate
from ..evaluation.result import UNDEFINED_VALUE, Result
from ..utils.errors import Finding
from ..utils.text import sanitize_text

METRICS_PER_ROW = 6
CURVE_METRICS = ('auc', 'best_f1')  # reported under every protocol
Cell = str | int | float | None


@dataclass(frozen=True)
class Table:
    """A table for the terminal or an HTML page.

    Attributes:
        columns: The column headers.
        rows: The cells. None is shown as n/a, and sorts last on a page.
        formats: Format specs by column header, such as `+.4f`. In other columns, integers have
            thousands separators and floats have four decimals.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    formats: Mapping[str, str] = field(default_factory=dict)


def format_summary(result: Result, classwise: bool = False) -> str:
    """Format the counts and metrics of a result for the terminal.

    Args:
        result: The evaluation to summarize.
        classwise: If True, append a table with one row per class.
    """
    counts, protocol = result.counts, result.protocol
    rows: list[list[str]] = []
    for keys in _group_metric_keys(result):
        rows += [keys, [format_cell(to_metric_cell(result.metrics[key])) for key in keys], []]
    blocks = [
        f'{format_dataset_counts(result)}, {counts["detections"]:,} detections\n'
        f'At IoU {protocol.curve_iou:g}: {counts["tp"]:,} true positives, {counts["fp"]:,} false '
        f'positives; auc covers 0 to {protocol.max_fppi:g} FP per image',
        _align_columns(rows[:-1]),
    ]
    if classwise and result.per_class:
        blocks.append(format_table(build_class_table(result, ['best_f1_threshold'])))
    return '\n\n'.join(blocks)


def format_dataset_counts(result: Result) -> str:
    """Format the protocol's name and the numbers of images and ground-truth objects."""
    return (
        f'Protocol {result.protocol.name}: {result.counts["images"]:,} images, '
        f'{result.counts["ground_truth"]:,} ground-truth objects'
    )


def format_finding(finding: Finding) -> str:
    """Format the kind and the message of `finding`."""
    return f'Finding ({finding.kind}): {finding.message}'


def format_findings(result: Result) -> str:
    """Format each finding of `result` as a paragraph with a leading blank line."""
    return ''.join(f'\n{format_finding(finding)}\n' for finding in result.findings)


def build_class_table(result: Result, extra_keys: Iterable[str] = ()) -> Table:
    """Build the table of per-class counts and metrics.

    Args:
        result: The evaluation. Its protocol selects the metrics.
        extra_keys: The keys of additional metrics to append as columns.

    Returns:
        One row per class. Metrics without per-class values are omitted.
    """
    protocol = result.protocol
    keys = [protocol.primary_metric, *protocol.class_table_metrics, *CURVE_METRICS, *extra_keys]
    available_keys = next(iter(result.per_class.values()), {})
    columns = [
        key for key in dict.fromkeys(['ground_truth', 'tp', 'fp', *keys]) if key in available_keys
    ]
    rows: list[list[Cell]] = [
        [name, *(to_metric_cell(values[key]) for key in columns)]
        for name, values in result.per_class.items()
    ]
    return Table(['class', *columns], rows)


def format_table(table: Table) -> str:
    """Format `table` for the terminal, with text left-aligned and numbers right-aligned."""
    format_specs = [table.formats.get(column) for column in table.columns]
    rows = [
        [format_cell(cell, spec) for cell, spec in zip(row, format_specs, strict=True)]
        for row in table.rows
    ]
    first_row = table.rows[0] if table.rows else ()
    text_columns = {index for index, cell in enumerate(first_row) if isinstance(cell, str)}
    return _align_columns([table.columns, *rows], text_columns)


def format_cell(value: Cell, format_spec: str | None = None) -> str:
    """Format one cell as `Table` describes, with `format_spec` for a number if it is given."""
    if value is None:
        return 'n/a'
    if isinstance(value, str):
        return sanitize_text(value)
    if format_spec is None:
        format_spec = '.4f' if isinstance(value, float) else ','
    return format(value, format_spec)


def to_metric_cell(value: float) -> float | None:
    """Return the metric's `value`, or None if it is `UNDEFINED_VALUE`."""
    return None if value == UNDEFINED_VALUE else value


def _group_metric_keys(result: Result) -> list[list[str]]:
    """Split the metric keys into rows, with a separate row for each curve's true positive rates."""
    keys: list[str] = []
    rate_keys_by_curve: dict[str, list[str]] = {}
    for spec in result.protocol.metrics:
        if spec.key not in result.metrics:
            continue
        if isinstance(spec.reducer, TruePositiveRate):
            rate_keys_by_curve.setdefault(spec.curve_name, []).append(spec.key)
        else:
            keys.append(spec.key)
    rows = [keys[start : start + METRICS_PER_ROW] for start in range(0, len(keys), METRICS_PER_ROW)]
    return [*rows, *rate_keys_by_curve.values()]


def _align_columns(rows: Sequence[Sequence[str]], text_columns: Container[int] = ()) -> str:
    """Join ragged `rows`, with the `text_columns` left-aligned and all others right-aligned."""
    widths = [
        max(_get_display_width(row[column]) for row in rows if column < len(row))
        for column in range(max(map(len, rows)))
    ]

    def pad_cell(column: int, text: str) -> str:
        padding = ' ' * (widths[column] - _get_display_width(text))
        return text + padding if column in text_columns else padding + text

    return '\n'.join('  '.join(pad_cell(*cell) for cell in enumerate(row)).rstrip() for row in rows)


def _get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    return sum(2 if unicodedata.east_asian_width(character) in 'WF' else 1 for character in text)
