"""`Evaluator`: evaluation in any training loop."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..structures.instance_buffer import (
    Columns,
    InstanceBatch,
    InstanceBuffer,
    count_rows,
    make_columns,
    make_gt_columns,
)
from ..structures.records import Catalog, Detections, RecordPair
from ..utils.arrays import Array, make_chunk_slices
from ..utils.errors import InputError
from .pipeline import PreparedGroundTruth
from .protocols.registry import build_protocol
from .result import Result
from .streaming import PredictionStream

_MAX_DENSE_LABEL = 4096  # up to this value, a chunk uses its labels directly as class indices


class Evaluator:
    """Collects predictions and targets batch by batch, and evaluates them.

    The IoUs of CUDA predictions are computed on their device, in chunks during `update`.

    Args:
        protocol: The name of the protocol.
        class_names: The name of each label. Without it, each label that occurs is a class.
        options: `iou_thr`, `iou_thrs`, `max_dets`, `max_fppi` and `input_size`, as in `evaluate`.

    >>> evaluator = Evaluator(protocol='coco', class_names=['face'])
    >>> evaluator.update(
    ...     [{'boxes': [[10, 10, 50, 50]], 'scores': [0.9], 'labels': [0]}],
    ...     [{'boxes': [[10, 10, 50, 50]], 'labels': [0]}],
    ... )
    >>> evaluator.compute().metrics['mAP']
    1.0
    """

    def __init__(
        self, protocol: str = 'coco', class_names: Sequence[str] | None = None, **options: Any
    ) -> None:
        self.protocol = build_protocol(protocol, **options)
        self.class_names = None if class_names is None else tuple(class_names)
        self.reset()

    def reset(self) -> None:
        """Discard all images."""
        self._stream = PredictionStream(logging.getLogger('detcurves_mm').warning)
        self._targets = InstanceBuffer()
        self._pending_targets: list[Columns] = []
        self._pending_counts: list[int] = []

    def update(
        self, predictions: Sequence[Mapping[str, Any]], targets: Sequence[Mapping[str, Any]]
    ) -> None:
        """Add a batch of images. The values are copied.

        Args:
            predictions: For each image: `boxes` (N, 4) xyxy in pixels, `labels` (N,) and
                `scores` (N,).
            targets: For each image: `boxes` (G, 4) xyxy and `labels` (G,); optionally `area` (G,),
                and `iscrowd` or `difficult` (G,).

        Raises:
            InputError: If the lengths differ, a key is missing or a shape is wrong.
        """
        if isinstance(predictions, Mapping) or len(predictions) != len(targets):
            raise InputError(
                'predictions and targets must be lists of equal length, with one dict per image'
            )
        try:
            prediction_columns = list(map(_read_prediction, predictions))
            target_columns = list(map(_read_target, targets))
        except KeyError as error:
            raise InputError(f'a prediction or target lacks the key {error}') from None
        if not target_columns:
            return
        self._stream.extend_with_copy(prediction_columns)
        self._pending_targets.append(self._stream.concatenate(target_columns))
        self._pending_counts += map(count_rows, target_columns)
        if self._stream.is_chunk_full:
            self._flush()

    def compute(self) -> Result:
        """Return the result for all images since the last `reset`."""
        self._flush()
        matched = self._stream.get_predictions()
        records = self._build_records(matched.predictions, self._targets.get_batch())
        return matched.evaluate(*records, self.protocol)

    def _flush(self) -> None:
        target_columns = self._stream.concatenate(self._pending_targets)
        targets = InstanceBatch.from_columns(self._pending_counts, target_columns)

        def load_chunk(
            predictions: InstanceBatch,
        ) -> tuple[PreparedGroundTruth, dict[Hashable, Detections]] | None:
            try:
                records = self._build_records(predictions, targets, keeps_absent_classes=True)
                ground_truth = PreparedGroundTruth(records.ground_truth, self.protocol)
            except InputError:
                return None  # `compute` raises it again, with the index among all images
            return ground_truth, {None: records.detections}

        self._stream.flush(load_chunk)
        self._targets.append(targets)
        self._pending_targets, self._pending_counts = [], []

    def _build_records(
        self, predictions: InstanceBatch, targets: InstanceBatch, keeps_absent_classes: bool = False
    ) -> RecordPair:
        """Build records. Keeping absent classes avoids relabeling, and does not affect matches."""
        labels, gt_labels = predictions.get_labels(), targets.get_labels()
        if self.class_names is not None:
            class_ids = np.arange(len(self.class_names))
        else:
            class_ids = np.union1d(_find_unique(labels), _find_unique(gt_labels))
            is_dense = len(class_ids) and class_ids[0] >= 0 and class_ids[-1] <= _MAX_DENSE_LABEL
            if keeps_absent_classes and is_dense:
                class_ids = np.arange(class_ids[-1] + 1)
            labels, gt_labels = (
                _find_indices(labels, class_ids),
                _find_indices(gt_labels, class_ids),
            )
        image_count = len(targets.counts)
        catalog = Catalog(
            image_ids=tuple(range(image_count)),
            image_files=('',) * image_count,
            class_ids=tuple(class_ids.tolist()),
            class_names=self.class_names or tuple(map(str, class_ids.tolist())),
        )
        return RecordPair(
            targets.to_ground_truth(catalog, gt_labels), predictions.to_detections(catalog, labels)
        )


def _find_unique(labels: Array) -> Array:
    """Return the sorted distinct values of the (N,) `labels`, with bounded temporary memory."""
    if len(labels) and 0 <= labels.min() <= labels.max() <= _MAX_DENSE_LABEL:
        chunks = [
            np.bincount(labels[chunk]).nonzero()[0] for chunk in make_chunk_slices(len(labels))
        ]
    else:
        chunks = [np.unique(labels[chunk]) for chunk in make_chunk_slices(len(labels))]
    return np.unique(np.concatenate([labels[:0], *chunks]))


def _find_indices(labels: Array, class_ids: Array) -> Array:
    """Return the index of each of the (N,) `labels` in the sorted `class_ids`."""
    if np.array_equal(class_ids, np.arange(len(class_ids))):
        return labels
    indices = np.empty(len(labels), np.int32)
    for chunk in make_chunk_slices(len(labels)):
        indices[chunk] = class_ids.searchsorted(labels[chunk])
    return indices


def _read_prediction(prediction: Mapping[str, Any]) -> Columns:
    return make_columns(
        prediction['boxes'], labels=prediction['labels'], scores=prediction['scores']
    )


def _read_target(target: Mapping[str, Any]) -> Columns:
    is_ignored = target.get('iscrowd', target.get('difficult'))
    return make_gt_columns(target['boxes'], target['labels'], is_ignored, target.get('area'))
