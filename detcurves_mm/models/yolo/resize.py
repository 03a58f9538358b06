"""Image resizing that reproduces darknet's and YOLOv5's, and the geometry that inverts it."""

import math
from typing import Literal, NamedTuple

import cv2
import numpy as np

from ...evaluation.protocols.yolo import get_yolov5_size
from ...utils.arrays import Array

Size = tuple[int, int]  # (width, height)
YOLOV5_PAD_VALUE = 114
_DARKNET_PAD_VALUE = 0.5


class ResizeGeometry(NamedTuple):
    """Maps network input coordinates to the original image: `(point - offset) / scale`.

    Attributes:
        scale: The (x, y) scale factors.
        offset: The (x, y) padding before the image, in input pixels.
        clip_mode: How boxes are clipped to the image. 'two_sided' bounds every coordinate from
            below and above. darknet's 'one_sided' bounds x1 and y1 only from below, and x2 and y2
            only from above, so a box outside the image gets a negative size.
        is_centered: If True, batching centers the image and pads it with `YOLOV5_PAD_VALUE`.
    """

    scale: tuple[float, float]
    offset: tuple[float, float] = (0.0, 0.0)
    clip_mode: Literal['none', 'one_sided', 'two_sided'] = 'none'
    is_centered: bool = False


class ResizedImage(NamedTuple):
    """A resized (H, W, C) image, and the mapping back to the original."""

    image: Array
    geometry: ResizeGeometry


def stretch_darknet(image: Array, size: Size) -> ResizedImage:
    """Resize an image as darknet does, without keeping its aspect ratio.

    Args:
        image: (H, W, C) uint8 pixels.
        size: The target (width, height).

    Returns:
        The (height, width, C) float32 pixels in [0, 1], and their geometry.
    """
    height, width = image.shape[:2]
    geometry = ResizeGeometry((size[0] / width, size[1] / height), clip_mode='one_sided')
    return ResizedImage(_resize_bilinear(image, size), geometry)


def letterbox_darknet(image: Array, size: Size) -> ResizedImage:
    """Resize an image as darknet does, keeping its aspect ratio, and pad it with gray.

    Args:
        image: (H, W, C) uint8 pixels.
        size: The target (width, height), including the padding.

    Returns:
        The (height, width, C) float32 pixels in [0, 1], and their geometry.
    """
    (height, width), (target_width, target_height) = image.shape[:2], size
    if np.float32(target_width / width) < np.float32(target_height / height):
        unpadded_size = target_width, max(height * target_width // width, 1)
    else:
        unpadded_size = max(width * target_height // height, 1), target_height
    resized = stretch_darknet(image, unpadded_size)
    geometry = resized.geometry._replace(offset=_get_center_offset(unpadded_size, size))
    return ResizedImage(_pad_centered(resized.image, size, _DARKNET_PAD_VALUE), geometry)


def letterbox_yolov5(image: Array, input_size: int, stride: int | None = None) -> ResizedImage:
    """Resize an image as YOLOv5's val.py does, keeping its aspect ratio, and pad it with gray.

    Args:
        image: (H, W, C) uint8 pixels.
        input_size: The longer dimension of the resized image, before padding.
        stride: If None, pad to a square. Otherwise pad to val.py's rectangle for a batch of one
            image. The rectangle of a larger batch is the maximum over its images.

    Returns:
        The padded (height, width, C) uint8 pixels, and their geometry.
    """
    height, width = image.shape[:2]
    unpadded_size = width, height
    if max(width, height) != input_size:
        unpadded_size = get_yolov5_size(width, height, input_size)
        interpolation = cv2.INTER_LINEAR if input_size > max(width, height) else cv2.INTER_AREA
        image = cv2.resize(image, unpadded_size, interpolation=interpolation)
    size = input_size, input_size
    if stride:
        aspect_ratio = height / width
        padded_width, padded_height = (
            math.ceil(min(ratio, 1) * input_size / stride + 0.5) * stride
            for ratio in (1 / aspect_ratio, aspect_ratio)
        )
        size = padded_width, padded_height
    scale = unpadded_size[1] / height  # val.py uses the vertical scale factor for both axes
    offset = _get_center_offset(unpadded_size, size)
    geometry = ResizeGeometry((scale, scale), offset, 'two_sided', is_centered=True)
    return ResizedImage(_pad_centered(image, size, YOLOV5_PAD_VALUE), geometry)


def _get_center_offset(unpadded_size: Size, size: Size) -> tuple[float, float]:
    """Return the (x, y) offset for boxes, which both frameworks round only for the pixels."""
    return (size[0] - unpadded_size[0]) / 2, (size[1] - unpadded_size[1]) / 2


def _pad_centered(image: Array, size: Size, pad_value: float) -> Array:
    """Pad the (H, W, C) `image` to `size`, with the odd pixel at the right or bottom."""
    height, width = image.shape[:2]
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    padded = np.full((size[1], size[0], *image.shape[2:]), pad_value, image.dtype)
    padded[top : top + height, left : left + width] = image
    return padded


def _resize_bilinear(image: Array, size: Size) -> Array:
    """Interpolate as darknet does: with aligned corners, in float32, along x and then along y."""
    height, width = image.shape[:2]
    pixels = image.astype(np.float32) / np.float32(255)
    if (width, height) == size:
        return pixels
    left, right, weights = _compute_interpolation(width, size[0])
    left[-1], weights[-1] = width - 1, 0
    weights = weights.repeat(image.shape[2]).reshape(size[0], -1)
    pixels = (1 - weights) * pixels.take(left, 1) + weights * pixels.take(right, 1)
    top, bottom, weights = _compute_interpolation(height, size[1])
    resized = (1 - weights)[:, None, None] * pixels[top]
    # darknet omits the last row's second term, so the row is almost black if its y rounds down.
    resized[:-1] += weights[:-1, None, None] * pixels[bottom[:-1]]
    return resized


def _compute_interpolation(source_length: int, target_length: int) -> tuple[Array, Array, Array]:
    """Return each target pixel's lower and upper source index, and the upper pixel's weight."""
    step = np.float32(source_length - 1) / np.float32(max(target_length - 1, 1))
    coordinates = np.arange(target_length, dtype=np.float32) * step
    lower_indices = coordinates.astype(np.int64)
    upper_indices = np.minimum(lower_indices + 1, source_length - 1)
    return lower_indices, upper_indices, coordinates - np.floor(coordinates)
