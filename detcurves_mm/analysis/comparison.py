"""Comparison of runs with a baseline, overall and per class, image and detection."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np

from ..evaluation.curves import IGNORED
from ..evaluation.reducers import ClassMeanReducer, WeightedMetrics
from ..evaluation.result import FORMAT_VERSION, UNDEFINED_VALUE, Result
from ..structures.geometry import Geometry, xywh_to_xyxy
from ..structures.records import Detections, Id
from ..utils.arrays import Array, FloatArray
from ..utils.errors import InputError
from ..utils.parallel import get_thread_count, run_parallel
from .bootstrap import Interval, resample_metrics
from .detection_matching import match_detections
from .faults.attribution import Cause, find_difference_causes

DEFAULT_MARGIN = 0.002
PIXEL_TOLERANCE, SCORE_TOLERANCE = 0.1, 1e-3
MAX_CANDIDATE_IMAGES, MAX_REPORTED_IMAGES = 128, 10
Verdict = Literal['identical', 'equivalent', 'different', 'undecided']


@dataclass(frozen=True, eq=False)
class Run:
    """An evaluated run, with a letter as its `name` and its path, or '', as its `source`."""

    name: str
    source: str
    result: Result


@dataclass(frozen=True)
class BoxCounts:
    """A partition of two runs' detections. A match has one class and an IoU of at least 0.5.

    Attributes:
        twins: The matches that are neither moved nor rescored.
        moved: The matches in which an xyxy coordinate differs by more than `PIXEL_TOLERANCE`.
        rescored: The other matches whose scores differ by more than `SCORE_TOLERANCE`.
        only_a: The unmatched detections of the baseline.
        only_b: The unmatched detections of the other run.
    """

    twins: int
    moved: int
    rescored: int
    only_a: int
    only_b: int


@dataclass(frozen=True)
class ClassDelta:
    """One class's primary metric in the baseline (`a`) and in the other run (`b`)."""

    name: str
    a: float
    b: float
    part: float  # The contributions of all classes sum to the overall difference.


@dataclass(frozen=True)
class ImageDelta:
    """One image's contribution to the difference in the primary metric."""

    image_id: Id
    file_name: str
    part: float  # The overall difference minus the difference without this image.
    boxes: BoxCounts


@dataclass(frozen=True)
class PairwiseComparison:
    """The comparison of one run with the baseline.

    Attributes:
        run: The run's name.
        verdict: The conclusion for the primary metric.
        delta: The run's value minus the baseline's, by metric key.
        causes: The likely causes of the difference, by descending effect.
        boxes: The outcome of matching the detections of the two runs.
        classes: The classes by descending absolute contribution. It is empty unless the primary
            metric is a mean over classes.
        images: The images with the largest absolute contributions, in descending order.
    """

    run: str
    verdict: Verdict
    delta: dict[str, Interval]
    causes: list[Cause]
    boxes: BoxCounts
    classes: list[ClassDelta] = field(repr=False)
    images: list[ImageDelta] = field(repr=False)


