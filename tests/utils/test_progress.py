"""Tests of the progress bars."""

import io
import sys
import threading

import pytest

from detcurves_mm.utils import progress
from tests.support.cases import make_random_case


@pytest.mark.parametrize('is_terminal', [True, False])
def test_progress_is_displayed_only_on_terminal(is_terminal, tmp_path, monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, 'stderr', stderr)
    monkeypatch.setattr(progress, 'DISPLAY_DELAY_SECONDS', 0)
    thread_count = threading.active_count()
    make_random_case(0).evaluate(tmp_path)
    if is_terminal:
        assert 'matching' in stderr.getvalue()
    else:
        assert stderr.getvalue() == ''
    assert threading.active_count() == thread_count
