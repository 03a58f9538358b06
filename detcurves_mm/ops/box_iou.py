"""Box IoU. Compiled kernels, numpy and torch share one formula."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..structures.geometry import AdjustedBoxes
from ..structures.records import Detections, GroundTruth, Records
from ..utils.arrays import BoolArray, FloatArray, IndexArray, get_array_module
from ..utils.jit import cast_like, jit_inline, jit_noalloc
from .candidate_pairs import CandidateIndex
from .iou_function import DevicePairSource, IoUFunction, PairIoUs, PairSource


class _Arithmetic(NamedTuple):
    """The rounding of the reference implementation."""

    size_offset: Any  # a scalar of the dtype to compute in
    derives_sizes: bool  # if True, width and height are differences of the rounded xyxy values


@dataclass(frozen=True)
class BoxIoU(IoUFunction):
    """The IoU of axis-aligned boxes.

    Attributes:
        size_offset: Added to each width and height: 1 if both boundary pixels belong to a box.
        dtype: The reference's dtype, so that pairs at a threshold round in the same direction.
        ignored_is_crowd: If True, the intersection with ignored ground truth is divided by the
            detection's area instead of the union.
    """

    size_offset: float = 0.0
    dtype: str = 'float64'
    ignored_is_crowd: bool = False

    def compute_aligned(self, boxes: Any, gt_boxes: Any, is_crowd: Any = None) -> Any:
        """Compute the IoU of corresponding rows of two arrays, or of two tensors.

        Args:
            boxes: (N, 4) xywh detections.
            gt_boxes: (N, 4) xywh ground truth.
            is_crowd: (N,) crowd flags, required if `ignored_is_crowd`.

        Returns:
            (N,) IoUs of the type `dtype`.

        >>> boxes = np.array([[0.0, 0, 4, 4], [0, 0, 4, 2]])
        >>> BoxIoU().compute_aligned(boxes[:1], boxes[1:]).tolist()
        [0.5]
        """
        module = get_array_module(boxes)
        with np.errstate(all='ignore'):
            intersection, union, area = _compute_areas(
                tuple(boxes.T), tuple(gt_boxes.T), self._arithmetic, module
            )
            if self.ignored_is_crowd:
                union = module.where(is_crowd, area, union)
            return module.where(intersection > 0, intersection / union, 0)

    def filter_pairs(
        self,
        detection_indices: IndexArray,
        gt_indices: IndexArray,
        boxes: FloatArray,
        gt_boxes: FloatArray,
        is_crowd: BoolArray,
        min_iou: float,
    ) -> PairIoUs:
        """Keep the candidate pairs with an IoU of at least `min_iou`.

        Args:
            detection_indices: (P,) indices into `boxes`. The array is overwritten.
            gt_indices: (P,) indices into `gt_boxes`. The array is overwritten.
            boxes: (D, 4) xywh detections.
            gt_boxes: (G, 4) xywh ground truth.
            is_crowd: (G,) crowd flags.
            min_iou: A threshold above 0.

        Returns:
            The remaining pairs, in order.
        """
        pairs = PairIoUs(detection_indices, gt_indices, np.empty(len(gt_indices)))
        count = _compact_pairs(pairs, boxes, gt_boxes, is_crowd, float(min_iou), self._arithmetic)
        return PairIoUs(detection_indices[:count], gt_indices[:count], pairs.ious[:count])

    def bind_host(
        self, ground_truth: GroundTruth, detections: Detections, min_iou: float
    ) -> PairSource:
        boxes, gt_boxes = get_matched_boxes(detections), get_matched_boxes(ground_truth)
        is_crowd = ground_truth.is_ignored & self.ignored_is_crowd
        index = CandidateIndex(ground_truth, gt_boxes, is_crowd, min_iou, self.size_offset)

        def iterate_pairs(detection_indices: IndexArray) -> Iterator[PairIoUs]:
            for candidates in index.iterate_pairs(detections, boxes, detection_indices):
                yield self.filter_pairs(*candidates, boxes, gt_boxes, is_crowd, min_iou)

        return iterate_pairs

    def bind_device(
        self, ground_truth: GroundTruth, min_iou: float, device: str
    ) -> DevicePairSource:
        from .torch_backend import DeviceBoxIoU  # evaluating files must not import torch

        return DeviceBoxIoU(self, ground_truth, min_iou, device)

    @property
    def _arithmetic(self) -> _Arithmetic:
        return _Arithmetic(np.dtype(self.dtype).type(self.size_offset), self.dtype == 'float32')


def get_matched_boxes(records: Records) -> FloatArray:
    """Return the (N, 4) xywh boxes that `BoxIoU` compares: the adjusted ones, if there are any."""
    return records.geometry.values if isinstance(records.geometry, AdjustedBoxes) else records.boxes


@jit_noalloc
def _compact_pairs(
    pairs: PairIoUs,
    boxes: FloatArray,
    gt_boxes: FloatArray,
    is_crowd: BoolArray,
    min_iou: float,
    arithmetic: _Arithmetic,
) -> int:
    """Move the pairs that reach `min_iou` to the front of `pairs`, and return their count."""
    detection_indices, gt_indices, ious = pairs
    count = 0
    for pair in range(len(ious)):
        row, gt_row = np.uint32(detection_indices[pair]), np.uint32(gt_indices[pair])
        intersection, union, area = _compute_areas(
            (boxes[row, 0], boxes[row, 1], boxes[row, 2], boxes[row, 3]),
            (gt_boxes[gt_row, 0], gt_boxes[gt_row, 1], gt_boxes[gt_row, 2], gt_boxes[gt_row, 3]),
            arithmetic,
            np,
        )
        iou = intersection / (area if is_crowd[gt_row] else union)
        detection_indices[count], gt_indices[count], ious[count] = row, gt_row, iou
        count += iou >= min_iou  # branchless: the outcome is unpredictable
    return count


@jit_inline
def _compute_areas(box: Any, gt_box: Any, arithmetic: _Arithmetic, module: Any) -> Any:
    """Return the areas of the intersection, the union and `box`, for two xywh tuples."""
    x1, y1, x2, y2, area = _compute_extent(box, arithmetic)
    gt_x1, gt_y1, gt_x2, gt_y2, gt_area = _compute_extent(gt_box, arithmetic)
    width = module.minimum(x2, gt_x2) - module.maximum(x1, gt_x1) + arithmetic.size_offset
    height = module.minimum(y2, gt_y2) - module.maximum(y1, gt_y1) + arithmetic.size_offset
    # A mask, because the same expression must work on tensors and on scalars.
    intersection = width * height * ((width > 0) & (height > 0))
    return intersection, area + gt_area - intersection, area


@jit_inline
def _compute_extent(box: Any, arithmetic: _Arithmetic) -> Any:
    """Return the xyxy coordinates and the area of an xywh tuple."""
    offset = arithmetic.size_offset
    x1, y1 = cast_like(box[0], offset), cast_like(box[1], offset)
    x2, y2 = cast_like(box[0] + box[2], offset), cast_like(box[1] + box[3], offset)
    width = x2 - x1 if arithmetic.derives_sizes else cast_like(box[2], offset)
    height = y2 - y1 if arithmetic.derives_sizes else cast_like(box[3], offset)
    return x1, y1, x2, y2, (width + offset) * (height + offset)
