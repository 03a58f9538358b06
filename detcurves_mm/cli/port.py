"""Argument parsing and output of `detcurves port`."""

import argparse
import re
import shlex
from functools import partial
from pathlib import Path

from .common import print_output, replace_parameters_with_flags

_KEYWORDS = (
    *('out', 'annotations', 'images', 'names', 'size'),
    *('resize', 'batch_size', 'recipe', 'protocol', 'masks'),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.set_defaults(format_message=partial(replace_parameters_with_flags, parser=parser))
    add = parser.add_argument
    add('model', type=Path, metavar='MODEL', help='a darknet .cfg file or a YOLOv5 .pt file')
    add('weights', type=Path, nargs='?', metavar='WEIGHTS', help='the darknet .weights file')
    add(
        '--out',
        type=Path,
        required=True,
        metavar='DIR',
        help='the output directory for config.py and model.pth',
    )
    add(
        '--annotations',
        type=Path,
        metavar='GROUND_TRUTH',
        help='the test ground truth, in any supported format',
    )
    add('--images', type=Path, metavar='DIR', help='the directory of the test images')
    add('--names', type=Path, metavar='FILE', help="the model's class names, one per line")
    add(
        '--size',
        type=_parse_size,
        metavar='N',
        help="the input size, N or WxH (default: the cfg's, or 640)",
    )
    add(
        '--resize',
        choices=['stretch', 'letterbox', 'rect', 'keep_ratio'],
        help="the resize mode (default: the recipe's)",
    )
    add(
        '--batch-size',
        type=_parse_positive_int,
        metavar='N',
        help='the test batch size, which affects the boxes under rect and keep_ratio (default: 32 '
        'for rect, 1 for keep_ratio, otherwise 8)',
    )
    add(
        '--recipe',
        choices=['darknet', 'darknet-map', 'yolov5', 'mmdet'],
        help="the resize and post-processing settings (default: the model's original framework)",
    )
    add('--protocol', metavar='P', help='the evaluation protocol (default: by annotation format)')
    add(
        '--masks',
        type=_parse_mask,
        nargs='+',
        metavar='A,B,C',
        help="the anchor indices of each [yolo] layer (default: the cfg's)",
    )


def run(options: argparse.Namespace) -> None:
    """Port the model, and print a summary and the command that tests it."""
    from ..apis.conversion import port  # imports torch

    keywords = {name: getattr(options, name) for name in _KEYWORDS}
    result = port(options.model, options.weights, **keywords)
    width, height = result.input_size
    paths = shlex.join([str(result.config_path), str(result.checkpoint_path)])
    print_output(
        f'Ported {options.model}: {result.class_count} classes, input {width} x {height}, '
        f'{result.recipe} recipe. Next:\n  detcurves test {paths}',
        ''.join(f'\nNote: {options.format_message(note)}\n' for note in result.notes),
    )


def _parse_positive_int(text: str) -> int:
    if not re.fullmatch(r'[1-9][0-9]{0,8}', text):
        raise argparse.ArgumentTypeError(f'expected a positive integer, got {text!r}')
    return int(text)


def _parse_size(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition('x')
    return _parse_positive_int(width), _parse_positive_int(height or width)


def _parse_mask(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r'[0-9]{1,9}(,[0-9]{1,9})*', text):
        raise argparse.ArgumentTypeError(f'expected anchor indices such as 1,2,3, got {text!r}')
    return tuple(map(int, text.split(',')))
