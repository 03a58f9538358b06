"""Atomic file writing."""

import pytest

from detcurves_mm.utils.fileio import write_atomic


def test_write_atomic_failure_preserves_only_old_file(tmp_path):
    def generate_failing_chunks():
        yield b'partial'
        raise OSError('no space left')

    write_atomic(tmp_path / 'a', [b'old'])
    with pytest.raises(OSError, match='no space'):
        write_atomic(tmp_path / 'a', generate_failing_chunks())
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {'a': b'old'}
