"""The metric's output: the log, the files in `work_dir` and the visualization backends."""

import logging
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.logging import print_log

from ..analysis.diagnosis import Diagnosis
from ..evaluation.result import Result
from ..formats.fddb_roc import PublishedCurve
from ..formats.ownership import InputFiles
from ..formats.staging import stage_files
from ..reports.writer import (
    HTML_REPORT_FILE,
    METRICS_FILE,
    RUN_FILE_NAMES,
    ReportWriter,
    WriteGuard,
)
from ..structures.records import Detections, GroundTruth
from ..utils.arrays import Array
from ..utils.errors import Finding
from ..visualization.curve_plots import PlotData
from ..visualization.history import History
from ..visualization.render_process import RenderProcess
from .runner_context import RunnerContext

HISTORY_FILE = 'history.json'
BACKUP_DIRECTORY = 'replaced'
CONFLICT_DIRECTORY = 'conflicts'
MAX_PENDING_JOBS = 2  # Training blocks while the plots of more evaluations are pending.

PublishCallback = Callable[[], None]  # Sends rendered plots to the backends.
RenderJob = Callable[[RenderProcess | None], PublishCallback]  # With None, renders in this process.


def log_message(message: str, level: int = logging.INFO) -> None:
    """Write `message` to mmengine's current logger."""
    print_log(message, logger='current', level=level)


def log_findings(prefix: str, findings: Iterable[Finding]) -> None:
    """Log each of `findings` as a warning that starts with `prefix`."""
    for finding in findings:
        log_message(f'{prefix}: {finding.kind}: {finding.message}', logging.WARNING)


@contextmanager
def log_and_suppress_errors(output_name: object) -> Iterator[None]:
    """Log any exception raised while writing `output_name` as a warning, and continue."""
    try:
        yield
    except Exception as error:
        message = f'detcurves skipped {output_name}: {type(error).__name__}: {error}'
        log_message(f'{message}. The metrics are not affected.', logging.WARNING)


def send_to_backends(
    context: RunnerContext, step: int, images: dict[str, Array], scalars: dict[str, float]
) -> None:
    """Send values to every visualization backend. One backend's error does not affect the others.

    Args:
        context: The context that has the backends and the metric's prefix.
        step: The step to record the values at.
        images: (H, W, 3) RGB images by unprefixed name.
        scalars: Values by unprefixed key.
    """
    # A test after training in the same Runner has the same step as the last validation.
    stage_prefix = 'test_' if context.is_testing and step else ''
    scalars = {f'{stage_prefix}{context.key_prefix}/{key}': value for key, value in scalars.items()}
    for backend_name, backend in context.vis_backends.items():
        with log_and_suppress_errors(f'the images and scalars for {backend_name}'):
            if scalars:
                backend.add_scalars(dict(scalars), step)  # A backend may modify its argument.
            for name, pixels in images.items():
                backend.add_image(f'{stage_prefix}{context.file_prefix}_{name}', pixels, step)


