"""Rendering of plots in a subprocess, so that matplotlib does not hold the GIL during training.

`multiprocessing` is unsuitable: it forks a process that may hold a CUDA context, or reruns the
main script.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ..utils.arrays import Array
from . import canvas


class RenderedPlot(NamedTuple):
    """A plot as (H, W, 3) uint8 RGB pixels and as a PNG file."""

    pixels: Array
    png: bytes


class RenderProcess:
    """A rendering subprocess that starts on first use and exits on `close` or with its parent."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, plot_function: Callable[[Any], Array], data: Any) -> RenderedPlot:
        """Call `render_plot` in the subprocess, or in this process if the subprocess fails.

        The fallback also raises any exception of `plot_function` itself in the caller.
        """
        try:
            self._process = self._process or _start_process()
            assert self._process.stdin and self._process.stdout  # noqa: PT018
            pickle.dump((plot_function, data), self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except Exception:
            self.close()
        return render_plot(plot_function, data)

    def close(self) -> None:
        """Kill the subprocess, if it is running."""
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:
                process.kill()  # EOF may never arrive: forked data loader workers inherit the pipe


def render_plot(plot_function: Callable[[Any], Array], data: Any) -> RenderedPlot:
    """Render a plot and encode it.

    Args:
        plot_function: A function that returns (H, W, 3) uint8 RGB pixels.
        data: Its argument.
    """
    pixels = plot_function(data)
    return RenderedPlot(pixels, canvas.encode_png(pixels))


def serve_requests() -> None:
    """Read pickled `render_plot` arguments from stdin until EOF, and pickle results to stdout."""
    response_stream, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError):
        while True:
            plot = render_plot(*pickle.load(sys.stdin.buffer))
            pickle.dump(plot, response_stream, pickle.HIGHEST_PROTOCOL)
            response_stream.flush()


def _start_process() -> 'subprocess.Popen[bytes]':
    return subprocess.Popen(
        [sys.executable, '-c', f'from {__name__} import serve_requests; serve_requests()'],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, 'PYTHONPATH': os.pathsep.join(map(str, sys.path))},
        start_new_session=True,  # Ctrl-C must not interrupt the pending plots
    )
