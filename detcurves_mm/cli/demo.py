"""The `detcurves demo` subcommand."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the subcommand's arguments to `parser`."""
    parser.add_argument(
        '--work-dir',
        type=Path,
        default=Path('work_dirs/demo'),
        metavar='DIR',
        help='the output directory (default: %(default)s)',
    )


def run(options: argparse.Namespace) -> None:
    """Run the demo, and print its metrics and output paths."""
    from ..apis.demo import CONFIG_FILE, get_config_directory, run_demo  # This imports torch.

    output = run_demo(get_config_directory() / CONFIG_FILE, options.work_dir)
    metrics, test_directory = output.metrics, output.test_directory
    print(
        f'\nThe demo is complete: mAP {metrics["mAP"]:.3f}, AP50 {metrics["mAP_50"]:.3f}, '
        f'AUC {metrics["auc"]:.3f}.\n'
        f'  Test report:     {test_directory / "report.html"}\n'
        f'  Test plots:      {test_directory / "roc.png"}, pr.png and f1.png\n'
        f'  Curves by epoch: {output.history_plot}\n'
        f'  Evaluate again:  detcurves eval {output.ann_file} {test_directory}'
    )
