"""Array type aliases, and helpers for rows that are stored in consecutive groups."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BitArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.int32]
ROWS_PER_CHUNK = 1 << 16


def get_array_module(values: Any) -> Any:
    """Return `numpy` for an array and `torch` for a tensor, without importing torch."""
    return np if isinstance(values, np.ndarray) else sys.modules['torch']


def make_chunk_slices(row_count: int) -> list[slice]:
    """Split `row_count` rows into chunks whose temporaries fit in the CPU cache."""
    return [slice(start, start + ROWS_PER_CHUNK) for start in range(0, row_count, ROWS_PER_CHUNK)]


def is_all_finite(column: Array) -> bool:
    """Return whether `column`, of any shape, contains neither NaN nor infinity."""
    return all(np.isfinite(column[chunk]).all() for chunk in make_chunk_slices(len(column)))


def expand_group_indices(counts: Array | list[int]) -> IndexArray:
    """Return the group index of each row.

    Args:
        counts: (K,) sizes of consecutive groups.

    Returns:
        (sum(counts),) ascending group indices.

    >>> expand_group_indices([2, 0, 1]).tolist()
    [0, 0, 2]
    """
    return np.repeat(np.arange(len(counts), dtype=np.int32), np.asarray(counts, np.int64))


def expand_ranges(starts: Array, counts: Array) -> Array:
    """Concatenate integer ranges.

    Args:
        starts: (K,) first value of each range.
        counts: (K,) length of each range.

    Returns:
        (sum(counts),) values.

    >>> expand_ranges(np.array([7, 2]), np.array([2, 3])).tolist()
    [7, 8, 2, 3, 4]
    """
    values = np.repeat(starts + counts - np.cumsum(counts, dtype=np.int64), counts)
    values += np.arange(len(values))
    return values
