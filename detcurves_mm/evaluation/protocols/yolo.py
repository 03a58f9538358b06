"""The `darknet` protocol (`darknet detector map`) and the `yolov5` protocol (val.py)."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from ...ops.box_iou import BoxIoU
from ...structures.geometry import AdjustedBoxes, xywh_to_xyxy, xyxy_to_xywh
from ...structures.records import GroundTruth
from ...utils.arrays import Array, BoolArray, FloatArray
from ...utils.errors import Finding
from ...utils.sorting import group_by
from ..accumulator import Accumulator, ImageWeights
from ..curves import IGNORED
from ..greedy_matcher import GreedyMatcher
from ..match_result import MatchResult
from ..reducers import COMMON_METRICS, AveragePrecision, ClassMeanReducer, Reducer
from .base import UNLIMITED_DETS, MetricSpec, Protocol, ProtocolOptions, Transform
from .coco import IOU_THRESHOLDS, RECALL_POINTS
from .registry import register_protocol

DARKNET_SCORE_THRESHOLD = 0.25
YOLOV5_INPUT_SIZE = 640
_SCORE_THRESHOLDS = np.linspace(0, 1, 1000)  # where val.py evaluates F1
_SMOOTHING_RADIUS = 50  # in elements of _SCORE_THRESHOLDS


@dataclass(frozen=True)
class DarknetCount(Reducer):
    """A count for the detections above `DARKNET_SCORE_THRESHOLD`.

    It matches in score order, whereas darknet matches in the output order of its NMS.
    """

    outcome: Literal['tp', 'fp', 'fn']

    def compute(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> Array:
        result = accumulator.match_result
        is_counted = result.is_false_positive if self.outcome == 'fp' else result.is_true_positive
        is_counted = is_counted & (result.detections.score > DARKNET_SCORE_THRESHOLD)
        count = accumulator.count_rows(result.detections, is_counted, weights)
        if self.outcome == 'fn':
            return accumulator.get_gt_counts(0, weights).sum(axis=1) - count
        return count


@dataclass(frozen=True)
class Yolov5OperatingPoint(ClassMeanReducer):
    """val.py's P or R, at the score threshold that maximizes the smoothed mean F1."""

    quantity: Literal['precision', 'recall']
    uses_curves = True

    def compute_per_class(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> FloatArray:
        def compute_points() -> list[dict[str, FloatArray]]:
            image_weights = [None] if weights is None else weights.values.T
            return [
                _find_operating_point(accumulator.match_result, gt_counts, column)
                for gt_counts, column in zip(
                    accumulator.get_gt_counts(0, weights), image_weights, strict=True
                )
            ]

        points = accumulator.memoize(Yolov5OperatingPoint, compute_points, weights)
        return np.stack([point[self.quantity] for point in points])


@dataclass(frozen=True)
class Yolov5Labels(Transform):
    """val.py's label handling: it stretches and clips the boxes, and drops exact duplicates.

    val.py scales labels to the network input, and back by the height ratio alone. That stretches
    them horizontally, as it does the detections.

    Attributes:
        input_size: val.py's `imgsz`; 0 if the detections were not stretched; None if unknown.
    """

    input_size: int | None

    def transform_ground_truth(self, ground_truth: GroundTruth) -> GroundTruth:
        image_sizes, image = ground_truth.catalog.optional_image_sizes, ground_truth.image
        scales = np.ones((len(image_sizes), 2))
        for index, size in enumerate(image_sizes):
            if size and self.input_size != 0:
                width, height = get_yolov5_size(*size, self.input_size or YOLOV5_INPUT_SIZE)
                scales[index, 0] = (width / size[0]) / (height / size[1])
        upper = np.array([size or (np.inf, np.inf) for size in image_sizes]).reshape(-1, 2)[image]
        lower = np.where(np.isinf(upper[:, :1]), -np.inf, 0)
        boxes = xywh_to_xyxy(ground_truth.boxes) * np.tile(scales[image], 2)
        is_duplicate = _find_duplicate_rows(
            [image, ground_truth.label, ground_truth.is_ignored, *ground_truth.boxes.T]
        )
        ground_truth = replace(
            ground_truth,
            geometry=AdjustedBoxes(xyxy_to_xywh(boxes.clip(lower, np.tile(upper, 2)))),
            is_ignored=ground_truth.is_ignored | is_duplicate,
        )
        if self.input_size is not None or not any(image_sizes):
            return ground_truth
        message = (
            f"The third decimal of val.py's metrics depends on its --imgsz, and the default of "
            f'{YOLOV5_INPUT_SIZE} was assumed. Set `input_size` to that value, or to 0 if the '
            'detections are not from a YOLOv5 model.'
        )
        return ground_truth.add_findings(Finding('input_size', message))


@register_protocol('darknet')
def build_darknet_protocol(name: str, options: ProtocolOptions) -> Protocol:
    """Build the protocol in which a class without ground truth has an AP of 0."""
    ap, threshold = AveragePrecision(absent_class_ap=0.0), DARKNET_SCORE_THRESHOLD
    return Protocol(
        name=name,
        options=options,
        iou_function=BoxIoU(),
        matcher=GreedyMatcher('first', strict_threshold=True, match_ignored_gt=False),
        iou_thrs=options.iou_thrs or (options.iou_thr,),
        metrics=(
            MetricSpec('mAP', ap, max(options.max_dets, default=UNLIMITED_DETS)),
            *(
                MetricSpec(
                    f'{reducer.outcome}@{threshold}',
                    reducer,
                    higher_is_better=reducer.outcome == 'tp',
                    has_interval=False,
                )
                for reducer in (DarknetCount('tp'), DarknetCount('fp'), DarknetCount('fn'))
            ),
            *COMMON_METRICS,
        ),
        ap_reducer=ap,
    )


@register_protocol('yolov5')
def build_yolov5_protocol(name: str, options: ProtocolOptions) -> Protocol:
    """Build the protocol of val.py in YOLOv5 7.0."""
    max_dets = max(options.max_dets, default=UNLIMITED_DETS)
    ap = AveragePrecision(RECALL_POINTS, uses_trapezoid=True)
    return Protocol(
        name=name,
        options=options,
        preprocess=(Yolov5Labels(options.input_size),),
        iou_function=BoxIoU(dtype='float32'),
        matcher=GreedyMatcher('last', match_ignored_gt=False, threshold_dtype='float32'),
        iou_thrs=options.iou_thrs or IOU_THRESHOLDS,
        metrics=(
            MetricSpec('mAP', ap, max_dets),
            MetricSpec('mAP_50', ap, max_dets, iou_thr=0.5),
            MetricSpec('mAP_75', ap, max_dets, iou_thr=0.75),
            MetricSpec('precision', Yolov5OperatingPoint('precision'), has_interval=False),
            MetricSpec('recall', Yolov5OperatingPoint('recall'), has_interval=False),
            *COMMON_METRICS,
        ),
        summary_metrics=('mAP_50',),
        class_table_metrics=('mAP_50', 'mAP_75'),
        ap_reducer=ap,
    )


def get_yolov5_size(width: int, height: int, input_size: int) -> tuple[int, int]:
    """Return the truncated (width, height) to which YOLOv5 resizes an image before padding it.

    >>> get_yolov5_size(640, 427, 416)
    (416, 277)
    """
    ratio = input_size / max(width, height)
    return max(int(width * ratio), 1), max(int(height * ratio), 1)


def _find_duplicate_rows(columns: list[Array]) -> BoolArray:
    """Return the (N,) mask of rows that equal an earlier row in all the (N,) `columns`."""
    # Sorting whole rows is slow, so only rows with a colliding hash are compared.
    hashes = np.sum([column / np.pi**index for index, column in enumerate(columns)], axis=0)
    sorted_hashes = np.sort(hashes)
    is_duplicate = np.isin(hashes, sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]])
    rows = np.flatnonzero(is_duplicate)
    table = np.column_stack([column[rows] for column in columns])
    is_duplicate[rows[np.unique(table, axis=0, return_index=True)[1]]] = False
    return is_duplicate


