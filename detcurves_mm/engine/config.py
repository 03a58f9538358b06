"""Evaluator configs: adding the metric, and translating the keys of CocoMetric and VOCMetric."""

from collections.abc import Mapping
from typing import Any

from ..evaluation.protocols.base import Protocol
from ..evaluation.protocols.registry import build_protocol, rebuild_protocol
from ..utils.errors import InputError, format_values
from .publisher import log_message

METRIC_TYPE = 'DetCurvesMetric'
# An added metric copies these keys, so that it evaluates the same data with the same settings.
_COPIED_KEYS = {
    'CocoMetric': (
        *('ann_file', 'backend_args', 'classwise', 'format_only'),
        *('iou_thrs', 'proposal_nums'),
    ),
    'VOCMetric': ('eval_mode', 'iou_thrs'),
}
_PROTOCOL_BY_EVAL_MODE = {'11points': 'voc07', 'area': 'voc12'}
# These keys do not affect the expected values. `sort_categories` is among them because classes are
# matched by name.
_IGNORED_KEYS = ('collect_device', 'collect_dir', 'sort_categories', 'use_mp_eval')
_UNSUPPORTED_KEY_REMEDY = (
    "List both mmdet's metric and DetCurvesMetric in the evaluator, or remove the inherited keys "
    'with _delete_=True.'
)


def add_detcurves_metric(evaluator: Any) -> Any:
    """Append `DetCurvesMetric` to an evaluator's metrics, unless it is one of them.

    Args:
        evaluator: The config of one metric, a list of them, or a config with the key `metrics`.

    Returns:
        The evaluator's new config. The argument is not modified.
    """
    if isinstance(evaluator, Mapping) and 'metrics' in evaluator:
        if 'dataset_prefixes' not in evaluator:
            return {**evaluator, 'metrics': add_detcurves_metric(evaluator['metrics'])}
        if METRIC_TYPE not in map(get_type_name, evaluator['metrics']):
            log_message(
                f'{METRIC_TYPE} was not added, because the evaluator takes one metric per dataset'
            )
        return evaluator
    metrics = [evaluator] if isinstance(evaluator, Mapping) else list(evaluator)
    if METRIC_TYPE in map(get_type_name, metrics):
        return evaluator
    added_metric = {'type': METRIC_TYPE}
    for metric in metrics:
        if (type_name := get_type_name(metric)) in _COPIED_KEYS:
            added_metric |= {key: metric[key] for key in _COPIED_KEYS[type_name] if key in metric}
            if type_name == 'VOCMetric':
                added_metric.setdefault('eval_mode', '11points')
            break
    return [*metrics, added_metric]


def resolve_protocol(
    name: str | None, options: dict[str, Any], inherited: dict[str, Any]
) -> Protocol:
    """Build the metric's protocol.

    Args:
        name: The protocol's name, or None to derive it from `inherited`.
        options: The options of `build_protocol`. They take precedence over `inherited`.
        inherited: The keys that the config inherits from CocoMetric or VOCMetric.

    Returns:
        The protocol.

    Raises:
        InputError: An inherited key or value is not supported.
    """
    remaining = {key: value for key, value in inherited.items() if value is not None}
    metrics = _convert_to_list(remaining.pop('metric', ()))
    if unsupported_metrics := [metric for metric in metrics if metric not in ('bbox', 'mAP')]:
        raise InputError(
            f"{METRIC_TYPE} evaluates boxes, so `metric` must be 'bbox' or 'mAP', got "
            f'{format_values(unsupported_metrics)}. {_UNSUPPORTED_KEY_REMEDY}'
        )
    eval_mode = remaining.pop('eval_mode', '11points' if 'mAP' in metrics else None)
    if eval_mode not in (None, *_PROTOCOL_BY_EVAL_MODE):
        raise InputError(
            f'`eval_mode` must be one of {format_values(_PROTOCOL_BY_EVAL_MODE)}, got {eval_mode!r}'
        )
    protocol = build_protocol(name or _PROTOCOL_BY_EVAL_MODE.get(eval_mode, 'coco'), **options)
    proposal_nums = remaining.pop('proposal_nums', None)
    # `eval_mode` identifies VOCMetric, whose mAP does not depend on its `proposal_nums`.
    if options['max_dets'] is None and eval_mode is None and protocol.inherits_proposal_nums:
        protocol = rebuild_protocol(protocol, max_dets=proposal_nums)

    metric_keys = [spec.key for spec in protocol.metrics]
    metric_items = _convert_to_list(remaining.pop('metric_items', ()))
    if unknown_items := [item for item in metric_items if item not in metric_keys]:
        raise InputError(
            f'with these options, `metric_items` must be among {", ".join(metric_keys)}, got '
            f"{format_values(unknown_items)}. Set max_dets=(100, 300, 1000) for CocoMetric's keys."
        )
    if unsupported_keys := [key for key in remaining if key not in _IGNORED_KEYS]:
        raise InputError(
            f'{METRIC_TYPE} does not support {format_values(unsupported_keys)}. '
            f'{_UNSUPPORTED_KEY_REMEDY}'
        )
    return protocol


def get_type_name(config: Mapping[str, Any]) -> str:
    """Return the unscoped name of `config['type']`, which is a name, a scoped name or a class."""
    config_type = config.get('type')
    return str(getattr(config_type, '__name__', config_type)).rpartition('.')[2]


def _convert_to_list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else list(value)
