"""The `detcurves eval` subcommand."""

from __future__ import annotations

__lazy_modules__ = [
    'detcurves_mm.analysis.diagnosis',
    'detcurves_mm.apis.evaluation',
    'detcurves_mm.evaluation.result',
    'detcurves_mm.reports.diagnosis',
    'detcurves_mm.reports.tables',
]

import argparse
import sys
from functools import partial
from pathlib import Path

from ..analysis.diagnosis import (
    DEFAULT_TARGET_PRECISION,
    Diagnosis,
    format_metrics_json,
    validate_target_precision,
)
from ..apis.evaluation import EvaluationInputs, analyze_inputs, load_inputs
from ..evaluation.result import Result
from ..reports.diagnosis import format_diagnosis
from ..reports.tables import format_findings, format_summary
from .common import add_evaluation_arguments, get_evaluation_options, print_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to `parser`."""
    add = parser.add_argument
    add(
        'ground_truth',
        metavar='GROUND_TRUTH',
        help='a file or directory in COCO, FDDB, WIDER, VOC or YOLO format',
    )
    add(
        'detections',
        metavar='DETECTIONS',
        help="a file or directory in COCO, FDDB, WIDER or YOLO format, or a test run's directory",
    )
    add_evaluation_arguments(parser)
    add(
        '--show-images',
        action='store_true',
        help='draw true positives, false positives and false negatives on the images',
    )
    add(
        '--published',
        nargs='+',
        default=[],
        metavar='[NAME=]FILE',
        help="FDDB ROC files to plot with the detector's curves",
    )
    add('--classwise', action='store_true', help='print a row for each class')
    add(
        '--diagnose',
        action='store_true',
        help='also report score thresholds, lost AP by error kind, confusions and calibration',
    )
    add(
        '--precision',
        dest='wanted_precision',
        type=float,
        metavar='P',
        help='the target precision of the score thresholds; implies --diagnose (default: 0.9)',
    )
    add('--out', type=Path, metavar='DIR', help='write report.html, metrics and plots to DIR')


def run(options: argparse.Namespace) -> None:
    """Print the evaluation, and write its report if a flag requests files."""
    target_precision = DEFAULT_TARGET_PRECISION if options.diagnose else None
    if options.wanted_precision is not None:
        target_precision = validate_target_precision(options.wanted_precision)
    inputs = load_inputs(
        options.ground_truth, options.detections, **get_evaluation_options(options)
    )
    if options.out or options.show_images or options.published:
        _run_with_report(inputs, target_precision, options)
    else:
        _print_result(*analyze_inputs(inputs, target_precision, options.format_message), options)


def _run_with_report(
    inputs: EvaluationInputs, target_precision: float | None, options: argparse.Namespace
) -> None:
    # These modules import matplotlib.
    from ..apis.plotting import DEFAULT_OUTPUT_DIRECTORY, OVERLAY_DIRECTORY, evaluate_to_directory
    from ..reports.writer import HTML_REPORT_FILE
    from ..visualization.display import show_images

    options.out = options.out or DEFAULT_OUTPUT_DIRECTORY
    overlay_paths = evaluate_to_directory(
        inputs,
        options.out,
        published=options.published,
        show_images=options.show_images,
        target_precision=target_precision,
        format_message=options.format_message,
        on_result=partial(_print_result, options=options),
    )
    report_path = options.out / HTML_REPORT_FILE
    print(f'\nOpen {report_path}; the plots and curves are in the same directory', file=sys.stderr)
    if overlay_paths:
        print(
            f'Overlays of {len(overlay_paths):,} of the '
            f'{inputs.ground_truth.catalog.image_count:,} images are in '
            f'{options.out / OVERLAY_DIRECTORY}',
            file=sys.stderr,
        )
        show_images(overlay_paths)


def _print_result(result: Result, diagnosis: Diagnosis | None, options: argparse.Namespace) -> None:
    if options.json:
        text = format_metrics_json(result, diagnosis).rstrip()
    else:
        text = format_summary(result, options.classwise)
        if diagnosis:
            text += f'\n\n{format_diagnosis(diagnosis, options.classwise)}'
    print_output(text, format_findings(result))