@dataclass(frozen=True, eq=False)
class Comparison:
    """The result of `compare`. `verdict`, `delta` and `causes` are those of the first contrast.

    Attributes:
        runs: All runs, starting with the baseline.
        contrasts: One comparison for each run after the baseline.
        margin: The equivalence margin of the primary metric.
        resamples: The number of bootstrap resamples.
        seed: The random seed of the bootstrap.
    """

    runs: tuple[Run, ...] = field(repr=False)
    contrasts: tuple[PairwiseComparison, ...]
    margin: float
    resamples: int
    seed: int

    @property
    def verdict(self) -> Verdict:
        return self.contrasts[0].verdict

    @property
    def delta(self) -> dict[str, Interval]:
        return self.contrasts[0].delta

    @property
    def causes(self) -> list[Cause]:
        return self.contrasts[0].causes

    @property
    def all_equivalent(self) -> bool:
        """Whether every run is identical or equivalent to the baseline."""
        return all(contrast.verdict in ('identical', 'equivalent') for contrast in self.contrasts)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints and `comparison.json` contains."""
        contrasts = [asdict(contrast) for contrast in self.contrasts]
        return {
            'format_version': FORMAT_VERSION,
            **{key: contrasts[0][key] for key in ('verdict', 'delta', 'causes')},
            'protocol': self.runs[0].result.protocol.name,
            'margin': self.margin,
            'resamples': self.resamples,
            'seed': self.seed,
            'runs': [
                {
                    'name': run.name,
                    'source': run.source,
                    'metrics': run.result.metrics,
                    'counts': run.result.counts,
                    'findings': [asdict(finding) for finding in run.result.findings],
                }
                for run in self.runs
            ],
            'contrasts': contrasts,
        }

    def to_json(self) -> str:
        """Return `to_dict` as JSON text."""
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + '\n'


def compare_runs(runs: Sequence[Run], margin: float, resample_count: int, seed: int) -> Comparison:
    """Compare evaluated runs with the first one.

    Args:
        runs: At least two runs with the same ground truth and protocol.
        margin: The equivalence margin of the primary metric.
        resample_count: The number of bootstrap resamples.
        seed: The random seed of the bootstrap.

    Returns:
        The comparison.
    """
    baseline, *candidates = runs
    baseline_samples, *candidate_samples = resample_metrics(
        [run.result for run in runs], resample_count, seed
    )
    contrasts = []
    for run, samples in zip(candidates, candidate_samples, strict=True):
        delta = {
            key: Interval.from_resamples(
                run.result.metrics[key] - baseline.result.metrics[key],
                samples[key] - baseline_samples[key],
            )
            for key in samples
        }
        contrasts.append(_compare_pair(baseline, run, delta, margin))
    return Comparison(tuple(runs), tuple(contrasts), float(margin), int(resample_count), int(seed))


def validate_margin(margin: float) -> None:
    """Raise `InputError` unless `margin` is a finite, non-negative number."""
    if not (isinstance(margin, Real) and 0 <= margin < math.inf):
        raise InputError(
            f'`margin` must be a finite, non-negative number such as {DEFAULT_MARGIN}, '
            f'got {margin!r}'
        )


def classify_interval(interval: Interval, margin: float) -> Verdict:
    """Return the verdict for the `interval` of a difference, given the equivalence `margin`."""
    if -margin <= interval.low and interval.high <= margin:
        return 'equivalent'
    return 'undecided' if interval.low <= 0 <= interval.high else 'different'


def are_identical(a: Detections, b: Detections) -> bool:
    """Return whether `a` and `b` contain the same detections and geometry, in any order."""
    if not np.array_equal(np.sort(a.score), np.sort(b.score)):  # avoids the slower row sort
        return False
    a_rows, b_rows = (np.column_stack(list(run.columns.values())) for run in (a, b))
    a_order, b_order = np.lexsort(a_rows.T), np.lexsort(b_rows.T)
    sorted_rows = a_rows[a_order]
    if not np.array_equal(sorted_rows, b_rows[b_order]):
        return False
    if a.geometry is None or b.geometry is None:
        return a.geometry is b.geometry or not len(a)
    return _have_same_shapes(a.geometry.select(a_order), b.geometry.select(b_order), sorted_rows)


def _have_same_shapes(a: Geometry, b: Geometry, sorted_rows: FloatArray) -> bool:
    """Compare N shapes, in any order within each group of equal rows in (N, K) `sorted_rows`."""
    if a.equals(b):
        return True
    offsets = np.flatnonzero((sorted_rows[1:] != sorted_rows[:-1]).any(axis=1)) + 1
    for group in np.split(np.arange(len(a)), offsets):
        unmatched = list(map(b.select, group[:, None]))
        for shape in map(a.select, group[:, None]):
            index = next((i for i, other in enumerate(unmatched) if shape.equals(other)), None)
            if index is None:
                return False
            del unmatched[index]
    return True


def _compare_pair(
    baseline: Run, run: Run, delta: dict[str, Interval], margin: float
) -> PairwiseComparison:
    """Complete the comparison of `run` with `baseline`, given the metric differences `delta`."""
    a, b = baseline.result, run.result
    is_identical = are_identical(a.inputs.detections, b.inputs.detections)

    def find_run_causes() -> list[Cause]:
        return [] if is_identical else find_difference_causes(a, b, (baseline.name, run.name))

    def compare_images() -> tuple[BoxCounts, list[ImageDelta]]:
        counts = _count_boxes_per_image(a.detections, b.detections)
        return BoxCounts(*counts.sum(axis=0).tolist()), _compute_image_deltas(a, b, counts)

    causes, (boxes, images) = run_parallel(
        [find_run_causes, compare_images], get_thread_count(len(a.detections) + len(b.detections))
    )
    primary_delta = delta[a.protocol.primary_metric]
    verdict = 'identical' if is_identical else classify_interval(primary_delta, margin)
    classes = _compute_class_deltas(a, b)
    return PairwiseComparison(run.name, verdict, delta, causes, boxes, classes, images)


def _count_boxes_per_image(a: Detections, b: Detections) -> Array:
    """Return (images, 5) counts, with the columns in the order of the fields of `BoxCounts`."""
    matches = match_detections(a, b)
    distances = np.abs(xywh_to_xyxy(a.boxes[matches.a]) - xywh_to_xyxy(b.boxes[matches.b]))
    is_moved = (distances > PIXEL_TOLERANCE).any(axis=1)
    is_rescored = ~is_moved & (np.abs(a.score[matches.a] - b.score[matches.b]) > SCORE_TOLERANCE)
    matched_images = a.image[matches.a]
    image_columns = [
        *(matched_images[mask] for mask in (~is_moved & ~is_rescored, is_moved, is_rescored)),
        np.delete(a.image, matches.a),
        np.delete(b.image, matches.b),
    ]
    return np.column_stack(
        [np.bincount(images, minlength=a.catalog.image_count) for images in image_columns]
    )


def _compute_class_deltas(a: Result, b: Result) -> list[ClassDelta]:
    """Split the difference in the primary metric among the classes that it averages, if any."""
    spec = a.protocol.primary_spec
    if not isinstance(spec.reducer, ClassMeanReducer):
        return []
    a_values, b_values = a.get_class_values(spec.key), b.get_class_values(spec.key)
    names = [name for name, value in a_values.items() if value != UNDEFINED_VALUE]
    if spec.class_slice:
        mask = spec.class_slice.get_mask(a.ground_truth.catalog)
        is_in_slice = dict(zip(a.class_names, mask, strict=True))
        names = [name for name in names if is_in_slice[name]]
    deltas = []
    for name in names:
        a_value, b_value = a_values[name], b_values[name]
        deltas.append(ClassDelta(name, a_value, b_value, (b_value - a_value) / len(names)))
    return sorted(deltas, key=lambda delta: -abs(delta.part))


def _compute_image_deltas(a: Result, b: Result, box_counts: Array) -> list[ImageDelta]:
    """Measure leave-one-out contributions, for the images whose matches differ most."""
    catalog, key = a.ground_truth.catalog, a.protocol.primary_metric
    estimates = np.abs(_estimate_image_contributions(b) - _estimate_image_contributions(a))
    candidate_count = min(MAX_CANDIDATE_IMAGES, np.count_nonzero(estimates))
    if not candidate_count:
        return []
    candidates = np.argsort(-estimates, kind='stable')[:candidate_count]
    weights = (np.arange(catalog.image_count)[:, None] != candidates).astype(np.uint8)
    a_values, b_values = (WeightedMetrics(run.match_result, [key])(weights)[key] for run in (a, b))
    contributions = (b.primary_value - a.primary_value) - (b_values - a_values)
    order = np.argsort(-np.abs(contributions), kind='stable')[:MAX_REPORTED_IMAGES]
    return [
        ImageDelta(
            catalog.image_ids[image],
            catalog.image_files[image],
            contribution,
            BoxCounts(*box_counts[image].tolist()),
        )
        for image, contribution in zip(
            candidates[order], contributions[order].tolist(), strict=True
        )
        if abs(contribution) > 1e-12
    ]


def _estimate_image_contributions(result: Result) -> FloatArray:
    """Return an (images,) heuristic: true positives minus false positives, discounted by rank."""
    detections, matches, spec = result.detections, result.match_result, result.protocol.primary_spec
    tp_fractions = matches.get_tp_fractions(spec)
    discounts = np.empty(len(detections))
    relative_ranks = np.arange(len(detections)) / max(result.curve.gt_count, 1)
    discounts[matches.score_order] = 1 / (1 + relative_ranks)
    contributions = tp_fractions * discounts - (1 - tp_fractions) * discounts**4
    contributions[matches.tp_increments == IGNORED] = 0
    if isinstance(spec.reducer, ClassMeanReducer):  # Each class with ground truth has equal weight.
        gt_counts = matches.gt_counts[0][detections.label]
        contributions = np.where(gt_counts > 0, contributions / np.maximum(gt_counts, 1), 0)
    return np.bincount(detections.image, contributions, detections.catalog.image_count)
