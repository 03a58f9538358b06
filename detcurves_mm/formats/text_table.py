"""Parsing of numeric text files into rows and per-image blocks, with line numbers for errors."""

import io
import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec
import numpy as np

from ..utils.arrays import FloatArray, IndexArray, expand_group_indices
from ..utils.errors import InputError
from ..utils.fileio import read_buffer
from .fast_parser.float_parser import MIN_FAST_PARSE_BYTES, fill_table

MAX_MAGNITUDE = 1e100  # keeps products of coordinates finite
_SEPARATORS = ' \t\xa0\u3000,;"\x1a'  # \x1a is the DOS end-of-file marker
SEPARATORS_TO_SPACES = str.maketrans(_SEPARATORS, ' ' * len(_SEPARATORS))
_NUMBER = r'[-+]?(?:\d+(?:\.\d*)?|\.\d+|nan|inf|infinity)(?:e[-+]?\d+)?'
_NUMBER_TOKEN = re.compile(_NUMBER, re.IGNORECASE | re.ASCII)
_ROW = re.compile(rf'{_NUMBER}(?:[ \t,;"]+{_NUMBER}){{3}}(?![^ \t,;"])', re.IGNORECASE)
_COUNT = re.compile(r'(\d{1,9})(?:[.,]0*)?')
_PLACEHOLDER_ROW = re.compile(r'(?:0[ \t,;]+){9}0')
_MAX_HEADER_LINES = 10


class TextFile:
    """A UTF-8 text file whose errors report line numbers."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._text = str(read_buffer(path), 'utf-8')
        except UnicodeDecodeError:
            raise InputError(f'{path}: not UTF-8 text. Convert or decompress the file.') from None

    @cached_property
    def lines(self) -> list[str]:
        """The non-blank lines, without leading and trailing separators."""
        return [text for line in self._text.splitlines() if (text := line.strip(_SEPARATORS))]

    @property
    def first_line(self) -> str:
        """Up to 1,000 characters of the first non-blank line, without splitting the file."""
        return self._text.lstrip(_SEPARATORS + '\r\n')[:1000].split('\n')[0]

    def get_location(self, index: int) -> str:
        """Return the path and the 1-based line number of `lines[index]`."""
        numbered_lines = enumerate(self._text.splitlines(), 1)
        line_numbers = [number for number, line in numbered_lines if line.strip(_SEPARATORS)]
        return f'{self.path}, line {line_numbers[index]}' if line_numbers else str(self.path)

    def raise_error(self, index: int, cause: str) -> NoReturn:
        """Raise InputError with the location of `lines[index]` and `cause`."""
        raise InputError(f'{self.get_location(index)}: {cause}')


class Rows:
    """Numeric rows that are collected from any number of files and parsed in one pass."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        # One entry per call to `add_lines`.
        self._files: list[TextFile] = []
        self._line_offsets: list[int] = []
        self._row_offsets: list[int] = []

    def add_lines(self, file: TextFile, start: int, stop: int) -> None:
        """Append `file.lines[start:stop]`."""
        self._files.append(file)
        self._line_offsets.append(start)
        self._row_offsets.append(len(self.lines))
        self.lines += file.lines[start:stop]

    def raise_error(self, row: int, cause: str) -> NoReturn:
        """Raise InputError with the location of `lines[row]` and `cause`."""
        segment = bisect_right(self._row_offsets, row) - 1
        line_index = self._line_offsets[segment] + row - self._row_offsets[segment]
        self._files[segment].raise_error(line_index, cause)

    def parse_table(self, max_magnitude: float = MAX_MAGNITUDE) -> FloatArray:
        """Parse and validate all rows.

        Args:
            max_magnitude: The limit for absolute values.

        Returns:
            (R, C) finite values, or a (0, 0) array if there are no rows.
        """
        if not self.lines:
            return np.empty((0, 0))
        text = _normalize_separators('\n'.join(self.lines))
        try:
            table = _parse_numbers(text, len(self.lines))
        except ValueError:
            self._raise_syntax_error(text.split('\n'))
        if not np.isfinite(table).all():
            row = int(np.argwhere(~np.isfinite(table))[0, 0])
            self._raise_value_error(row, 'NaN and infinite values cannot be evaluated')
        if max(table.max(), -table.min()) > max_magnitude:
            row = int(np.abs(table).max(axis=1).argmax())
            self._raise_value_error(row, f'absolute values must be at most {max_magnitude:g}')
        return table

    def _raise_value_error(self, row: int, cause: str) -> NoReturn:
        self.raise_error(row, f'{cause}, in {truncate_repr(self.lines[row])}')

    def _raise_syntax_error(self, normalized_lines: list[str]) -> NoReturn:
        column_count = len(normalized_lines[0].split())
        for row, tokens in enumerate(map(str.split, normalized_lines)):
            if not tokens:
                self.raise_error(row, 'this row contains no numbers')
            for token in tokens:
                if not is_number(token):
                    self._raise_value_error(row, f'{truncate_repr(token)} is not a number')
            if len(tokens) != column_count:
                self.raise_error(
                    row,
                    f'this row has {len(tokens)} columns, but the preceding rows have '
                    f'{column_count}. The file may be truncated.',
                )
        self.raise_error(0, 'the rows cannot be parsed as numbers')


