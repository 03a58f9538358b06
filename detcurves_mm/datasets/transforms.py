"""Test pipeline transforms that resize like darknet and YOLOv5. Ground truth is not transformed."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from mmengine.registry import TRANSFORMS

from ..models.yolo.graph import MAX_DIMENSION
from ..models.yolo.resize import (
    ResizedImage,
    Size,
    letterbox_darknet,
    letterbox_yolov5,
    stretch_darknet,
)
from ..utils.errors import InputError

# The `meta_keys` of PackDetInputs. The transforms below store their `ResizeGeometry` under
# 'placement', and mmdet's Resize sets 'scale_factor'.
META_KEYS = ('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor', 'placement')


@TRANSFORMS.register_module()
@dataclass
class DarknetResize:
    """Resizes an image with darknet's interpolation.

    Args:
        size: The network's input size in pixels: (width, height), or one integer for a square.
        letterbox: If True, keep the aspect ratio and pad. If False, stretch.
    """

    size: Any
    letterbox: bool = False

    def __post_init__(self) -> None:
        self.size = parse_size(self.size)

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        resize = letterbox_darknet if self.letterbox else stretch_darknet
        resized = resize(results['img'], self.size)
        np.multiply(resized.image, 255, out=resized.image)  # mmdet's images are in [0, 255]
        return _update_results(results, resized)


@TRANSFORMS.register_module()
@dataclass
class YOLOv5Letterbox:
    """Resizes and pads an image as YOLOv5's val.py does.

    Args:
        size: The longer dimension of the resized image, in pixels.
        rect_stride: The model's stride, to pad to val.py's rectangle. None pads to a square.
    """

    size: int
    rect_stride: int | None = None

    def __post_init__(self) -> None:
        parse_size((self.size, self.rect_stride or 1))

    @property
    def yolov5_input_size(self) -> int:
        """The input size, which the metric reads for the `yolov5` protocol."""
        return self.size

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        resized = letterbox_yolov5(results['img'], self.size, self.rect_stride)
        return _update_results(results, resized)


def parse_size(size: Any) -> Size:
    """Validate `size`, an integer or a pair of integers, and return it as (width, height)."""
    dimensions = list(size) if isinstance(size, Sequence) else [size, size]
    if len(dimensions) != 2 or not all(
        isinstance(value, Integral) and 0 < int(value) <= MAX_DIMENSION for value in dimensions
    ):
        raise InputError(
            f'`size` must be one or two integers in [1, {MAX_DIMENSION}], got {size!r}'
        )
    return int(dimensions[0]), int(dimensions[1])


def _update_results(results: dict[str, Any], resized: ResizedImage) -> dict[str, Any]:
    if 'scale_factor' in results or 'placement' in results:
        raise InputError(
            'the pipeline resizes twice, so boxes cannot be mapped back to the original image'
        )
    image = resized.image
    return {**results, 'img': image, 'img_shape': image.shape[:2], 'placement': resized.geometry}
