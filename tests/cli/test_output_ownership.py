"""Commands and functions modify only files that this package wrote, and never an input."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detcurves_mm as dc
from detcurves_mm.cli.main import main
from detcurves_mm.formats.ownership import MANIFEST_FILE, create_staging_directory
from tests.support.cases import IMAGE_SIZE, make_random_case
from tests.support.darknet import write_small_model
from tests.support.runners import make_coco_dataset, make_runner, run_metric

CASE = make_random_case(0, image_count=3)
KILL_WHILE_STAGING = """
import os, signal, sys
from pathlib import Path
from detcurves_mm.formats.staging import stage_files

with stage_files(Path(sys.argv[1]), ()) as staging_directory:
    (staging_directory / 'roc.png').write_text('incomplete')
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Change to a directory that contains truth.json, results.json and ds/images."""
    monkeypatch.chdir(tmp_path)
    for name in 'DISPLAY', 'WAYLAND_DISPLAY':
        monkeypatch.delenv(name, raising=False)
    CASE.write(tmp_path)
    pixels = np.random.default_rng(0).integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    for image in CASE.ground_truth['images']:
        path = Path('ds/images', image['file_name']).with_suffix('.jpg')
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, quality=92, subsampling=0)


@pytest.fixture
def assert_conflict(capsys):
    """Return a function that asserts that a command exits with 2 and modifies no file."""

    def check_command(command, file_name):
        expected = read_tree()
        capsys.readouterr()
        assert main(command.split()) == 2
        output = capsys.readouterr()
        assert file_name in output.err
        assert not output.out
        assert read_tree() == expected

    return check_command


def run_command(command):
    assert main(command.split()) == 0


def read_tree(root='.'):
    return {path: path.read_bytes() for path in Path(root).rglob('*') if path.is_file()}


def write_user_file(name):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('user content')
    return path


def remove_manifests():
    """Simulate the output of an earlier release, which wrote no manifest."""
    for path in list(Path().rglob(MANIFEST_FILE)):
        path.unlink()


def read_records():
    ground_truth = dc.read_ground_truth('truth.json')
    return ground_truth, dc.read_detections('results.json', ground_truth)


def test_overlays_do_not_replace_dataset_images(assert_conflict):
    ground_truth, detections = read_records()
    dc.write_ground_truth(ground_truth, 'ds/labels', 'yolo')
    dc.write_detections(detections, 'pred', 'yolo')
    assert_conflict('eval ds/labels pred --out ds --show-images', '.jpg: is an input')
    with pytest.raises(dc.InputError, match='is an input'):
        dc.draw_curves('pred', 'ds/labels', True, out='ds')
    shutil.copytree('ds', 'copy')
    assert_conflict('eval ds/labels pred --out copy --show-images', '.jpg: exists')
    for path in list(Path('ds/images').rglob('*.jpg')):
        Image.open(path).save(path.with_suffix('.png'))
        path.unlink()
    assert_conflict('eval ds/labels pred --out ds --show-images', '.png: is an input')


@pytest.mark.parametrize(
    ('command', 'name'),
    [
        ('eval truth.json results.json --out out', 'report.html'),
        ('eval truth.json results.json --out out', 'roc.png'),
        ('eval truth.json results.json --out out', 'metrics.json'),
        ('eval truth.json results.json --diagnose --out out', 'diagnosis.png'),
        ('compare truth.json results.json results.json --out out', 'pr.png'),
        ('explain config.py model.pth --against darknet --out out', 'waterfall.png'),
        ('port model.cfg model.weights --out out', 'config.py'),
        ('port model.cfg model.weights --out out', 'model.pth'),
        ('demo --work-dir out', 'data/val.json'),
        ('demo --work-dir out', 'epoch_6.pth'),
        ('demo --work-dir out', 'last_checkpoint'),
    ],
)
def test_user_file_is_a_conflict(command, name, assert_conflict):
    write_user_file(f'out/{name}')
    assert_conflict(command, name)


@pytest.mark.parametrize('has_manifest', [True, False])
def test_rerun_replaces_only_owned_files(has_manifest, assert_conflict):
    Path('out').mkdir()
    shutil.copy('results.json', 'out/detections.json')
    command = 'eval truth.json out/detections.json --images ds/images --out out'
    run_command(f'{command} --show-images --protocol fddb')
    if not has_manifest:
        remove_manifests()
    user_file = write_user_file('out/diagnosis.png')
    run_command(command)
    run_command(f'{command} --show-images --iou 0.9')
    assert not list(Path('out').glob('*ROC.txt'))
    assert user_file.read_text() == 'user content'
    assert Path('out/detections.json').read_bytes() == Path('results.json').read_bytes()
    if not has_manifest:
        remove_manifests()
    for name in 'roc.png', 'report.html', 'metrics.json':
        content = Path('out', name).read_bytes()
        Path('out', name).write_bytes(content + b'edited')
        assert_conflict(command, name)
        Path('out', name).write_bytes(content)


def test_compare_reruns_without_manifest():
    run_command('compare truth.json results.json results.json --out out')
    remove_manifests()
    run_command('compare truth.json results.json results.json --seed 1 --out out')


@pytest.mark.parametrize('create_link', [os.link, os.symlink])
def test_published_curve_is_an_input(create_link, assert_conflict):
    run_command('eval truth.json results.json --protocol fddb --out out')
    create_link('out/DiscROC.txt', 'other.txt')
    command = 'eval truth.json results.json --protocol fddb --out out --published other.txt'
    assert_conflict(command, 'DiscROC.txt: is an input')


@pytest.mark.parametrize('has_manifest', [True, False])
def test_run_directory_as_input_and_output(has_manifest, assert_conflict, tmp_path, monkeypatch):
    make_runner('work', make_coco_dataset(CASE, tmp_path / 'data')).test()
    if not has_manifest:
        remove_manifests()
    Path('run').symlink_to('work/detcurves/test')
    assert_conflict('eval run run --protocol voc12 --out run', 'run directory')
    assert_conflict('eval truth.json work --out run', 'detections.json')
    assert_conflict('compare truth.json results.json work --out run', 'detections.json')
    result = dc.evaluate('run', 'run')
    comparison = dc.compare('truth.json', 'results.json', 'run')
    monkeypatch.chdir('work')
    with pytest.raises(dc.InputError, match='run directory'):
        dc.write_report(result, 'detcurves/test')
    with pytest.raises(dc.InputError, match='run directory'):
        dc.write_comparison(comparison, 'detcurves/test')


def test_released_run_directory(reference_data, assert_conflict):
    shutil.copytree(reference_data / 'released/e9955ff/work_dir', 'work')
    assert_conflict('eval work work --out work/detcurves/test', 'run directory')
    run_command('eval truth.json results.json --out work/detcurves/test')


def test_port_does_not_replace_its_input(tmp_path, assert_conflict):
    config, weights = write_small_model(tmp_path)
    weights.rename('model.pth')
    assert_conflict(f'port {config.name} model.pth --out .', 'model.pth: is an input')


def test_named_file_is_replaced_unless_it_is_an_input():
    ground_truth, detections = read_records()
    path = write_user_file('export.json')
    dc.write_detections(detections, path, 'coco')
    reloaded = dc.read_detections(path, ground_truth)
    os.link('results.json', 'link.json')
    expected = read_tree()
    for records, target in [
        (replace(reloaded, score=reloaded.score / 2), path),
        (detections.select_images([0]), 'link.json'),
        (detections, 'truth.json'),
    ]:
        with pytest.raises(dc.InputError, match='is an input'):
            dc.write_detections(records, target, 'coco')
    assert read_tree() == expected
    dc.write_detections(detections, path, 'coco')


def test_export_directory_keeps_user_files():
    ground_truth, _ = read_records()
    for _ in range(2):
        dc.write_ground_truth(ground_truth, 'voc', 'voc')
    with pytest.raises(dc.InputError, match='is an input'):
        dc.write_ground_truth(dc.read_ground_truth('voc'), 'voc', 'voc')
    path = write_user_file(max(Path('voc').rglob('*.xml')))
    expected = read_tree()
    with pytest.raises(dc.InputError, match=path.name):
        dc.write_ground_truth(ground_truth, 'voc', 'voc')
    assert read_tree() == expected


def test_only_stale_staging_files_are_removed():
    write_user_file('out/.notes.partial')
    with create_staging_directory(Path('out')) as live_directory:
        subprocess.run([sys.executable, '-c', KILL_WHILE_STAGING, 'out'], check=False)
        write_user_file(f'out/.roc.png.{"0" * 32}.partial')
        assert len(list(Path('out').glob('.*.partial'))) == 4
        run_command('eval truth.json results.json --out out')
        assert set(Path('out').glob('.*.partial')) == {live_directory, Path('out/.notes.partial')}


def test_training_continues_after_conflicts(tmp_path):
    names = 'history.json', 'epoch_1/metrics.json', 'epoch_1/roc.png', 'epoch_2/diagnosis.png'
    paths = [write_user_file(f'work/detcurves/{name}') for name in names]
    runner = make_runner('work', make_coco_dataset(CASE, tmp_path / 'data'))
    runner.train()
    assert {path.read_text() for path in paths} == {'user content'}
    assert Path('work/detcurves/epoch_1/pr.png').is_file()
    redirected_names = {path.name for path in read_tree('work/detcurves/conflicts')}
    assert redirected_names == {'history.json', 'metrics.json', 'roc.png'}
    assert 'epoch_1/roc.png: exists' in Path(runner.logger.log_file).read_text()


def test_outfile_prefix_does_not_replace_ann_file():
    shutil.copy('truth.json', 'val.bbox.json')
    metric = dc.DetCurvesMetric(ann_file='val.bbox.json', outfile_prefix='val')
    assert run_metric(metric, CASE.make_samples(), CASE.class_names)
    assert Path('val.bbox.json').read_bytes() == Path('truth.json').read_bytes()
