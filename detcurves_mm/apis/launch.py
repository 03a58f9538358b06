"""The launcher of mmdet's train.py and test.py, which keep all of their flags."""

import os
import pickle
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.runner import Runner

from .. import register
from ..engine.config import add_detcurves_metric, get_type_name
from ..models.yolo.detector import TRAINING_UNSUPPORTED_MESSAGE, PortedYOLO
from ..utils.errors import InputError


def run_mmdet_script(command: str, arguments: Sequence[str]) -> None:
    """Run one of mmdet's scripts in this process, with the metric added to its evaluators.

    Args:
        command: `train` or `test`.
        arguments: The script's command-line arguments.

    Raises:
        InputError: mmdet is not installed, or a config or checkpoint cannot be loaded.
    """
    script_path = _find_script(command)
    register()
    with _patch_script_environment(command, arguments):
        try:
            runpy.run_path(str(script_path))['main']()
        except (FileNotFoundError, SyntaxError) as error:
            raise InputError(str(error)) from None
        except pickle.UnpicklingError as error:
            raise InputError(f'the checkpoint cannot be loaded: {error}') from None


def require_mmdet() -> Path:
    """Return mmdet's package directory, or raise `InputError` if mmdet or mmcv is missing."""
    spec = find_spec('mmdet')
    if spec is None or spec.origin is None or find_spec('mmcv') is None:
        raise InputError(
            'this command needs mmdet and mmcv. If neither is installed, install this '
            'package\'s extra: pip install ".[mmdet]"'
        )
    return Path(spec.origin).parent


def _find_script(command: str) -> Path:
    """Return tools/`command`.py, which is under .mim/ in a wheel and at the root of a checkout."""
    package_directory = require_mmdet()
    for root in package_directory / '.mim', package_directory.parent:
        if (script_path := root / 'tools' / f'{command}.py').is_file():
            return script_path
    raise InputError(f'the mmdet in {package_directory} has no tools/{command}.py; reinstall it')


@contextmanager
def _patch_script_environment(command: str, arguments: Sequence[str]) -> Iterator[None]:
    """Patch `sys.argv`, and `Runner.from_cfg`, to which the script passes its final config."""
    original_from_cfg, original_argv = vars(Runner)['from_cfg'], sys.argv

    def from_cfg(runner_class: Any, config: Any) -> Any:
        if command == 'train' and get_type_name(config.get('model', {})) == PortedYOLO.__name__:
            raise InputError(TRAINING_UNSUPPORTED_MESSAGE)
        for key in 'val_evaluator', 'test_evaluator':
            if config.get(key) is not None:
                config[key] = add_detcurves_metric(config[key])
        if config.get('launcher') == 'pytorch' and get_device() == 'cpu' and 'RANK' in os.environ:
            _configure_distributed_cpu(config)
        return original_from_cfg.__func__(runner_class, config)

    Runner.from_cfg, sys.argv = classmethod(from_cfg), [f'detcurves {command}', *arguments]
    try:
        yield
    finally:
        Runner.from_cfg, sys.argv = original_from_cfg, original_argv


def _configure_distributed_cpu(config: Any) -> None:
    """Initialize gloo and clear `device_ids`, because mmengine's defaults require a GPU."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group('gloo')
    wrapper_config = config.get('model_wrapper_cfg') or dict(
        broadcast_buffers=False,
        find_unused_parameters=config.get('find_unused_parameters', False),
    )
    config['model_wrapper_cfg'] = {**wrapper_config, 'device_ids': None}
