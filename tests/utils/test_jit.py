"""Tests of the on-disk kernel cache, across separate processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

from detcurves_mm.utils import jit

KERNEL_TEMPLATE = """
from detcurves_mm.utils.jit import jit_noalloc

@jit_noalloc
def add_offset(values):
    return values[0] + {offset}
"""
# Prints the kernel's result for every dtype argument, and then the number of cache misses.
CLIENT_SCRIPT = """
import sys, numpy, kernels
results = [kernels.add_offset(numpy.ones(1, dtype)) for dtype in sys.argv[1:]]
print(*map(int, results), len(kernels.add_offset.stats.cache_misses))
"""


@pytest.fixture(autouse=True)
def use_default_cache_directory(monkeypatch):
    monkeypatch.setattr(numba.config, 'CACHE_DIR', '')


def start_client(module_directory, *dtypes, **overrides):
    """Start `CLIENT_SCRIPT` in a subprocess, with `overrides` added to its environment."""
    python_path = os.pathsep.join([str(module_directory), str(Path(jit.__file__).parents[2])])
    environment = {**os.environ, 'NUMBA_CACHE_DIR': '', 'PYTHONPATH': python_path, **overrides}
    command = [sys.executable, '-B', '-c', CLIENT_SCRIPT, *dtypes]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def read_stdout(process):
    return process.communicate()[0].strip()


def create_kernel(module_directory, offset):
    """Write kernels.py, and load its kernel without any in-memory cache."""
    path = module_directory / 'kernels.py'
    path.write_text(KERNEL_TEMPLATE.format(offset=offset))
    jit._hash_sources.cache_clear()
    namespace = {'__name__': __name__}
    exec(compile(path.read_text(), str(path), 'exec'), namespace)
    return namespace['add_offset']


def test_cache_keeps_entries_of_concurrent_processes(tmp_path):
    create_kernel(tmp_path, 1)
    processes = [start_client(tmp_path, 'f8'), start_client(tmp_path, 'i1')]
    assert list(map(read_stdout, processes)) == ['2 1', '2 1']
    assert read_stdout(start_client(tmp_path, 'i1', 'f8')) == '2 2 0'


def test_read_only_installation_uses_home_cache_or_no_cache(tmp_path):
    create_kernel(tmp_path, 1)
    # Permissions do not restrict root, so a regular file makes the cache path unwritable.
    unwritable_path = tmp_path / '__pycache__'
    shutil.rmtree(unwritable_path)
    unwritable_path.touch()
    processes = [
        start_client(tmp_path, 'f8', HOME=str(home), XDG_CACHE_HOME=str(home))
        for home in (tmp_path / 'home', unwritable_path)
    ]
    assert list(map(read_stdout, processes)) == ['2 1', '2 1']
    assert len(list(tmp_path.glob('home/**/*.nbc'))) == 1


def test_kernel_recompiles_after_source_change_or_cache_corruption(tmp_path):
    assert [create_kernel(tmp_path, offset)(np.ones(1)) for offset in (1, 2)] == [2, 3]
    [cache_file] = tmp_path.glob('__pycache__/*.nbc')
    cache_file.write_bytes(cache_file.read_bytes()[:500])
    kernel = create_kernel(tmp_path, 2)
    assert (kernel(np.ones(1)), len(kernel.stats.cache_misses)) == (3, 1)