def _find_operating_point(
    result: MatchResult, gt_counts: Array, image_weights: Array | None
) -> dict[str, FloatArray]:
    """Return (classes,) `precision` and `recall`, which are NaN without ground truth."""
    detections, order = result.detections, result.score_order
    order = order[result.status[order] != IGNORED]
    if image_weights is not None:
        order = order.repeat(image_weights[detections.image[order]])
    rows, offsets = group_by(detections.label, len(gt_counts), order)
    precision, recall = np.zeros((2, len(gt_counts), len(_SCORE_THRESHOLDS)))
    is_true_positive = result.is_true_positive
    for label, (start, end) in enumerate(pairwise(offsets)):
        if gt_counts[label] and end > start:
            tp = np.cumsum(is_true_positive[rows[start:end]])
            queries, negated_scores = -_SCORE_THRESHOLDS, -detections.score[rows[start:end]]
            precision[label] = np.interp(
                queries, negated_scores, tp / np.arange(1, len(tp) + 1), left=1
            )
            recall[label] = np.interp(queries, negated_scores, tp / gt_counts[label], left=0)
    f1 = (2 * precision * recall / (precision + recall + 1e-16)).sum(axis=0)
    window = np.ones(2 * _SMOOTHING_RADIUS + 1)
    best = np.convolve(np.pad(f1, _SMOOTHING_RADIUS, 'edge'), window, 'valid').argmax()
    return {
        'precision': np.where(gt_counts > 0, precision[:, best], np.nan),
        'recall': np.where(gt_counts > 0, recall[:, best], np.nan),
    }
