"""The pipeline from records to a `Result`: preprocess, compute IoUs, match and accumulate."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from ..ops.iou_function import DevicePairSource
from ..structures.instance_buffer import InstanceBatch
from ..structures.records import Detections, GroundTruth, RecordPair
from ..utils.arrays import Array, IndexArray, expand_group_indices
from ..utils.errors import InputError
from ..utils.parallel import get_thread_count, run_parallel
from ..utils.progress import show_progress
from ..utils.sorting import (
    Groups,
    argsort_descending,
    group_by,
    is_sorted_within_groups,
    rank_within_class,
    take,
)
from .accumulator import Accumulator
from .match_result import MatchResult
from .matcher import Matches, MatchFunction
from .protocols.base import MAIN_CURVE, MetricSpec, Protocol
from .reducers import ClassMeanReducer
from .result import Result, count_outcomes

if TYPE_CHECKING:
    from ..ops.torch_backend import DeviceColumns

HOST_DEVICE = 'cpu'
MAX_COST_PER_SHARD = 500_000
_MAX_ROWS_FOR_CONCURRENT_REDUCERS = 20_000_000  # above this, running them in turn saves memory


class SortIndices:
    """The two orders of a set of detections, each computed on first use."""

    def __init__(self, detections: Detections) -> None:
        self.detections = detections
        self.input_groups = detections.group_by_image()

    @cached_property
    def by_score(self) -> IndexArray:
        """(D,) indices by descending score, then by image, then by row."""
        return argsort_descending(self.detections.score, self.input_groups.indices)

    @cached_property
    def by_image(self) -> Groups:
        """The indices grouped by image, by descending score within each."""
        detections = self.detections
        if is_sorted_within_groups(detections.score, self.input_groups):  # as NMS outputs them
            return self.input_groups
        return group_by(detections.image, detections.catalog.image_count, self.by_score)


class PreparedGroundTruth:
    """Ground truth that a protocol has preprocessed, ready for any number of matchings.

    Attributes:
        protocol: The protocol.
        records: The preprocessed ground truth.
        valid: (S, G) result of the protocol's ignore rule.
        findings: The IoU function's notes about the ground truth.
    """

    def __init__(self, ground_truth: GroundTruth, protocol: Protocol) -> None:
        if not ground_truth.is_annotated:
            raise InputError('the ground truth lists images but has no annotations to evaluate')
        self.protocol = protocol
        self.records = protocol.preprocess_ground_truth(ground_truth)
        self.findings = protocol.iou_function.check_ground_truth(self.records)
        self.valid = protocol.ignore_rule.get_valid_gt(self.records, protocol.slices)
        self._min_iou = protocol.matcher.get_min_iou(protocol.thresholds)
        self._device_sources: dict[str, DevicePairSource] = {}

    def match_on_host(
        self, order: SortIndices, other_jobs: Sequence[Callable[[], Any]] = ()
    ) -> tuple[Matches, list[Any]]:
        """Match with the host kernels, in shards of images on several threads.

        Args:
            order: The preprocessed detections.
            other_jobs: Independent functions to run on the same threads.

        Returns:
            The matches, and the results of `other_jobs`.
        """
        detections, iou_function = order.detections, self.protocol.iou_function
        cost = iou_function.estimate_cost(self.records, detections)
        thread_count = get_thread_count(cost)
        match_shard = self._bind_matcher()
        pair_source, (indices, offsets) = run_parallel(
            [
                partial(iou_function.bind_host, self.records, detections, self._min_iou),
                lambda: order.by_image,
            ],
            thread_count,
        )
        # More shards than threads balance the load.
        shard_count = max(cost // MAX_COST_PER_SHARD, 4 * thread_count - 3)
        targets = np.arange(1, shard_count, dtype=np.int64) * len(detections) // shard_count
        bounds = [0, *offsets[offsets.searchsorted(targets)].tolist(), len(detections)]
        with show_progress('matching', len(detections), 'detections') as advance:

            def run_shard(start: int, end: int) -> Matches:
                matches = match_shard(pair_source(indices[start:end]))
                advance(end - start)
                return matches

            shard_jobs = [partial(run_shard, start, end) for start, end in pairwise(bounds)]
            results = run_parallel([*other_jobs, *shard_jobs], thread_count)
        return Matches.concatenate(results[len(other_jobs) :]), results[: len(other_jobs)]

    def match_on_device(self, order: SortIndices, columns: 'DeviceColumns') -> Matches:
        """Compute the IoUs on the device of `columns`, and match the sparse pairs on the host.

        The ground truth is uploaded on the first call, and stays on the device.
        """
        if columns.device not in self._device_sources:
            self._device_sources[columns.device] = self.protocol.iou_function.bind_device(
                self.records, self._min_iou, columns.device
            )
        pair_source = self._device_sources[columns.device]
        return self._bind_matcher()(pair_source(order.detections, columns, order.by_image.indices))

    def pack_matches(self, matches: Matches, order: SortIndices) -> InstanceBatch:
        """Make the indices of `matches` relative to each image, so that images can be reordered.

        The rows of the ground truth and of the detections must be sorted by image.
        """
        for records in self.records, order.detections:
            if (records.image[1:] < records.image[:-1]).any():
                raise ValueError('a Transform must keep the rows sorted by image')
        images = take(order.detections.image, matches.detection_indices)
        relative = _shift_matches(matches, images, -order.input_groups.offsets, -self._gt_offsets)
        counts = np.bincount(images, minlength=self.records.catalog.image_count)
        return InstanceBatch(counts, relative.columns)

    def unpack_matches(self, packed: InstanceBatch, order: SortIndices) -> Matches:
        """Invert `pack_matches`, for `packed` images in the order of the catalog."""
        images, relative = expand_group_indices(packed.counts), Matches(**packed.columns)
        return _shift_matches(relative, images, order.input_groups.offsets, self._gt_offsets)

    @cached_property
    def _gt_offsets(self) -> IndexArray:
        images = np.arange(self.records.catalog.image_count, dtype=np.int32)
        return self.records.image.searchsorted(images).astype(np.int32)

    def _bind_matcher(self) -> MatchFunction:
        protocol = self.protocol
        return protocol.matcher.bind(
            self.records, self.valid, protocol.thresholds, protocol.curve_index
        )


def evaluate_records(
    ground_truth: GroundTruth,
    detections: Detections,
    protocol: Protocol,
    packed_matches: InstanceBatch | None = None,
    iou_device: str = HOST_DEVICE,
) -> Result:
    """Evaluate detections. Every entry point of the package calls this function.

    Args:
        ground_truth: The ground truth.
        detections: Detections with the same catalog.
        protocol: The protocol to apply.
        packed_matches: The result of `pack_matches` for each image, if they are already matched.
        iou_device: The device type that computed `packed_matches`.

    Returns:
        The result.

    Raises:
        InputError: If the catalogs differ, or the protocol cannot evaluate `ground_truth`.
    """
    prepared = PreparedGroundTruth(ground_truth, protocol)
    if detections.catalog != ground_truth.catalog:
        raise InputError(
            'these detections were read for ground truth with other images or classes; '
            'read them again with read_detections(path, ground_truth)'
        )
    preprocessed = protocol.preprocess_detections(prepared.records, detections)
    match_result = _build_match_result(prepared, preprocessed, packed_matches)
    accumulator = Accumulator(match_result)
    metrics = _compute_metrics(accumulator)
    class_means = {
        spec.key: spec.reducer.get_class_values(spec, accumulator)
        for spec in (*protocol.metrics, protocol.curve_ap_spec)
        if isinstance(spec.reducer, ClassMeanReducer)
    }
    accumulator.release_cache()
    excluded_count = int(np.count_nonzero(match_result.class_ranks >= protocol.max_dets))
    counts = {
        'images': ground_truth.catalog.image_count,
        'detections': len(preprocessed) - excluded_count,
        **count_outcomes(accumulator.get_pooled_curves(MAIN_CURVE)[0]),
        'over_cap': excluded_count,
    }
    findings = (
        *prepared.records.findings,
        *preprocessed.findings,
        *prepared.findings,
        *match_result.check_detection_limit(),
    )
    inputs = RecordPair(ground_truth, detections)
    return Result(metrics, counts, findings, iou_device, inputs, accumulator, class_means)


def reevaluate(result: Result, detections: Detections) -> Result:
    """Evaluate a modified copy of `result.detections`, without preprocessing anything again."""
    return evaluate_records(
        result.ground_truth, detections, replace(result.protocol, preprocess=())
    )


def check_ground_truth(ground_truth: GroundTruth, protocol: Protocol) -> None:
    """Raise `InputError` if `ground_truth` lacks the kind of annotations that `protocol` needs."""
    PreparedGroundTruth(ground_truth.select_images([]), protocol)


def _build_match_result(
    prepared: PreparedGroundTruth, detections: Detections, packed_matches: InstanceBatch | None
) -> MatchResult:
    protocol, ground_truth = prepared.protocol, prepared.records
    order, class_count = SortIndices(detections), ground_truth.catalog.class_count

    def count_ground_truth() -> Array:
        counts = [np.bincount(ground_truth.label, valid, class_count) for valid in prepared.valid]
        return np.array(counts, np.int64)

    jobs: dict[str, Callable[[], Any]] = {
        'score_order': lambda: order.by_score,
        'class_ranks': lambda: rank_within_class(detections.label, class_count, order.by_image),
        'detection_valid': partial(
            protocol.ignore_rule.get_valid_detections, ground_truth, detections, protocol.slices
        ),
        'gt_counts': count_ground_truth,
    }
    if packed_matches is None:
        matches, results = prepared.match_on_host(order, list(jobs.values()))
    else:
        unpack = partial(prepared.unpack_matches, packed_matches, order)
        *results, matches = run_parallel(
            [*jobs.values(), unpack], get_thread_count(len(detections))
        )
    fields = dict(zip(jobs, results, strict=True))
    return MatchResult(
        protocol, ground_truth, detections, matches, gt_valid=prepared.valid, **fields
    )


def _compute_metrics(accumulator: Accumulator) -> dict[str, float]:
    def compute_values(specs: Iterable[MetricSpec]) -> dict[str, float]:
        return {spec.key: spec.reducer.compute(spec, accumulator).item() for spec in specs}

    specs, row_count = accumulator.protocol.metrics, len(accumulator.match_result.detections)
    table_values, curve_values = run_parallel(
        [
            partial(compute_values, [spec for spec in specs if not spec.reducer.uses_curves]),
            partial(compute_values, [spec for spec in specs if spec.reducer.uses_curves]),
        ],
        get_thread_count(row_count) if row_count < _MAX_ROWS_FOR_CONCURRENT_REDUCERS else 1,
    )
    values = {**table_values, **curve_values}
    return {spec.key: values[spec.key] for spec in specs}


def _shift_matches(
    matches: Matches, images: IndexArray, detection_offsets: IndexArray, gt_offsets: IndexArray
) -> Matches:
    """Add the offsets of the matches' (M,) `images` to their indices. An index of -1 is kept."""
    gt_indices = matches.gt_indices
    return replace(
        matches,
        detection_indices=matches.detection_indices + take(detection_offsets, images),
        gt_indices=np.where(gt_indices < 0, gt_indices, gt_indices + take(gt_offsets, images)),
    )
