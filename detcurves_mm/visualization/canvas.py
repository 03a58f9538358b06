"""Layout, axes, legends and rasterization of plots, without pyplot's global state."""

import io
import math
from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator
from PIL import Image

from ..evaluation.protocols.base import Protocol
from ..utils.arrays import Array

DPI = 200
LEGEND_COLUMN_COUNT = 2
# Lengths in inches. The margins are fixed because automatic layout needs extra rendering passes.
PANEL_WIDTH, PANEL_HEIGHT = 4.7, 3.4
LEFT_MARGIN, RIGHT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 0.7, 0.25, 0.4, 0.6
LEGEND_ROW_HEIGHT = 0.19


def create_panels(panel_count: int = 1, legend_entry_count: int = 0) -> list[Axes]:
    """Create a matplotlib figure with one row of panels.

    Args:
        panel_count: The number of panels.
        legend_entry_count: The number of legend entries to reserve space for below each panel.

    Returns:
        The axes of the panels, from left to right.
    """
    bottom = BOTTOM_MARGIN + LEGEND_ROW_HEIGHT * math.ceil(legend_entry_count / LEGEND_COLUMN_COUNT)
    stride = LEFT_MARGIN + PANEL_WIDTH + RIGHT_MARGIN
    width, height = panel_count * stride, bottom + PANEL_HEIGHT + TOP_MARGIN
    figure = Figure((width, height), dpi=DPI, facecolor='white')
    for index in range(panel_count):
        left = index * stride + LEFT_MARGIN
        axes = figure.add_axes(
            (left / width, bottom / height, PANEL_WIDTH / width, PANEL_HEIGHT / height)
        )
        axes.grid(color='0.9', linewidth=0.6)
        axes.set_axisbelow(True)
        axes.spines[['top', 'right']].set_visible(False)
        axes.tick_params(labelsize=9)
    return figure.axes


def configure_axes(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    """Set the title, the axis labels, and a y range that covers 0 to 1 and the plotted data."""
    # A rate can exceed 1 under a protocol that counts duplicates as true positives.
    axes.set_ylim(-0.01, 1.02 * max(1, axes.dataLim.y1))
    axes.set_title(title, fontsize=11, y=1.0)
    axes.set_xlabel(x_label, fontsize=10)
    axes.set_ylabel(y_label, fontsize=10)


def configure_roc_axes(axes: Axes, protocol: Protocol, image_count: int) -> None:
    """Configure the axes of a ROC plot after its lines are drawn.

    Args:
        axes: The panel. Its x axis is extended to cover the lines and the AUC range.
        protocol: The source of the IoU threshold and the AUC range.
        image_count: The number of images. The logarithmic x axis is linear up to about
            1 / `image_count`, so that it can start at 0.
    """
    linear_threshold = 10.0 ** -np.floor(np.log10(max(image_count, 1)))
    axes.set_xscale('symlog', linthresh=linear_threshold, linscale=0.5)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f'{value:g}'))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(-0.02 * linear_threshold, 1.1 * max(protocol.max_fppi, axes.dataLim.x1))
    title = f'ROC at IoU {protocol.curve_iou:g}'
    configure_axes(axes, title, 'False positives per image (log scale)', 'True positive rate')


def configure_pr_axes(axes: Axes, protocol: Protocol, title: str = 'Precision and recall') -> None:
    """Configure the axes of a PR plot after its lines are drawn; `title` gets the IoU threshold."""
    axes.set_xlim(0, 1.01 * max(1, axes.dataLim.x1))
    configure_axes(axes, f'{title} at IoU {protocol.curve_iou:g}', 'Recall', 'Precision')


def add_legend(axes: Axes, handles: Sequence[Artist]) -> None:
    """Add a legend below `axes`, with the labels of `handles` as plain text instead of TeX."""
    legend = axes.legend(
        handles,
        [str(handle.get_label()) for handle in handles],
        loc='upper left',
        bbox_to_anchor=(-0.1, -(BOTTOM_MARGIN - 0.1) / PANEL_HEIGHT),
        ncols=LEGEND_COLUMN_COUNT,
        fontsize=8,
        frameon=False,
        borderaxespad=0,
        columnspacing=1.2,
        handlelength=1.5,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
        text.set_usetex(False)


def render_pixels(axes: Axes) -> Array:
    """Render the matplotlib figure that contains `axes` as an (H, W, 3) uint8 RGB array."""
    canvas = FigureCanvasAgg(axes.get_figure(root=True))
    canvas.draw()
    return np.array(Image.fromarray(np.asarray(canvas.buffer_rgba())).convert('RGB'))


def encode_png(pixels: Array) -> bytes:
    """Encode (H, W, 3) uint8 RGB `pixels` as a PNG file."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, 'png', compress_level=1, dpi=(DPI, DPI))
    return buffer.getvalue()
