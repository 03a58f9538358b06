"""The state of the Runner that calls the metric. No other module reads its private attributes."""

import inspect
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.hooks import LoggerHook, RuntimeInfoHook
from mmengine.runner import BaseLoop, IterBasedTrainLoop, TestLoop

from ..formats.dataset_layout import EVALUATIONS_DIRECTORY, TEST_RUN_DIRECTORY

DEFAULT_PREFIX = 'detcurves'


@dataclass(frozen=True)
class RunnerContext:
    """A validation or test loop, and one metric of its evaluator."""

    loop: Any
    metric: Any

    @classmethod
    def find_from_stack(cls, metric: Any) -> 'RunnerContext | None':
        """Return the context of the loop on the call stack whose evaluator has `metric`, if any.

        mmengine passes no Runner to a metric. The config text in MessageHub is no substitute:
        resuming overwrites it with the checkpoint's `work_dir` and data, and it has no dataset.
        """
        frame = inspect.currentframe()
        while frame is not None:
            loop = frame.f_locals.get('self') if 'self' in frame.f_code.co_varnames else None
            if isinstance(loop, BaseLoop) and any(item is metric for item in get_metrics(loop)):
                return cls(loop, metric)
            frame = frame.f_back
        return None

    def get_hooks(self, hook_type: type) -> list[Any]:
        """Return the Runner's hooks that are instances of `hook_type`."""
        return [hook for hook in self.runner.hooks if isinstance(hook, hook_type)]

    @property
    def runner(self) -> Any:
        return self.loop.runner

    @property
    def dataset(self) -> Any:
        """The dataset that the metric evaluates."""
        dataset = self.loop.dataloader.dataset
        return dataset.datasets[self._metric_index] if self._dataset_prefix else dataset

    @property
    def vis_backends(self) -> dict[str, Any]:
        """The visualization backends by name."""
        return self.runner.visualizer._vis_backends

    @property
    def is_testing(self) -> bool:
        loop_stage = self.runner.message_hub.get_info('loop_stage')
        return isinstance(self.loop, TestLoop) or loop_stage == 'test'

    @property
    def is_resumed(self) -> bool:
        return bool(self.runner._resume)

    @property
    def is_training_in_progress(self) -> bool:
        """Whether the training loop started this validation, and has iterations left.

        It is also true in `Runner.val` after resuming from an intermediate checkpoint, which
        restores the loop stage.
        """
        loop = self._train_loop
        stages = [hook.last_loop_stage for hook in self.get_hooks(RuntimeInfoHook)]
        return 'train' in stages and loop is not None and loop.iter < loop.max_iters

    @property
    def key_prefix(self) -> str:
        """The prefix of the metric's keys in the log."""
        return '/'.join(filter(None, [self._dataset_prefix, self.metric.prefix]))

    @property
    def file_prefix(self) -> str:
        """`key_prefix` as a file name. LocalVisBackend drops an image whose name has a slash."""
        return re.sub(r'[^\w@+-]', '_', self.key_prefix)

    @property
    def root_directory(self) -> Path:
        """The parent of the output directories, which differs between metrics of one evaluator."""
        directory = Path(self.runner.work_dir) / EVALUATIONS_DIRECTORY
        metric_count = sum(isinstance(item, type(self.metric)) for item in get_metrics(self.loop))
        if metric_count > 1 and self.file_prefix != DEFAULT_PREFIX:
            return directory / self.file_prefix
        return directory

    @property
    def output_directory(self) -> Path:
        """The directory of the current evaluation."""
        name = TEST_RUN_DIRECTORY if self.is_testing else f'{self.progress_unit}_{self.progress}'
        return self.root_directory / name

    @property
    def progress_unit(self) -> str:
        return 'iter' if isinstance(self._train_loop, IterBasedTrainLoop) else 'epoch'

    @property
    def progress(self) -> int:
        """The number of completed epochs or iterations, according to `progress_unit`."""
        return getattr(self._train_loop, self.progress_unit, 0)

    @property
    def step(self) -> int:
        """The backends' step: the iteration if LoggerHook logs by iteration, else `progress`."""
        if any(not hook.log_metric_by_epoch for hook in self.get_hooks(LoggerHook)):
            return getattr(self._train_loop, 'iter', 0)
        return self.progress

    @property
    def has_scalar_logger(self) -> bool:
        """Whether a LoggerHook will send this evaluation's scalars at `step`."""
        return not self.is_testing and any(
            self.progress_unit == 'epoch' or not hook.log_metric_by_epoch
            for hook in self.get_hooks(LoggerHook)
        )

    @property
    def _train_loop(self) -> Any:
        # The public `train_loop` would build the loop, which loads the training set.
        loop = self.runner._train_loop
        return loop if isinstance(loop, BaseLoop) else None

    @property
    def _metric_index(self) -> int:
        return get_metrics(self.loop).index(self.metric)

    @property
    def _dataset_prefix(self) -> str:
        """The name of the metric's sub-dataset under mmdet's MultiDatasetsEvaluator, or ''."""
        prefixes = getattr(self.loop.evaluator, 'dataset_prefixes', None)
        return prefixes[self._metric_index] if prefixes else ''


def get_metrics(loop: Any) -> list[Any]:
    """Return the metrics of `loop`'s evaluator; empty if it has no evaluator."""
    return getattr(getattr(loop, 'evaluator', None), 'metrics', [])
