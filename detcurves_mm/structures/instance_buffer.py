"""The conversion of per-image tensors to host columns, and of those columns to records.

`Columns` are a model's or a dataset's values for one or more images: tensors on any device, or
arrays. `boxes` is (N, 4) xyxy there, and (N, 4) xywh in an `InstanceBatch`.
"""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from ..utils.arrays import Array, expand_group_indices, expand_ranges
from ..utils.errors import Finding, InputError, format_values
from .geometry import Ellipses, compute_ellipse_boxes, xyxy_to_xywh
from .records import Catalog, Detections, GroundTruth

Columns = dict[str, Any]
EMPTY_BOX = (-10.0, -10.0, 0.0, 0.0)  # xywh; it overlaps nothing


def make_columns(boxes: Any, **other_columns: Any) -> Columns:
    """Validate the shapes of one image's columns, without synchronizing with their device.

    Args:
        boxes: (N, 4) xyxy boxes: a tensor, an array, a list or one of mmdet's box types.
        other_columns: (N,) values by column name.

    Returns:
        The columns as tensors or arrays. They are not copied.
    """
    columns = {'boxes': boxes, **other_columns}
    tensor_type = getattr(sys.modules.get('torch'), 'Tensor', np.ndarray)
    row_count = None
    for name, column in columns.items():
        if not isinstance(column, tensor_type):
            column = getattr(column, 'tensor', column)
            column = column if isinstance(column, tensor_type) else np.asarray(column)
            columns[name] = column
        shape = column.shape
        if row_count is None:
            row_count = shape[0] if shape else 1
        expected_shape = (row_count, 4) if name == 'boxes' else (row_count,)
        if shape != expected_shape:
            is_empty = row_count == 0 and 0 in shape
            is_scalar = not shape and expected_shape == (1,)
            if not (is_empty or is_scalar):
                raise InputError(f'{name} must have the shape {expected_shape}, got {tuple(shape)}')
            columns[name] = column.reshape(expected_shape)
    return columns


def make_gt_columns(boxes: Any, labels: Any, is_ignored: Any = None, area: Any = None) -> Columns:
    """Call `make_columns` for ground truth. By default, `area` is NaN: the area of the box."""
    return make_columns(
        boxes,
        labels=labels,
        is_ignored=np.zeros(len(labels), np.bool_) if is_ignored is None else is_ignored,
        area=np.full(len(labels), np.nan) if area is None else area,
    )


def count_rows(columns: Columns) -> int:
    """Return the number of instances in `columns`."""
    return columns['labels'].shape[0]  # faster than len() for a tensor


def concatenate_columns(images: Sequence[Columns]) -> Columns:
    """Copy the columns of `images` end to end. Tensors stay on their common device."""
    # Empty columns often have a default dtype or device, which must not affect the others.
    images = [columns for columns in images if count_rows(columns)] or images[:1]
    names = dict.fromkeys(chain.from_iterable(images))
    return {
        name: _concatenate([columns[name] for columns in images if name in columns])
        for name in names
    }


def copy_to_host(column: Any) -> Array:
    """Return a tensor or an array as an array."""
    if isinstance(column, np.ndarray):
        return column
    column = column.detach().cpu()
    # The area of a 300 x 300 box overflows float16, and numpy has no bfloat16.
    if column.is_floating_point() and column.element_size() < 4:
        column = column.float()
    return column.numpy()


