"""The `coco` protocol, which equals pycocotools for boxes."""

import numpy as np

from ...ops.box_iou import BoxIoU
from ..greedy_matcher import GreedyMatcher
from ..reducers import COMMON_METRICS, AveragePrecision, AverageRecall
from .base import MetricSpec, ObjectSlice, Protocol, ProtocolOptions
from .registry import register_protocol

IOU_THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10).tolist())
RECALL_POINTS = tuple(np.linspace(0, 1, 101).tolist())
AREA_SLICES = (
    ObjectSlice('all', 0.0, 1e10),
    ObjectSlice('s', 0.0, 32.0**2),
    ObjectSlice('m', 32.0**2, 96.0**2),
    ObjectSlice('l', 96.0**2, 1e10),
)


@register_protocol('coco')
def build_coco_protocol(name: str, options: ProtocolOptions) -> Protocol:
    """Build the protocol with pycocotools' twelve metrics."""
    limits = options.max_dets or (100,)
    if len(limits) == 1:
        limits = (1, min(10, limits[0]), limits[0])
    max_dets = max(limits)
    ap, recall = AveragePrecision(RECALL_POINTS), AverageRecall()
    sizes = [area_slice.name for area_slice in AREA_SLICES[1:]]
    return Protocol(
        name=name,
        options=options,
        iou_function=BoxIoU(ignored_is_crowd=True),
        matcher=GreedyMatcher('last', skip_matched_gt=True),
        iou_thrs=options.iou_thrs or IOU_THRESHOLDS,
        slices=AREA_SLICES,
        metrics=(
            # pycocotools computes this one at 100 detections even if a higher limit is listed.
            MetricSpec('mAP', ap, 100 if 100 in limits else max_dets),
            MetricSpec('mAP_50', ap, max_dets, iou_thr=0.5),
            MetricSpec('mAP_75', ap, max_dets, iou_thr=0.75),
            *(MetricSpec(f'mAP_{size}', ap, max_dets, slice_name=size) for size in sizes),
            *(MetricSpec(f'AR@{limit}', recall, limit) for limit in sorted(set(limits))),
            *(
                MetricSpec(f'AR_{size}@{max_dets}', recall, max_dets, slice_name=size)
                for size in sizes
            ),
            *COMMON_METRICS,
        ),
        summary_metrics=('mAP_50',),
        class_table_metrics=('mAP_50', 'mAP_75'),
        ap_reducer=ap,
        empty_value=-1.0,
        tie_break='image_id',
        reads_annotation_file=True,
        inherits_proposal_nums=True,
    )
