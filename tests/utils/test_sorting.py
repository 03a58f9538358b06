"""Tests of the sorting and grouping kernels against Python's `sorted`."""

import numpy as np
import pytest

from detcurves_mm.utils.sorting import Groups, argsort_descending, group_by, rank_within_class


@pytest.mark.parametrize('seed', range(10))
def test_argsort_descending_is_stable_and_exact(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.integers(0, 3000))
    values = rng.choice([0.0, -0.0, 0.5, -0.5, 1e-300, -7e200, 0.9], row_count)
    relative_offsets = rng.integers(0, 5, row_count) * np.finfo(float).eps
    if seed % 2:
        values *= 1 + relative_offsets  # The values now differ only in their lowest bits.
    rows = rng.permutation(row_count).astype(np.int32)
    expected = sorted(rows.tolist(), key=lambda row: -values[row])
    assert argsort_descending(values, rows).tolist() == expected


@pytest.mark.parametrize('seed', range(5))
def test_group_by_and_rank_within_class(seed):
    rng = np.random.default_rng(seed)
    image_indices, labels = rng.integers(0, 7, (2, 200), np.int32)
    rows = rng.permutation(200).astype(np.int32)
    grouped_rows, offsets = group_by(image_indices, 9, rows)
    assert grouped_rows.tolist() == sorted(rows.tolist(), key=image_indices.__getitem__)
    assert offsets.tolist() == [int((image_indices < group).sum()) for group in range(10)]
    keys = [(image_indices[row], labels[row]) for row in rows]
    expected_ranks = [keys[:index].count(key) for index, key in enumerate(keys)]
    ranks = rank_within_class(labels, 7, Groups(grouped_rows, offsets))
    assert ranks[rows].tolist() == expected_ranks
