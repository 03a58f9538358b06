"""The inputs and outputs that all fault searches share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...structures.geometry import Geometry
from ...structures.records import Catalog, Detections, GroundTruth
from ...utils.arrays import Array, BoolArray, FloatArray
from .hypotheses import Hypothesis


@dataclass(frozen=True, eq=False)
class Correction:
    """A change to one run. Its arrays cover all N detections, so corrections combine in any order.

    Attributes:
        run_index: The index into `RunPair.runs`; 0 in a check against the ground truth.
        columns: Replacement columns of `Detections`, by field name.
        drop_mask: (N,) True for the detections to remove.
    """

    run_index: int
    columns: Mapping[str, Array | Geometry] = field(default_factory=dict)
    drop_mask: BoolArray | None = None


@dataclass(frozen=True, eq=False)
class Fault:
    """A hypothesis that the data supports, and the corrections that remove its effect."""

    hypothesis: Hypothesis
    corrections: tuple[Correction, ...]


@dataclass(frozen=True, eq=False)
class RunPair:
    """Two runs on the same ground truth, and the names that messages use for them."""

    ground_truth: GroundTruth
    runs: tuple[Detections, Detections]
    names: tuple[str, str]

    def correct_faults(self, faults: Sequence[Fault]) -> 'RunPair':
        """Return a copy with the corrections of `faults` applied to both runs."""
        corrections = collect_corrections(faults)
        first, second = (
            apply_corrections(run, select_run_corrections(corrections, run_index))
            for run_index, run in enumerate(self.runs)
        )
        return replace(self, runs=(first, second))


def collect_corrections(faults: Iterable[Fault]) -> tuple[Correction, ...]:
    """Return the distinct corrections of `faults`, in order."""
    return tuple(dict.fromkeys(correction for fault in faults for correction in fault.corrections))


def select_run_corrections(
    corrections: Iterable[Correction], run_index: int
) -> tuple[Correction, ...]:
    """Return the `corrections` that apply to the run at `run_index`."""
    return tuple(correction for correction in corrections if correction.run_index == run_index)


def apply_corrections(detections: Detections, corrections: Iterable[Correction]) -> Detections:
    """Replace the corrected columns of `detections`, then remove the dropped rows."""
    columns: dict[str, Any] = {}
    drop_masks = []
    for correction in corrections:
        columns.update(correction.columns)
        if correction.drop_mask is not None:
            drop_masks.append(correction.drop_mask)
    if columns:
        detections = replace(detections, **columns)
    if drop_masks:
        detections = detections.select_rows(np.flatnonzero(~np.any(drop_masks, axis=0)))
    return detections


def get_image_sizes(catalog: Catalog, image_indices: Array | None = None) -> FloatArray:
    """Look up image sizes.

    Args:
        catalog: The catalog that lists the images.
        image_indices: (N,) indices into the catalog. By default, all images.

    Returns:
        (N, 2) widths and heights in pixels, with NaN where the size is unknown.
    """
    sizes = catalog.optional_image_sizes
    if image_indices is not None:
        sizes = tuple(sizes[index] for index in image_indices.tolist())
    return np.array([size or (np.nan, np.nan) for size in sizes], np.float64).reshape(-1, 2)
