"""The torch implementations of the IoU functions, which run on the predictions' device.

They synchronize a fixed number of times per chunk of pairs, and never per image.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ..structures.records import Detections, GroundTruth
from ..utils.arrays import Array, IndexArray
from .box_iou import BoxIoU, get_matched_boxes
from .candidate_pairs import RELATIVE_TOLERANCE
from .ellipse_raster import rasterize_ellipse
from .iou_function import PairIoUs
from .raster_iou import build_shapes, get_image_bounds, intersect_bounds, round_rectangles

PAIRS_PER_CHUNK = 1 << 21  # about 400 MB of temporaries
STRIP_COUNT = 32


class DeviceColumns:
    """Maps the host columns of a chunk of detections to tensors on `device`.

    A column that came from the device maps to its source tensor. Any other is uploaded, such as
    boxes that a protocol has clipped.
    """

    def __init__(self, device: str) -> None:
        self.device = device
        self._sources: list[tuple[Array, Tensor]] = []

    def add_source(self, column: Array, source: Tensor | Array) -> None:
        """Record that the host `column` is a copy of `source`, if that is on the device."""
        if isinstance(source, Tensor) and str(source.device) == self.device:
            self._sources.append((column, source))

    def get_tensor(self, column: Array) -> Tensor:
        """Return the values of the host `column` on the device."""
        for host_column, tensor in self._sources:
            if host_column is column:
                return tensor
        return upload(column, self.device)


class DeviceBoxIoU:
    """The `DevicePairSource` of `BoxIoU`.

    Each image is divided into vertical strips. A ground-truth box is indexed under every strip that
    could contain the center of a matching detection.
    """

    def __init__(
        self, iou_function: BoxIoU, ground_truth: GroundTruth, min_iou: float, device: str
    ) -> None:
        self._iou_function, self._min_iou = iou_function, min_iou
        gt_boxes = get_matched_boxes(ground_truth)
        self._gt_boxes = upload(gt_boxes, device)
        self._is_crowd = upload(ground_truth.is_ignored, device)
        left, width = gt_boxes[:, 0], np.abs(gt_boxes[:, 2] + iou_function.size_offset)
        with np.errstate(all='ignore'):
            self._origin = float(left.min(initial=np.inf))
            self._scale = float(STRIP_COUNT / ((left + width).max(initial=-np.inf) - self._origin))
            # A match is at most 1 / min_iou times as wide, and at least min_iou of it is inside.
            radius = width * max(0.5, 0.5 / min_iou - 0.5)
            radius += RELATIVE_TOLERANCE / min_iou * (np.abs(left) + width)
            center_range = np.stack([left + width / 2 - radius, left + width / 2 + radius])
        first_strips, last_strips = self._get_strips(upload(center_range, device))
        self._index = _StripIndex(ground_truth, first_strips, last_strips)

    def __call__(
        self, detections: Detections, columns: DeviceColumns, detection_indices: IndexArray
    ) -> Iterator[PairIoUs]:
        boxes = columns.get_tensor(get_matched_boxes(detections))
        widths = boxes[:, 2] + self._iou_function.size_offset
        strips = self._get_strips(torch.add(boxes[:, 0], widths, alpha=0.5))
        for rows, gt_rows in self._index.iterate_pairs(
            detections, columns, detection_indices, strips, PAIRS_PER_CHUNK
        ):
            ious = self._iou_function.compute_aligned(
                boxes[rows], self._gt_boxes[gt_rows], self._is_crowd[gt_rows]
            )
            yield _download_pairs(rows, gt_rows, ious, self._min_iou)

    def _get_strips(self, x: Tensor) -> Tensor:
        return ((x - self._origin) * self._scale).nan_to_num().clamp(0, STRIP_COUNT - 1).long()


class DeviceRasterIoU:
    """The `DevicePairSource` of `RasterIoU`, for rectangular detections.

    Ground-truth ellipses are rasterized on the host, and uploaded as runs.
    """

    def __init__(self, ground_truth: GroundTruth, min_iou: float, device: str) -> None:
        self._min_iou = min_iou
        image_bounds = get_image_bounds(ground_truth.catalog)
        shapes = build_shapes(ground_truth, image_bounds)
        # Each shape is a union of disjoint rectangles: its runs, or its bounds.
        rectangles, counts = shapes.bounds, np.ones(len(ground_truth), np.int64)
        if len(shapes.ellipses):
            runs = list(map(rasterize_ellipse, shapes.ellipses, image_bounds[shapes.images]))
            rectangles = np.concatenate(runs)[:, [1, 0, 2, 0]].astype(np.int64)
            counts = np.array(list(map(len, runs)), np.int64)
        self._max_rectangle_count = int(counts.max(initial=1))
        self._image_bounds = upload(image_bounds[shapes.images], device)
        self._rectangles = upload(rectangles, device)
        self._starts, self._counts = upload(np.stack([counts.cumsum() - counts, counts]), device)
        gt_rows = torch.arange(len(ground_truth), device=device)
        self._gt_areas = self._count_shared_pixels(self._image_bounds, gt_rows)
        strips = torch.zeros_like(gt_rows)
        self._index = _StripIndex(ground_truth, strips, strips)

    def __call__(
        self, detections: Detections, columns: DeviceColumns, detection_indices: IndexArray
    ) -> Iterator[PairIoUs]:
        bounds = round_rectangles(columns.get_tensor(detections.boxes))
        max_pair_count = max(PAIRS_PER_CHUNK // self._max_rectangle_count, 1)
        for rows, gt_rows in self._index.iterate_pairs(
            detections, columns, detection_indices, torch.zeros_like(bounds[:, 0]), max_pair_count
        ):
            clipped = intersect_bounds(bounds[rows], self._image_bounds[gt_rows])
            intersections = self._count_shared_pixels(clipped, gt_rows)
            unions = _count_pixels(clipped) + self._gt_areas[gt_rows] - intersections
            ious = intersections.double() / unions.double()
            yield _download_pairs(rows, gt_rows, ious, self._min_iou)

    def _count_shared_pixels(self, bounds: Tensor, gt_rows: Tensor) -> Tensor:
        """Count the pixels of each of the (P,) `gt_rows` inside the (P, 4) xyxy `bounds`."""
        pairs, rectangles = _expand_ranges(self._starts[gt_rows], self._counts[gt_rows])
        pixel_counts = _count_pixels(intersect_bounds(bounds[pairs], self._rectangles[rectangles]))
        return torch.zeros_like(gt_rows).index_add_(0, pairs, pixel_counts)


class _StripIndex:
    """Ground truth sorted by (image, class, strip), so a detection's candidates are one range.

    Args:
        ground_truth: The images and labels of the G boxes.
        first_strips: (G,) first strip under which each box is indexed.
        last_strips: (G,) last such strip.
    """

    def __init__(
        self, ground_truth: GroundTruth, first_strips: Tensor, last_strips: Tensor
    ) -> None:
        self._class_count = ground_truth.catalog.class_count
        groups = ground_truth.image.astype(np.int64) * self._class_count + ground_truth.label
        first_keys = upload(groups * STRIP_COUNT, str(first_strips.device)) + first_strips
        gt_rows, keys = _expand_ranges(first_keys, (last_strips - first_strips + 1).clamp(min=0))
        self._keys, order = keys.sort(stable=True)
        self._gt_rows = gt_rows[order]

    def iterate_pairs(
        self,
        detections: Detections,
        columns: DeviceColumns,
        detection_indices: IndexArray,
        strips: Tensor,
        max_pair_count: int,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (P,) detection and ground-truth indices, about `max_pair_count` at a time.

        Args:
            detections: The images and labels of the D detections.
            columns: Their tensors.
            detection_indices: (N,) rows to query. The pairs keep their order.
            strips: (D,) strip of each detection.
            max_pair_count: The chunk size, which only the last detection's pairs may exceed.
        """
        rows = upload(detection_indices, columns.device).long()
        images = upload(detections.image, columns.device)
        keys = strips.add(columns.get_tensor(detections.label), alpha=STRIP_COUNT)
        keys = keys.add(images, alpha=self._class_count * STRIP_COUNT)[rows]
        starts = torch.searchsorted(self._keys, keys)
        counts = torch.searchsorted(self._keys, keys, right=True) - starts
        pair_count = int(download(counts.sum()))
        splits, split_offsets = [0, len(rows)], [0, pair_count]
        if pair_count > max_pair_count:
            offsets = np.append(0, download(counts).cumsum())
            boundaries = offsets.searchsorted(np.arange(0, pair_count, max_pair_count))
            splits = np.unique([*boundaries, len(rows)]).tolist()
            split_offsets = offsets[splits].tolist()
        for (start, end), size in zip(pairwise(splits), np.diff(split_offsets), strict=True):
            queries, entries = _expand_ranges(starts[start:end], counts[start:end], int(size))
            yield rows[start:end][queries], self._gt_rows[entries]


