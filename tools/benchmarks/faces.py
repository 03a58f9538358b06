"""The evaluation time of real detectors' files on FDDB and WIDER FACE."""

import tarfile
import tempfile
from functools import partial
from pathlib import Path

import detcurves_mm as dc

from .commands import DETCURVES, measure_command
from .timing import measure_median_seconds


def benchmark_faces(data_directory: Path) -> None:
    """Measure the files in `data_directory`, the faces/ directory of the reference data."""
    fddb_root, wider_root = data_directory / 'fddb', data_directory / 'wider'
    for detector in 'faceboxes_dense', 'ellipses_fold01':
        _measure_evaluation(
            f'FDDB, {detector}',
            fddb_root / 'folds',
            fddb_root / f'detections/{detector}.txt',
            fddb_root / 'image_sizes.txt',
        )
    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(wider_root / 'retinaface_mnet.tar.gz') as archive:
            archive.extractall(directory, filter='data')
        _measure_evaluation('WIDER, retinaface_mnet', wider_root / 'ground_truth', Path(directory))


def _measure_evaluation(
    label: str, gt_path: Path, detections_path: Path, image_sizes: Path | None = None
) -> None:
    """Print the time of `dc.evaluate` in this process, and of `detcurves eval` in a new one."""
    evaluate = partial(dc.evaluate, gt_path, detections_path, image_sizes=image_sizes)
    row_count = evaluate().counts['detections']
    print(
        f'  {label} ({row_count:,} rows): files to curves {measure_median_seconds(evaluate):.3f} s'
    )
    flags = ['--image-sizes', image_sizes] if image_sizes else []
    measure_command('detcurves eval', *DETCURVES, 'eval', gt_path, detections_path, *flags)
