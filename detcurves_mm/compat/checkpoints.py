"""Loading of mmengine checkpoints with `torch.load(weights_only=True)`."""

import pickle
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.utils import digit_version

_HISTORY_STATISTICS = ('min', 'max', 'mean', 'current')


def allow_mmengine_checkpoints() -> None:
    """Add the globals of a checkpoint's log history to the allowlist of torch 2.6 and later."""
    if digit_version(torch.__version__)[:2] < (2, 6):
        return
    build_array, build_scalar = np.empty(0).__reduce__()[0], np.float64().__reduce__()[0]
    numeric_type_codes = '?' + np.typecodes['AllInteger'] + np.typecodes['Float']
    safe_globals: list[Any] = [
        HistoryBuffer,
        (_get_history_statistic, 'builtins.getattr'),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in numeric_type_codes},  # excludes the object dtype
    ]
    for module in 'numpy.core.multiarray', 'numpy._core.multiarray':  # NumPy 1 and NumPy 2
        safe_globals += [
            (build_array, f'{module}._reconstruct'),
            (build_scalar, f'{module}.scalar'),
        ]
    torch.serialization.add_safe_globals(safe_globals)


def _get_history_statistic(target: object, name: object) -> Any:
    """Restrict `getattr`, which pickle emits for methods, to the statistics of `HistoryBuffer`."""
    if target is not HistoryBuffer or name not in _HISTORY_STATISTICS:
        raise pickle.UnpicklingError(
            f'the checkpoint reads the attribute {name!r} of {target!r}, which could execute code; '
            f'only these attributes of HistoryBuffer are allowed: {", ".join(_HISTORY_STATISTICS)}'
        )
    return getattr(HistoryBuffer, str(name))
