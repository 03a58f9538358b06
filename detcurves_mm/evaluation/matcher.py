"""The interface between a protocol's matching rule and the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..ops.iou_function import PairIoUs
from ..structures.records import GroundTruth
from ..utils.arrays import Array, BoolArray, FloatArray, IndexArray


@dataclass(frozen=True)
class Matches:
    """The M detections that matched any ground truth, ordered by image and descending score.

    In the bit masks, bit t refers to `Protocol.thresholds[t]`. There is one mask for each of the
    protocol's S slices. No `max_dets` limit has been applied.

    Attributes:
        detection_indices: (M,) rows of the detections.
        gt_indices: (M,) valid ground truth matched at `curve_iou` in the first slice, or -1.
        tp_bits: (M, S) thresholds at which the detection matched valid ground truth.
        ignored_bits: (M, S) thresholds at which it matched ignored ground truth.
        tp_increments: (M,) change in the true positive count when the detection is included. None
            if adding a detection never changes other matches, so that `tp_bits` determines it.
        iou_increments: (M,) change in the sum of the matched IoUs, or None if it is not computed.
    """

    detection_indices: IndexArray
    gt_indices: IndexArray
    tp_bits: Array
    ignored_bits: Array
    tp_increments: Array | None = None
    iou_increments: FloatArray | None = None

    @classmethod
    def concatenate(cls, shards: Sequence['Matches']) -> 'Matches':
        """Concatenate at least one result of the same matcher."""
        columns = [shard.columns for shard in shards]
        return cls(**{name: np.concatenate([c[name] for c in columns]) for name in columns[0]})

    @property
    def columns(self) -> dict[str, Array]:
        return {name: column for name, column in vars(self).items() if column is not None}

    def select_rows(self, rows: Array | slice) -> 'Matches':
        """Return the matches at `rows`."""
        return Matches(**{name: column[rows] for name, column in self.columns.items()})


# Takes the pairs of whole images, ordered by image and descending score. Threads may call it
# concurrently for different images, and each image may be passed only once.
MatchFunction = Callable[[Iterable[PairIoUs]], Matches]
NO_PAIRS = PairIoUs(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0))


class Matcher(ABC):
    """A rule that assigns detections to ground truth, given their IoUs."""

    @abstractmethod
    def get_min_iou(self, thresholds: Sequence[float]) -> float:
        """Return the lowest IoU, above 0, that can affect the matches at `thresholds`."""

    @abstractmethod
    def bind(
        self,
        ground_truth: GroundTruth,
        gt_valid: BoolArray,
        thresholds: Sequence[float],
        curve_index: int,
    ) -> MatchFunction:
        """Start a matching in which all ground truth is unmatched.

        Args:
            ground_truth: The G objects.
            gt_valid: (S, G) ground truth that is not ignored, in each slice.
            thresholds: The IoU thresholds to match at.
            curve_index: The index of the curves' threshold in `thresholds`.

        Returns:
            The function that matches shards of the images.
        """
