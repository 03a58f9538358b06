"""Sorting by score, and stable grouping that preserves the score order.

The kernels index with unsigned integers, which spares numba its negative-index handling.
"""

from typing import NamedTuple

import numpy as np

from .arrays import Array, FloatArray, IndexArray
from .jit import jit_noalloc


class Groups(NamedTuple):
    """Row indices by group. Group k is `indices[offsets[k] : offsets[k + 1]]`."""

    indices: IndexArray
    offsets: IndexArray


def argsort_descending(values: FloatArray, indices: IndexArray) -> IndexArray:
    """Sort row indices by descending value, with a stable order for ties.

    Args:
        values: (N,) sort keys.
        indices: (M,) indices into `values`, in the order that breaks ties.

    Returns:
        (M,) permutation of `indices`.

    >>> argsort_descending(np.array([0.2, 0.9, 0.2]), np.array([2, 1, 0], np.int32)).tolist()
    [1, 2, 0]
    """
    # Sorting integers is several times as fast as a stable argsort. Each key packs the value's
    # high bits above the row's index in `indices`.
    index_mask = (1 << len(indices).bit_length()) - 1
    keys, order = np.empty(len(indices), np.int64), np.empty(len(indices), np.int32)
    is_truncated, is_permuted = _pack_keys(values.view(np.int64), indices, index_mask, keys)
    keys.sort()
    np.bitwise_and(keys, index_mask, out=order, casting='unsafe')
    if is_permuted:
        _take(indices, order, order)
    if is_truncated:  # values with equal keys may differ in the truncated bits
        keys &= ~index_mask
        is_tied = np.zeros(len(indices), np.bool_)
        is_tied[1:] = keys[1:] == keys[:-1]
        del keys
        is_tied[:-1] |= is_tied[1:]
        tied_indices = order[is_tied]
        negated = -take(values, tied_indices)
        if (negated[1:] < negated[:-1]).any():
            order[is_tied] = tied_indices[np.argsort(negated, kind='stable')]
    return order


def group_by(keys: IndexArray, group_count: int, indices: IndexArray | None = None) -> Groups:
    """Group rows by key, and keep their order within each group.

    Args:
        keys: (N,) group of each row, in [0, group_count).
        group_count: The number of groups.
        indices: (M,) rows to group. The default is all rows.

    Returns:
        (M,) row indices and (group_count + 1,) offsets.
    """
    if indices is None:
        indices = np.arange(len(keys), dtype=np.int32)
    else:
        keys = take(keys, indices)
    order, offsets = np.empty(len(indices), np.int32), np.zeros(group_count + 2, np.int32)
    _counting_sort(keys, indices, offsets, order)
    return Groups(order, offsets[:-1])


@jit_noalloc
def is_sorted_within_groups(values: FloatArray, groups: Groups) -> bool:
    """Return whether the (N,) `values` are in descending order within each of `groups`."""
    indices, offsets = groups
    for group in range(len(offsets) - 1):
        for i in range(np.uint32(offsets[group] + 1), np.uint32(offsets[group + 1])):
            if values[np.uint32(indices[i])] > values[np.uint32(indices[np.uint32(i - 1)])]:
                return False
    return True


def take(column: Array, indices: IndexArray) -> Array:
    """Return `column[indices]` for an (N,) column, without widening or checking the indices."""
    output = np.empty(len(indices), column.dtype)
    _take(column, indices, output)
    return output


def rank_within_class(labels: IndexArray, class_count: int, groups: Groups) -> IndexArray:
    """Rank each row among the rows of its class in its group.

    Args:
        labels: (N,) class indices, in [0, class_count).
        class_count: The number of classes.
        groups: A grouping of all N rows.

    Returns:
        (N,) count of the rows with the same label that precede each row in its group.
    """
    ranks = np.empty(len(labels), np.int32)
    _fill_ranks(labels, groups, np.zeros(class_count, np.int32), ranks)
    return ranks


@jit_noalloc
def _take(column: Array, indices: IndexArray, output: Array) -> None:
    for i in range(len(indices)):
        output[i] = column[np.uint32(indices[i])]


@jit_noalloc
def _fill_ranks(
    labels: IndexArray, groups: Groups, class_counts: IndexArray, ranks: IndexArray
) -> None:
    indices, offsets = groups
    for group in range(len(offsets) - 1):
        start, end = np.uint32(offsets[group]), np.uint32(offsets[group + 1])
        for i in range(start, end):
            row = np.uint32(indices[i])
            label = np.uint32(labels[row])
            rank = class_counts[label]
            ranks[row], class_counts[label] = rank, rank + 1
        for i in range(start, end):
            class_counts[np.uint32(labels[np.uint32(indices[i])])] = 0


@jit_noalloc
def _pack_keys(
    value_bits: Array, indices: IndexArray, index_mask: int, keys: Array
) -> tuple[bool, bool]:
    """Fill `keys`. Return whether any value was truncated, and whether any `indices[i] != i`."""
    truncated_bits = permuted_bits = 0
    for i in range(len(indices)):
        bits = value_bits[np.uint32(indices[i])]
        magnitude = bits & 0x7FFF_FFFF_FFFF_FFFF
        negated = magnitude if bits < 0 else -magnitude  # 0.0 and -0.0 both map to 0
        keys[i] = (negated & ~index_mask) | i
        truncated_bits |= negated & index_mask
        permuted_bits |= indices[i] ^ i
    return truncated_bits != 0, permuted_bits != 0


@jit_noalloc
def _counting_sort(
    keys: IndexArray, indices: IndexArray, offsets: IndexArray, order: IndexArray
) -> None:
    """Fill `order` and `offsets`. Group k's write cursor is `offsets[k + 1]`.

    Equal keys are often consecutive, so the current group's counter stays in a register.
    """
    slot, count = 0, 0
    for i in range(len(indices)):
        if keys[i] + 2 != slot:
            offsets[slot], slot = count, keys[i] + 2
            count = offsets[slot]
        count += 1
    offsets[slot] = count
    for group in range(1, len(offsets)):
        offsets[group] += offsets[group - 1]
    slot, cursor = 0, 0
    for i in range(len(indices)):
        if keys[i] + 1 != slot:
            offsets[slot], slot = cursor, keys[i] + 1
            cursor = offsets[slot]
        order[np.uint32(cursor)] = indices[i]
        cursor += 1
    offsets[slot] = cursor
