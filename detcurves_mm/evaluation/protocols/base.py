"""The definition of a protocol: a frozen, picklable set of strategies that the engine applies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from ...ops.iou_function import IoUFunction
from ...structures.records import Catalog, Detections, GroundTruth
from ...utils.arrays import BoolArray, FloatArray, make_chunk_slices
from ..matcher import Matcher

if TYPE_CHECKING:
    from ..reducers import APReducer, Reducer

UNLIMITED_DETS = 2**31 - 1
MAIN_CURVE, CONTINUOUS_CURVE = 'main', 'continuous'
CURVE_AP_KEY = 'curve_ap'


@dataclass(frozen=True)
class ProtocolOptions:
    """The validated arguments of `build_protocol`. An empty tuple selects the default."""

    iou_thr: float
    # Protocols are compared by the effective values of these two, in their other fields.
    iou_thrs: tuple[float, ...] = field(compare=False)
    max_dets: tuple[int, ...] = field(compare=False)
    max_fppi: float
    input_size: int | None


class Transform:
    """A preprocessing step. It may add, remove or change rows, but not images or classes.

    It must treat each image independently, because it also runs on chunks of images. Rows
    that are sorted by image must stay sorted.
    """

    def transform_ground_truth(self, ground_truth: GroundTruth) -> GroundTruth:
        """Return the ground truth to match against."""
        return ground_truth

    def transform_detections(self, ground_truth: GroundTruth, detections: Detections) -> Detections:
        """Return the detections to match, given the fully preprocessed `ground_truth`."""
        return detections


@dataclass(frozen=True)
class ObjectSlice:
    """A subset of the ground truth, matched separately with all other ground truth ignored.

    Attributes:
        name: The name that `MetricSpec` and `CurveSpec` refer to.
        min_area: The inclusive lower bound of the area.
        max_area: The inclusive upper bound of the area.
        gt_attribute: A boolean attribute that the ground truth must have, or None.
    """

    name: str = 'all'
    min_area: float = -math.inf
    max_area: float = math.inf
    gt_attribute: str | None = None

    def contains_area(self, areas: FloatArray) -> BoolArray:
        """Return which of the (N,) `areas` are in range."""
        return (self.min_area <= areas) & (areas <= self.max_area)


@dataclass(frozen=True)
class ClassSlice:
    """The classes for which `Catalog.class_attributes[attribute]` equals `value`."""

    attribute: str
    value: object

    def get_mask(self, catalog: Catalog) -> BoolArray:
        """Return the (classes,) membership mask."""
        values = catalog.class_attributes[self.attribute]
        return np.array([value == self.value for value in values], np.bool_)


@dataclass(frozen=True)
class IgnoreRule:
    """Decides which instances count in each slice. The default is the rule of pycocotools."""

    def get_valid_gt(self, ground_truth: GroundTruth, slices: Sequence[ObjectSlice]) -> BoolArray:
        """Return the (S, G) mask of ground truth that is a miss unless it is matched."""
        valid = np.empty((len(slices), len(ground_truth)), np.bool_)
        for index, object_slice in enumerate(slices):
            valid[index] = object_slice.contains_area(ground_truth.area) & ~ground_truth.is_ignored
            if object_slice.gt_attribute is not None:
                valid[index] &= ground_truth.attributes[object_slice.gt_attribute]
        return valid

    def get_valid_detections(
        self, ground_truth: GroundTruth, detections: Detections, slices: Sequence[ObjectSlice]
    ) -> BoolArray:
        """Return the (S, D) mask of detections that are false positives unless they are matched."""
        valid = np.empty((len(slices), len(detections)), np.bool_)
        with np.errstate(over='ignore'):
            for chunk in make_chunk_slices(len(detections)):
                areas = detections.boxes[chunk, 2] * detections.boxes[chunk, 3]
                for index, object_slice in enumerate(slices):
                    valid[index, chunk] = object_slice.contains_area(areas)
        return valid


@dataclass(frozen=True)
class CurveSpec:
    """A curve at `Protocol.curve_iou`.

    Attributes:
        name: Its key in `Result.other_curves`.
        slice_name: The slice to evaluate. The default is the first.
        sums_iou: If True, a match counts as its IoU instead of as one true positive.
    """

    name: str
    slice_name: str | None = None
    sums_iou: bool = False


@dataclass(frozen=True)
class MetricSpec:
    """One reported metric.

    Attributes:
        key: Its key in `Result.metrics`.
        reducer: The function that computes it from the matches.
        max_dets: The limit on detections per image and class.
        iou_thr: One of `Protocol.thresholds`, or None for the mean over `Protocol.iou_thrs`.
        slice_name: The object slice to evaluate. The default is the first.
        class_slice: The classes to average over. The default is all.
        curve_name: The curve that a curve-based reducer reads.
        higher_is_better: The direction of improvement, or None if there is none.
        has_interval: Whether a comparison reports a bootstrap interval for it.
    """

    key: str
    reducer: 'Reducer'
    max_dets: int = UNLIMITED_DETS
    iou_thr: float | None = None
    slice_name: str | None = None
    class_slice: ClassSlice | None = None
    curve_name: str = MAIN_CURVE
    higher_is_better: bool | None = True
    has_interval: bool = True


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """The rules of one benchmark, with the user's options applied.

    Attributes:
        name: The registered name, for output only.
        options: The options that it was built with.
        preprocess: The transforms to apply before matching, in order.
        iou_function: The IoU definition.
        matcher: The matching rule.
        ignore_rule: The rule for which instances count in each slice.
        iou_thrs: The IoU thresholds that metrics average over.
        slices: The object slices. The main curve and the counts use the first.
        other_curves: The curves besides the main one.
        metrics: The reported metrics, in output order.
        primary_metric: The key of the metric that runs are compared by.
        summary_metrics: The keys that a report's summary shows after the primary metric.
        class_table_metrics: The keys that a per-class table shows after the primary metric.
        ap_reducer: The AP definition of the PR curves and the diagnosis.
        empty_value: The value of a mean over no classes.
        tie_break: The image order in the mmengine metric, which breaks ties between scores.
        reads_annotation_file: If True, the mmengine metric reads a COCO dataset's file instead of
            its parsed instances, which lack areas and very small boxes.
        inherits_proposal_nums: If True, CocoMetric's `proposal_nums` sets `max_dets`.
    """

    name: str
    options: ProtocolOptions = field(repr=False)
    preprocess: tuple[Transform, ...] = ()
    iou_function: IoUFunction
    matcher: Matcher
    ignore_rule: IgnoreRule = IgnoreRule()
    iou_thrs: tuple[float, ...]
    slices: tuple[ObjectSlice, ...] = (ObjectSlice(),)
    other_curves: tuple[CurveSpec, ...] = ()
    metrics: tuple[MetricSpec, ...]
    primary_metric: str = 'mAP'
    summary_metrics: tuple[str, ...] = ()
    class_table_metrics: tuple[str, ...] = ()
    ap_reducer: 'APReducer'
    empty_value: float = 0.0
    tie_break: Literal['image_id', 'dataset_order'] = 'dataset_order'
    reads_annotation_file: bool = False
    inherits_proposal_nums: bool = False

    @property
    def curve_iou(self) -> float:
        """The IoU threshold of the curves and the counts."""
        return self.options.iou_thr

    @property
    def max_fppi(self) -> float:
        """The upper end of the AUC's range, in false positives per image."""
        return self.options.max_fppi

    @cached_property
    def max_dets(self) -> int:
        """The curves' detection limit: the primary metric's, or another metric's higher one."""
        limits = [spec.max_dets for spec in self.metrics if spec.max_dets != UNLIMITED_DETS]
        return max([self.primary_spec.max_dets, *limits])

    @property
    def thresholds(self) -> tuple[float, ...]:
        """All IoU thresholds to match at: `iou_thrs`, then `curve_iou` if it is not among them."""
        if self.curve_iou in self.iou_thrs:
            return self.iou_thrs
        return (*self.iou_thrs, self.curve_iou)

    @property
    def curve_index(self) -> int:
        """The index of `curve_iou` in `thresholds`."""
        return self.thresholds.index(self.curve_iou)

    @cached_property
    def curves(self) -> dict[str, CurveSpec]:
        """All curves by name, starting with `MAIN_CURVE`."""
        return {spec.name: spec for spec in (CurveSpec(MAIN_CURVE), *self.other_curves)}

    @property
    def subset_names(self) -> tuple[str, ...]:
        """The names of the curves that each cover one slice."""
        return tuple(spec.name for spec in self.other_curves if spec.slice_name is not None)

    @property
    def primary_spec(self) -> MetricSpec:
        return next(spec for spec in self.metrics if spec.key == self.primary_metric)

    @property
    def curve_ap_spec(self) -> MetricSpec:
        """The AP of the main curve, which is reported per class."""
        return MetricSpec(CURVE_AP_KEY, self.ap_reducer, self.max_dets, self.curve_iou)

    def get_slice_index(self, name: str | None) -> int:
        """Return the index in `slices` of the slice `name`; 0 for None."""
        return 0 if name is None else [item.name for item in self.slices].index(name)

    def get_threshold_range(self, iou_thr: float | None) -> range:
        """Return the indices in `thresholds` that `MetricSpec.iou_thr` selects, if any."""
        if iou_thr is None:
            return range(len(self.iou_thrs))
        if iou_thr not in self.thresholds:
            return range(0)
        index = self.thresholds.index(iou_thr)
        return range(index, index + 1)

    def preprocess_ground_truth(self, ground_truth: GroundTruth) -> GroundTruth:
        """Apply `preprocess` to `ground_truth`."""
        for transform in self.preprocess:
            ground_truth = transform.transform_ground_truth(ground_truth)
        return ground_truth

    def preprocess_detections(
        self, ground_truth: GroundTruth, detections: Detections
    ) -> Detections:
        """Apply `preprocess` to `detections`, given the preprocessed `ground_truth`."""
        for transform in self.preprocess:
            detections = transform.transform_detections(ground_truth, detections)
        return detections
