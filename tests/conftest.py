"""Command-line options, collection rules and fixtures that all tests share."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

TEST_DIRECTORY = Path(__file__).parent
MMDET_TEST_PATHS = {
    TEST_DIRECTORY / relative_path
    for relative_path in (
        'apis/test_ablation.py',
        'apis/test_conversion.py',
        'cli/test_mmdet_commands.py',
        'compat',
        'converters/test_port_parity.py',
        'datasets/test_face_configs.py',
        'engine/test_mmdet_configs.py',
        'reference/test_released_ports.py',
        'reference/test_voc_metric.py',
        'support/mmdet_helpers.py',
    )
}


def pytest_addoption(parser):
    parser.addoption(
        '--without-mmdet',
        action='store_true',
        help='block the import of mmcv and mmdet, and run only the tests that do not require them',
    )
    parser.addoption(
        '--installed', action='store_true', help='also test fresh installations of the package'
    )


def pytest_configure(config):
    if config.getoption('--without-mmdet'):
        sys.modules.update(mmcv=None, mmdet=None)
    import detcurves_mm

    detcurves_mm.register()


def pytest_ignore_collect(collection_path, config):
    if collection_path in MMDET_TEST_PATHS and find_spec('mmdet') is None:
        return True
    if collection_path.name == 'installed' and not config.getoption('--installed'):
        return True
    if collection_path.name == 'test_compiled_ops.py' and find_spec('mmcv._ext').origin is None:
        return True
    return None  # Unlike False, None leaves the decision to pytest's other ignore rules.


def pytest_runtest_setup(item):
    if item.get_closest_marker('cuda'):
        import torch

        if not torch.cuda.is_available():
            pytest.skip('requires a CUDA device')


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Report a skipped test as failed in CI, unless it requires CUDA."""
    report = yield
    if report.skipped and os.environ.get('CI') and not item.get_closest_marker('cuda'):
        report.outcome = 'failed'
        report.longrepr = f'only CUDA tests may skip in CI: {report.longrepr}'
    return report


@pytest.fixture(scope='session')
def reference_data():
    """Return the directory of real datasets and official outputs, which is not redistributed."""
    default_directory = TEST_DIRECTORY.parents[1] / 'shared' / 'data'
    directory = Path(os.environ.get('DETCURVES_TEST_DATA', default_directory))
    if not directory.is_dir():
        pytest.skip('set DETCURVES_TEST_DATA to the reference data directory')
    return directory.resolve()


@pytest.fixture
def chdir_tmp_path(tmp_path, monkeypatch):
    """Run the test in `tmp_path`, because mmdet's stock configs use the relative path data/."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rendered_axes(monkeypatch):
    """Record the axes of each plot as it is rendered."""
    from detcurves_mm.visualization import canvas

    recorded_axes, render_pixels = [], canvas.render_pixels

    def record_and_render(axes):
        recorded_axes.append(axes)
        return render_pixels(axes)

    monkeypatch.setattr(canvas, 'render_pixels', record_and_render)
    return recorded_axes
