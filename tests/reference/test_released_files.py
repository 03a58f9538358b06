"""Backward compatibility with the run directory and the history that release e9955ff wrote.

test_released_ports.py tests the ported models, which require mmdet.
"""

import json

import pytest
import torch

import detcurves_mm as dc
from tests.support.cases import CocoCase
from tests.support.conversion import run_command
from tests.support.released import PORT_SOURCES, RELEASE, copy_released_directory
from tests.support.runners import make_coco_dataset, make_runner

RUN_DIRECTORY = 'detcurves/test'
HISTORY_FILE = 'detcurves/history.json'
RESULT_FILES = ('metrics.json', 'curves.json')
RECORD_FILES = ('detections.json', 'detections.txt', 'ground_truth.txt', 'image_sizes.txt')


@pytest.fixture
def work_dir(reference_data, tmp_path):
    return copy_released_directory(reference_data, 'work_dir', tmp_path)


def load_json(path):
    return json.loads(path.read_text())


def load_with_current_keys(path):
    """Load a JSON file, and rename the one metric key that changed since the release."""
    return json.loads(path.read_text().replace('"best_f1_score"', '"best_f1_threshold"'))


def assert_results_match_release(output_directory, released_directory):
    """Assert exact equality of metrics.json and curves.json, except for the added `iou_device`."""
    expected_metrics = load_with_current_keys(released_directory / 'metrics.json')
    assert load_json(output_directory / 'metrics.json') == {**expected_metrics, 'iou_device': 'cpu'}
    expected_curves = load_json(released_directory / 'curves.json')
    assert load_json(output_directory / 'curves.json') == expected_curves


def make_replay_data(work_dir, directory):
    """Return the released annotations as a dataset, with the released detections to replay."""
    case = CocoCase(
        load_json(work_dir / 'val.json'), load_json(work_dir / RUN_DIRECTORY / 'detections.json')
    )
    return make_coco_dataset(case, directory)


def write_checkpoint(work_dir, replay_data, epoch_count, experiment_name):
    """Train without validation, and return the last checkpoint, renamed to `experiment_name`."""
    train_cfg = dict(by_epoch=True, max_epochs=epoch_count)
    no_validation = dict(val_dataloader=None, val_evaluator=None, val_cfg=None)
    make_runner(work_dir, replay_data, train_cfg=train_cfg, **no_validation).train()
    path = work_dir / f'epoch_{epoch_count}.pth'
    checkpoint = torch.load(path, weights_only=False)
    checkpoint['message_hub']['runtime_info']['experiment_name'] = experiment_name
    torch.save(checkpoint, path)
    return path


def test_every_released_file_is_covered(reference_data):
    covered_files = {
        'work_dir/val.json',
        f'work_dir/{HISTORY_FILE}',
        *(f'work_dir/{RUN_DIRECTORY}/{name}' for name in RESULT_FILES + RECORD_FILES),
        *(f'{port}/{name}' for port in PORT_SOURCES for name in ('config.py', 'model.pth')),
    }
    root = reference_data / 'released'
    actual_files = {path.relative_to(root).as_posix() for path in root.rglob('*') if path.is_file()}
    assert actual_files == {'SOURCES.md', *(f'{RELEASE}/{name}' for name in covered_files)}


@pytest.mark.parametrize(
    ('gt_path', 'detections_path'),
    [
        (RUN_DIRECTORY, RUN_DIRECTORY),
        ('val.json', RUN_DIRECTORY),
        ('val.json', f'{RUN_DIRECTORY}/detections.json'),
        ('val.json', f'{RUN_DIRECTORY}/detections.txt'),
    ],
)
def test_eval_reproduces_released_results(gt_path, detections_path, work_dir, tmp_path):
    output_directory = tmp_path / 'output'
    inputs = work_dir / gt_path, work_dir / detections_path
    assert run_command('eval', *inputs, '--out', output_directory) == 0
    assert_results_match_release(output_directory, work_dir / RUN_DIRECTORY)


def test_released_text_ground_truth_matches_annotations(work_dir):
    run_directory = work_dir / RUN_DIRECTORY
    expected = dc.read_ground_truth(work_dir / 'val.json')
    actual = dc.read_ground_truth(
        run_directory / 'ground_truth.txt', image_sizes=run_directory / 'image_sizes.txt'
    )
    assert actual.boxes.tolist() == expected.boxes.tolist()
    assert actual.catalog.image_sizes == expected.catalog.image_sizes


def test_runner_rewrites_released_run_directory(work_dir, reference_data, tmp_path):
    make_runner(work_dir, make_replay_data(work_dir, tmp_path / 'data')).test()
    released_directory = reference_data / 'released' / RELEASE / 'work_dir' / RUN_DIRECTORY
    assert_results_match_release(work_dir / RUN_DIRECTORY, released_directory)
    for name in RECORD_FILES:
        actual = (work_dir / RUN_DIRECTORY / name).read_bytes()
        assert actual == (released_directory / name).read_bytes(), name


def test_resumed_runner_continues_released_history(work_dir, tmp_path):
    expected = load_with_current_keys(work_dir / HISTORY_FILE)
    epoch_count = len(expected['snapshots'])
    experiment_name, _, _ = expected['origin'].partition(':')
    replay_data = make_replay_data(work_dir, tmp_path / 'data')
    # The released files include no checkpoint.
    checkpoint_path = write_checkpoint(tmp_path / 'run', replay_data, epoch_count, experiment_name)
    make_runner(
        work_dir,
        replay_data,
        train_cfg=dict(by_epoch=True, max_epochs=epoch_count + 1),
        load_from=str(checkpoint_path),
        resume=True,
    ).train()
    history = load_json(work_dir / HISTORY_FILE)
    new_snapshot = history['snapshots'].pop()
    assert history == expected
    released_metrics = load_with_current_keys(work_dir / RUN_DIRECTORY / 'metrics.json')['metrics']
    assert (new_snapshot['step'], new_snapshot['metrics']) == (epoch_count + 1, released_metrics)
    assert (work_dir / f'detcurves/epoch_{epoch_count + 1}/history.png').is_file()
