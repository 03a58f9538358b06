"""The face detection protocols: `fddb`, `wider` and `max_iou`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...ops.box_iou import BoxIoU
from ...ops.raster_iou import RasterIoU
from ...structures.records import WIDER_SUBSETS, Detections, GroundTruth
from ...utils.arrays import Array, BoolArray
from ...utils.errors import InputError
from ..accumulator import Accumulator, ImageWeights
from ..curves import Curve
from ..greedy_matcher import GreedyMatcher
from ..optimal_matcher import OptimalMatcher
from ..reducers import COMMON_METRICS, CurveAveragePrecision, CurveReducer, Reducer
from .base import (
    CONTINUOUS_CURVE,
    MAIN_CURVE,
    CurveSpec,
    IgnoreRule,
    MetricSpec,
    ObjectSlice,
    Protocol,
    ProtocolOptions,
    Transform,
)
from .registry import register_protocol

FDDB_FP_COUNTS = (50, 100, 500, 1000, 2000)


@dataclass(frozen=True)
class TruePositiveRate(CurveReducer):
    """The recall at the lowest score threshold that gives at most `fp_count` false positives."""

    fp_count: int
    requires_ground_truth = True

    def read_curve(self, curve: Curve, protocol: Protocol) -> float:
        return curve.get_recall_at_fp(self.fp_count)


@dataclass(frozen=True)
class DuplicateCount(Reducer):
    """The number of true positives beyond the first of each object."""

    def compute(
        self, spec: MetricSpec, accumulator: Accumulator, weights: ImageWeights | None = None
    ) -> Array:
        result = accumulator.match_result
        tp_count = accumulator.count_rows(result.detections, result.is_true_positive, weights)
        return tp_count - accumulator.count_rows(result.ground_truth, result.gt_matched, weights)


@dataclass(frozen=True)
class _WiderSubsetCheck(Transform):
    def transform_ground_truth(self, ground_truth: GroundTruth) -> GroundTruth:
        if not all(name in ground_truth.attributes for name in WIDER_SUBSETS):
            raise InputError(
                'the wider protocol needs the easy, medium and hard subsets, which only the '
                'official .mat files define. Pass their directory as the ground truth (the '
                "metric's ann_file), or use voc12, which has the same matching rule."
            )
        return ground_truth


@dataclass(frozen=True)
class _WiderIgnoreRule(IgnoreRule):
    """The WIDER FACE tools skip an image that has no faces."""

    def get_valid_detections(
        self, ground_truth: GroundTruth, detections: Detections, slices: Sequence[ObjectSlice]
    ) -> BoolArray:
        has_faces = np.bincount(ground_truth.image, minlength=ground_truth.catalog.image_count) > 0
        return np.broadcast_to(has_faces[detections.image], (len(slices), len(detections)))


@register_protocol('fddb')
def build_fddb_protocol(name: str, options: ProtocolOptions) -> Protocol:
    """Build the protocol of the official FDDB evaluator."""
    metrics = [
        MetricSpec(f'{prefix}tpr@{count}fp', TruePositiveRate(count), curve_name=curve_name)
        for prefix, curve_name in (('', MAIN_CURVE), ('cont_', CONTINUOUS_CURVE))
        for count in FDDB_FP_COUNTS
    ]
    return _build_face_protocol(
        name,
        options,
        CurveAveragePrecision(),
        metrics,
        iou_function=RasterIoU(),
        matcher=OptimalMatcher(),
        other_curves=(CurveSpec(CONTINUOUS_CURVE, sums_iou=True),),
        summary_metrics=('tpr@1000fp',),
    )


@register_protocol('wider')
def build_wider_protocol(name: str, options: ProtocolOptions) -> Protocol:
    """Build the protocol of the WIDER FACE validation tools. The main curve is the hard one."""
    ap = CurveAveragePrecision(score_step_count=1000)
    return _build_face_protocol(
        name,
        options,
        ap,
        [MetricSpec(f'mAP_{subset}', ap, curve_name=subset) for subset in reversed(WIDER_SUBSETS)],
        preprocess=(_WiderSubsetCheck(),),
        iou_function=BoxIoU(size_offset=1.0),
        matcher=GreedyMatcher('first'),
        ignore_rule=_WiderIgnoreRule(),
        slices=tuple(ObjectSlice(subset, gt_attribute=subset) for subset in WIDER_SUBSETS),
        other_curves=tuple(CurveSpec(subset, subset) for subset in WIDER_SUBSETS),
        summary_metrics=('mAP_easy', 'mAP_medium'),
    )


@register_protocol('max_iou')
def build_max_iou_protocol(name: str, options: ProtocolOptions) -> Protocol:
    """Build the protocol of the common scripts that have no one-to-one rule."""
    return _build_face_protocol(
        name,
        options,
        CurveAveragePrecision(),
        [MetricSpec('duplicates', DuplicateCount(), higher_is_better=False, has_interval=False)],
        iou_function=BoxIoU(),
        matcher=GreedyMatcher('first_valid', one_to_one=False, strict_threshold=True),
    )


def _build_face_protocol(
    name: str,
    options: ProtocolOptions,
    ap: CurveAveragePrecision,
    metrics: Sequence[MetricSpec],
    **fields: Any,
) -> Protocol:
    if options.iou_thrs or options.max_dets:
        raise InputError(
            f'the {name} protocol has no detection limit and one IoU threshold, which `iou_thr` '
            'sets. Remove `max_dets` and `iou_thrs`.'
        )
    return Protocol(
        name=name,
        options=options,
        iou_thrs=(options.iou_thr,),
        metrics=(MetricSpec('mAP', ap), *metrics, *COMMON_METRICS),
        ap_reducer=ap,
        **fields,
    )
