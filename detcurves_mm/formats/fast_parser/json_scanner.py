"""A fast path that parses a long JSON array of records directly into numeric columns.

Generated records share a few layouts and differ only in their values. Each layout is inferred from
one record, and a kernel validates the other records against it. For unsupported or invalid input
the scanner returns None, and the caller falls back to a general JSON decoder.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from ...utils.arrays import FloatArray
from ...utils.parallel import get_thread_count, run_parallel
from ...utils.progress import show_progress
from .json_kernel import CONTINUE_LITERAL, END_RECORD, SKIP_VALUE, parse_records

MIN_RECORD_BYTES = 40
MAX_RECORD_BYTES = 2**20
MAX_LAYOUTS = 16
_BYTES_PER_CALL = 2**24
_RECORD_SEPARATOR = re.compile(rb'\}\s*,(?=\s*\{)')
_WHITESPACE = '[ \t\r\n]*'
_KEY = re.compile(rf'{_WHITESPACE}("[^"\\]*"){_WHITESPACE}:{_WHITESPACE}')
_VALUE_DELIMITER = re.compile(_WHITESPACE + '([,}])')
_NUMBER_TOKEN = re.compile(r'[^][, \t\r\n]+')


class ScannedArray(NamedTuple):
    columns: dict[str, FloatArray]
    end: int  # the offset after the closing bracket


class _ScannedChunk(NamedTuple):
    table: FloatArray
    end: int  # the offset after the `,` or `]` that follows the last record


class _Step(NamedTuple):
    word: int  # up to eight literal bytes, little-endian
    mask: int
    length: int
    action: int


def scan_array(content: memoryview, start: int, key_widths: dict[str, int]) -> ScannedArray | None:
    """Parse a JSON array of N objects.

    Args:
        content: The JSON document.
        start: The offset of the array's opening bracket.
        key_widths: The keys to extract. Width 1 is a number, and width W an array of W numbers.

    Returns:
        An (N,) or (N, W) column per key, with NaN where a record lacks the key, and the array's
        end offset. None if the input is unsupported or invalid.
    """
    column_spans = pairwise(accumulate(key_widths.values(), initial=0))
    key_columns = {key: range(*span) for key, span in zip(key_widths, column_spans, strict=True)}
    # Threads start speculatively at apparent record boundaries. A chunk is valid only if the
    # previous chunk ends at its start; otherwise it is scanned again.
    thread_count = get_thread_count((len(content) - start) // MIN_RECORD_BYTES)
    split_offsets = np.linspace(start, len(content), thread_count + 1).astype(np.int64)[1:-1]
    separators = (_RECORD_SEPARATOR.search(content, offset) for offset in split_offsets.tolist())
    boundaries = [separator.end() for separator in separators if separator]
    spans = list(pairwise([start + 1, *boundaries, len(content)]))
    scan_chunk = partial(_scan_chunk, content, key_columns)
    with show_progress('reading', len(content) - start, 'bytes') as advance:
        chunks = run_parallel([partial(scan_chunk, *span, advance) for span in spans], thread_count)
    tables, offset = [], start + 1
    for (chunk_start, chunk_stop), chunk in zip(spans, chunks, strict=True):
        if offset >= chunk_stop:
            continue
        if offset != chunk_start:
            chunk = scan_chunk(offset, chunk_stop, lambda byte_count: None)
        if chunk is None:
            break
        tables.append(chunk.table)
        offset = chunk.end
        if content[offset - 1] == ord(']'):
            jobs = [partial(_concatenate_columns, tables, span) for span in key_columns.values()]
            columns = run_parallel(jobs, thread_count)
            return ScannedArray(dict(zip(key_widths, columns, strict=True)), offset)
    return None


def _scan_chunk(
    content: memoryview,
    key_columns: dict[str, range],
    offset: int,
    stop: int,
    advance: Callable[[int], object],
) -> _ScannedChunk | None:
    """Parse the records that start between `offset` and `stop`, or return None."""
    text = np.frombuffer(content.toreadonly(), np.uint8)
    column_count = sum(map(len, key_columns.values()))
    table = np.empty(((stop - offset) // MIN_RECORD_BYTES + 1, column_count))
    layouts: list[list[_Step]] = []
    row_count = 0
    while len(layouts) < MAX_LAYOUTS:
        record_text = str(content[offset : offset + MAX_RECORD_BYTES], 'latin-1')
        try:
            layout = list(_infer_layout(record_text, key_columns))
        except (ValueError, RecursionError):
            break
        if layout in layouts:  # the kernel rejected a value, not the layout
            break
        layouts.insert(0, layout)
        steps = np.concatenate(layouts)
        layout_offsets = np.cumsum([0, *map(len, layouts[:-1])])
        is_complete = True
        while is_complete:
            call_stop = min(stop, offset + _BYTES_PER_CALL)
            parsed_count, end, is_complete = parse_records(
                text, offset, call_stop, steps, layout_offsets, table[row_count:]
            )
            advance(end - offset)
            row_count, offset = row_count + parsed_count, end
            if is_complete and (offset >= stop or content[offset - 1] == ord(']')):
                return _ScannedChunk(table[:row_count], offset)
    return None


def _infer_layout(text: str, key_columns: dict[str, range]) -> Iterator[_Step]:
    """Yield the steps of the record at the start of `text`, or raise ValueError."""
    literal_start = len(text) - len(text.lstrip(' \t\r\n'))
    offset = literal_start + 1
    delimiter = ',' if text.startswith('{', literal_start) else None
    while delimiter == ',' and (key := _KEY.match(text, offset)):
        value, value_end = json.JSONDecoder().raw_decode(text, key.end())
        fields = [((key.end(), value_end), SKIP_VALUE)]
        if columns := key_columns.get(json.loads(key[1])):
            numbers = value if len(columns) > 1 else [value]
            if not isinstance(numbers, list) or not set(map(type, numbers)) <= {int, float}:
                break
            tokens = _NUMBER_TOKEN.finditer(text, key.end(), value_end)
            fields = list(zip((token.span() for token in tokens), columns, strict=True))
        for (field_start, field_end), action in fields:
            yield from _encode_literal(text[literal_start:field_start], action)
            literal_start = field_end
        if not (match := _VALUE_DELIMITER.match(text, value_end)):
            break
        offset, delimiter = match.end(), match[1]
    if delimiter != '}':
        raise ValueError('unsupported record layout')
    yield from _encode_literal(text[literal_start:offset], END_RECORD)


def _encode_literal(literal: str, action: int) -> Iterator[_Step]:
    """Yield the steps that match `literal` and then perform `action`."""
    for start in range(0, len(literal), 8):
        chunk = literal[start : start + 8].encode('latin-1')
        word = int.from_bytes(chunk.ljust(8, b'\0'), 'little', signed=True)
        mask = 256 ** len(chunk) - 1 if len(chunk) < 8 else -1
        is_last = start + 8 >= len(literal)
        yield _Step(word, mask, len(chunk), action if is_last else CONTINUE_LITERAL)


def _concatenate_columns(tables: list[FloatArray], columns: range) -> FloatArray:
    selection = slice(columns.start, columns.stop) if len(columns) > 1 else columns.start
    return np.concatenate([table[:, selection] for table in tables])
