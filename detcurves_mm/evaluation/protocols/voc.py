"""The `voc07` and `voc12` protocols, which equal mmdet's VOCMetric."""

from ...ops.box_iou import BoxIoU
from ..greedy_matcher import GreedyMatcher
from ..reducers import COMMON_METRICS, AveragePrecision
from .base import UNLIMITED_DETS, MetricSpec, Protocol, ProtocolOptions
from .registry import register_protocol

# VOCMetric uses multiples of 0.1, so a recall of exactly 3/10 is below the fourth point.
_RECALL_POINTS = {'voc07': tuple(0.1 * step for step in range(11)), 'voc12': ()}


@register_protocol(*_RECALL_POINTS)
def build_voc_protocol(name: str, options: ProtocolOptions) -> Protocol:
    """Build the protocol with 11-point AP (`voc07`) or with the area under the curve (`voc12`)."""
    max_dets = max(options.max_dets, default=UNLIMITED_DETS)
    iou_thrs = options.iou_thrs or (options.iou_thr,)
    ap = AveragePrecision(_RECALL_POINTS[name])
    return Protocol(
        name=name,
        options=options,
        iou_function=BoxIoU(size_offset=1.0, dtype='float32'),
        matcher=GreedyMatcher('first_valid', threshold_dtype='float32'),
        iou_thrs=iou_thrs,
        metrics=(
            MetricSpec('mAP', ap, max_dets),
            *(MetricSpec(f'AP{100 * iou_thr:.6g}', ap, max_dets, iou_thr) for iou_thr in iou_thrs),
            *COMMON_METRICS,
        ),
        ap_reducer=ap,
    )
