"""Paired confidence intervals from a seeded bootstrap over images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral

import numpy as np

from ..evaluation.reducers import WeightedMetrics
from ..evaluation.result import Result
from ..utils.arrays import Array, FloatArray
from ..utils.errors import InputError
from ..utils.parallel import get_thread_count, run_parallel
from ..utils.progress import show_progress

DEFAULT_RESAMPLE_COUNT = 1000
MIN_RESAMPLE_COUNT, MAX_RESAMPLE_COUNT = 100, 100_000
BATCH_SIZE = 32  # resamples that share one pass over the detections


@dataclass(frozen=True)
class Interval:
    """The difference `value` in a metric, with its 95% confidence interval [`low`, `high`]."""

    value: float
    low: float
    high: float

    @classmethod
    def from_resamples(cls, value: float, resampled: FloatArray) -> 'Interval':
        """Build a percentile interval, extended on one side to cover the estimator's bias.

        AP is biased for a class with few objects. The resamples have the same bias relative to
        `value` as `value` has relative to the population, so the correction is twice that bias.
        The correction never moves a bound across 0.

        Args:
            value: The difference on the full set of images.
            resampled: (R,) differences on the resamples.

        Returns:
            An interval that contains `value`.
        """
        low, high = np.quantile(resampled, [0.025, 0.975]).tolist()
        bias = 2 * (float(resampled.mean()) - value)
        low = max(low - max(bias, 0), low / 4 if low >= 0 else -np.inf)
        high = min(high - min(bias, 0), high / 4 if high <= 0 else np.inf)
        return cls(value, min(low, value), max(high, value))


def validate_resampling(resamples: int, seed: int) -> None:
    """Raise `InputError` unless `resamples` and `seed` are integers in their allowed ranges."""
    if not (
        isinstance(resamples, Integral) and MIN_RESAMPLE_COUNT <= resamples <= MAX_RESAMPLE_COUNT
    ):
        raise InputError(
            f'`resamples` must be an integer in [{MIN_RESAMPLE_COUNT}, {MAX_RESAMPLE_COUNT}], '
            f'got {resamples!r}'
        )
    if not (isinstance(seed, Integral) and seed >= 0):
        raise InputError(f'`seed` must be a non-negative integer, got {seed!r}')


def resample_primary_metric(
    results: Sequence[Result], resample_count: int = DEFAULT_RESAMPLE_COUNT, seed: int = 0
) -> FloatArray:
    """Return the (results, resample_count) primary metrics; see `resample_metrics`."""
    resampled = resample_metrics(results, resample_count, seed, primary_only=True)
    return np.vstack([values for metrics in resampled for values in metrics.values()])


def resample_metrics(
    results: Sequence[Result], resample_count: int, seed: int, primary_only: bool = False
) -> list[dict[str, FloatArray]]:
    """Evaluate all results on the same resamples of the images, so that differences are paired.

    Args:
        results: Evaluations of the same images. Their protocols and ground truth may differ.
        resample_count: The number of resamples, R.
        seed: The random seed.
        primary_only: If False, also compute every metric with `has_interval`.

    Returns:
        For each result, the (R,) values by metric key.

    Raises:
        InputError: If the images differ, or `resample_count` or `seed` is invalid.
    """
    validate_resampling(resample_count, seed)
    if len({result.ground_truth.catalog.image_ids for result in results}) > 1:
        raise InputError('a paired bootstrap needs results on the same images, in the same order')
    image_count = results[0].ground_truth.catalog.image_count
    evaluators = []
    for result in results:
        keys = {result.protocol.primary_metric}
        if not primary_only:
            keys.update(spec.key for spec in result.protocol.metrics if spec.has_interval)
        evaluators.append(WeightedMetrics(result.match_result, keys))

    def evaluate_batch(batch_index: int) -> list[dict[str, FloatArray]]:
        weights = sample_image_weights(image_count, seed, batch_index)
        metrics = [evaluator(weights) for evaluator in evaluators]
        advance(min(BATCH_SIZE, resample_count - batch_index * BATCH_SIZE))
        return metrics

    batch_count = math.ceil(resample_count / BATCH_SIZE)
    jobs = [partial(evaluate_batch, batch_index) for batch_index in range(batch_count)]
    thread_count = get_thread_count(BATCH_SIZE * sum(len(result.detections) for result in results))
    with show_progress('resampling', resample_count, 'resamples') as advance:
        outputs = run_parallel(jobs, thread_count)
    return [
        {key: np.hstack([batch[key] for batch in batches])[:resample_count] for key in batches[0]}
        for batches in zip(*outputs, strict=True)
    ]


def sample_image_weights(image_count: int, seed: int, batch_index: int) -> Array:
    """Sample one batch of resamples, with replacement.

    Args:
        image_count: The number of images, and the size of each resample.
        seed: The random seed.
        batch_index: Selects an independent random stream, so that thread order has no effect.

    Returns:
        (image_count, BATCH_SIZE) uint8 number of occurrences of each image in each resample.
    """
    rng = np.random.default_rng([seed, batch_index])
    images = rng.integers(max(image_count, 1), size=(image_count, BATCH_SIZE))
    flat_indices = (images * BATCH_SIZE + np.arange(BATCH_SIZE)).ravel()
    return np.bincount(flat_indices, minlength=images.size).reshape(images.shape).astype(np.uint8)
