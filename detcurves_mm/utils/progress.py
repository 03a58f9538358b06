"""Progress bars, which appear on a terminal and never in a log."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .arrays import make_chunk_slices

DISPLAY_DELAY_SECONDS = 1.0
MIN_CHUNKS_FOR_PROGRESS = 50  # creating a bar is slow, even if it is never displayed


@contextmanager
def show_progress(
    description: str, total: int | None, unit: str
) -> Iterator[Callable[[int], object]]:
    """Show a progress bar while the context is active.

    Args:
        description: The label of the bar.
        total: The number of units, or None if it is unknown.
        unit: The plural name of the unit.

    Yields:
        A thread-safe function that advances the bar by a number of units.

    >>> with show_progress('reading', 3, 'files') as advance:
    ...     advance(3)
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from tqdm import tqdm

    class ProgressBar(tqdm):
        monitor_interval = 0  # tqdm's monitor thread would still run when data loaders fork

    ProgressBar.set_lock(threading.RLock())  # the default lock sets multiprocessing's start method
    with ProgressBar(
        desc=description,
        total=total,
        unit=f' {unit}',
        unit_scale=(total or 0) >= 10_000,
        leave=False,
        delay=DISPLAY_DELAY_SECONDS,
    ) as bar:

        def advance(count: int) -> None:
            with bar.get_lock():
                bar.update(count)

        yield advance


def iterate_chunks_with_progress(description: str, detection_count: int) -> Iterator[slice]:
    """Yield `make_chunk_slices(detection_count)`, with a progress bar if there are many."""
    chunks = make_chunk_slices(detection_count)
    if len(chunks) < MIN_CHUNKS_FOR_PROGRESS:
        yield from chunks
        return
    with show_progress(description, detection_count, 'detections') as advance:
        for chunk in chunks:
            yield chunk
            advance(min(chunk.stop, detection_count) - chunk.start)
