"""The interface between a protocol's IoU definition and the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from ..structures.records import Detections, GroundTruth
from ..utils.arrays import FloatArray, IndexArray
from ..utils.errors import Finding

if TYPE_CHECKING:
    from .torch_backend import DeviceColumns


class PairIoUs(NamedTuple):
    """A chunk of P (detection, ground truth) pairs, each within one image and one class."""

    detection_indices: IndexArray
    gt_indices: IndexArray
    ious: FloatArray


# Takes detection indices that are grouped by image, and yields their pairs in the same order. All
# pairs of one detection are in one chunk.
PairSource = Callable[[IndexArray], Iterable[PairIoUs]]
DevicePairSource = Callable[[Detections, 'DeviceColumns', IndexArray], Iterable[PairIoUs]]


class IoUFunction(ABC):
    """An IoU definition with a host and a torch implementation that give identical values."""

    @abstractmethod
    def bind_host(
        self, ground_truth: GroundTruth, detections: Detections, min_iou: float
    ) -> PairSource:
        """Return a thread-safe source of all pairs with an IoU of at least `min_iou` (> 0)."""

    @abstractmethod
    def bind_device(
        self, ground_truth: GroundTruth, min_iou: float, device: str
    ) -> DevicePairSource:
        """Upload `ground_truth` to `device`, and return a reusable source of the same pairs."""

    def check_ground_truth(self, ground_truth: GroundTruth) -> tuple[Finding, ...]:
        """Return findings about `ground_truth`, or raise `InputError` if it is unusable."""
        return ()

    def estimate_cost(self, ground_truth: GroundTruth, detections: Detections) -> int:
        """Estimate the host work, in units of one box detection, to choose a thread count."""
        return len(detections)
