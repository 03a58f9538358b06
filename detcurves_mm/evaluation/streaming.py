"""Matching in chunks of images while predictions arrive, with the IoUs on their device."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..structures.geometry import xyxy_to_xywh
from ..structures.instance_buffer import (
    Columns,
    InstanceBatch,
    InstanceBuffer,
    concatenate_columns,
    copy_to_host,
    count_rows,
)
from ..structures.records import Detections, GroundTruth
from ..utils.arrays import Array
from .pipeline import HOST_DEVICE, PreparedGroundTruth, SortIndices, evaluate_records
from .protocols.base import Protocol
from .result import Result

if TYPE_CHECKING:
    from ..ops.torch_backend import DeviceColumns

# A chunk costs a few device synchronizations. Until it is full, it keeps the predictions alive,
# together with any larger tensors that they are views of.
IMAGES_PER_CHUNK = 1024
DETECTIONS_PER_CHUNK = 80_000
# Other accelerators may lack float64, so their predictions are evaluated on the host.
IOU_DEVICE_TYPES = ('cuda',)

# Takes a chunk's predictions. Returns its ground truth, and its detections under each label
# mapping; or None if the chunk cannot be matched now.
ChunkLoader = Callable[
    [InstanceBatch], tuple[PreparedGroundTruth, Mapping[Hashable, Detections]] | None
]


@dataclass(frozen=True)
class MatchedPredictions:
    """The predictions of a sequence of images, with their matches.

    Attributes:
        predictions: The host columns.
        matches: The packed matches by label mapping. Empty if any image is unmatched.
        iou_devices: The device types that computed the IoUs.
    """

    predictions: InstanceBatch
    matches: Mapping[Hashable, InstanceBatch]
    iou_devices: Collection[str]

    @classmethod
    def merge(cls, shards: Sequence['MatchedPredictions'], indices: Array) -> 'MatchedPredictions':
        """Concatenate `shards`, and select the images at the (K,) `indices`, in that order."""
        nonempty = [shard for shard in shards if len(shard.predictions.counts)]

        def select(batches: list[InstanceBatch]) -> InstanceBatch:
            return InstanceBatch.concatenate(batches).select_images(indices)

        matches = {
            key: select([shard.matches[key] for shard in nonempty])
            for key in (nonempty[0].matches if nonempty else ())
            if all(key in shard.matches for shard in nonempty)
        }
        devices = {device for shard in shards for device in shard.iou_devices}
        return cls(select([shard.predictions for shard in nonempty]), matches, devices)

    def evaluate(
        self,
        ground_truth: GroundTruth,
        detections: Detections,
        protocol: Protocol,
        label_mapping: Hashable = None,
    ) -> Result:
        """Evaluate the records of these images, and match on the host if that is still needed."""
        if label_mapping not in self.matches:
            return evaluate_records(ground_truth, detections, protocol)
        iou_device = '+'.join(sorted(self.iou_devices)) or HOST_DEVICE
        matches = self.matches[label_mapping]
        return evaluate_records(ground_truth, detections, protocol, matches, iou_device)


class PredictionStream:
    """Collects predictions on their device, and matches them one chunk at a time.

    Args:
        log_warning: Called once if the device runs out of memory.
        capacity: The expected number of detections.
    """

    def __init__(self, log_warning: Callable[[str], object], capacity: int = 0) -> None:
        self._log_warning = log_warning
        self._pending: list[Columns] = []
        self._pending_counts: list[int] = []
        self._pending_row_count = 0
        self._predictions = InstanceBuffer(capacity)
        self._matches: dict[Hashable, InstanceBuffer] = defaultdict(InstanceBuffer)
        self._iou_devices: set[str] = set()
        self._is_fully_matched, self._has_warned = True, False

    @property
    def is_chunk_full(self) -> bool:
        return (
            len(self._pending_counts) >= IMAGES_PER_CHUNK
            or self._pending_row_count >= DETECTIONS_PER_CHUNK
        )

    def append(self, columns: Columns) -> None:
        """Add one image's columns, without copying them."""
        self._pending.append(columns)
        self._pending_counts.append(row_count := count_rows(columns))
        self._pending_row_count += row_count

    def extend_with_copy(self, images: Sequence[Columns]) -> None:
        """Add a copy of the columns of `images`."""
        self._pending.append(self.concatenate(images))
        self._pending_counts += map(count_rows, images)
        self._pending_row_count += count_rows(self._pending[-1])

    def concatenate(self, images: Sequence[Columns]) -> Columns:
        """Call `concatenate_columns`, on the host if the device is out of memory."""
        with self._suppress_out_of_memory():
            return concatenate_columns(images)
        return concatenate_columns(
            [{name: copy_to_host(column) for name, column in image.items()} for image in images]
        )

    def flush(self, load_chunk: ChunkLoader) -> None:
        """Match the pending images, if there are any, and release their tensors."""
        if not self._pending_counts:
            return
        batch, device_columns = self._transfer_chunk()
        chunk = load_chunk(batch) if self._is_fully_matched else None
        if chunk is None:
            self._is_fully_matched = False
        else:
            ground_truth, variants = chunk
            for label_mapping, detections in variants.items():
                matches = self._match_chunk(ground_truth, detections, device_columns)
                self._matches[label_mapping].append(matches)
        self._predictions.append(batch)
        self._pending, self._pending_counts, self._pending_row_count = [], [], 0

    def get_predictions(self) -> MatchedPredictions:
        """Return the images that were flushed. More can be added afterward."""
        buffers = self._matches if self._is_fully_matched else {}
        matches = {key: buffer.get_batch() for key, buffer in buffers.items()}
        return MatchedPredictions(self._predictions.get_batch(), matches, set(self._iou_devices))

    def _transfer_chunk(self) -> tuple[InstanceBatch, 'DeviceColumns | None']:
        """Copy the pending columns to the host. Also return their tensors, if on an IoU device."""
        columns = self.concatenate(self._pending)
        boxes = columns['boxes']
        if not isinstance(boxes, np.ndarray) and boxes.device.type in IOU_DEVICE_TYPES:
            from ..ops.torch_backend import DeviceColumns

            with self._suppress_out_of_memory():
                boxes = xyxy_to_xywh(boxes)
                batch = InstanceBatch.from_columns(self._pending_counts, columns, boxes)
                device_columns = DeviceColumns(str(boxes.device))
                device_columns.add_source(batch['boxes'], boxes)
                device_columns.add_source(batch['labels'], columns['labels'])
                return batch, device_columns
        return InstanceBatch.from_columns(self._pending_counts, columns), None

    def _match_chunk(
        self,
        ground_truth: PreparedGroundTruth,
        detections: Detections,
        device_columns: 'DeviceColumns | None',
    ) -> InstanceBatch:
        detections = ground_truth.protocol.preprocess_detections(ground_truth.records, detections)
        order = SortIndices(detections)
        if device_columns is not None:
            with self._suppress_out_of_memory():
                matches = ground_truth.match_on_device(order, device_columns)
                self._iou_devices.add(device_columns.device.partition(':')[0])
                return ground_truth.pack_matches(matches, order)
        if len(detections):  # models often return an empty result on the host
            self._iou_devices.add(HOST_DEVICE)
        return ground_truth.pack_matches(ground_truth.match_on_host(order)[0], order)

    @contextmanager
    def _suppress_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            torch = sys.modules.get('torch')
            if torch is None or not isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            if not self._has_warned:
                self._has_warned = True
                self._log_warning(
                    'The GPU is out of memory, so the IoUs of the affected images are computed on '
                    'the host. The metrics are the same.'
                )
