"""Argument parsing and output of `detcurves explain`."""

import argparse
from pathlib import Path

from .common import print_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    add = parser.add_argument
    add('config', type=Path, metavar='CONFIG', help='a test config of a ported model')
    add('checkpoint', type=Path, metavar='CHECKPOINT', help='the model.pth of that model')
    add(
        '--against',
        required=True,
        metavar='RECIPE_OR_CONFIG',
        help='the target: darknet, darknet-map, yolov5, mmdet, or another config of the same '
        'model and data',
    )
    add('--protocol', metavar='P', help='evaluate the target under this protocol')
    add(
        '--out',
        type=Path,
        default=Path('work_dirs/explain'),
        metavar='DIR',
        help='the output directory for the plot and the report (default: %(default)s)',
    )
    add('--json', action='store_true', help='print one JSON object, and all other output to stderr')


def run(options: argparse.Namespace) -> None:
    """Run the ablation, and print its summary or its JSON."""
    from ..apis.ablation import explain  # imports torch
    from ..reports.ablation import format_explanation

    explanation = explain(
        options.config,
        options.checkpoint,
        options.against,
        protocol=options.protocol,
        out=options.out,
    )
    print_output(
        explanation.to_json().rstrip() if options.json else format_explanation(explanation),
        f'\nWrote waterfall.png, report.html and explanation.json to {options.out}\n',
    )
