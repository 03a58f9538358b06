"""Ellipse rasterization that reproduces the FDDB evaluator's pixels, as horizontal runs.

The evaluator has OpenCV fill a polygon of up to 72 vertices and draw its outline, in fixed point
with 16 fractional bits. Each rounding step here corresponds to one in OpenCV.
"""

import numpy as np

from ..utils.arrays import Array, FloatArray
from ..utils.jit import jit_kernel

_SHIFT = 16
_ONE, _HALF = 1 << _SHIFT, 1 << _SHIFT - 1
_EMPTY = 2**31 - 1  # an empty row has the span (_EMPTY, -_EMPTY)
# OpenCV's table has seven decimals, in float32. The cosine of d degrees is at index 450 - d.
_SINE = np.sin(np.radians(np.arange(451))).round(7).astype(np.float32).astype(np.float64)


def round_ellipses(ellipses: FloatArray) -> Array:
    """Round ellipse parameters as the FDDB evaluator does.

    Args:
        ellipses: (N, 5) in the layout of `Ellipses`.

    Returns:
        (N, 5) integers: the semi-axes, the angle in degrees in [0, 360], and the center.
    """
    degrees = np.rint(180 - (np.pi - ellipses[:, 2]) * 180 / np.pi)
    degrees = np.where((degrees < 0) | (degrees > 360), degrees % 360, degrees)
    centers = np.rint(ellipses[:, 3:].astype(np.float32))
    return np.column_stack([np.abs(ellipses[:, :2]), degrees, centers]).astype(np.int64)


@jit_kernel
def rasterize_ellipse(ellipse: Array, image_bounds: Array) -> Array:
    """Rasterize one ellipse.

    Args:
        ellipse: (5,) row of `round_ellipses`.
        image_bounds: (4,) inclusive xyxy pixel bounds to clip to.

    Returns:
        (R, 3) runs in row-major order: y, first x and last x.
    """
    vertices = _compute_vertices(ellipse)
    top = max((vertices[:, 1].min() >> _SHIFT) - 1, image_bounds[1])
    bottom = min((vertices[:, 1].max() >> _SHIFT) + 2, image_bounds[3])
    spans = _fill_polygon(vertices, image_bounds, top, max(bottom - top + 1, 0))
    return _merge_into_runs(spans, _draw_outline(vertices, image_bounds, top, spans), top)


