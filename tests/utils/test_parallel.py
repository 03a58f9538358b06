"""Tests of the thread pool helper."""

import pytest

from detcurves_mm.utils.parallel import run_parallel


def test_run_parallel_preserves_order():
    assert run_parallel([lambda index=index: index for index in range(20)], 3) == list(range(20))


def test_run_parallel_propagates_exceptions():
    with pytest.raises(ZeroDivisionError):
        run_parallel([lambda index=index: 1 / (index - 7) for index in range(20)], 3)
