"""An interactive image viewer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

INDEX_OFFSETS_BY_KEY = {'right': 1, ' ': 1, 'left': -1}


def show_images(paths: Sequence[Path]) -> None:
    """Show images in one window and block until it is closed. Do nothing without a display.

    Args:
        paths: The image files, which the arrow keys navigate through.
    """
    from matplotlib import pyplot
    from matplotlib.backends.registry import backend_registry

    if backend_registry.resolve_backend(pyplot.get_backend())[1] in (None, 'headless'):
        return
    figure = pyplot.figure('detcurves', figsize=(11, 7))
    axes, index = figure.add_axes((0, 0, 1, 0.95)), 0

    def draw_current_image() -> None:
        axes.clear()
        with Image.open(paths[index]) as image:
            axes.imshow(image)
        axes.set_axis_off()
        if len(paths) > 1:
            figure.suptitle(f'Image {index + 1} of {len(paths)} (arrow keys: navigate, q: close)')
        figure.canvas.draw_idle()

    def handle_key_press(event: Any) -> None:
        nonlocal index
        if offset := INDEX_OFFSETS_BY_KEY.get(event.key):
            index = (index + offset) % len(paths)
            draw_current_image()

    figure.canvas.mpl_connect('key_press_event', handle_key_press)
    draw_current_image()
    pyplot.show(block=True)
