"""Tests of the metric in mmengine's loops: directories, steps, checkpoints and failures."""

import json
import resource
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import detcurves_mm as dc
from detcurves_mm.formats.ownership import MANIFEST_FILE
from detcurves_mm.visualization import curve_plots
from tests.support.cases import assert_metrics_close, make_random_case
from tests.support.runners import load_metrics_json, make_coco_dataset, make_runner

CASE = make_random_case(0)
EPOCH_FILES = {'metrics.json', 'curves.json', 'roc.png', 'pr.png', 'f1.png', 'history.png'}
RECORD_FILES = {'detections.json', 'detections.txt', 'ground_truth.txt', 'image_sizes.txt'}
BY_ITER = dict(by_epoch=False, max_iters=6, val_interval=3)
VISUALIZER = dict(
    type='Visualizer',
    vis_backends=[dict(type='LocalVisBackend'), dict(type='TensorboardVisBackend')],
)


@pytest.fixture
def data(tmp_path):
    return make_coco_dataset(CASE, tmp_path / 'data')


def list_file_names(directory):
    return {path.name for path in directory.iterdir()} - {MANIFEST_FILE}


def read_log(runner):
    return Path(runner.logger.log_file).read_text()


def load_tensorboard_events(runner):
    runner.visualizer.close()
    events = EventAccumulator(f'{runner.log_dir}/vis_data', size_guidance={'images': 0})
    return events.Reload()