@jit_kernel
def _compute_vertices(ellipse: Array) -> Array:
    """Return the (V + 1, 2) fixed-point vertices of the closed polygon."""
    radius, degrees = max(ellipse[0], ellipse[1]), ellipse[2]
    step = 90 if radius < 3 else 30 if radius < 10 else 18 if radius < 15 else 5
    cosine, sine = _SINE[450 - degrees], _SINE[degrees]
    vertices = np.empty((360 // step + 1, 2), np.int64)
    for i in range(len(vertices)):
        u, v = ellipse[0] * _ONE * _SINE[450 - i * step], ellipse[1] * _ONE * _SINE[i * step]
        vertices[i, 0] = np.rint(ellipse[3] * _ONE + u * cosine - v * sine)
        vertices[i, 1] = np.rint(ellipse[4] * _ONE + u * sine + v * cosine)
    return vertices


@jit_kernel
def _fill_polygon(vertices: Array, bounds: Array, top: int, row_count: int) -> Array:
    """Return the (row_count, 2) first and last x of each row. An edge excludes its last row."""
    spans = np.empty((row_count, 2), np.int64)
    spans[:, 0], spans[:, 1] = _EMPTY, -_EMPTY
    for i in range(1, len(vertices)):
        x0, y0, x1, y1 = vertices[i - 1, 0], vertices[i - 1, 1], vertices[i, 0], vertices[i, 1]
        if y0 > y1:
            x0, y0, x1, y1 = x1, y1, x0, y0
        start, end = (y0 + _HALF >> _SHIFT) - top, (y1 + _HALF >> _SHIFT) - top
        if end > start:
            slope = _divide_toward_zero(2 * (x1 - x0) + end - start, 2 * (end - start))
            for row in range(max(start, 0), min(end, row_count)):
                x = x0 + slope * (row - start) + _HALF >> _SHIFT
                spans[row, 0], spans[row, 1] = min(spans[row, 0], x), max(spans[row, 1], x)
    for row in range(row_count):
        left, right = max(spans[row, 0], bounds[0]), min(spans[row, 1], bounds[2])
        spans[row, 0], spans[row, 1] = (left, right) if left <= right else (_EMPTY, -_EMPTY)
    return spans


@jit_kernel
def _draw_outline(vertices: Array, bounds: Array, top: int, spans: Array) -> Array:
    """Return the (P, 2) row and x of the outline pixels outside `spans`, possibly repeated."""
    capacity = 0
    for i in range(1, len(vertices)):
        capacity += 3 + (abs(vertices[i, 0] - vertices[i - 1, 0]) >> _SHIFT)
        capacity += 1 + (abs(vertices[i, 1] - vertices[i - 1, 1]) >> _SHIFT)
    pixels, count = np.empty((capacity, 2), np.int64), 0
    for i in range(1, len(vertices)):
        is_visible, x0, y0, x1, y1 = _clip_edge(
            vertices[i - 1, 0], vertices[i - 1, 1], vertices[i, 0], vertices[i, 1], bounds
        )
        if not is_visible:
            continue
        is_x_major = abs(x1 - x0) > abs(y1 - y0)
        if (x0 > x1) if is_x_major else (y0 > y1):
            x0, y0, x1, y1 = x1, y1, x0, y0
        length = x1 - x0 if is_x_major else y1 - y0
        slope = _divide_toward_zero((y1 - y0 if is_x_major else x1 - x0) * _ONE, length | 1)
        dx, dy = (_ONE, slope) if is_x_major else (slope, _ONE)
        for step in range(-1, (length >> _SHIFT) + 1):  # step -1 draws the end point
            x = (x0 + step * dx if step >= 0 else x1) + _HALF >> _SHIFT
            row = ((y0 + step * dy if step >= 0 else y1) + _HALF >> _SHIFT) - top
            if bounds[0] <= x <= bounds[2] and 0 <= row < len(spans):
                pixels[count, 0], pixels[count, 1] = row, x
                count += (x < spans[row, 0]) | (x > spans[row, 1])  # branchless, for speed
    return pixels[:count]


@jit_kernel
def _merge_into_runs(spans: Array, outline: Array, top: int) -> Array:
    """Return the union as (R, 3) runs. A clipped outline can leave several runs in one row."""
    hull = spans.copy()
    for i in range(len(outline)):
        row, x = outline[i, 0], outline[i, 1]
        hull[row, 0], hull[row, 1] = min(hull[row, 0], x), max(hull[row, 1], x)
    # `is_drawn` has one flag for each hull pixel outside `spans`.
    offsets = np.zeros(len(spans) + 1, np.int64)
    for row in range(len(spans)):
        filled_count = max(spans[row, 1] - spans[row, 0] + 1, 0)
        offsets[row + 1] = offsets[row] + max(hull[row, 1] - hull[row, 0] + 1, 0) - filled_count
    is_drawn = np.zeros(offsets[-1], np.bool_)
    for i in range(len(outline)):
        row, x = outline[i, 0], outline[i, 1]
        if x < spans[row, 0]:
            is_drawn[offsets[row] + x - hull[row, 0]] = True
        else:
            is_drawn[offsets[row + 1] - 1 - (hull[row, 1] - x)] = True

    runs, count = np.empty((len(spans) + len(is_drawn) - is_drawn.sum(), 3), np.int32), 0
    for row in range(len(spans)):
        start = hull[row, 0]
        for flag in range(offsets[row], offsets[row + 1]):
            if not is_drawn[flag]:
                empty_x = hull[row, 0] + flag - offsets[row]
                if empty_x >= spans[row, 0]:
                    empty_x = hull[row, 1] - (offsets[row + 1] - 1 - flag)
                if start < empty_x:
                    runs[count, 0], runs[count, 1], runs[count, 2] = top + row, start, empty_x - 1
                    count += 1
                start = empty_x + 1
        if start <= hull[row, 1]:
            runs[count, 0], runs[count, 1], runs[count, 2] = top + row, start, hull[row, 1]
            count += 1
    return runs[:count]


@jit_kernel
def _divide_toward_zero(dividend: int, divisor: int) -> int:
    return dividend // divisor if dividend >= 0 else -(-dividend // divisor)


@jit_kernel
def _clip_edge(
    x0: int, y0: int, x1: int, y1: int, bounds: Array
) -> tuple[bool, int, int, int, int]:
    """Clip a fixed-point edge in y, then in x. Return its visibility and its end points."""
    left, top = bounds[0] * _ONE, bounds[1] * _ONE
    right, bottom = (bounds[2] + 1) * _ONE - 1, (bounds[3] + 1) * _ONE - 1
    if max(y0, y1) < top or min(y0, y1) > bottom or max(x0, x1) < left or min(x0, x1) > right:
        return False, x0, y0, x1, y1
    x0, y0 = _clip_point(x0, y0, x1, y1, top, bottom)
    x1, y1 = _clip_point(x1, y1, x0, y0, top, bottom)
    if max(x0, x1) < left or min(x0, x1) > right:
        return False, x0, y0, x1, y1
    y0, x0 = _clip_point(y0, x0, y1, x1, left, right)
    y1, x1 = _clip_point(y1, x1, y0, x0, left, right)
    return True, x0, y0, x1, y1


@jit_kernel
def _clip_point(u: int, v: int, end_u: int, end_v: int, min_v: int, max_v: int) -> tuple[int, int]:
    """Move (u, v) toward (end_u, end_v) until v is in [min_v, max_v]."""
    clipped_v = min(max(v, min_v), max_v)
    if clipped_v == v:
        return u, v
    return u + int(float(clipped_v - v) * (end_u - u) / (end_v - v)), clipped_v
