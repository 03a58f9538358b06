"""Patches that let mmengine and mmcv run on current Python and torch releases.

A patch applies only if its incompatibility is present, and only to the running process. No
installed file is modified.
"""

from functools import cache

from . import checkpoints, mmcv_ops, packaging


@cache
def apply_patches() -> None:
    """Apply the patches that this environment needs. Later calls do nothing."""
    packaging.restore_find_loader()
    packaging.replace_pkg_resources()
    checkpoints.allow_mmengine_checkpoints()
    mmcv_ops.install_fallback_ops()
