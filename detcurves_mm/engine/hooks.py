"""`DetCurvesHook`: overlays of the images with the most errors, for the visualization backends."""

from typing import Any

import numpy as np
from mmengine.fileio import get as read_file
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from ..utils.errors import InputError
from ..visualization.overlays import OverlayRenderer
from .metric import DetCurvesMetric
from .publisher import log_and_suppress_errors, send_to_backends
from .runner_context import RunnerContext, get_metrics


@HOOKS.register_module()
class DetCurvesHook(Hook):
    """Sends overlays of the images with the most errors to the backends after each evaluation.

    The evaluator must contain a `DetCurvesMetric`.

    Args:
        count: The number of images to send.
    """

    def __init__(self, count: int = 8) -> None:
        if not isinstance(count, int) or count < 0:
            raise InputError(f'`count` must be a non-negative integer, got {count!r}')
        self.count = count

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        self._send_overlays(runner.val_loop)

    def after_test_epoch(self, runner: Any, metrics: Any = None) -> None:
        self._send_overlays(runner.test_loop)

    def _send_overlays(self, loop: Any) -> None:
        metrics = [metric for metric in get_metrics(loop) if isinstance(metric, DetCurvesMetric)]
        with log_and_suppress_errors('the overlays of the worst images'):
            if not metrics:
                raise InputError('DetCurvesHook needs a DetCurvesMetric in the evaluator')
            for metric in metrics:
                if metric.result is None:  # Only rank 0 has a result.
                    continue
                renderer, overlays = OverlayRenderer(metric.result), {}
                for rank, index in enumerate(renderer.rank_images_by_errors()[: self.count], 1):
                    image_file = read_file(renderer.paths[index], metric.backend_args)
                    overlays[f'worst_{rank}'] = np.asarray(renderer.draw(index, image_file))
                context = RunnerContext(loop, metric)
                send_to_backends(context, context.step, overlays, {})