class Block(NamedTuple):
    """The part of a text file that describes one image."""

    image_name: str
    file: TextFile
    line_index: int  # of the image name in `file.lines`
    row_count: int

    def raise_error(self, cause: str) -> NoReturn:
        """Raise InputError with the location of the image name and `cause`."""
        self.file.raise_error(self.line_index, cause)


class BlockTable(Rows):
    """Rows that are grouped into one block per image, in file order."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[Block] = []

    @property
    def block_indices(self) -> IndexArray:
        """The (R,) block index of each row."""
        return expand_group_indices([block.row_count for block in self.blocks])

    def add_block(self, image_name: str, file: TextFile, line_index: int, rows: range) -> None:
        """Append a block whose name is at `line_index` and whose rows are `rows` of `file`."""
        self.blocks.append(Block(image_name, file, line_index, len(rows)))
        self.add_lines(file, rows.start, rows.stop)


def is_number(token: str) -> bool:
    """Return whether `token` is a decimal number, NaN or infinity."""
    return _NUMBER_TOKEN.fullmatch(token) is not None


def is_row(line: str) -> bool:
    """Return whether `line` starts with four numbers."""
    return _ROW.match(line) is not None


def truncate_repr(text: str) -> str:
    """Return the `repr` of `text`, truncated to 60 characters, for an error message."""
    return repr(text if len(text) <= 60 else text[:57] + '...')


def encode_rows(table: FloatArray) -> list[bytes]:
    """Format numbers with the shortest digits that round-trip.

    Args:
        table: (R, C) finite values.

    Returns:
        R space-separated lines without line endings.
    """
    encoded = msgspec.json.encode(table.tolist())  # several times as fast as `repr`
    return encoded[2:-2].replace(b',', b' ').split(b'] [') if len(table) else []


def read_blocks(files: Iterable[TextFile]) -> BlockTable:
    """Split `files` into blocks of an image name, a count and rows, or of `# name` and rows."""
    table = BlockTable()
    for file in files:
        first_row = next((index for index, line in enumerate(file.lines) if is_row(line)), 0)
        if first_row and file.lines[first_row - 1].startswith('#'):
            _add_uncounted_blocks(table, file)
        else:
            _add_counted_blocks(table, file)
    return table


def check_block_counts(blocks: Iterable[Block]) -> None:
    """Raise InputError if the count of one of `blocks` makes it include a later count line.

    `read_blocks` misses a count that is too high if the block ends on another image's last row.
    """
    for block in blocks:
        lines, count_index = block.file.lines, block.line_index + 1
        rows = range(count_index + 1, count_index + 1 + block.row_count)
        has_count = rows and _COUNT.fullmatch(lines[count_index])
        if has_count and any(map(_COUNT.fullmatch, lines[rows.start : rows.stop])):
            _raise_count_error(block.file, rows, block.image_name)


def _parse_numbers(text: str, row_count: int) -> FloatArray:
    """Parse `row_count` lines of space-separated numbers, or raise ValueError."""
    if len(text) >= MIN_FAST_PARSE_BYTES:  # np.loadtxt is ten times slower on long fractions
        column_count = len(text[: text.find('\n')].split())
        if 0 < row_count * column_count <= len(text):
            table = np.empty((row_count, column_count))
            if fill_table(np.frombuffer(text.encode(), np.uint8), table):
                return table
    if text.strip():
        parsed = np.loadtxt(io.StringIO(text), ndmin=2, comments=None)
        if len(parsed) == row_count:
            return parsed
    raise ValueError('a row contains no numbers')


def _normalize_separators(text: str) -> str:
    """Convert decimal commas to points, and all column separators to spaces."""
    if ',' in text and '.' not in text:
        if re.search(r'\d"?[ \t;]+"?[-+\d]', text):  # the column separator is not a comma
            text = text.replace(',', '.')
        elif '"' in text:  # spreadsheets quote numbers that contain a decimal comma
            text = re.sub(r'(?m)(^|")([-+]?\d+),(\d+(?:[eE][-+]?\d+)?)("|$)', r' \2.\3 ', text)
    return text.translate(SEPARATORS_TO_SPACES)


def _add_counted_blocks(table: BlockTable, file: TextFile) -> None:
    lines, index = file.lines, _count_header_lines(file.lines)
    while index < len(lines):
        name = lines[index].removeprefix('#').strip()
        if is_row(lines[index]):
            file.raise_error(index, f'expected an image name, got the row {truncate_repr(name)}')
        if index + 1 == len(lines):
            file.raise_error(
                index, f'the file is truncated: no count follows the image {truncate_repr(name)}'
            )
        if not (count := _COUNT.fullmatch(lines[index + 1])):
            file.raise_error(
                index + 1,
                f'expected the count of image {truncate_repr(name)}, '
                f'got {truncate_repr(lines[index + 1])}',
            )
        rows = range(index + 2, index + 2 + int(count[1]))
        end = rows.stop
        if not rows and end < len(lines) and _PLACEHOLDER_ROW.fullmatch(lines[end]):
            end += 1  # WIDER FACE labels have a row of zeros after a count of 0
        # Only the end of the block is checked here; `parse_table` validates the other rows.
        is_complete = end <= len(lines) and (not rows or is_row(lines[end - 1]))
        if not is_complete or (end < len(lines) and is_row(lines[end])):
            _raise_count_error(file, rows, name)
        table.add_block(name, file, index, rows)
        index = end


def _add_uncounted_blocks(table: BlockTable, file: TextFile) -> None:
    """Add blocks in RetinaFace's label format: a `# name` line, then the rows."""
    starts = [index for index, line in enumerate(file.lines) if line.startswith('#')]
    for start, stop in zip(starts, [*starts[1:], len(file.lines)], strict=True):
        table.add_block(file.lines[start][1:].strip(), file, start, range(start + 1, stop))


