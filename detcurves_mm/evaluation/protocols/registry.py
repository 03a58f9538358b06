"""The registry of protocols. Every module in this package is imported to fill it."""

import importlib
import math
import pkgutil
from collections.abc import Callable, Sequence
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from ...utils.errors import InputError
from .base import UNLIMITED_DETS, Protocol, ProtocolOptions

MAX_IOU_THRESHOLDS = 60  # matches use one bit of an int64 for each
ProtocolBuilder = Callable[[str, ProtocolOptions], Protocol]
_BUILDERS: dict[str, ProtocolBuilder] = {}


def register_protocol(*names: str) -> Callable[[ProtocolBuilder], ProtocolBuilder]:
    """Return a decorator that registers a builder under each of the lowercase `names`."""

    def register(builder: ProtocolBuilder) -> ProtocolBuilder:
        _BUILDERS.update(dict.fromkeys(names, builder))
        return builder

    return register


def get_protocol_names() -> list[str]:
    """Return the registered names, sorted."""
    _import_protocol_modules()
    return sorted(_BUILDERS)


def build_protocol(
    name: str,
    *,
    iou_thr: float = 0.5,
    iou_thrs: float | Sequence[float] | None = None,
    max_dets: int | Sequence[int] | None = None,
    max_fppi: float = 1.0,
    input_size: int | None = None,
) -> Protocol:
    """Build a registered protocol.

    Args:
        name: The protocol's name, in any letter case.
        iou_thr: The IoU threshold of the ROC, PR and F1 curves.
        iou_thrs: The IoU thresholds that AP averages over. The default is the protocol's.
        max_dets: The limit on detections per image and class, or pycocotools' `maxDets` list.
        max_fppi: The AUC covers 0 to this many false positives per image.
        input_size: The `imgsz` of YOLOv5's val.py, or 0 for detections from another program.

    Returns:
        The protocol with these options.

    Raises:
        InputError: If `name` is unknown or an option is invalid.

    >>> [spec.key for spec in build_protocol('coco', max_dets=300).metrics][6:10]
    ['AR@1', 'AR@10', 'AR@300', 'AR_s@300']
    """
    names, registered_name = get_protocol_names(), str(name).lower()
    if registered_name not in names:
        raise InputError(f'unknown protocol {name!r}; choose from {", ".join(names)}')
    thresholds, limits = _to_list(iou_thrs), _to_list(max_dets)
    if not _is_iou_threshold(iou_thr):
        raise InputError(f'`iou_thr` must be in (0, 1], got {iou_thr!r}')
    if not all(map(_is_iou_threshold, thresholds)):
        raise InputError(f'`iou_thrs` must be in (0, 1], got {thresholds}')
    if len(thresholds) > MAX_IOU_THRESHOLDS:
        raise InputError(
            f'`iou_thrs` can have at most {MAX_IOU_THRESHOLDS} values, got {len(thresholds)}'
        )
    if not all(
        isinstance(limit, Integral) and 0 < int(limit) <= UNLIMITED_DETS for limit in limits
    ):
        raise InputError(f'`max_dets` must be integers in [1, {UNLIMITED_DETS:,}], got {limits}')
    if not (isinstance(max_fppi, Real) and 0 < max_fppi < math.inf):
        raise InputError(f'`max_fppi` must be a finite number above 0, got {max_fppi!r}')
    if not (input_size is None or (isinstance(input_size, Integral) and input_size >= 0)):
        raise InputError(f'`input_size` must be a non-negative integer, got {input_size!r}')
    options = ProtocolOptions(
        iou_thr=float(iou_thr),
        iou_thrs=tuple(map(float, thresholds)),
        max_dets=tuple(map(int, limits)),
        max_fppi=float(max_fppi),
        input_size=input_size,
    )
    return _BUILDERS[registered_name](registered_name, options)


def rebuild_protocol(protocol: Protocol, **changes: Any) -> Protocol:
    """Build `protocol` again, with the `build_protocol` options in `changes` replaced."""
    return build_protocol(protocol.name, **{**vars(protocol.options), **changes})


@cache
def _import_protocol_modules() -> None:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f'.{module.name}', __package__)


def _is_iou_threshold(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) <= 1


def _to_list(value: Any) -> list[Any]:
    return [] if value is None else np.ravel(value).tolist()
