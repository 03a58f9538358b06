"""The `detcurves compare` subcommand."""

from __future__ import annotations

__lazy_modules__ = [
    'detcurves_mm.analysis.comparison',
    'detcurves_mm.apis.comparison',
    'detcurves_mm.apis.evaluation',
    'detcurves_mm.reports.comparison_summary',
]

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..analysis.comparison import Comparison
from ..apis.comparison import compare
from ..apis.evaluation import reword_findings
from ..reports.comparison_summary import collect_findings, format_comparison
from .common import add_evaluation_arguments, get_evaluation_options, print_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to `parser`."""
    add = parser.add_argument
    add('ground_truth', metavar='GROUND_TRUTH', help='a file or directory, as for eval')
    add('baseline', metavar='A', help="the baseline's detections, or its test run's directory")
    add('candidates', nargs='+', metavar='B', help='the runs to compare with the baseline')
    add_evaluation_arguments(parser)
    add(
        '--margin',
        type=float,
        default=0.002,
        metavar='M',
        help='two runs are equivalent if the confidence interval of their difference in the '
        'primary metric lies within [-M, M] (default: %(default)s)',
    )
    add(
        '--require-equivalent',
        action='store_true',
        help='exit with status 1 unless every run is identical or equivalent to A',
    )
    add(
        '--resamples',
        type=int,
        default=1000,
        metavar='N',
        help='the number of bootstrap resamples of the images (default: %(default)s)',
    )
    add(
        '--seed',
        type=int,
        default=0,
        metavar='N',
        help='the random seed of the bootstrap (default: %(default)s)',
    )
    add('--out', type=Path, metavar='DIR', help='write report.html, metrics and plots to DIR')


def run(options: argparse.Namespace) -> int:
    """Print the comparison, write its report if requested, and return the exit status."""
    ground_truth, runs = options.ground_truth, [options.baseline, *options.candidates]
    keywords = get_evaluation_options(options)
    if options.out:
        # These modules import matplotlib.
        from ..apis.plotting import prepare_comparison_output
        from ..reports.comparison import write_comparison

        ground_truth = prepare_comparison_output(
            options.out, ground_truth, runs, keywords.pop('images'), keywords.pop('image_sizes')
        )
    keywords.update(margin=options.margin, resamples=options.resamples, seed=options.seed)
    comparison = compare(ground_truth, *runs, **keywords)
    comparison = _reword_comparison(comparison, options.format_message)
    findings = collect_findings(comparison)
    print_output(
        comparison.to_json().rstrip() if options.json else format_comparison(comparison),
        ''.join(f'\nFinding ({finding.kind}): {finding.message}\n' for finding in findings),
    )
    if options.out:
        write_comparison(comparison, options.out)
        print(f'\nThe report is {options.out / "report.html"}', file=sys.stderr)
    return 1 if options.require_equivalent and not comparison.all_equivalent else 0


def _reword_comparison(comparison: Comparison, format_message: Callable[[str], str]) -> Comparison:
    """Return `comparison` with `format_message` applied to its findings and causes."""
    runs = [
        replace(run, result=reword_findings(run.result, format_message)) for run in comparison.runs
    ]
    contrasts = []
    for contrast in comparison.contrasts:
        causes = [
            replace(cause, message=format_message(cause.message)) for cause in contrast.causes
        ]
        contrasts.append(replace(contrast, causes=causes))
    return replace(comparison, runs=tuple(runs), contrasts=tuple(contrasts))
