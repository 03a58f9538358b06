"""One pass over a dataset: each rank collects and matches its samples, and rank 0 merges them."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from ..evaluation.pipeline import PreparedGroundTruth
from ..evaluation.protocols.base import Protocol
from ..evaluation.result import Result
from ..evaluation.streaming import MatchedPredictions, PredictionStream
from ..structures.instance_buffer import Columns, InstanceBatch, make_columns
from ..structures.records import Detections, GroundTruth, ImageSize
from ..utils.arrays import Array
from ..utils.errors import Finding, InputError, format_values
from .ground_truth import (
    Annotations,
    ClassNames,
    LabelMapping,
    build_sample_annotations,
    read_sample_ground_truth,
)
from .leaf_datasets import ImageKey, get_image_key

Value = TypeVar('Value')


@dataclass
class EpochSetup:
    """What the epochs of one dataset share.

    Attributes:
        protocol: The protocol.
        class_names: The model's classes.
        annotations: The ground truth, or None if only the data samples have it.
        detection_count: The number of detections in the previous epoch.
    """

    protocol: Protocol
    class_names: ClassNames
    annotations: Annotations | None
    detection_count: int = 0
    _cache: dict[Hashable, tuple[Any, Any]] = field(default_factory=dict, init=False)

    @property
    def fingerprint(self) -> Hashable:
        """A value that is equal wherever matching gives the same result."""
        source = self.annotations.fingerprint if self.annotations else self.class_names
        return source, self.protocol.options

    def reuse_ground_truth(
        self, slot: Hashable, images: object, build: Callable[[], Value]
    ) -> Value:
        """Return `build()`, or the previous epoch's value in `slot` if it had equal `images`.

        Ground truth is therefore selected, preprocessed and uploaded only in the first epoch.
        """
        if slot not in self._cache or self._cache[slot][0] != images:
            self._cache[slot] = images, build()
        return self._cache[slot][1]


@dataclass(frozen=True)
class EpochShard:
    """One rank's N samples, in arrival order. It contains no tensors.

    Attributes:
        keys: The N image keys.
        sizes: The N original image sizes.
        gt_columns: The N samples' ground truth; None where it is absent or not needed.
        image_indices: The N images in the annotations that the samples were matched against.
        fingerprint: That of the setup which they were matched under.
        predictions: The predictions and their matches.
    """

    keys: list[ImageKey]
    sizes: list[ImageSize | None]
    gt_columns: list[Columns | None]
    image_indices: list[int]
    fingerprint: Hashable
    predictions: MatchedPredictions


class EpochCollector:
    """Collects one rank's data samples, and matches them in chunks as they arrive.

    Invalid annotations or labels raise no error here, because the other ranks would wait forever.
    The samples stay unmatched, and `Epoch` raises the error.

    Args:
        setup: The setup to match under, or None to collect without matching.
        keeps_ground_truth: Whether to keep the ground truth of the samples.
        log_warning: Called if the device runs out of memory.
    """

    def __init__(
        self,
        setup: EpochSetup | None,
        keeps_ground_truth: bool,
        log_warning: Callable[[str], object],
    ) -> None:
        self._setup, self._keeps_ground_truth = setup, keeps_ground_truth
        # Detection counts vary a little between epochs.
        self._stream = PredictionStream(log_warning, setup.detection_count * 9 // 8 if setup else 0)
        self._keys: list[ImageKey] = []
        self._sizes: list[ImageSize | None] = []
        self._gt_columns: list[Columns | None] = []
        self._image_indices: list[int] = []
        self._key_counts: Counter[ImageKey] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as the `EpochShard`, as mmdet's MultiDatasetsEvaluator sends it to rank 0."""
        return EpochShard, tuple(vars(self.get_shard()).values())

    def add_sample(self, sample: Mapping[str, Any]) -> None:
        """Add one of mmengine's data samples, without synchronizing with its device."""
        predictions = sample.get('pred_instances', {})
        try:
            boxes, labels, scores = (
                predictions['bboxes'],
                predictions['labels'],
                predictions['scores'],
            )
        except KeyError as error:
            raise InputError(
                f"a sample's pred_instances lack {error}. DetCurvesMetric evaluates detectors that "
                'output bboxes, labels and scores.'
            ) from None
        columns, shape = make_columns(boxes, labels=labels, scores=scores), sample.get('ori_shape')
        self._gt_columns.append(
            read_sample_ground_truth(sample) if self._keeps_ground_truth else None
        )
        self._keys.append(get_image_key(sample))
        self._sizes.append(None if shape is None else (int(shape[1]), int(shape[0])))
        self._stream.append(columns)
        if self._stream.is_chunk_full:
            self._stream.flush(self._load_chunk)

    def get_shard(self) -> EpochShard:
        """Match the remaining samples, and return all of them."""
        self._stream.flush(self._load_chunk)
        predictions = self._stream.get_predictions()
        if self._setup:
            self._setup.detection_count = int(predictions.predictions.counts.sum())
        fingerprint = self._setup.fingerprint if self._setup else None
        return EpochShard(
            self._keys, self._sizes, self._gt_columns, self._image_indices, fingerprint, predictions
        )

    def _load_chunk(
        self, predictions: InstanceBatch
    ) -> tuple[PreparedGroundTruth, dict[Hashable, Detections]] | None:
        setup = self._setup
        if setup is None:
            return None
        try:
            ground_truth = self._prepare_ground_truth(setup, predictions)
            catalog = ground_truth.records.catalog
            detections = predictions.to_detections(catalog, predictions.get_labels())
        except InputError:
            return None
        label_mappings = setup.annotations.alternative_label_mappings if setup.annotations else ()
        return ground_truth, {
            mapping: _relabel(detections, mapping) for mapping in (None, *label_mappings)
        }

    def _prepare_ground_truth(
        self, setup: EpochSetup, predictions: InstanceBatch
    ) -> PreparedGroundTruth:
        start = len(self._keys) - len(predictions.counts)
        keys, sizes = self._keys[start:], self._sizes[start:]
        annotations = setup.annotations
        if annotations is None:
            annotations = build_sample_annotations(
                keys, self._gt_columns[start:], [predictions], setup.class_names, setup.protocol
            )
            ground_truth = annotations.select_images(
                np.array(annotations.require_images(keys)), sizes
            )
            return PreparedGroundTruth(ground_truth, setup.protocol)
        if not annotations.ground_truth.catalog.image_count:
            raise InputError(f'{annotations.source} has no images')
        indices = annotations.find_images(keys, self._key_counts)
        self._image_indices += indices

        def prepare_chunk() -> PreparedGroundTruth:
            # MultiDatasetsEvaluator also passes other datasets' samples, and later discards them.
            # Any image can stand in for their index of -1.
            ground_truth = annotations.select_images(np.maximum(indices, 0), sizes)
            return PreparedGroundTruth(ground_truth, setup.protocol)

        return setup.reuse_ground_truth(start, (indices, sizes), prepare_chunk)


