"""Tests of installations from a wheel and from git, in environments outside the repository."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cases import make_random_case
from tests.support.darknet import write_small_model
from tests.support.mmdet_helpers import write_coco

REPOSITORY = Path(__file__).parents[2]
ANNOTATION_FILE = 'data/coco/annotations/instances_val2017.json'
PORT_FILES = ('port/config.py', 'port/model.pth')


def run_process(*command, cwd=None):
    """Run `command` without PYTHONPATH, assert that it succeeds, and return its stdout."""
    process = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={key: value for key, value in os.environ.items() if key != 'PYTHONPATH'},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert process.returncode == 0, process.stdout[-3000:] + process.stderr[-3000:]
    return process.stdout


def run_pip(environment, *arguments):
    return run_process(environment / 'bin/python', '-m', 'pip', *arguments, cwd=environment)


def list_packages(environment):
    return set(run_pip(environment, 'list', '--format=freeze').splitlines())


def port_small_model(executable, directory):
    """Write a small dataset and darknet model into `directory`, and port it to `PORT_FILES`."""
    image_directory = write_coco(make_random_case(0, image_count=3, class_count=2), directory)
    flags = ['--annotations', ANNOTATION_FILE, '--images', image_directory, '--out', 'port']
    run_process(executable, 'port', *write_small_model(directory), *flags, cwd=directory)


@pytest.fixture(scope='module')
def wheel(tmp_path_factory):
    """Build a wheel of the last commit, which is also what the git URL installs."""
    directory = tmp_path_factory.mktemp('wheel')
    clone = directory / 'clone'
    run_process('git', 'clone', '--quiet', REPOSITORY, clone)
    run_process(sys.executable, '-m', 'pip', 'wheel', '--no-deps', '--wheel-dir', directory, clone)
    return next(directory.glob('*.whl'))


@pytest.fixture(scope='module')
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp('environment')
    run_process(sys.executable, '-m', 'venv', directory)
    yield directory
    shutil.rmtree(directory)


@pytest.mark.parametrize('source', ['wheel', 'git'])
def test_commands_run_in_fresh_environment(source, wheel, environment, tmp_path):
    url = wheel.as_uri() if source == 'wheel' else f'git+{REPOSITORY.as_uri()}'
    run_pip(environment, 'uninstall', '--yes', 'detcurves_mm')
    run_pip(environment, 'install', '--no-compile', f'detcurves_mm[mmdet] @ {url}')
    executable = environment / 'bin/detcurves'

    def run_detcurves(*arguments):
        return run_process(executable, *arguments, cwd=tmp_path)

    run_detcurves('demo')
    work_dir = tmp_path / 'work_dirs/demo'
    gt_path, run_directory = work_dir / 'data/val.json', work_dir / 'detcurves/test'
    output = run_detcurves('eval', gt_path, run_directory, '--json', '--out', 'plots')
    assert json.loads(output)['metrics']['mAP'] > 0.3
    assert (tmp_path / 'plots/report.html').is_file()
    output = run_detcurves('compare', gt_path, run_directory, run_directory, '--json')
    assert json.loads(output)['verdict'] == 'identical'
    port_small_model(executable, tmp_path)
    assert 'detcurves/mAP' in run_detcurves('test', *PORT_FILES)
    [config_directory] = environment.glob('lib/*/site-packages/detcurves_mm/configs')
    installed_configs = {path.name for path in config_directory.glob('*.py')}
    assert installed_configs == {path.name for path in REPOSITORY.glob('configs/*.py')}


def test_installation_preserves_compiled_mmcv_environment(wheel, tmp_path):
    environment, spec_path = tmp_path / 'host', REPOSITORY / 'environment-mmcv.yml'
    run_process(
        'micromamba', 'create', '--quiet', '--yes', '--prefix', environment, '--file', spec_path
    )
    original_packages = list_packages(environment)
    run_pip(environment, 'install', wheel)
    packages = list_packages(environment)
    assert original_packages < packages
    for added_package in packages - original_packages:
        assert not any(name in added_package for name in ('mmcv', 'mmengine', 'opencv'))
    port_small_model(environment / 'bin/detcurves', tmp_path)
    [test_script] = environment.glob('lib/python3.10/site-packages/mmdet/.mim/tools/test.py')
    output = run_process(environment / 'bin/python', test_script, *PORT_FILES, cwd=tmp_path)
    assert 'detcurves/mAP' in output
    shutil.rmtree(environment)
