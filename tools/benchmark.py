"""Benchmark detcurves_mm and other evaluators in a single run. `make benchmark` calls this."""

import argparse
import os
import platform
import secrets
import tempfile
from pathlib import Path

from benchmarks import commands, comparison, devices, epoch, faces, features, peers, ports, scale
from benchmarks.data import SHAPES, CocoFiles, write_coco_files

PARTS = ('peers', 'features', 'commands', 'epoch', 'compare', 'scale', 'faces', 'ports')


def main() -> None:
    options = _build_parser().parse_args()
    print(f'Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores')
    print(f'--seed {options.seed}')
    for shape_name in options.shapes:
        print(f'\n{shape_name}: {SHAPES[shape_name]}')
        with tempfile.TemporaryDirectory() as directory:
            files = write_coco_files(Path(directory), SHAPES[shape_name], options.seed)
            _benchmark_shape(shape_name, files, options)
    if 'scale' in options.parts:
        print('\nscale:')
        scale.benchmark_large_stream(options.seed)
    for part, data_directory, run_benchmark in (
        ('faces', options.data / 'faces', faces.benchmark_faces),
        ('ports', options.data / 'yolo', ports.benchmark_ports),
    ):
        if part in options.parts:
            print(f'\n{part}:')
            if data_directory.is_dir():
                run_benchmark(data_directory)
            else:
                print('  skipped: requires --data')


def _benchmark_shape(shape_name: str, files: CocoFiles, options: argparse.Namespace) -> None:
    """Run the selected parts that apply to one generated dataset."""
    if 'peers' in options.parts:
        peers.benchmark_peers(files, options.peer_python)
    if options.device != 'cpu':
        devices.compare_devices(files, options.device)
    if shape_name in ('coco', 'small'):
        if 'features' in options.parts:
            features.benchmark_features(files)
        if 'commands' in options.parts:
            commands.benchmark_commands(files)
        if 'epoch' in options.parts:
            epoch.benchmark_epoch(files, options.device)
        if 'compare' in options.parts:
            comparison.benchmark_comparison(files)
    if 'scale' in options.parts and shape_name in ('coco', 'crowded'):
        scale.benchmark_scaling(SHAPES[shape_name], options.seed)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        '--parts', nargs='*', choices=PARTS, default=PARTS, help='benchmarks to run (default: all)'
    )
    parser.add_argument(
        '--shapes',
        nargs='*',
        choices=SHAPES,
        default=list(SHAPES),
        help='datasets to generate (default: all)',
    )
    parser.add_argument(
        '--seed',
        type=int,
        default=secrets.randbelow(10**6),
        help='seed of the generated datasets (default: random)',
    )
    parser.add_argument(
        '--device', default='cpu', help='also measure predictions on this device, such as cuda'
    )
    parser.add_argument(
        '--peer-python',
        help='interpreter with ultrafast-pycocotools, which has no build for Python 3.15',
    )
    parser.add_argument(
        '--data',
        type=Path,
        default=os.environ.get('DETCURVES_TEST_DATA', '../shared/data'),
        help='reference data directory, which the parts faces and ports require',
    )
    return parser


if __name__ == '__main__':
    main()
