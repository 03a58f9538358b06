"""The kernel that parses a JSON array of records with known layouts.

A layout is a sequence of steps. Each step matches up to eight literal bytes and then performs an
action. `float_parser` describes the conventions for `text` and for failure.
"""

import numpy as np

from ...utils.arrays import Array, FloatArray
from ...utils.jit import jit_inline, jit_kernel
from .float_parser import FAILED, parse_number, read_byte, read_word

# A non-negative action parses a number into the column with that index.
SKIP_VALUE, CONTINUE_LITERAL, END_RECORD = -1, -2, -3
_WORD, _MASK, _LENGTH, _ACTION = range(4)  # the columns of `steps`
_OPEN_ARRAY, _CLOSE_ARRAY, _OPEN_OBJECT, _CLOSE_OBJECT, _COMMA, _COLON = b'[]{},:'
_QUOTE, _BACKSLASH, _SPACE, _LOWERCASE_A, _LOWERCASE_E, _LOWERCASE_U = b'"\\ aeu'
_IS_WHITESPACE, _IS_ESCAPE, _IS_HEX = (
    np.isin(np.arange(256), list(characters))
    for characters in (b' \t\r\n', b'"\\/bfnrtu', b'0123456789abcdefABCDEF')
)
_TRUE, _NULL, _FALSE_PREFIX = (
    int.from_bytes(keyword, 'little') for keyword in (b'true', b'null', b'fals')
)
_MAX_DEPTH = 60


@jit_kernel
def parse_records(
    text: Array, offset: int, stop: int, steps: Array, layout_offsets: Array, table: FloatArray
) -> tuple[int, int, bool]:
    """Parse consecutive records into the rows of `table`.

    Args:
        text: (B,) bytes.
        offset: The offset of the first record.
        stop: Parsing ends with the first record that reaches this offset.
        steps: (S, 4) word, mask, length and action of each step of all layouts.
        layout_offsets: (L,) index of each layout's first step.
        table: (R, C) output array. Columns that a record lacks are set to NaN.

    Returns:
        row_count: The number of rows that were filled.
        offset: The offset after the last `,` or `]` that was consumed.
        is_complete: True if `stop` or the end of the array was reached. False if the next record
            matches no layout, or `table` is full.
    """
    row = layout = mismatch_count = 0
    while row < len(table) and mismatch_count < len(layout_offsets):
        for column in range(table.shape[1]):
            table[row, column] = np.nan
        end = _read_token(text, offset)[0] - 1
        step, action = np.uint64(layout_offsets[layout]), CONTINUE_LITERAL
        while (
            action != END_RECORD and read_word(text, end) & steps[step, _MASK] == steps[step, _WORD]
        ):
            end, action = end + steps[step, _LENGTH], steps[step, _ACTION]
            step += np.uint64(1)
            if action >= 0:
                end, table[np.uint64(row), np.uint64(action)] = parse_number(text, end, True)
            elif action == SKIP_VALUE:
                end = _skip_value(text, end)
        end, token = _read_token(text, end)
        if action == END_RECORD and (token == _COMMA) | (token == _CLOSE_ARRAY):
            row, offset, mismatch_count = row + 1, end, 0
            if token == _CLOSE_ARRAY or offset >= stop:
                return row, offset, True
        else:
            layout, mismatch_count = (layout + 1) % len(layout_offsets), mismatch_count + 1
    return row, offset, False


@jit_inline
def _read_token(text: Array, offset: int) -> tuple[int, int]:
    """Return the offset after the next non-whitespace byte, and that byte."""
    while read_byte(text, offset) <= _SPACE and _IS_WHITESPACE[read_byte(text, offset)]:
        offset += 1
    return offset + 1, read_byte(text, offset)


@jit_inline
def _skip_value(text: Array, offset: int) -> int:
    """Validate the JSON value at `offset`, and return its end offset."""
    depth = 0
    container_stack = 0  # one bit per nesting level: 1 for an object, 0 for an array
    while offset >= 0 and depth < _MAX_DEPTH:
        offset, token = _read_token(text, offset)
        if container_stack & 1:
            offset, separator = _read_token(text, _skip_string(text, offset))
            if token != _QUOTE or separator != _COLON:
                return FAILED
            offset, token = _read_token(text, offset)
        if token in (_OPEN_ARRAY, _OPEN_OBJECT):
            next_offset, next_token = _read_token(text, offset)
            if next_token != token + 2:  # in ASCII, a closing bracket is its opening bracket + 2
                depth, container_stack = depth + 1, 2 * container_stack + (token == _OPEN_OBJECT)
                continue
            offset = next_offset
        elif token == _QUOTE:
            offset = _skip_string(text, offset)
        elif token >= _LOWERCASE_A:
            offset = _skip_keyword(text, offset - 1)
        else:
            offset = parse_number(text, offset - 1, False)[0]
        while depth:
            offset, token = _read_token(text, offset)
            if token == _COMMA:
                break
            if token != (_CLOSE_OBJECT if container_stack & 1 else _CLOSE_ARRAY):
                return FAILED
            depth, container_stack = depth - 1, container_stack >> 1
        if not depth:
            return offset
    return FAILED


@jit_inline
def _skip_string(text: Array, offset: int) -> int:
    """Return the end offset of the string whose opening quote precedes `offset`."""
    remaining_hex_digits = 0
    while read_byte(text, offset) >= _SPACE:
        byte, offset = read_byte(text, offset), offset + 1
        if remaining_hex_digits:
            if not _IS_HEX[byte]:
                break
            remaining_hex_digits -= 1
        elif byte == _QUOTE:
            return offset
        elif byte == _BACKSLASH:
            byte, offset = read_byte(text, offset), offset + 1
            if not _IS_ESCAPE[byte]:
                break
            remaining_hex_digits = 4 if byte == _LOWERCASE_U else 0
    return FAILED


@jit_inline
def _skip_keyword(text: Array, offset: int) -> int:
    """Return the end offset of the `true`, `false` or `null` at `offset`."""
    word = read_word(text, offset) & 0xFFFF_FFFF
    if word == _FALSE_PREFIX and read_byte(text, offset + 4) == _LOWERCASE_E:
        return offset + 5
    return offset + 4 if word in (_TRUE, _NULL) else FAILED
