"""The search for (detection, ground truth) pairs whose box IoU can reach a threshold.

A set of one image's ground truth is a bit mask. There is one mask per class, and one per cell of
five quantized axes: the four box edges and the area. A detection's candidates are the AND of six
masks, which tests 64 boxes at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..structures.records import Detections, GroundTruth
from ..utils.arrays import BitArray, BoolArray, FloatArray, IndexArray
from ..utils.jit import count_trailing_zeros, jit_inline, jit_noalloc
from ..utils.sorting import Groups

PAIRS_PER_CHUNK = 30_000  # the pairs and their boxes fit in the CPU cache
RELATIVE_TOLERANCE = 1e-5  # of a coordinate; it exceeds the rounding error of a float32 IoU
_CELL_COUNT = 64
_AXIS_COUNT = 5
_LEFT, _RIGHT, _TOP, _BOTTOM, _AREA = range(_AXIS_COUNT)


class CandidatePairs(NamedTuple):
    detection_indices: IndexArray
    gt_indices: IndexArray


class _IndexedBoxes(NamedTuple):
    groups: Groups
    labels: IndexArray
    boxes: FloatArray
    is_crowd: BoolArray
    min_iou: float
    size_offset: float


class _QueryBoxes(NamedTuple):
    images: IndexArray
    labels: IndexArray
    boxes: FloatArray


class CandidateIndex:
    """Lists a superset of the pairs with a box IoU of at least `min_iou`.

    Args:
        ground_truth: The images and labels of the G boxes.
        gt_boxes: (G, 4) xywh boxes.
        is_crowd: (G,) boxes whose intersection is divided by the detection's area.
        min_iou: A threshold above 0.
        size_offset: The value that the IoU adds to each width and height.
    """

    def __init__(
        self,
        ground_truth: GroundTruth,
        gt_boxes: FloatArray,
        is_crowd: BoolArray,
        min_iou: float,
        size_offset: float,
    ) -> None:
        groups = ground_truth.group_by_image()
        self._max_gt_per_image = int(np.diff(groups.offsets).max(initial=0))
        self._class_count = ground_truth.catalog.class_count
        self._indexed = _IndexedBoxes(
            groups, ground_truth.label, gt_boxes, is_crowd, float(min_iou), float(size_offset)
        )

    def iterate_pairs(
        self, detections: Detections, boxes: FloatArray, detection_indices: IndexArray
    ) -> Iterator[CandidatePairs]:
        """Yield the candidates in chunks. All pairs of one detection are in one chunk.

        Args:
            detections: The images and labels of the D boxes.
            boxes: (D, 4) xywh boxes.
            detection_indices: (N,) rows to query, grouped by image. The pairs keep their order.
        """
        query = _QueryBoxes(detections.image, detections.label, boxes)
        word_count = self._max_gt_per_image // 64 + 1
        class_masks = np.zeros((word_count, self._class_count), np.int64)
        cell_masks = np.empty((word_count, _AXIS_COUNT, _CELL_COUNT), np.int64)
        capacity = PAIRS_PER_CHUNK + self._max_gt_per_image + 1
        while len(detection_indices):
            pairs = CandidatePairs(*np.empty((2, capacity), np.int32))
            detection_count, pair_count = _fill_chunk(
                detection_indices,
                query,
                self._indexed,
                PAIRS_PER_CHUNK,
                class_masks,
                cell_masks,
                pairs,
            )
            yield CandidatePairs(
                pairs.detection_indices[:pair_count], pairs.gt_indices[:pair_count]
            )
            detection_indices = detection_indices[detection_count:]


@jit_inline
def _clip_to_cell(value: float) -> np.uint8:
    value = value if value > 0 else 0.0  # NaN becomes 0 too
    return np.uint8(value if value < _CELL_COUNT - 1 else _CELL_COUNT - 1.0)


@jit_inline
def _get_area_cell(area: float) -> np.uint8:
    """Quantize about 2 * log2(area), from the exponent and the first mantissa bit."""
    return _clip_to_cell((np.float64(area).view(np.int64) >> 51) - 2 * 1023 + 0.0)


@jit_inline
def _fill_cell_masks(
    gt_indices: IndexArray, indexed: _IndexedBoxes, masks: BitArray
) -> tuple[float, float, float, float]:
    """Index one image. Return the grid's x origin, x scale, y origin and y scale."""
    boxes, min_iou, size_offset = indexed.boxes, indexed.min_iou, indexed.size_offset
    min_x = min_y = np.inf
    max_x = max_y = -np.inf
    for i in range(len(gt_indices)):
        row = gt_indices[i]
        x1, y1 = boxes[row, 0], boxes[row, 1]
        x2, y2 = x1 + boxes[row, 2], y1 + boxes[row, 3]
        min_x, min_y = x1 if x1 < min_x else min_x, y1 if y1 < min_y else min_y
        max_x, max_y = x2 if x2 > max_x else max_x, y2 if y2 > max_y else max_y
    scale_x = _CELL_COUNT / (max_x - min_x) if max_x > min_x else 0.0
    scale_y = _CELL_COUNT / (max_y - min_y) if max_y > min_y else 0.0
    word_count = (len(gt_indices) + 63) >> 6
    for word in range(word_count):
        for axis in range(_AXIS_COUNT):
            for cell in range(_CELL_COUNT):
                masks[word, axis, cell] = 0
    # Mark where each box's range of cells begins. The prefix scans below fill the ranges.
    for i in range(len(gt_indices)):
        row, word, bit = gt_indices[i], i >> 6, 1 << (i & 63)
        x, y = boxes[row, 0], boxes[row, 1]
        width, height = boxes[row, 2] + size_offset, boxes[row, 3] + size_offset
        masks[word, _LEFT, _clip_to_cell((x - min_x) * scale_x)] |= bit
        masks[word, _TOP, _clip_to_cell((y - min_y) * scale_y)] |= bit
        masks[word, _RIGHT, _clip_to_cell((x + width - min_x) * scale_x)] |= bit
        masks[word, _BOTTOM, _clip_to_cell((y + height - min_y) * scale_y)] |= bit
        # The ratio of two areas bounds their IoU, unless the larger box is a crowd.
        error_bound = RELATIVE_TOLERANCE * (2 + abs(x / width) + abs(y / height)) / min_iou
        min_ratio = min_iou * (1 - error_bound) if error_bound < 0.1 else 0.0
        min_area = 0.0 if indexed.is_crowd[row] else width * height * min_ratio
        masks[word, _AREA, _get_area_cell(min_area)] ^= bit
        end_cell = _get_area_cell(width * height / min_ratio if min_ratio else np.inf) + 1
        if end_cell < _CELL_COUNT:
            masks[word, _AREA, end_cell] ^= bit
    for word in range(word_count):
        left = top = right = bottom = area = 0
        for cell in range(_CELL_COUNT):
            left = masks[word, _LEFT, cell] = left | masks[word, _LEFT, cell]
            top = masks[word, _TOP, cell] = top | masks[word, _TOP, cell]
            area = masks[word, _AREA, cell] = area ^ masks[word, _AREA, cell]
            mirrored = _CELL_COUNT - 1 - cell
            right = masks[word, _RIGHT, mirrored] = right | masks[word, _RIGHT, mirrored]
            bottom = masks[word, _BOTTOM, mirrored] = bottom | masks[word, _BOTTOM, mirrored]
    return min_x, scale_x, min_y, scale_y


