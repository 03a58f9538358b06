"""Tests that a patch fixes its incompatibility if present, and otherwise changes nothing."""

import json
import pickle
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.utils import digit_version

from detcurves_mm.compat import checkpoints

IS_WEIGHTS_ONLY_DEFAULT = digit_version(torch.__version__)[:2] >= (2, 6)
IS_MMCV_LITE = find_spec('mmcv._ext').origin is None

# Runs every check in a new process, before and after the patches are applied.
PROBE_SCRIPT = """
import json, pkgutil, sys
import numpy, torch, mmengine.utils
from mmengine import Config
from mmengine.logging import HistoryBuffer
from mmengine.utils.dl_utils import mmcv_full_available
from mmcv.utils.ext_loader import check_ops_exist, load_ext

open('config.py', 'w').write("_base_ = 'mmdet::_base_/default_runtime.py'")
torch.save({'log': HistoryBuffer([0.5], [1]), 'best': numpy.float64(1)}, 'model.pth')
checks = {
    'operators': lambda: load_ext('_ext', ['nms']),
    'find_loader': lambda: (mmcv_full_available(), check_ops_exist()),
    'pkg_resources': lambda: Config.fromfile('config.py'),
    'checkpoint': lambda: torch.load('model.pth')['log'].statistics('mean'),
}

def get_failing_checks():
    names = []
    for name, check in checks.items():
        try:
            check()
        except Exception:
            names.append(name)
    return names

def get_implementations():
    return {
        'operators': getattr(sys.modules.get('mmcv._ext'), '__file__', None),
        'find_loader': getattr(getattr(pkgutil, 'find_loader', None), '__module__', None),
        'pkg_resources': mmengine.utils.is_installed.__module__,
    }

failures_before, original = get_failing_checks(), get_implementations()
import detcurves_mm
failures_after, patched = get_failing_checks(), get_implementations()
replaced = [name for name in original if original[name] != patched[name]]
print(json.dumps([failures_before, failures_after, replaced]))
"""


def test_patches_apply_only_to_present_incompatibilities(tmp_path):
    process = subprocess.run(
        [sys.executable, '-c', PROBE_SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    failures_before, failures_after, replaced = json.loads(process.stdout.splitlines()[-1])
    incompatibilities = {
        'operators': IS_MMCV_LITE,
        'find_loader': sys.version_info >= (3, 14),
        'pkg_resources': find_spec('pkg_resources') is None,
        'checkpoint': IS_WEIGHTS_ONLY_DEFAULT,
    }
    assert failures_before == [name for name, is_present in incompatibilities.items() if is_present]
    assert failures_after == []
    assert set(replaced) <= set(failures_before)


class PickledCall:
    """An object that unpickles as `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize('attribute', ['__init__', '__class__', 'register_statistics'])
def test_checkpoint_getattr_rejects_other_attributes(attribute, tmp_path):
    torch.save(PickledCall(getattr, HistoryBuffer, attribute), tmp_path / 'model.pth')
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / 'model.pth', weights_only=True)
    with pytest.raises(pickle.UnpicklingError, match=attribute):
        checkpoints._get_history_statistic(HistoryBuffer, attribute)


def test_checkpoint_function_call_is_rejected_before_execution(tmp_path):
    torch.save(PickledCall(open, str(tmp_path / 'created.txt'), 'w'), tmp_path / 'model.pth')
    options = {} if IS_WEIGHTS_ONLY_DEFAULT else {'weights_only': True}
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / 'model.pth', **options)
    assert not (tmp_path / 'created.txt').exists()