class Publisher:
    """Writes each evaluation's directory, and maintains the history of the validations.

    Args:
        save_records: Whether to write the detections and ground truth after each validation too.
        published_curves: FDDB ROC curves to plot for comparison.
    """

    def __init__(self, save_records: bool, published_curves: Sequence[PublishedCurve]) -> None:
        self._save_records, self._published_curves = save_records, published_curves
        self._history: History | None = None

    def publish(
        self,
        context: RunnerContext,
        result: Result,
        scalars: dict[str, float],
        diagnosis: Diagnosis | None = None,
        inputs: InputFiles | None = None,
    ) -> None:
        """Write an evaluation's files, and send its scalars and plots to the backends.

        Errors are logged and suppressed. During training, the plots are rendered asynchronously.

        Args:
            context: The calling loop.
            result: The evaluation.
            scalars: The values for the backends, by unprefixed key.
            diagnosis: If given, it is added to metrics.json and plotted.
            inputs: The files that must not be modified.
        """
        directory, step = context.output_directory, context.step
        conflicts = _ConflictHandler(context)
        with (
            log_and_suppress_errors(f'the files in {directory}'),
            _stage_run_files(context, inputs, conflicts) as staging_directory,
        ):
            writer = ReportWriter(staging_directory, log_and_suppress_errors)
            writer.add_metrics(result, diagnosis)
            if context.is_testing:
                writer.add_page(result, diagnosis)
            if context.is_testing or self._save_records:
                writer.add_records(*result.inputs)
        history = None
        if not context.is_testing:
            with log_and_suppress_errors('the history of the curves'):
                self._update_history(context, result)
            history = copy(self._history)
        if not context.has_scalar_logger:
            send_to_backends(context, step, {}, scalars)
        plot_data = PlotData.from_result(result)

        def is_current() -> bool:
            """Return false if another run has replaced this evaluation's metrics.json."""
            metrics_path = directory / METRICS_FILE
            if METRICS_FILE in conflicts.file_names or not metrics_path.exists():
                return True
            return metrics_path.read_bytes() == writer.metrics_json

        def render_plots(process: RenderProcess | None) -> PublishCallback:
            with (
                log_and_suppress_errors(f'the plots in {directory}'),
                stage_files(
                    directory, (), None, is_current, inputs=inputs, on_conflict=conflicts
                ) as staging_directory,
            ):
                plot_writer = ReportWriter(staging_directory, log_and_suppress_errors, process)
                plot_writer.add_plots(plot_data, self._published_curves, diagnosis)
                if history:
                    plot_writer.add_plot('history', history.plot, plot_data)
            # Backends do not write atomically, so a full disk would leave truncated images.
            plots = {} if writer.is_disk_full or plot_writer.is_disk_full else plot_writer.plots
            return partial(send_to_backends, context, step, plots, {})

        _run_render_job(context, render_plots)
        if HTML_REPORT_FILE in set(writer.written_files) - conflicts.file_names:
            log_message(
                f'{context.key_prefix}: open {directory / HTML_REPORT_FILE}; the plots and curves '
                'are in the same directory'
            )
        elif writer.written_files:
            log_message(f'{context.key_prefix}: the plots and curves are in {directory}')

    def publish_records(
        self,
        context: RunnerContext,
        ground_truth: GroundTruth,
        detections: Detections,
        inputs: InputFiles,
    ) -> None:
        """Write the records of an evaluation that has no metrics.

        In a test run they are the only output, so an error is raised. Otherwise, it is logged.
        """
        guard: WriteGuard = nullcontext if context.is_testing else log_and_suppress_errors
        with (
            guard(context.output_directory),
            _stage_run_files(context, inputs, _ConflictHandler(context)) as staging_directory,
        ):
            ReportWriter(staging_directory).add_records(ground_truth, detections)

    def _update_history(self, context: RunnerContext, result: Result) -> None:
        """Add `result` to the history. A stored history that is not continued is backed up."""
        root, backup_directory = context.root_directory, None
        if self._history is None:
            origin = _format_history_origin(context, result)
            self._history = _load_resumed_history(context, origin)
            if self._history is None:
                self._history = History(unit=context.progress_unit, origin=origin)
                backup_directory = root / BACKUP_DIRECTORY
        self._history.add_snapshot(context.progress, result)
        if context.progress:  # A validation without training must not replace a stored history.
            with stage_files(
                root, (), backup_directory, on_conflict=_ConflictHandler(context)
            ) as staging_directory:
                self._history.write(staging_directory / HISTORY_FILE)


