"""Benchmark jobs for plots and reports, and the time that they add to a training epoch."""

import statistics
import time
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.runner import Runner

from detcurves_mm.analysis.diagnosis import diagnose
from detcurves_mm.analysis.faults.attribution import find_pipeline_faults
from detcurves_mm.engine.publisher import Publisher
from detcurves_mm.engine.runner_context import RunnerContext
from detcurves_mm.evaluation.pipeline import evaluate_records
from detcurves_mm.evaluation.result import Result
from detcurves_mm.reports.evaluation import build_evaluation_page
from detcurves_mm.visualization import curve_plots, diagnosis_plots
from detcurves_mm.visualization.curve_plots import get_face_plot_functions
from detcurves_mm.visualization.render_process import render_plot

from .timing import Job

EPOCH_COUNT = 5
ITERATIONS_PER_EPOCH = 100
ITERATION_SECONDS = 0.04
SLEEPS_PER_ITERATION = 40


def build_report_jobs(result: Result) -> dict[str, Job]:
    """Build one job per PNG plot, and for fault detection, the diagnosis and the HTML report."""
    diagnosis = diagnose(result)
    plot_functions = {**curve_plots.PLOT_FUNCTIONS, **get_face_plot_functions(result, ())}
    return {
        **{
            f'{name}.png': partial(render_plot, plot_function, result)
            for name, plot_function in plot_functions.items()
        },
        'diagnosis.png': partial(render_plot, diagnosis_plots.plot_diagnosis, diagnosis),
        'pipeline findings': partial(find_pipeline_faults, result),
        'diagnosis': partial(diagnose, result),
        'report.html': lambda: build_evaluation_page(result, diagnosis).encode(),
    }


def measure_publishing_overhead(result: Result, work_dir: Path) -> float:
    """Return the seconds that plots, files and `LocalVisBackend` add to an epoch of a Runner."""
    publishing_seconds = _measure_epoch_seconds(result, work_dir, Publisher(False, ()))
    return publishing_seconds - _measure_epoch_seconds(result, work_dir, None)


class _SleepingModel(BaseModel):
    """Simulates GPU training, where an iteration is many short calls that release the GIL."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, inputs: Any, mode: str) -> Any:
        for _ in range(SLEEPS_PER_ITERATION):
            time.sleep(ITERATION_SECONDS / SLEEPS_PER_ITERATION)
        return {'loss': self.weight.sum()} if mode == 'loss' else [{}]


class _PrecomputedMetric(BaseMetric):
    """Publishes a precomputed result per epoch, and records when each evaluation starts."""

    default_prefix = 'detcurves'

    def __init__(self, result: Result, publisher: Publisher | None) -> None:
        super().__init__()
        # A result caches its class curves, so every epoch needs a separate instance.
        self._pending_results = [
            evaluate_records(result.ground_truth, result.detections, result.protocol)
            for _ in range(EPOCH_COUNT)
        ]
        self._publisher = publisher
        self.start_times: list[float] = []

    def process(self, *_: Any) -> None:
        self.results.append(None)

    def compute_metrics(self, _: Any) -> dict[str, float]:
        self.start_times.append(time.perf_counter())
        result, context = self._pending_results.pop(), RunnerContext.find_from_stack(self)
        if self._publisher and context:
            self._publisher.publish(context, result, result.metrics)
        return result.metrics


def _measure_epoch_seconds(result: Result, work_dir: Path, publisher: Publisher | None) -> float:
    """Train a `_SleepingModel`, and return the median interval between two evaluations."""

    def make_dataloader(length: int) -> Any:
        return torch.utils.data.DataLoader([{'inputs': 0}] * length)  # type: ignore[arg-type]

    metric = _PrecomputedMetric(result, publisher)
    Runner(
        _SleepingModel(),
        str(work_dir),
        train_dataloader=make_dataloader(ITERATIONS_PER_EPOCH),
        train_cfg=dict(by_epoch=True, max_epochs=EPOCH_COUNT),
        optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1)),
        val_dataloader=make_dataloader(1),
        val_evaluator=[metric],
        val_cfg={},
        default_hooks=dict(checkpoint=None),
        experiment_name=uuid.uuid4().hex,
        log_level='ERROR',
    ).train()
    return statistics.median(np.diff(metric.start_times))
