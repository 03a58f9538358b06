"""The arguments and output functions that subcommands share."""

import argparse
import re
import sys
from functools import partial
from typing import Any

_EVALUATION_PARAMETERS = (
    *('protocol', 'iou_thr', 'max_dets', 'max_fppi', 'input_size'),
    *('images', 'image_sizes', 'listed_only'),
)


def add_evaluation_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags of `eval` and `compare`, and the option `format_message` for their findings."""
    parser.set_defaults(format_message=partial(replace_parameters_with_flags, parser=parser))
    add = parser.add_argument
    add(
        '--protocol',
        metavar='P',
        help='coco, voc07, voc12, fddb, wider, max_iou, darknet or yolov5 '
        "(default: that of the ground truth's format)",
    )
    add(
        '--iou',
        dest='iou_thr',
        type=float,
        default=0.5,
        metavar='T',
        help='the IoU threshold; under coco, it does not affect mAP (default: %(default)s)',
    )
    add(
        '--max-dets',
        type=int,
        nargs='+',
        metavar='N',
        help='the maximum number of detections per image and class (default under coco: 100); '
        "100 300 1000 reproduces CocoMetric's values",
    )
    add(
        '--max-fppi',
        type=float,
        default=1.0,
        metavar='F',
        help='the AUC covers 0 to F false positives per image (default: %(default)g)',
    )
    add('--input-size', type=int, metavar='N', help="under yolov5, val.py's --imgsz (default: 640)")
    add('--images', metavar='DIR', help='the image directory, for image sizes and overlays')
    add('--image-sizes', metavar='FILE', help='a text file of "name width height" lines')
    add(
        '--listed-only',
        action='store_true',
        help='evaluate only the images that the detections list',
    )
    add(
        '--json',
        action='store_true',
        help='print one JSON object to stdout, and all other output to stderr',
    )


def get_evaluation_options(options: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments that `evaluate` and `compare` have in common."""
    return {name: getattr(options, name) for name in _EVALUATION_PARAMETERS}


def replace_parameters_with_flags(message: str, parser: argparse.ArgumentParser) -> str:
    """Convert a library message to the terms of the command line.

    Args:
        message: An error or finding, with public parameters in backticks.
        parser: The subcommand's parser. Each flag's `dest` is the parameter that it sets.

    Returns:
        The message with each parameter that has a flag replaced by that flag.
    """
    flags = {
        action.dest: action.option_strings[-1]
        for action in parser._actions
        if action.option_strings
    }
    return re.sub(r'`([^`]*)`', lambda match: flags.get(match[1], match[0]), message)


def print_output(text: str, notes: str) -> None:
    """Print `text` to stdout, and then `notes` to stderr."""
    encoding = sys.stdout.encoding or 'utf-8'  # It may be unable to encode a class name.
    print(text.encode(encoding, 'backslashreplace').decode(encoding))
    sys.stdout.flush()
    sys.stderr.write(notes)
