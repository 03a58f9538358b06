"""Subcommand dispatch and exit statuses. Only the selected subcommand's module is imported."""

import argparse
import atexit
import gc
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..utils.errors import InputError
from .common import replace_parameters_with_flags

# The module of the same name has `add_arguments(parser)` and `run(options)`, which returns an exit
# status or None.
COMMANDS = {
    'eval': 'evaluate detections against ground truth',
    'compare': 'compare runs with a baseline, and identify the causes of a difference',
    'port': 'convert a darknet or YOLOv5 model to mmdet',
    'explain': 'attribute the difference between two test configs of a port to their settings',
    'demo': 'train and test a small detector on synthetic images',
}
# mmdet's scripts parse the arguments of these commands, including --help.
MMDET_COMMANDS = {
    'train': "run mmdet's train.py, and add the metric if the config lacks it",
    'test': "run mmdet's test.py, and add the metric if the config lacks it",
}
ERROR_STATUS = 2
BROKEN_PIPE_STATUS = 141  # 128 + SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand.

    Args:
        arguments: The command line without the program name. The default is `sys.argv[1:]`.

    Returns:
        The exit status. Invalid input or a failed write prints one message and returns 2.
    """
    if arguments is None:
        atexit.register(_freeze_gc_at_exit)
        arguments = sys.argv[1:]
    try:
        if arguments and arguments[0] in MMDET_COMMANDS:
            from ..apis.launch import run_mmdet_script

            run_mmdet_script(arguments[0], arguments[1:])
            return 0
        return _run_command(arguments)
    except InputError as error:
        print(f'detcurves: error: {error}', file=sys.stderr)
        return ERROR_STATUS
    except BrokenPipeError:
        # Without this redirection, flushing stdout at exit would raise the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE_STATUS


def _run_command(arguments: Sequence[str]) -> int:
    """Run one of `COMMANDS`, and convert its errors to an `InputError` that names flags."""
    parser = argparse.ArgumentParser(
        prog='detcurves', description='ROC and PR curves, AUC and mAP for object detectors.'
    )
    subparsers = parser.add_subparsers(required=True, metavar='COMMAND')
    for name, description in (COMMANDS | MMDET_COMMANDS).items():
        subparser = subparsers.add_parser(name, help=description)
        if arguments and name == arguments[0]:
            module = importlib.import_module(f'.{name}', __package__)
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return options.run(options) or 0
    except InputError as error:
        message = replace_parameters_with_flags(str(error), subparsers.choices[arguments[0]])
        raise InputError(message) from None
    except OSError as error:
        output_path = getattr(options, 'out', None) or getattr(options, 'work_dir', None)
        if output_path is None or not _is_write_error(error, output_path):
            raise
        # `error.filename` is usually a staging file, which no longer exists.
        raise InputError(f'{output_path}: cannot be written: {error.strerror}') from None


def _is_write_error(error: OSError, output_path: Path) -> bool:
    """Return whether `error` can result from creating or writing to `output_path`."""
    if error.errno is None or isinstance(error, BrokenPipeError):
        return False
    if error.filename is None:  # An error from `write`, such as ENOSPC, has no file name.
        return True
    path, output_path = Path(str(error.filename)).absolute(), output_path.absolute()
    return path.is_relative_to(output_path) or output_path.is_relative_to(path)


def _freeze_gc_at_exit() -> None:
    """Skip the final garbage collection, which traverses numba, unless torch has finalizers."""
    if 'torch' not in sys.modules:
        gc.freeze()