@contextmanager
def limit_file_size(max_bytes):
    """Make writes fail beyond `max_bytes` per file, to simulate a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def load_history_steps(work_dir):
    history = json.loads((work_dir / 'detcurves/history.json').read_text())
    return [snapshot['step'] for snapshot in history['snapshots']]


@pytest.mark.parametrize('save_best', ['detcurves/mAP', 'auto'])
def test_save_best_after_epoch_without_detections(save_best, data, tmp_path):
    hooks = dict(checkpoint=dict(type='CheckpointHook', save_best=save_best))
    runner = make_runner(tmp_path, data, empty_steps=3, default_hooks=hooks)
    runner.train()
    empty_metrics, final_metrics = (
        load_metrics_json(tmp_path, f'epoch_{epoch}')['metrics'] for epoch in (1, 2)
    )
    assert list(empty_metrics) == list(final_metrics)
    assert empty_metrics['mAP'] == 0
    assert_metrics_close(final_metrics, CASE.compute_reference_metrics())
    assert [path.name for path in tmp_path.glob('best*')] == ['best_detcurves_mAP_epoch_2.pth']
    assert list_file_names(tmp_path / 'detcurves/epoch_1') == EPOCH_FILES
    assert 'AR_s@100' in read_log(runner)
    assert 'skipped' not in read_log(runner)


@pytest.mark.parametrize(
    ('loop', 'logs_by_epoch', 'directories', 'steps'),
    [
        (dict(by_epoch=True, max_epochs=4, val_interval=2), True, ['epoch_2', 'epoch_4'], [2, 4]),
        (dict(by_epoch=True, max_epochs=2), False, ['epoch_1', 'epoch_2'], [2, 4]),
        (BY_ITER, False, ['iter_3', 'iter_6'], [3, 6]),
        (BY_ITER, True, ['iter_3', 'iter_6'], [3, 6]),
    ],
)
def test_tensorboard_steps_of_scalars_and_plots(
    loop, logs_by_epoch, directories, steps, data, tmp_path
):
    hooks = dict(logger=dict(type='LoggerHook', log_metric_by_epoch=logs_by_epoch))
    runner = make_runner(
        tmp_path,
        data,
        empty_steps=4 if loop['by_epoch'] else 5,
        train_cfg=dict(loop),
        default_hooks=hooks,
        visualizer=deepcopy(VISUALIZER),
    )
    runner.train()
    events = load_tensorboard_events(runner)
    # With log_metric_by_epoch in an iteration-based loop, LoggerHook logs duplicates at step 0.
    scalars = [(event.step, event.value) for event in events.Scalars('detcurves/mAP') if event.step]
    expected = [
        pytest.approx(load_metrics_json(tmp_path, directory)['metrics']['mAP'])
        for directory in directories
    ]
    assert scalars == list(zip(steps, expected, strict=True))
    image_directory = Path(runner.log_dir, 'vis_data/vis_image')
    for plot_name in 'roc', 'pr', 'f1', 'history':
        assert [event.step for event in events.Images(f'detcurves_{plot_name}')] == steps
        assert (image_directory / f'detcurves_{plot_name}_{steps[1]}.png').exists()


def test_test_loop_writes_records_and_sends_scalars(data, tmp_path):
    runner = make_runner(tmp_path, data, visualizer=deepcopy(VISUALIZER))
    metrics = runner.test()
    expected_names = (EPOCH_FILES - {'history.png'}) | {'report.html'} | RECORD_FILES
    assert list_file_names(tmp_path / 'detcurves/test') == expected_names
    [event] = load_tensorboard_events(runner).Scalars('detcurves/mAP')
    assert (event.step, event.value) == (0, pytest.approx(metrics['detcurves/mAP']))


@pytest.mark.parametrize('is_same_work_dir', [True, False])
def test_resume_continues_history_only_in_same_work_dir(is_same_work_dir, data, tmp_path):
    first_work_dir, second_work_dir = tmp_path / 'a', tmp_path / ('a' if is_same_work_dir else 'b')
    three_epochs = dict(by_epoch=True, max_epochs=3)
    config, checkpoint = dict(work_dir=str(first_work_dir)), str(first_work_dir / 'epoch_1.pth')
    make_runner(first_work_dir, data, train_cfg=three_epochs, cfg=config).train()
    make_runner(second_work_dir, data, load_from=checkpoint, resume=True).train()
    assert load_history_steps(second_work_dir) == ([1, 2] if is_same_work_dir else [2])
    assert_metrics_close(
        load_metrics_json(second_work_dir, 'epoch_2')['metrics'], CASE.compute_reference_metrics()
    )


def test_new_run_starts_new_history(data, tmp_path):
    make_runner(tmp_path, data).train()
    make_runner(tmp_path, data, train_cfg=dict(by_epoch=True, max_epochs=3, val_interval=3)).train()
    assert load_history_steps(tmp_path) == [3]


def test_two_prefixes_have_separate_keys_and_directories(data, tmp_path):
    evaluator = [
        dict(type='DetCurvesMetric'),
        dict(type='DetCurvesMetric', prefix='../voc', protocol='voc12', save_records=True),
    ]
    metrics = make_runner(tmp_path, data, evaluator).val()
    assert load_metrics_json(tmp_path, 'epoch_0')['metrics']['mAP'] == metrics['detcurves/mAP']
    assert load_metrics_json(tmp_path, '___voc/epoch_0')['metrics']['mAP'] == metrics['../voc/mAP']
    assert metrics['detcurves/mAP'] != metrics['../voc/mAP']
    assert list_file_names(tmp_path / 'detcurves/___voc/epoch_0') == EPOCH_FILES | RECORD_FILES


def test_work_dir_resolves_to_latest_test_run(data, tmp_path):
    work_dir, metric = tmp_path / 'work', dict(type='DetCurvesMetric', save_records=True)
    make_runner(work_dir, data, metric).val()
    make_runner(work_dir, data, metric).test()
    for predictions in data[1].values():
        predictions['bboxes'] += 2
    latest_map = make_runner(work_dir, data, metric).test()['detcurves/mAP']
    assert (work_dir / 'detcurves/replaced').is_dir()
    assert latest_map != load_metrics_json(work_dir, 'epoch_0')['metrics']['mAP']
    for directory in work_dir, work_dir / 'detcurves':
        assert dc.evaluate(directory, directory).metrics['mAP'] == latest_map
    assert dc.compare(work_dir, work_dir, work_dir / 'detcurves/test').verdict == 'identical'

    make_runner(work_dir, data, [metric, dict(metric, prefix='voc', protocol='voc12')]).test()
    with pytest.raises(dc.InputError, match=r"runs \('detcurves/test', 'detcurves/voc/test'"):
        dc.evaluate(work_dir, work_dir)


def test_training_continues_with_non_finite_predictions(data, tmp_path):
    for predictions in data[1].values():
        predictions['bboxes'].fill_(torch.nan)
        predictions['scores'][::2] = torch.inf
    runner = make_runner(tmp_path, data)
    runner.train()
    last_epoch = load_metrics_json(tmp_path, 'epoch_2')
    assert (last_epoch['metrics']['mAP'], last_epoch['counts']['fp']) == (0, len(CASE.detections))
    assert [finding['kind'] for finding in last_epoch['findings']] == ['non_finite']
    assert 'skipped' not in read_log(runner)


def test_plot_error_skips_only_that_plot(data, tmp_path, monkeypatch):
    monkeypatch.setitem(curve_plots.PLOT_FUNCTIONS, 'roc', lambda result: 1 / 0)
    runner = make_runner(tmp_path, data)
    runner.train()
    assert list_file_names(tmp_path / 'detcurves/epoch_2') == EPOCH_FILES - {'roc.png'}
    assert 'roc.png: ZeroDivisionError' in read_log(runner)


def test_training_continues_if_disk_is_too_full_for_plots(data, tmp_path):
    runner = make_runner(tmp_path, data, default_hooks=dict(checkpoint=None), log_level='ERROR')
    with limit_file_size(30_000):
        runner.train()
    assert_metrics_close(
        load_metrics_json(tmp_path, 'epoch_2')['metrics'], CASE.compute_reference_metrics()
    )
    assert not [path for path in tmp_path.rglob('*') if path.suffix in ('.png', '.partial')]


def test_full_disk_returns_metrics_and_leaves_no_partial_file(data, tmp_path):
    # Disable mmengine's output files, whose write errors the metric cannot catch.
    settings = dict(visualizer=dict(type='Visualizer'), default_hooks=dict(logger=None))
    runner = make_runner(tmp_path, data, log_level='ERROR', **settings)
    with limit_file_size(50):
        metrics = runner.test()
    assert_metrics_close(metrics, CASE.compute_reference_metrics(), prefix='detcurves/')
    assert list_file_names(tmp_path / 'detcurves/test') == set()
