"""The end of a distributed evaluation: rank 0 gathers the shards, and broadcasts the outcome.

Errors are sent as values, so no rank waits forever when another one fails.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mmengine.dist import broadcast_object_list, gather_object, get_rank

from ..utils.arrays import Array
from ..utils.errors import InputError
from .epoch import EpochShard
from .leaf_datasets import ImageKey

Metrics = dict[str, float]


def evaluate_on_all_ranks(
    get_shard: Callable[[], EpochShard],
    dataset_keys: Sequence[ImageKey],
    size: int,
    compute_metrics: Callable[[list[EpochShard], Array], Metrics],
) -> Metrics:
    """Merge the ranks' samples. Every rank must call this function, even with no samples.

    Args:
        get_shard: Returns this rank's samples.
        dataset_keys: This rank's keys of the dataset's images.
        size: The number of samples without the sampler's padding.
        compute_metrics: Called on rank 0 with all shards, and the (size,) indices of the samples.

    Returns:
        The result of `compute_metrics`, on every rank.
    """
    try:
        shard = get_shard()
        # Each machine may have its own image paths, so a key is sent as its index in the dataset.
        key_indices = {key: index for index, key in enumerate(dataset_keys)}
        message: Any = _replace_keys(shard, [key_indices.get(key, key) for key in shard.keys])
    except Exception as error:
        message = _make_picklable(error)
    messages = gather_object(message)
    if messages is None:
        return _raise_if_error(_broadcast(None))
    try:
        shards = [
            _replace_keys(shard, [dataset_keys[k] if isinstance(k, int) else k for k in shard.keys])
            for shard in map(_raise_if_error, messages)
        ]
        metrics = compute_metrics(shards, _interleave_rank_results(shards)[:size])
    except Exception as error:
        _broadcast(_make_picklable(error))
        raise
    return _broadcast(metrics)


def _interleave_rank_results(shards: Sequence[EpochShard]) -> Array:
    """Return the sample indices in the sampler's round-robin order, in which padding is last."""
    rounds = np.concatenate([np.arange(len(shard.keys)) for shard in shards])
    return np.argsort(rounds, kind='stable')


def _replace_keys(shard: EpochShard, keys: list[Any]) -> EpochShard:
    return replace(shard, keys=keys)


def _broadcast(message: Any) -> Any:
    objects = [message]
    broadcast_object_list(objects)
    return message if get_rank() == 0 else objects[0]


def _make_picklable(error: Exception) -> Exception:
    if isinstance(error, InputError):
        return InputError(str(error))
    return RuntimeError(f'rank {get_rank()} failed: {type(error).__name__}: {error}')


def _raise_if_error(message: Any) -> Any:
    if isinstance(message, Exception):
        raise message
    return message
