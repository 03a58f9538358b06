"""Pixel-count IoU of rectangles and ellipses, as in the FDDB evaluator, computed from runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..structures.records import Catalog, Detections, GroundTruth, Records
from ..utils.arrays import Array, FloatArray, IndexArray, get_array_module
from ..utils.errors import Finding, InputError
from ..utils.jit import cast_like, jit_inline, jit_kernel
from ..utils.sorting import Groups
from .ellipse_raster import rasterize_ellipse, round_ellipses
from .iou_function import DevicePairSource, IoUFunction, PairIoUs, PairSource

MAX_SEMI_AXIS = 32_767
MAX_COORDINATE = 2**29  # pixel counts within this range fit in int64
_RECTANGLE_COST, _ELLIPSE_COST = 4, 20  # relative to one detection under box IoU


class RasterShapes(NamedTuple):
    """N shapes in integer pixels."""

    images: IndexArray
    labels: IndexArray
    bounds: Array  # (N, 4) inclusive xyxy bounds, clipped to the image
    ellipses: Array  # (N, 5) result of `round_ellipses`, or (0, 5) for rectangles


@dataclass(frozen=True)
class RasterIoU(IoUFunction):
    """The IoU of rasterized shapes, which are clipped to their image if its size is known."""

    def bind_host(
        self, ground_truth: GroundTruth, detections: Detections, min_iou: float
    ) -> PairSource:
        image_bounds = get_image_bounds(ground_truth.catalog)
        shapes = build_shapes(detections, image_bounds)
        gt_shapes = build_shapes(ground_truth, image_bounds)
        gt_groups = ground_truth.group_by_image()

        def iterate_pairs(indices: IndexArray) -> Iterator[PairIoUs]:
            yield PairIoUs(
                *_compute_pairs(shapes, indices, gt_shapes, gt_groups, image_bounds, min_iou)
            )

        return iterate_pairs

    def bind_device(
        self, ground_truth: GroundTruth, min_iou: float, device: str
    ) -> DevicePairSource:
        from .torch_backend import DeviceRasterIoU  # evaluating files must not import torch

        return DeviceRasterIoU(ground_truth, min_iou, device)

    def check_ground_truth(self, ground_truth: GroundTruth) -> tuple[Finding, ...]:
        catalog = ground_truth.catalog
        if ground_truth.ellipses is not None:
            _check_ellipse_limits(ground_truth, ground_truth.ellipses)
        if _has_image_sizes(catalog) or not catalog.image_count:
            return ()
        message = (
            'The image sizes are unknown, so no shape was clipped and the metrics are not '
            'official. Pass `image_sizes` or `images`.'
        )
        return (Finding('not_official', message),)

    def estimate_cost(self, ground_truth: GroundTruth, detections: Detections) -> int:
        ellipse_count = sum(
            len(records) for records in (ground_truth, detections) if records.ellipses is not None
        )
        return _RECTANGLE_COST * len(detections) + _ELLIPSE_COST * ellipse_count


def get_image_bounds(catalog: Catalog) -> Array:
    """Return (images, 4) inclusive xyxy pixel bounds; the whole plane if no size is known."""
    if not _has_image_sizes(catalog):
        unbounded = np.array([-1, -1, 1, 1], np.int64) * MAX_COORDINATE
        return np.tile(unbounded, (catalog.image_count, 1))
    sizes = np.array(catalog.image_sizes, np.int64)
    return np.hstack([np.zeros_like(sizes), sizes - 1])


def round_rectangles(boxes: Any) -> Any:
    """Round boxes to pixels through float32, as the FDDB evaluator does.

    Args:
        boxes: (N, 4) xywh array or tensor. A negative size swaps the two edges.

    Returns:
        (N, 4) inclusive xyxy pixel bounds.
    """
    module = get_array_module(boxes)

    def round_coordinates(values: Any) -> Any:
        values = cast_like(values.clip(-MAX_COORDINATE, MAX_COORDINATE), np.float32(0))
        return cast_like(values.round(), np.int64(0))

    x, y, width, height = boxes.T  # whole columns are faster than (N, 2) slices
    x1, y1, x2, y2 = map(round_coordinates, (x, y, x + width, y + height))
    minimum, maximum = module.minimum, module.maximum
    return module.stack([minimum(x1, x2), minimum(y1, y2), maximum(x1, x2), maximum(y1, y2)], 1)


def intersect_bounds(bounds: Any, other_bounds: Any) -> Any:
    """Return the row-wise intersection of two (N, 4) xyxy arrays or tensors."""
    module = get_array_module(bounds)
    output = module.maximum(bounds, other_bounds)
    for edge in 2, 3:
        output[:, edge] = module.minimum(bounds[:, edge], other_bounds[:, edge])
    return output


def build_shapes(records: Records, image_bounds: Array) -> RasterShapes:
    """Round `records` to pixels, and clip them to the (images, 4) `image_bounds`."""
    if records.ellipses is None:
        ellipses, bounds = np.empty((0, 5), np.int64), round_rectangles(records.boxes)
    else:
        _check_ellipse_limits(records, records.ellipses)
        ellipses = round_ellipses(records.ellipses)
        radii = ellipses[:, :2].max(axis=1, keepdims=True) + 2  # the margin covers any rounding
        bounds = np.hstack([ellipses[:, 3:] - radii, ellipses[:, 3:] + radii])
    bounds = intersect_bounds(bounds, np.take(image_bounds, records.image, axis=0))
    return RasterShapes(records.image, records.label, bounds, ellipses)


def _has_image_sizes(catalog: Catalog) -> bool:
    sizes = catalog.image_sizes
    if any(sizes) and None in sizes:
        raise InputError(
            f'the size of image {catalog.image_ids[sizes.index(None)]!r} is unknown, though others '
            'are known. Shapes are clipped to their image, so give the sizes of all images.'
        )
    return any(sizes)


def _check_ellipse_limits(records: Records, ellipses: FloatArray) -> None:
    limits = (MAX_SEMI_AXIS, MAX_SEMI_AXIS, MAX_COORDINATE, MAX_COORDINATE, MAX_COORDINATE)
    exceeds_limit = (np.abs(ellipses) > limits).any(axis=1)
    if exceeds_limit.any():
        row = int(exceeds_limit.argmax())
        raise InputError(
            f'image {records.catalog.image_ids[records.image[row]]!r} has the ellipse '
            f'{ellipses[row].tolist()}. A semi-axis can be at most {MAX_SEMI_AXIS:,} pixels, and '
            f'the other values at most {MAX_COORDINATE:,}.'
        )


@jit_kernel
def _compute_pairs(
    shapes: RasterShapes,
    detection_indices: IndexArray,
    gt_shapes: RasterShapes,
    gt_groups: Groups,
    image_bounds: Array,
    min_iou: float,
) -> tuple[IndexArray, IndexArray, FloatArray]:
    """Return the fields of `PairIoUs` for `detection_indices`, which are grouped by image."""
    # Slicing gives empty lists whose element type numba can infer.
    pair_detections, pair_gts, ious = [np.int32(0)][:0], [np.int32(0)][:0], [0.0][:0]
    bounds, runs, area = shapes.bounds, np.empty((0, 3), np.int32), 0
    end = 0
    while end < len(detection_indices):
        start, image = end, shapes.images[detection_indices[end]]
        while end < len(detection_indices) and shapes.images[detection_indices[end]] == image:
            end += 1
        gt_indices = gt_groups.indices[gt_groups.offsets[image] : gt_groups.offsets[image + 1]]
        gt_runs = [_rasterize(gt_shapes, gt_row, image_bounds[image]) for gt_row in gt_indices]
        gt_areas = [_count_pixels(gt_shapes, row, gt_runs[j]) for j, row in enumerate(gt_indices)]
        # Contiguous copies speed up the candidate loop.
        gt_bounds, gt_labels = np.empty((len(gt_indices), 4), np.int64), np.empty_like(gt_indices)
        for j, gt_row in enumerate(gt_indices):
            gt_labels[j] = gt_shapes.labels[gt_row]
            for edge in range(4):
                gt_bounds[j, edge] = gt_shapes.bounds[gt_row, edge]
        candidates = np.empty(len(gt_indices), np.int64)
        for i in range(start, end):
            row = detection_indices[i]
            x1, y1, x2, y2 = bounds[row, 0], bounds[row, 1], bounds[row, 2], bounds[row, 3]
            label, candidate_count = shapes.labels[row], 0
            for j in range(len(gt_labels)):  # branchless, for speed
                candidates[np.uint32(candidate_count)] = j
                overlaps_x = (gt_bounds[j, 0] <= x2) & (gt_bounds[j, 2] >= x1)
                overlaps_y = (gt_bounds[j, 1] <= y2) & (gt_bounds[j, 3] >= y1)
                candidate_count += overlaps_x & overlaps_y & (gt_labels[j] == label)
            is_rasterized = False  # a detection without candidates needs no pixels
            for candidate in range(candidate_count):
                j = candidates[candidate]
                left, top = max(x1, gt_bounds[j, 0]), max(y1, gt_bounds[j, 1])
                right, bottom = min(x2, gt_bounds[j, 2]), min(y2, gt_bounds[j, 3])
                if left > right or top > bottom:
                    continue
                if not is_rasterized:
                    if len(shapes.ellipses):
                        runs = _rasterize(shapes, row, image_bounds[image])
                    area, is_rasterized = _count_pixels(shapes, row, runs), True
                if len(shapes.ellipses) and len(gt_shapes.ellipses):
                    intersection = _count_shared_pixels(runs, gt_runs[j])
                elif len(shapes.ellipses) or len(gt_shapes.ellipses):
                    ellipse_runs = runs if len(shapes.ellipses) else gt_runs[j]
                    intersection = _count_pixels_inside(ellipse_runs, left, top, right, bottom)
                else:
                    intersection = (right - left + 1) * (bottom - top + 1)
                iou = intersection / (area + gt_areas[j] - intersection)
                if iou >= min_iou:
                    pair_detections.append(row)
                    pair_gts.append(gt_indices[j])
                    ious.append(iou)
    return np.array(pair_detections), np.array(pair_gts), np.array(ious)


@jit_kernel
def _rasterize(shapes: RasterShapes, row: int, image_bounds: Array) -> Array:
    """Return the (R, 3) runs of an ellipse. A rectangle has none, as its bounds define it."""
    if len(shapes.ellipses):
        return rasterize_ellipse(shapes.ellipses[row], image_bounds)
    return np.empty((0, 3), np.int32)


@jit_inline
def _count_pixels(shapes: RasterShapes, row: int, runs: Array) -> int:
    bounds = shapes.bounds
    left, top, right, bottom = bounds[row, 0], bounds[row, 1], bounds[row, 2], bounds[row, 3]
    if len(shapes.ellipses):
        return _count_pixels_inside(runs, left, top, right, bottom)
    return max(right - left + 1, 0) * max(bottom - top + 1, 0)


@jit_kernel
def _count_pixels_inside(runs: Array, left: int, top: int, right: int, bottom: int) -> int:
    pixel_count = 0
    for i in range(len(runs)):
        if top <= runs[i, 0] <= bottom:
            pixel_count += max(min(runs[i, 2], right) - max(runs[i, 1], left) + 1, 0)
    return pixel_count


@jit_kernel
def _count_shared_pixels(runs_a: Array, runs_b: Array) -> int:
    pixel_count = i = j = 0
    while i < len(runs_a) and j < len(runs_b):
        if runs_a[i, 0] == runs_b[j, 0]:
            length = min(runs_a[i, 2], runs_b[j, 2]) - max(runs_a[i, 1], runs_b[j, 1]) + 1
            pixel_count += max(length, 0)
        if (runs_a[i, 0], runs_a[i, 2]) < (runs_b[j, 0], runs_b[j, 2]):
            i += 1
        else:
            j += 1
    return pixel_count
