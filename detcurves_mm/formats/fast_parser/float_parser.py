"""Compiled parsing of numbers in JSON syntax, bit-identical to Python's `float`.

`text` is a (B,) uint8 array. It is accessed only through `read_byte` and `read_word`, which check
bounds. A function that fails returns the offset `FAILED`, which is so far out of bounds that every
subsequent call fails too. The kernels use booleans as integers to avoid branches.
"""

from fractions import Fraction
from typing import Any

import numpy as np

from ...utils.arrays import Array, FloatArray
from ...utils.jit import count_trailing_zeros, jit_inline, jit_kernel

MIN_FAST_PARSE_BYTES = 2**20  # for smaller inputs, loading a kernel costs more than it saves
FAILED = -(2**62)
_ZERO, _MINUS, _PLUS, _POINT, _LOWERCASE_E, _SPACE, _NEWLINE = b'0-+.e \n'
_LOWERCASE_BIT = 0x20
_SIGNIFICAND_LIMIT = 10**18
_MAX_EXPONENT = 64
_LOW_NIBBLES = 0x0F0F_0F0F_0F0F_0F0F
_INTEGER_POWERS = 10 ** np.arange(19, dtype=np.int64)
_EXACT_POWERS = [Fraction(10) ** exponent for exponent in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)]
# Each row is a power of ten as a double-double: the nearest float and its rounding error.
_FLOAT_POWERS = np.array(
    [(float(power), float(power - Fraction(float(power)))) for power in _EXACT_POWERS]
)


@jit_kernel
def fill_table(text: Array, table: FloatArray) -> bool:
    """Parse lines of space-separated numbers.

    Args:
        text: (B,) bytes without a trailing newline.
        table: (R, C) output array.

    Returns:
        Whether `text` has exactly R lines of C numbers, all of which were parsed.
    """
    offset = 0
    for row in range(table.shape[0]):
        for column in range(table.shape[1]):
            end, value = parse_number(text, offset, True)
            table[row, column] = -abs(value) if read_byte(text, offset) == _MINUS else value
            offset = end
            while read_byte(text, offset) == _SPACE:
                offset += 1
            if offset == end and column + 1 < table.shape[1]:
                return False
        if offset != len(text) and read_byte(text, offset) != _NEWLINE:
            return False
        offset += 1
    return offset == len(text) + 1


@jit_inline
def read_byte(text: Array, offset: int) -> Any:
    """Return the byte at `offset`, or 0 if `offset` is out of bounds."""
    return np.int64(text[np.uint64(offset)]) if np.uint64(offset) < np.uint64(len(text)) else 0


@jit_inline
def read_word(text: Array, offset: int) -> Any:
    """Return the eight bytes at `offset` as a little-endian integer, zero-padded at the end."""
    word: Any = 0
    if 0 <= offset <= len(text) - 8:
        for index in range(8):  # compiles to a single load
            word |= np.int64(text[np.uint64(offset + index)]) << 8 * index
    else:
        for index in range(min(8, len(text) - offset)):
            word |= read_byte(text, offset + index) << 8 * index
    return word


@jit_inline
def parse_number(text: Array, offset: int, is_value_needed: bool) -> tuple[int, float]:
    """Parse one number.

    Args:
        text: (B,) bytes.
        offset: The offset of the number's first byte.
        is_value_needed: If False, only the syntax is checked, and the value is 0.

    Returns:
        The end offset and the value. The offset is negative if the syntax is invalid, or if
        correct rounding cannot be guaranteed.
    """
    is_negative = read_byte(text, offset) == _MINUS
    integer_start = offset + is_negative
    offset, significand = _parse_digits(text, integer_start, 0)
    if offset > integer_start + 1 and read_byte(text, integer_start) == _ZERO:
        return FAILED, 0.0
    integer_end, exponent = offset, 0
    if read_byte(text, offset) == _POINT:
        offset, significand = _parse_digits(text, offset + 1, significand)
        exponent = integer_end + 1 - offset
    if read_byte(text, offset) | _LOWERCASE_BIT == _LOWERCASE_E:
        sign = read_byte(text, offset + 1)
        offset, magnitude = _parse_digits(text, offset + 1 + (sign in (_MINUS, _PLUS)), 0)
        exponent += -magnitude if sign == _MINUS else magnitude
    if offset < 0 or not is_value_needed:
        return offset, 0.0
    if significand >= _SIGNIFICAND_LIMIT or abs(exponent) > _MAX_EXPONENT:
        return FAILED, 0.0
    value, is_correctly_rounded = (
        _scale_significand(significand, exponent) if exponent else (np.float64(significand), True)
    )
    if is_negative and (significand or offset > integer_end):  # JSON's integer -0 equals +0
        value = -value
    return (offset if is_correctly_rounded else FAILED), value


@jit_inline
def _parse_digits(text: Array, start: int, value: Any) -> tuple[int, Any]:
    """Append the digits at `start` to `value`, which saturates at `_SIGNIFICAND_LIMIT`."""
    offset, digit_count = start, 8
    while digit_count == 8:
        word = read_word(text, offset) ^ 0x3030_3030_3030_3030  # maps ASCII digits to 0-9
        non_digits = (word | (word & _LOW_NIBBLES) + 0x0606_0606_0606_0606) & ~_LOW_NIBBLES
        digit_count = count_trailing_zeros(non_digits) >> 3
        # Shift out the bytes after the digits, then combine groups of 2, 4 and 8 digits.
        word = word << (32 - 4 * digit_count) << (32 - 4 * digit_count)
        word = (word * 10 + (word >> 8)) & 0x00FF_00FF_00FF_00FF
        word = (word * 100 + (word >> 16)) & 0x0000_FFFF_0000_FFFF
        word = (word * 10_000 + (word >> 32)) & 0xFFFF_FFFF
        if value < _INTEGER_POWERS[18 - digit_count]:
            value = value * _INTEGER_POWERS[digit_count] + word
        else:
            value = _SIGNIFICAND_LIMIT
        offset += digit_count
    return (offset if offset > start else FAILED), value


@jit_inline
def _scale_significand(significand: np.int64, exponent: int) -> tuple[float, bool]:
    """Return `significand * 10**exponent`, and whether it is provably correctly rounded.

    The product is a double-double with about 100 correct bits. If both ends of a wider error
    interval round to the same float, the exact product does too.
    """
    a, b = np.float64(significand), _FLOAT_POWERS[exponent + _MAX_EXPONENT, 0]
    a_error = np.float64(significand - np.int64(a))
    b_error = _FLOAT_POWERS[exponent + _MAX_EXPONENT, 1]
    # Dekker's algorithm: the products of 26-bit halves are exact.
    a_high, b_high = a * (2**27 + 1), b * (2**27 + 1)
    a_high, b_high = a_high - (a_high - a), b_high - (b_high - b)
    a_low, b_low, product = a - a_high, b - b_high, a * b
    residual = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    residual += a * b_error + a_error * b
    error_bound = product * 2.0**-95
    value = product + (residual - error_bound)
    return value, value == product + (residual + error_bound)
