"""Box format conversions, and the shapes that records can have besides their boxes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from ..utils.arrays import Array, FloatArray, get_array_module, is_all_finite
from ..utils.errors import InputError


def xyxy_to_xywh(boxes: Any) -> Any:
    """Convert boxes from xyxy to xywh. The result is float64, so float32 input is not rounded.

    Args:
        boxes: (N, 4) xyxy array or tensor.

    Returns:
        (N, 4) xywh boxes: a new array, or a new tensor on the same device.
    """
    module = get_array_module(boxes)
    if module is np:
        output = np.array(boxes, np.float64, order='C').reshape(-1, 4)
    else:
        output = boxes.to(module.float64, copy=True, memory_format=module.contiguous_format)
    points = output.view(module.complex128)  # subtracting x and y together is twice as fast
    with np.errstate(invalid='ignore', over='ignore'):
        points[:, 1] -= points[:, 0]
    return output


def xywh_to_xyxy(boxes: FloatArray) -> FloatArray:
    """Convert (N, 4) xywh `boxes` to (N, 4) xyxy boxes."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def compute_ellipse_boxes(ellipses: FloatArray) -> FloatArray:
    """Compute the bounding boxes of ellipses.

    Args:
        ellipses: (N, 5) in the layout of `Ellipses`.

    Returns:
        (N, 4) xywh boxes.

    >>> compute_ellipse_boxes(np.array([[4.0, 2, 0, 10, 10]])).tolist()
    [[6.0, 8.0, 8.0, 4.0]]
    """
    radius_a, radius_b, angle, x, y = ellipses.T
    half_width = np.hypot(radius_a * np.cos(angle), radius_b * np.sin(angle))
    half_height = np.hypot(radius_a * np.sin(angle), radius_b * np.cos(angle))
    return np.column_stack([x - half_width, y - half_height, 2 * half_width, 2 * half_height])


class Geometry(ABC):
    """One shape for each row of a record set, for an IoU function that needs more than boxes."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def select(self, indices: Array) -> 'Geometry':
        """Return the shapes at the (M,) `indices`."""

    @abstractmethod
    def concatenate(self, others: Sequence[Any]) -> 'Geometry':
        """Return these shapes followed by those of `others`, which have the same type."""

    @abstractmethod
    def equals(self, other: Any) -> bool:
        """Return whether `other` has the same type and the same shapes in the same order."""


class _ParametricGeometry(Geometry):
    """Shapes with a fixed number of parameters, stored in the (N, PARAMETER_COUNT) `values`."""

    PARAMETER_COUNT: ClassVar[int]

    def __init__(self, values: Array) -> None:
        self.values: FloatArray = np.require(values, np.float64, ['C', 'A', 'W'])
        if self.values.shape[1:] != (self.PARAMETER_COUNT,) or not is_all_finite(self.values):
            raise InputError(
                f'{type(self).__name__} needs finite values of shape (N, {self.PARAMETER_COUNT})'
            )

    def __len__(self) -> int:
        return len(self.values)

    def select(self, indices: Array) -> Geometry:
        return type(self)(self.values[indices])

    def concatenate(self, others: Sequence[Any]) -> Geometry:
        return type(self)(np.concatenate([self.values, *(other.values for other in others)]))

    def equals(self, other: Any) -> bool:
        return type(other) is type(self) and np.array_equal(self.values, other.values)


class Ellipses(_ParametricGeometry):
    """(N, 5): two semi-axes, the angle of the first in radians, and the center's x and y."""

    PARAMETER_COUNT = 5


class AdjustedBoxes(_ParametricGeometry):
    """(N, 4) xywh boxes that a protocol matches instead of the input's, such as clipped ones."""

    PARAMETER_COUNT = 4