@dataclass(frozen=True)
class InstanceBatch:
    """Host columns whose rows are stored image by image.

    Attributes:
        counts: (images,) number of rows of each image.
        columns: Arrays of `sum(counts)` rows by name. A batch without images may have none.
    """

    counts: Array
    columns: dict[str, Array]

    @classmethod
    def from_columns(
        cls, counts: Sequence[int], columns: Columns, boxes_xywh: Any = None
    ) -> 'InstanceBatch':
        """Transfer columns to the host, in the dtypes and the box format of records.

        Args:
            counts: The number of rows of each image.
            columns: The result of `concatenate_columns`.
            boxes_xywh: (N, 4) result of `xyxy_to_xywh`, if it was already computed on a device.
        """
        if not columns:
            return cls(np.array(counts, np.int64), {})
        arrays = {name: copy_to_host(value) for name, value in columns.items() if name != 'boxes'}
        if boxes_xywh is None:
            boxes_xywh = xyxy_to_xywh(copy_to_host(columns['boxes']))
        arrays['boxes'] = copy_to_host(boxes_xywh)
        if 'scores' in arrays:
            arrays['scores'] = arrays['scores'].astype(np.float64)
        labels = arrays['labels']
        if labels.dtype.kind in 'iu' and np.array_equal(int32 := labels.astype(np.int32), labels):
            arrays['labels'] = int32
        return cls(np.array(counts, np.int64), arrays)

    @classmethod
    def from_images(cls, images: Sequence[Columns]) -> 'InstanceBatch':
        """Concatenate the columns of single images, and transfer them to the host."""
        return cls.from_columns(list(map(count_rows, images)), concatenate_columns(images))

    @classmethod
    def concatenate(cls, batches: Sequence['InstanceBatch']) -> 'InstanceBatch':
        """Return the images of `batches` in order."""
        if len(batches) == 1:
            return batches[0]
        buffer = InstanceBuffer(sum(int(batch.counts.sum()) for batch in batches))
        for batch in batches:
            buffer.append(batch)
        return buffer.get_batch()

    def __getitem__(self, name: str) -> Array:
        if self.columns:
            return self.columns[name]
        return np.empty((0, 4) if name == 'boxes' else 0)

    def select_images(self, indices: Array) -> 'InstanceBatch':
        """Return the images at the (K,) `indices`, in that order."""
        if np.array_equal(indices, np.arange(len(self.counts))):
            return self
        starts, counts = np.cumsum(self.counts) - self.counts, self.counts[indices]
        rows = expand_ranges(starts[indices], counts)
        columns = {name: column.take(rows, axis=0) for name, column in self.columns.items()}
        return InstanceBatch(counts, columns)

    def get_labels(self) -> Array:
        """Return the (N,) labels as integers, or raise `InputError` if they are not."""
        labels = self['labels']
        if labels.dtype.kind not in 'iub' and not (
            labels.dtype.kind == 'f'
            and ((abs(labels) < 2.0**62) & (labels == labels.round())).all()
        ):
            raise InputError(f'labels must be integers, got {format_values(labels[:3].tolist())}')
        return labels if labels.dtype == np.int32 else labels.astype(np.int64, copy=False)

    def to_ground_truth(self, catalog: Catalog, labels: Array) -> GroundTruth:
        """Build ground truth for the images of `catalog`, with (N,) class indices `labels`."""
        image, boxes = expand_group_indices(self.counts), self['boxes']
        if not np.isfinite(boxes).all() or np.isinf(self['area']).any():
            is_invalid = ~np.isfinite(boxes).all(axis=1) | np.isinf(self['area'])
            image_id = catalog.image_ids[image[is_invalid][0]]
            raise InputError(
                f'the ground truth of image {image_id!r} contains NaN or infinite values'
            )
        is_unknown = (labels < 0) | (labels >= catalog.class_count)
        if is_unknown.any():
            raise InputError(
                f'the ground truth has the labels {_format_labels(labels[is_unknown])}, '
                f'but only {catalog.class_count} classes are named'
            )
        ellipses = Ellipses(self['ellipses']) if 'ellipses' in self.columns else None
        if ellipses is not None:
            boxes = compute_ellipse_boxes(ellipses.values)
        return GroundTruth(
            catalog=catalog,
            image=image,
            label=labels,
            boxes=boxes,
            geometry=ellipses,
            area=np.where(np.isnan(self['area']), boxes[:, 2] * boxes[:, 3], self['area']),
            is_ignored=self['is_ignored'] != 0,
        )

    def to_detections(self, catalog: Catalog, labels: Array) -> Detections:
        """Build detections for the images of `catalog`, with (N,) class indices `labels`.

        Non-finite values and unknown labels give findings, so a diverged model does not end a run.
        """
        image, boxes, scores = expand_group_indices(self.counts), self['boxes'], self['scores']
        with suppress(InputError):
            return Detections(catalog=catalog, image=image, label=labels, boxes=boxes, score=scores)
        findings = []
        has_score = np.isfinite(scores)
        is_finite = has_score & np.isfinite(boxes).all(axis=1)
        if not is_finite.all():
            boxes = np.where(is_finite[:, None], boxes, EMPTY_BOX)
            scores = np.where(has_score, scores, scores[has_score].min(initial=0.0))
            message = (
                f'{np.count_nonzero(~is_finite):,} detections have a NaN or infinite box or score, '
                'and count as false positives. The model may have diverged.'
            )
            findings.append(Finding('non_finite', message))
        is_known = (labels >= 0) & (labels < catalog.class_count)
        if not is_known.all():
            message = (
                f'{np.count_nonzero(~is_known):,} detections were excluded: their labels '
                f'({_format_labels(labels[~is_known])}) are not among the '
                f"{catalog.class_count} named classes. Check the model's num_classes."
            )
            findings.append(Finding('unknown_classes', message))
        return Detections(
            catalog=catalog,
            image=image[is_known],
            label=labels[is_known],
            boxes=boxes[is_known],
            score=scores[is_known],
            findings=tuple(findings),
        )


class InstanceBuffer:
    """An append-only store of batches. Batches that it returned earlier remain valid.

    Args:
        capacity: The number of rows to allocate at first. Unwritten rows use no physical memory.
    """

    def __init__(self, capacity: int = 0) -> None:
        self.row_count = 0
        self._initial_capacity = capacity
        self._counts = [np.empty(0, np.int64)]
        self._columns: dict[str, Array] = {}

    def append(self, batch: InstanceBatch) -> None:
        """Copy the images of `batch` to the end of the buffer."""
        start, end = self.row_count, self.row_count + int(batch.counts.sum())
        self._counts.append(batch.counts)
        if start and end == start:
            return
        for name, rows in batch.columns.items():
            column = self._columns[name] if start else rows[:0]
            dtype = np.result_type(column, rows)
            if len(column) < end or dtype != column.dtype:
                fits = end <= self._initial_capacity
                capacity = self._initial_capacity if fits else end + end // 2
                column, previous = np.empty((capacity, *rows.shape[1:]), dtype), column
                column[:start] = previous[:start]
            column[start:end] = rows
            self._columns[name] = column
        self.row_count = end

    def get_batch(self) -> InstanceBatch:
        """Return all images, as views of the buffer."""
        columns = {name: column[: self.row_count] for name, column in self._columns.items()}
        return InstanceBatch(np.concatenate(self._counts), columns)


def _concatenate(columns: list[Any]) -> Any:
    dtypes = {column.dtype for column in columns}
    if (
        any(isinstance(dtype, np.dtype) for dtype in dtypes)
        or len({column.device for column in columns}) > 1
        or len({dtype.is_floating_point for dtype in dtypes}) > 1  # torch would round the integers
    ):
        return np.concatenate([copy_to_host(column) for column in columns])
    output = sys.modules['torch'].cat(columns)
    return output.detach() if output.requires_grad else output


def _format_labels(labels: Array) -> str:
    return format_values(np.unique(labels).tolist())