class AsyncPlotHook(Hook):
    """Renders plots in a subprocess while training continues.

    A worker thread runs each job and waits for the subprocess. The job's callback then runs in the
    training thread, which owns the backends.
    """

    priority = 'HIGHEST'  # It must run before LoggerHook closes the backends.

    def __init__(self) -> None:
        self._process, self._executor = RenderProcess(), ThreadPoolExecutor(1)
        self._jobs: deque[Future[PublishCallback]] = deque()

    def submit(self, job: RenderJob) -> None:
        """Queue `job`, and block if more than `MAX_PENDING_JOBS` are pending."""
        self._jobs.append(self._executor.submit(job, self._process))
        self.publish_jobs(MAX_PENDING_JOBS)

    def publish_jobs(self, max_pending_count: int) -> None:
        """Run the finished jobs' callbacks in order, until at most `max_pending_count` remain."""
        while self._jobs and (len(self._jobs) > max_pending_count or self._jobs[0].done()):
            publish_plots = self._jobs.popleft().result()
            publish_plots()

    def after_train_iter(self, runner: Any, *_: Any, **__: Any) -> None:
        self.publish_jobs(MAX_PENDING_JOBS)

    def after_train(self, runner: Any) -> None:
        self.publish_jobs(0)
        self._process.close()
        self._executor.shutdown()
        self._executor = ThreadPoolExecutor(1)

    def after_run(self, runner: Any) -> None:
        # `Runner.val` submits a job too if a checkpoint or a crash left the loop stage at 'train'.
        self.after_train(runner)


class _ConflictHandler:
    """Moves a staged file to conflicts/ if its target is an input or a user's file, and warns.

    Attributes:
        file_names: The names of the files that were moved.
    """

    def __init__(self, context: RunnerContext) -> None:
        self._directory = context.root_directory / CONFLICT_DIRECTORY
        self.file_names: set[str] = set()

    def __call__(self, staged_path: Path, reason: str) -> None:
        staging_directory = staged_path.parent
        staging_id = staging_directory.stem.removeprefix('.')
        directory = self._directory / f'{staging_directory.parent.name}_{staging_id}'
        directory.mkdir(parents=True, exist_ok=True)
        new_path = shutil.move(staged_path, directory)
        self.file_names.add(staged_path.name)
        log_message(f'{reason}. It is unchanged, and the new file is {new_path}', logging.WARNING)


def _run_render_job(context: RunnerContext, job: RenderJob) -> None:
    """Submit `job` to the Runner's `AsyncPlotHook` during training. Otherwise, run it now."""
    hook = next(iter(context.get_hooks(AsyncPlotHook)), None)
    if context.is_training_in_progress:
        if hook is None:
            context.runner.register_hook(hook := AsyncPlotHook())
        hook.submit(job)
        return
    if hook:
        hook.publish_jobs(0)  # The backends must receive their steps in ascending order.
    publish_plots = job(None)
    publish_plots()


def _stage_run_files(
    context: RunnerContext, inputs: InputFiles | None, conflicts: _ConflictHandler
) -> AbstractContextManager[Path]:
    """Stage the files that replace those in the output directory, which are backed up."""
    backup_directory = context.root_directory / BACKUP_DIRECTORY
    directory = context.output_directory
    return stage_files(
        directory, RUN_FILE_NAMES, backup_directory, inputs=inputs, on_conflict=conflicts
    )


def _format_history_origin(context: RunnerContext, result: Result) -> str:
    """Return the identifier of a training run. Resuming restores the same `experiment_name`."""
    name, protocol = context.runner.message_hub.get_info('experiment_name'), result.protocol
    return f'{name}: {protocol.name} at IoU {protocol.curve_iou:g}, to {protocol.max_fppi:g}'


def _load_resumed_history(context: RunnerContext, origin: str) -> History | None:
    """Return the stored history if the run that is being resumed wrote it."""
    path = context.root_directory / HISTORY_FILE
    if context.is_resumed and path.exists():
        with log_and_suppress_errors(f'the earlier curves in {path}'):
            history = History.read(path)
            if history.unit == context.progress_unit and history.origin in ('', origin):
                return history
    return None
