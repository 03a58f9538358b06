"""The COCO evaluation time of detcurves_mm and of the fastest other evaluators."""

import json
import subprocess
import sys

import detcurves_mm as dc

from . import timing
from .data import CocoFiles


def benchmark_peers(files: CocoFiles, peer_python: str | None) -> None:
    """Measure every peer in a subprocess, and compare its 12 COCO metrics with detcurves_mm's.

    Args:
        files: The dataset to evaluate.
        peer_python: Interpreter that has ultrafast-pycocotools, or None to skip that peer.
    """
    interpreters = {'hotcoco': sys.executable, 'vernier': sys.executable}
    if peer_python:
        interpreters['ultrafast_pycocotools'] = peer_python
    else:
        print('  ultrafast-pycocotools is skipped: requires --peer-python')
    ground_truth, detections = files.read()
    metrics = list(dc.evaluate(ground_truth, detections).metrics.values())[:12]
    loaded_seconds = timing.measure_median_seconds(lambda: dc.evaluate(ground_truth, detections))
    file_seconds = timing.measure_median_seconds(lambda: dc.evaluate(*files))
    print(f'  {"":24}{"loaded data to metrics":>24}{"files to metrics":>20}{"max error":>14}')
    print(f'  {"detcurves_mm":24}{loaded_seconds:>14.4f} s{"":8}{file_seconds:>10.3f} s')
    for package, interpreter in interpreters.items():
        command = [interpreter, timing.__file__, package, *map(str, files)]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f'{package} failed in {interpreter}:\n{process.stderr}')
        peer = timing.PeerMeasurement(*json.loads(process.stdout.splitlines()[-1]))
        max_error = max(
            abs(value - peer_value) for value, peer_value in zip(metrics, peer.metrics, strict=True)
        )
        print(
            f'  {package:24}'
            f'{peer.loaded_seconds:>14.4f} s{peer.loaded_seconds / loaded_seconds:>7.1f}x'
            f'{peer.file_seconds:>10.3f} s{peer.file_seconds / file_seconds:>7.1f}x'
            f'{max_error:>14.1e}'
        )
