"""Replacements for `pkgutil.find_loader` and `pkg_resources`, which mmengine and mmcv still use."""

import importlib
import pkgutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# These modules define or import `is_installed` and `get_installed_path`.
_PATCHED_MODULES = (
    'mmengine.utils.package_utils',
    'mmengine.utils',
    'mmengine.config.config',
    'mmengine.hub.hub',
)


def restore_find_loader() -> None:
    """Restore `pkgutil.find_loader` (removed in Python 3.14), which detects mmcv's operators."""
    if not hasattr(pkgutil, 'find_loader'):
        vars(pkgutil)['find_loader'] = _find_loader


def replace_pkg_resources() -> None:
    """Let mmengine resolve `_base_ = 'mmdet::...'` if setuptools provides no `pkg_resources`."""
    if find_spec('pkg_resources') is not None:
        return
    for module in map(importlib.import_module, _PATCHED_MODULES):
        for function in is_installed, get_installed_path:
            if hasattr(module, function.__name__):
                setattr(module, function.__name__, function)


def is_installed(package: str) -> bool:
    """Return whether `package` is importable. This replaces mmengine's function."""
    return _find_origin(package) is not None


def get_installed_path(package: str) -> str:
    """Return the directory of `package`. This replaces mmengine's function."""
    origin = _find_origin(package)
    if origin is None:
        raise ModuleNotFoundError(f'{package} is not installed', name=package)
    return str(Path(origin).parent)


def _find_origin(package: str) -> str | None:
    spec = find_spec(package.replace('-', '_'))
    return None if spec is None else spec.origin


def _find_loader(name: str) -> Any:
    spec = find_spec(name)
    return None if spec is None else spec.loader
