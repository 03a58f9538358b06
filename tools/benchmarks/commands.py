"""Wall time and peak memory of command-line processes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile

from .data import CocoFiles

DETCURVES = ('-m', 'detcurves_mm')
# A child inherits its parent's peak RSS, so the command is started from this small process.
_MEASUREMENT_SCRIPT = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([time.perf_counter() - start, peak / (1e6 if sys.platform == 'darwin' else 1e3)]))
"""
_PYCOCOTOOLS_SCRIPT = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
ground_truth = COCO(sys.argv[1])
evaluation = COCOeval(ground_truth, ground_truth.loadRes(sys.argv[2]), 'bbox')
evaluation.evaluate()
evaluation.accumulate()
evaluation.summarize()
"""


def measure_command(label: str, *arguments: object, repeats: int = 3, **environment: str) -> float:
    """Run Python in a subprocess, and print its median wall time and peak memory.

    Args:
        label: Label of the printed row.
        *arguments: Arguments of the interpreter.
        repeats: Number of runs.
        **environment: Additional environment variables.

    Returns:
        The median wall time in seconds.
    """
    command = [sys.executable, '-c', _MEASUREMENT_SCRIPT, sys.executable, *map(str, arguments)]
    measurements = []
    for _ in range(repeats):
        process = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | environment
        )
        if process.returncode:
            sys.exit(f'{label} failed:\n{process.stderr}')
        measurements.append(json.loads(process.stdout))
    seconds, megabytes = map(statistics.median, zip(*measurements, strict=True))
    print(f'    {label:44}{seconds:9.3f} s{megabytes:7.0f} MB')
    return seconds


def benchmark_commands(files: CocoFiles) -> None:
    """Measure the `eval` and `compare` commands, and an equivalent pycocotools script."""
    eval_command = *DETCURVES, 'eval', *files
    compare_command = *DETCURVES, 'compare', *files, files.detections
    print('  command-line processes:')
    measure_command('detcurves --help', *DETCURVES, '--help')
    measure_command('detcurves eval --help', *DETCURVES, 'eval', '--help')
    eval_seconds = measure_command('detcurves eval', *eval_command, repeats=5)
    pycocotools_seconds = measure_command(
        'a pycocotools script', '-c', _PYCOCOTOOLS_SCRIPT, *files, repeats=1
    )
    print(f'    {"":44}{pycocotools_seconds / eval_seconds:9.1f}x')
    with tempfile.TemporaryDirectory() as directory:
        measure_command(
            'detcurves eval, empty JIT cache', *eval_command, repeats=1, NUMBA_CACHE_DIR=directory
        )
        measure_command('detcurves eval --diagnose', *eval_command, '--diagnose')
        measure_command('detcurves eval --out', *eval_command, '--out', f'{directory}/eval')
        measure_command(
            'detcurves compare --out', *compare_command, '--out', f'{directory}/compare'
        )