def upload(array: Array, device: str) -> Tensor:
    """Copy `array` to `device`."""
    return torch.from_numpy(array).to(device)


def download(tensor: Tensor) -> Array:
    """Copy `tensor` to the host, which synchronizes with its device."""
    return tensor.cpu().numpy()


def _download_pairs(rows: Tensor, gt_rows: Tensor, ious: Tensor, min_iou: float) -> PairIoUs:
    """Transfer the pairs that reach `min_iou`, packed into one float64 tensor."""
    ious = ious.double()
    triples = download(torch.stack([rows.double(), gt_rows.double(), ious])[:, ious >= min_iou])
    indices = triples[:2].astype(np.int32, order='C')
    return PairIoUs(indices[0], indices[1], np.ascontiguousarray(triples[2]))


def _expand_ranges(
    starts: Tensor, counts: Tensor, total: int | None = None
) -> tuple[Tensor, Tensor]:
    """Concatenate integer ranges. Return each value's range index, and the values.

    Passing `total`, the sum of `counts`, avoids a synchronization.
    """
    range_indices = torch.repeat_interleave(counts, output_size=total)
    shifts = starts + counts - counts.cumsum(0)
    values = torch.arange(len(range_indices), device=starts.device) + shifts[range_indices]
    return range_indices, values


def _count_pixels(bounds: Tensor) -> Tensor:
    """Return the (N,) pixel counts of (N, 4) inclusive xyxy `bounds`."""
    sizes = (bounds[:, 2:] - bounds[:, :2] + 1).clamp(min=0)
    return sizes[:, 0] * sizes[:, 1]
