"""The scaling of time and memory with the dataset size. Every size runs in a new process."""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle, islice
from multiprocessing import get_context
from typing import Any, NamedTuple, TypeVar

import numpy as np

import detcurves_mm as dc
from detcurves_mm.structures.geometry import xywh_to_xyxy

from .data import SHAPES, DatasetShape, generate_images
from .timing import measure_median_seconds

T = TypeVar('T')

IMAGES_PER_UPDATE = 50
MAX_UNIQUE_IMAGES = 1000


class _StreamMeasurement(NamedTuple):
    update_seconds: float
    compute_seconds: float
    peak_gigabytes: float


def benchmark_scaling(shape: DatasetShape, seed: int) -> None:
    """Compare the time and memory for `shape` with those for ten times as many images."""
    large_shape = replace(shape, image_count=10 * shape.image_count)
    base_costs = _run_in_new_process(_measure_costs, shape, seed)
    large_costs = _run_in_new_process(_measure_costs, large_shape, seed)
    print(f'  {"ten times the images":28}{"1x":>11}{"10x":>11}')
    for label, base_cost in base_costs.items():
        large_cost = large_costs[label]
        print(f'  {label:28}{base_cost:11.3f}{large_cost:11.3f}{large_cost / base_cost:7.1f}x')


def benchmark_large_stream(seed: int, detection_count: int = 50_000_000) -> None:
    """Measure `Evaluator` on `detection_count` COCO-like detections, and the peak RSS."""
    image_count = detection_count // SHAPES['coco'].detections_per_image
    shape = replace(SHAPES['coco'], image_count=image_count)
    measurement = _run_in_new_process(_measure_stream, shape, seed)
    print(
        f'  {detection_count:,} detections through Evaluator: '
        f'update {measurement.update_seconds:.1f} s, compute {measurement.compute_seconds:.1f} s, '
        f'peak memory {measurement.peak_gigabytes:.2f} GB'
    )


def _measure_costs(shape: DatasetShape, seed: int) -> dict[str, float]:
    """Return the evaluation times and the increase of the peak RSS, by row label."""
    _measure_stream(SHAPES['small'], seed)  # The warm-up loads the libraries and kernels.
    initial_gigabytes = _get_peak_gigabytes()
    evaluator = dc.Evaluator()
    update_seconds = _measure_updates(evaluator, shape, seed)
    result = evaluator.compute()
    added_gigabytes = _get_peak_gigabytes() - initial_gigabytes
    return {
        'Evaluator, s': update_seconds + measure_median_seconds(evaluator.compute, 3),
        'loaded data to metrics, s': measure_median_seconds(
            lambda: dc.evaluate(result.ground_truth, result.detections)
        ),
        'added memory, GB': added_gigabytes,
    }


def _measure_stream(shape: DatasetShape, seed: int) -> _StreamMeasurement:
    """Measure a single pass of a generated dataset through `Evaluator`."""
    evaluator = dc.Evaluator()
    update_seconds = _measure_updates(evaluator, shape, seed)
    start = time.perf_counter()
    counts = evaluator.compute().counts
    assert counts['images'] == shape.image_count
    return _StreamMeasurement(update_seconds, time.perf_counter() - start, _get_peak_gigabytes())


def _measure_updates(evaluator: dc.Evaluator, shape: DatasetShape, seed: int) -> float:
    """Pass lazily generated images to `evaluator`, and return the seconds spent in `update`."""
    images, seconds = _generate_tensors(shape, seed), 0.0
    while batch := list(islice(images, IMAGES_PER_UPDATE)):
        start = time.perf_counter()
        evaluator.update(*zip(*batch, strict=True))
        seconds += time.perf_counter() - start
    return seconds


def _generate_tensors(
    shape: DatasetShape, seed: int
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield the prediction and the target of every image, with xyxy boxes."""
    import torch

    def convert_to_tensors(**columns: Any) -> dict[str, Any]:
        return {key: torch.from_numpy(column) for key, column in columns.items()}

    # Generation is much slower than evaluation, so the images repeat with rescaled scores.
    rng = np.random.default_rng(seed)
    unique_count = min(shape.image_count, MAX_UNIQUE_IMAGES)
    unique_images = generate_images(replace(shape, image_count=unique_count), rng)
    for image in islice(cycle(unique_images), shape.image_count):
        scores = image.scores * np.float32(rng.uniform(0.9, 1))
        prediction = convert_to_tensors(boxes=image.boxes, labels=image.labels, scores=scores)
        target = convert_to_tensors(
            boxes=xywh_to_xyxy(image.gt_boxes),
            labels=image.gt_labels,
            area=image.gt_areas,
            iscrowd=image.gt_is_crowd,
        )
        yield prediction, target


def _get_peak_gigabytes() -> float:
    """Return the peak RSS of this process."""
    bytes_per_unit = 1 if sys.platform == 'darwin' else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def _run_in_new_process(function: Callable[..., T], *arguments: object) -> T:
    # A spawned process would inherit this process's peak RSS. The fork server's is small.
    with ProcessPoolExecutor(1, get_context('forkserver')) as pool:
        return pool.submit(function, *arguments).result()
