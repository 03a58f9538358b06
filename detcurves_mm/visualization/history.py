"""The pooled curves and metrics of each validation in a training run: history.json and its plot."""

from pathlib import Path

import msgspec
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from ..evaluation.protocols.base import Protocol
from ..evaluation.result import FORMAT_VERSION, Result
from ..utils.arrays import Array
from ..utils.fileio import write_atomic
from ..utils.text import format_metric_label
from . import canvas
from .curve_plots import PlotSource, compute_pr_line, compute_roc_line

GRID_SIZE = 300  # the decimation grid of a stored line
MAX_PLOTTED_CURVES = 8
RENAMED_METRIC_KEYS = {'best_f1_score': 'best_f1_threshold'}  # from earlier releases


class Snapshot(msgspec.Struct):
    """The downsampled curves and the metrics of one validation.

    Attributes:
        step: The epoch or iteration.
        mean_ap: The mean AP at the curves' IoU threshold.
        auc: The AUC of the pooled ROC curve.
        metrics: All metrics by key.
        roc: (2, N) x and y coordinates of the pooled ROC line.
        pr: (2, M) x and y coordinates of the pooled PR line.
    """

    step: int
    mean_ap: float
    auc: float
    metrics: dict[str, float]
    roc: list[list[float]]
    pr: list[list[float]]


class History(msgspec.Struct):
    """The content of history.json.

    Attributes:
        format_version: The version of the file format.
        unit: The unit of the steps: `epoch` or `iter`.
        origin: An identifier of the training run and its protocol options.
        snapshots: The validations, by ascending step.
    """

    format_version: int = FORMAT_VERSION
    unit: str = 'epoch'
    origin: str = ''
    snapshots: list[Snapshot] = msgspec.field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> 'History':
        """Read the history in `path`, and migrate the metric keys of earlier releases."""
        history = msgspec.json.decode(path.read_bytes(), type=cls)
        for snapshot in history.snapshots:
            snapshot.metrics = {
                RENAMED_METRIC_KEYS.get(key, key): value for key, value in snapshot.metrics.items()
            }
        return history

    def write(self, path: Path) -> None:
        """Write the history to `path` atomically."""
        write_atomic(path, [msgspec.json.encode(self)])

    def add_snapshot(self, step: int, result: Result) -> None:
        """Record a validation.

        Args:
            step: Its epoch or iteration. Snapshots at this or a later step are discarded, because
                training has resumed from an earlier checkpoint.
            result: The validation's result.
        """
        roc, pr = (
            np.round(compute_line(result.curve, GRID_SIZE), 7).tolist()
            for compute_line in (compute_roc_line, compute_pr_line)
        )
        # A new list is assigned because a shallow copy of this history may still be rendering.
        self.snapshots = [
            *(snapshot for snapshot in self.snapshots if snapshot.step < step),
            Snapshot(step, result.mean_curve_ap, result.metrics['auc'], result.metrics, roc, pr),
        ]

    def plot(self, latest_result: PlotSource) -> Array:
        """Plot the ROC and PR curves at evenly spaced steps, and the metrics at every step.

        Args:
            latest_result: The source of the protocol and the image count.

        Returns:
            (H, W, 3) uint8 RGB pixels.
        """
        count, protocol = len(self.snapshots), latest_result.protocol
        indices = np.linspace(0, count - 1, min(count, MAX_PLOTTED_CURVES)).round().astype(int)
        colors = colormaps['viridis'](np.linspace(0, 0.9, len(indices))[::-1])
        roc_axes, pr_axes, metric_axes = canvas.create_panels(3, MAX_PLOTTED_CURVES)
        for index, color in zip(indices, colors, strict=True):
            snapshot = self.snapshots[index]
            name = f'{self.unit} {snapshot.step}'
            style = dict(color=color, linewidth=2 if index == count - 1 else 1.1)
            roc_axes.plot(*snapshot.roc, label=f'{name}: AUC {snapshot.auc:.3f}', **style)
            pr_axes.plot(*snapshot.pr, label=f'{name}: mean AP {snapshot.mean_ap:.3f}', **style)
        canvas.configure_roc_axes(roc_axes, protocol, latest_result.curve.image_count)
        canvas.configure_pr_axes(pr_axes, protocol)
        self._draw_metrics(metric_axes, protocol)
        for axes in roc_axes, pr_axes, metric_axes:
            canvas.add_legend(axes, axes.get_lines())
        return canvas.render_pixels(metric_axes)

    def _draw_metrics(self, axes: Axes, protocol: Protocol) -> None:
        steps = [snapshot.step for snapshot in self.snapshots]
        marker_size = 3 if len(steps) < 50 else 0
        for spec in protocol.metrics:
            if spec.key in (protocol.primary_metric, 'auc', 'best_f1'):
                values = [snapshot.metrics[spec.key] for snapshot in self.snapshots]
                label = f'{format_metric_label(spec.key, spec.higher_is_better)}: {values[-1]:.3f}'
                axes.plot(steps, values, marker='o', markersize=marker_size, label=label)
        axes.locator_params(axis='x', integer=True, min_n_ticks=1, nbins=6)
        x_label = 'Epoch' if self.unit == 'epoch' else 'Iteration'
        canvas.configure_axes(axes, f'Metrics ({protocol.name} protocol)', x_label, 'Value')