class Epoch:
    """The records of the evaluated samples, in the image order of the annotations.

    Args:
        setup: The setup of rank 0.
        shards: The samples of all ranks.
        indices: (K,) samples to evaluate, as indices into the concatenation of `shards`.

    Attributes:
        annotations: The annotations of the whole dataset.
        ground_truth: The ground truth of the K images.
        detections: Their detections, labeled in the order of the class names.
    """

    def __init__(self, setup: EpochSetup, shards: Sequence[EpochShard], indices: Array) -> None:
        def select(name: str, sample_indices: Array) -> list[Any]:
            values = list(chain.from_iterable(getattr(shard, name) for shard in shards))
            return [values[index] for index in sample_indices.tolist()]

        self._protocol, keys = setup.protocol, select('keys', indices)
        self.annotations = setup.annotations or build_sample_annotations(
            keys,
            select('gt_columns', indices),
            [shard.predictions.predictions for shard in shards],
            setup.class_names,
            setup.protocol,
        )
        image_indices = np.array(self.annotations.require_images(keys), np.int64)
        order = np.argsort(image_indices, kind='stable')
        sizes, paths = select('sizes', indices[order]), [keys[i][1] for i in order.tolist()]
        build = partial(self.annotations.select_images, image_indices[order], sizes, paths)
        self.ground_truth = (
            setup.reuse_ground_truth('epoch', (image_indices[order].tolist(), sizes, paths), build)
            if setup.annotations
            else build()
        )
        self._predictions = MatchedPredictions.merge(
            [shard.predictions for shard in shards], indices[order]
        )
        # A rank may have had other annotations, or have resolved an ambiguous key differently.
        is_valid = all(shard.fingerprint == setup.fingerprint for shard in shards if shard.keys)
        if is_valid and self._predictions.matches and setup.annotations:
            is_valid = select('image_indices', indices) == image_indices.tolist()
        if not is_valid:
            self._predictions = replace(self._predictions, matches={})
        batch = self._predictions.predictions
        self.detections = batch.to_detections(self.ground_truth.catalog, batch.get_labels())

    def evaluate(self) -> Result:
        """Evaluate the detections under the label mapping that fits the ground truth best.

        mmdet's CocoDataset assigns labels in the order of its file. If that differs from the order
        of the class names, a model may follow either.
        """
        by_name = self._evaluate_mapping(None)
        label_mappings = self.annotations.alternative_label_mappings
        if not label_mappings:
            return by_name
        results = {mapping: self._evaluate_mapping(mapping) for mapping in label_mappings}
        mapping = max(results, key=lambda candidate: results[candidate].mean_curve_ap)
        by_file = results[mapping]
        follows_file = by_file.mean_curve_ap > by_name.mean_curve_ap
        message = (
            f"{_describe_label_orders(self.ground_truth, mapping)} The model's labels give "
            f'{self._protocol.primary_metric} {by_name.primary_value:.4f} in the first order and '
            f'{by_file.primary_value:.4f} in the second, so the '
            f'{"second" if follows_file else "first"} was used.'
        )
        result = by_file if follows_file else by_name
        return replace(result, findings=(*result.findings, Finding('class_order', message)))

    def resolve_label_order(self, is_annotated: bool) -> Detections:
        """Return the detections as `evaluate` labels them; by name if not `is_annotated`."""
        label_mappings = self.annotations.alternative_label_mappings
        if not label_mappings:
            return self.detections
        if is_annotated:
            result = self.evaluate()
            return result.inputs.detections.add_findings(result.findings[-1])
        message = (
            f'{_describe_label_orders(self.ground_truth, label_mappings[0])} There are no '
            'annotations to show which order the model follows, so the first was used. If it was '
            "trained on such a file, list the classes in the file's order."
        )
        return self.detections.add_findings(Finding('class_order', message))

    def _evaluate_mapping(self, label_mapping: LabelMapping | None) -> Result:
        detections = _relabel(self.detections, label_mapping)
        return self._predictions.evaluate(
            self.ground_truth, detections, self._protocol, label_mapping
        )


def _relabel(detections: Detections, label_mapping: LabelMapping | None) -> Detections:
    if label_mapping is None:
        return detections
    return replace(detections, label=np.array(label_mapping)[detections.label])


def _describe_label_orders(ground_truth: GroundTruth, label_mapping: LabelMapping) -> str:
    names = ground_truth.catalog.class_names
    return (
        f"The dataset's classes are named in the order {format_values(names)}, but mmdet numbers "
        f"them in the annotation file's order, {format_values(names[i] for i in label_mapping)}."
    )
