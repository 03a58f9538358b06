"""Tests of asynchronous plotting, and of runs that share a `work_dir`."""

import json
import os
import signal
import sys
import threading

import numpy as np
import pytest
from mmengine.hooks import Hook
from PIL import Image

from detcurves_mm.engine.publisher import AsyncPlotHook
from detcurves_mm.visualization import curve_plots, render_process
from detcurves_mm.visualization.curve_plots import PlotData
from tests.engine.test_training import (
    CASE,
    EPOCH_FILES,
    RECORD_FILES,
    list_file_names,
    load_history_steps,
    read_log,
)
from tests.support.cases import assert_metrics_close
from tests.support.runners import load_metrics_json, make_coco_dataset, make_runner

TIMEOUT_SECONDS = 60


@pytest.fixture
def data(tmp_path):
    return make_coco_dataset(CASE, tmp_path / 'data')


class SecondEpochHook(Hook):
    """Calls `callback` at the start of the second epoch."""

    def __init__(self, callback):
        self.callback = callback

    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            self.callback()


@pytest.fixture
def render_processes(monkeypatch):
    """Record each render subprocess as it starts."""
    processes, start_process = [], render_process._start_process

    def start_and_record():
        processes.append(start_process())
        return processes[-1]

    monkeypatch.setattr(render_process, '_start_process', start_and_record)
    return processes


def test_training_continues_during_rendering(data, tmp_path, monkeypatch, render_processes):
    second_epoch_started, wait_results = threading.Event(), []
    render = render_process.RenderProcess.render

    def wait_and_render(*arguments):
        wait_results.append(second_epoch_started.wait(TIMEOUT_SECONDS))
        return render(*arguments)

    def check_first_epoch_files():
        visible_names = {path.name for path in tmp_path.glob('detcurves/epoch_1/[!.]*')}
        assert visible_names == {'metrics.json', 'curves.json'}
        second_epoch_started.set()

    monkeypatch.setattr(render_process.RenderProcess, 'render', wait_and_render)
    runner = make_runner(tmp_path, data, custom_hooks=[SecondEpochHook(check_first_epoch_files)])
    runner.train()
    assert wait_results == [True] * 4
    assert [process.returncode for process in render_processes] == [-signal.SIGKILL]
    assert list_file_names(tmp_path / 'detcurves/epoch_1') == EPOCH_FILES
    async_plot = Image.open(tmp_path / 'detcurves/epoch_1/roc.png')
    sync_plot = Image.open(tmp_path / 'detcurves/epoch_2/roc.png')
    assert np.array_equal(async_plot, sync_plot)


def test_pending_plots_are_written_after_crash(data, tmp_path):
    runner = make_runner(tmp_path, data, custom_hooks=[SecondEpochHook(lambda: 1 / 0)])
    with pytest.raises(ZeroDivisionError):
        runner.train()
    [hook] = (hook for hook in runner.hooks if isinstance(hook, AsyncPlotHook))
    hook._executor.shutdown()  # The interpreter does this at exit.
    hook._process.close()
    assert list_file_names(tmp_path / 'detcurves/epoch_1') == EPOCH_FILES


def test_validation_after_resume_sends_plots(data, tmp_path):
    """The checkpoint restores the loop stage 'train', although no training follows."""
    make_runner(tmp_path / 'train', data, train_cfg=dict(by_epoch=True, max_epochs=1)).train()
    checkpoint = str(tmp_path / 'train/epoch_1.pth')
    make_runner(tmp_path, data, load_from=checkpoint, resume=True).val()
    assert list_file_names(tmp_path / 'detcurves/epoch_1') == EPOCH_FILES
    assert len(list(tmp_path.glob('*/vis_data/vis_image/*.png'))) == 4


def test_render_falls_back_if_subprocess_fails(tmp_path, monkeypatch):
    result = CASE.evaluate(tmp_path)
    monkeypatch.setattr(sys, 'executable', os.devnull)
    process = render_process.RenderProcess()
    pixels, _ = process.render(curve_plots.plot_pr, PlotData.from_result(result))
    assert np.array_equal(pixels, curve_plots.plot_pr(result))


def test_pending_plots_are_discarded_if_metrics_were_replaced(data, tmp_path, monkeypatch):
    metrics_replaced, directory = threading.Event(), tmp_path / 'detcurves/epoch_1'

    def replace_metrics():
        (directory / 'metrics.json').write_text('{}')
        metrics_replaced.set()

    def wait_and_render(_, *arguments):
        metrics_replaced.wait(TIMEOUT_SECONDS)
        return render_process.render_plot(*arguments)

    monkeypatch.setattr(render_process.RenderProcess, 'render', wait_and_render)
    make_runner(tmp_path, data, custom_hooks=[SecondEpochHook(replace_metrics)]).train()
    assert list_file_names(directory) == {'metrics.json', 'curves.json'}


def test_rerun_backs_up_previous_files(data, tmp_path):
    evaluator = dict(type='DetCurvesMetric', diagnose=True, wanted_precision=0.4)
    metrics = make_runner(tmp_path, data, evaluator).test()
    stored_metrics, directory = load_metrics_json(tmp_path), tmp_path / 'detcurves/test'
    assert stored_metrics['diagnosis']['wanted_precision'] == 0.4
    lost_ap = stored_metrics['diagnosis']['lost_ap']['localization']['ap']
    assert metrics['detcurves/lost_ap/localization'] == lost_ap > 0
    previous_names = list_file_names(directory)
    assert {'diagnosis.png', 'report.html'} <= previous_names
    (directory / 'notes.txt').write_text('user content')
    make_runner(tmp_path, data, dict(type='DetCurvesMetric', format_only=True)).test()
    assert list_file_names(directory) == RECORD_FILES | {'notes.txt'}
    [backup_directory] = (tmp_path / 'detcurves/replaced').iterdir()
    assert list_file_names(backup_directory) == previous_names
    assert json.loads((backup_directory / 'metrics.json').read_text()) == stored_metrics


def test_resume_ignores_history_of_other_run(data, tmp_path, monkeypatch):
    monkeypatch.setattr(curve_plots, 'PLOT_FUNCTIONS', {})
    one_epoch = dict(by_epoch=True, max_epochs=1)
    make_runner(tmp_path, data, train_cfg=dict(one_epoch)).train()
    checkpoint = (tmp_path / 'epoch_1.pth').rename(tmp_path / 'first.pth')
    make_runner(tmp_path, data, empty_steps=9, train_cfg=dict(one_epoch)).train()
    make_runner(tmp_path, data, load_from=str(checkpoint), resume=True).train()
    assert load_history_steps(tmp_path) == [2]
    assert len(list(tmp_path.glob('detcurves/replaced/*/history.json'))) == 2


def test_unwritable_directory_skips_only_files(data, tmp_path):
    # A regular file blocks the directory, because permissions do not apply to root.
    (tmp_path / 'detcurves').write_text('not a directory')
    runner = make_runner(tmp_path, data)
    assert_metrics_close(runner.val(), CASE.compute_reference_metrics(), prefix='detcurves/')
    assert 'skipped' in read_log(runner)
    assert 'curves are in' not in read_log(runner)
    assert len(list(tmp_path.glob('*/vis_data/vis_image/*.png'))) == 4
