"""Thread-based parallelism. Compiled kernels, numpy and torch all release the GIL."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

MAX_THREADS = 4
MIN_ROWS_PER_THREAD = 40_000  # for fewer rows, starting a thread costs more than it saves


def get_thread_count(row_count: int) -> int:
    """Return the number of threads for processing `row_count` rows, within `OMP_NUM_THREADS`."""
    setting = os.environ.get('OMP_NUM_THREADS', '')
    thread_limit = int(setting) if setting.isdecimal() else _count_available_cores()
    return max(1, min(row_count // MIN_ROWS_PER_THREAD, thread_limit, MAX_THREADS))


def run_parallel(jobs: Sequence[Callable[[], Any]], thread_count: int) -> list[Any]:
    """Run `jobs` on `thread_count` threads, and return their results in order.

    No thread outlives the call, so the process can still fork safely.
    """
    if thread_count == 1 or len(jobs) < 2:
        return [job() for job in jobs]
    with ThreadPoolExecutor(thread_count) as executor:
        return list(executor.map(lambda job: job(), jobs))


def _count_available_cores() -> int:
    """Count the cores in this process's affinity mask, which a cluster scheduler may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1