def _raise_count_error(file: TextFile, expected_rows: range, image_name: str) -> NoReturn:
    lines, start = file.lines, expected_rows.start
    end = next((i for i in range(start, len(lines)) if not is_row(lines[i])), len(lines))
    is_next_block = _is_count_line(lines, end + 1)
    if end < min(expected_rows.stop, len(lines)) and not is_next_block:
        file.raise_error(
            end,
            f'expected a row of numbers for image {truncate_repr(image_name)}, got '
            f'{truncate_repr(lines[end])}. The row is malformed, or the file is truncated.',
        )
    hint = ' The file is truncated.' if end == len(lines) < expected_rows.stop else ''
    file.raise_error(
        start - 1,
        f'the count of image {truncate_repr(image_name)} is {len(expected_rows)}, '
        f'but {end - start} rows follow.{hint}',
    )


def _count_header_lines(lines: list[str]) -> int:
    """Return the number of lines before the first image name."""
    for index, line in enumerate(lines[:_MAX_HEADER_LINES]):
        if is_row(line):
            break
        if _is_count_line(lines, index + 1):
            # A numeric image name such as 0001 also matches the count pattern.
            has_numeric_name = _is_count_line(lines, index + 2) and not _is_count_line(
                lines, index + 3
            )
            return index + 1 if has_numeric_name else index
    return 0


def _is_count_line(lines: list[str], index: int) -> bool:
    return index < len(lines) and _COUNT.fullmatch(lines[index]) is not None