@jit_noalloc
def _fill_chunk(
    detection_indices: IndexArray,
    query: _QueryBoxes,
    indexed: _IndexedBoxes,
    max_pair_count: int,
    class_masks: BitArray,
    masks: BitArray,
    pairs: CandidatePairs,
) -> tuple[int, int]:
    """Write pairs until there are `max_pair_count`. Return the detection and pair counts."""
    boxes, min_iou, size_offset = query.boxes, indexed.min_iou, indexed.size_offset
    gt_offsets = indexed.groups.offsets
    detection_count = pair_count = 0
    while detection_count < len(detection_indices) and pair_count < max_pair_count:
        image, first_pair = query.images[detection_indices[detection_count]], pair_count
        gt_indices = indexed.groups.indices[gt_offsets[image] : gt_offsets[image + 1]]
        min_x, scale_x, min_y, scale_y = _fill_cell_masks(gt_indices, indexed, masks)
        for i in range(len(gt_indices)):
            class_masks[i >> 6, indexed.labels[gt_indices[i]]] |= 1 << (i & 63)
        while detection_count < len(detection_indices) and pair_count < max_pair_count:
            row = np.uint32(detection_indices[np.uint32(detection_count)])
            if query.images[row] != image:
                break
            detection_count += 1
            x, y = boxes[row, 0], boxes[row, 1]
            width, height = boxes[row, 2] + size_offset, boxes[row, 3] + size_offset
            # The union is at least the detection's area, which bounds the intersection's size.
            min_width = min_iou * width - RELATIVE_TOLERANCE * (abs(x) + width)
            min_height = min_iou * height - RELATIVE_TOLERANCE * (abs(y) + height)
            left = _clip_to_cell((x + width - min_width - min_x) * scale_x)
            right = _clip_to_cell((x + min_width - min_x) * scale_x)
            top = _clip_to_cell((y + height - min_height - min_y) * scale_y)
            bottom = _clip_to_cell((y + min_height - min_y) * scale_y)
            area, label = _get_area_cell(width * height), np.uint32(query.labels[row])
            for word in range((len(gt_indices) + 63) >> 6):
                candidates = class_masks[word, label] & masks[word, _AREA, area]
                candidates &= masks[word, _LEFT, left] & masks[word, _RIGHT, right]
                candidates &= masks[word, _TOP, top] & masks[word, _BOTTOM, bottom]
                while True:  # writing the first pair unconditionally avoids a mispredicted branch
                    slot = np.uint32(pair_count)
                    pairs.detection_indices[slot] = row
                    pairs.gt_indices[slot] = 64 * word + count_trailing_zeros(candidates)
                    pair_count += candidates != 0
                    candidates &= candidates - 1
                    if not candidates:
                        break
        for pair in range(first_pair, pair_count):
            pairs.gt_indices[pair] = gt_indices[np.uint32(pairs.gt_indices[pair])]
        for i in range(len(gt_indices)):
            class_masks[i >> 6, indexed.labels[gt_indices[i]]] = 0
    return detection_count, pair_count
