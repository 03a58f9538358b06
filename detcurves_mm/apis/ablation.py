"""`explain`: ablation of the differences between two test configs of one ported model."""

import contextlib
import logging
import os
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.device import get_device
from mmengine.registry import METRICS, MODELS, TRANSFORMS, init_default_scope
from mmengine.runner import Runner
from mmengine.utils.dl_utils import set_multi_processing

from .. import register
from ..analysis.ablation import Explanation, SettingChange
from ..datasets.transforms import META_KEYS, DarknetResize, YOLOv5Letterbox, parse_size
from ..engine.config import METRIC_TYPE, add_detcurves_metric, get_type_name
from ..engine.epoch import Epoch, EpochCollector, EpochSetup, EpochShard
from ..engine.ground_truth import load_annotations
from ..engine.leaf_datasets import get_class_names, get_leaf_datasets
from ..engine.metric import DetCurvesMetric
from ..evaluation.protocols.base import Protocol
from ..evaluation.protocols.registry import build_protocol, rebuild_protocol
from ..evaluation.result import Result
from ..formats.ownership import InputFiles, OutputDirectory
from ..models.yolo.detector import (
    PortedYOLO,
    build_decoder,
    get_image_geometry,
    resolve_head_settings,
)
from ..models.yolo.graph import ModelSpec
from ..models.yolo.postprocess import NMSConfig, PostprocessConfig, postprocess
from ..models.yolo.recipes import RECIPES, get_recipe_resize, get_recipe_test_cfg
from ..reports.ablation import EXPLANATION_FILES, write_explanation
from ..utils.errors import InputError
from ..utils.fileio import PathLike
from ..utils.progress import show_progress
from .launch import require_mmdet

# The settings of a test config by name, in execution order: `resize`, the head's arguments, the
# fields of `PostprocessConfig`, and `protocol`.
Settings = dict[str, Any]
_POSTPROCESS_KEYS = tuple(config_field.name for config_field in fields(PostprocessConfig))


@dataclass(frozen=True)
class InputConfig:
    """The `resize` setting. Two instances are equal if they produce the same network inputs."""

    transforms: tuple[str, ...]  # the reprs of the pipeline's image transforms
    batch_size: int | None  # None if the padding does not depend on the batch
    has_batch_sampler: bool
    description: str = field(compare=False)
    size: tuple[int, int] = field(compare=False)
    dataloader: Mapping[str, Any] = field(compare=False)

    @classmethod
    def from_dataloader(cls, dataloader: Mapping[str, Any]) -> 'InputConfig':
        """Build the setting from a config's `test_dataloader`."""
        pipeline = dataloader['dataset']['pipeline']
        resize_cfg = pipeline[_find_resize_index(pipeline)]
        resize = TRANSFORMS.build(resize_cfg)
        width, height = parse_size(resize_cfg.get('size') or resize_cfg.get('scale'))
        batch_size = dataloader.get('batch_size', 1)
        if isinstance(resize, DarknetResize):
            mode, batch_size = 'letterbox' if resize.letterbox else 'stretch', None
        elif not isinstance(resize, YOLOv5Letterbox):
            mode = 'keep_ratio' if resize_cfg.get('keep_ratio') else 'mmdet stretch'
        elif resize.rect_stride:
            mode = 'rect'
        else:
            mode, batch_size = 'square', None
        description = f'{mode} {width}' if width == height else f'{mode} {width}x{height}'
        if batch_size:
            description += f', batch {batch_size}'
        transforms = tuple(
            repr(TRANSFORMS.build(transform))
            for transform in pipeline
            if get_type_name(transform) not in ('LoadAnnotations', 'PackDetInputs')
        )
        has_sampler = batch_size not in (None, 1) and bool(dataloader.get('batch_sampler'))
        return cls(transforms, batch_size, has_sampler, description, (width, height), dataloader)


def explain(
    config: PathLike,
    checkpoint: PathLike,
    against: PathLike,
    *,
    protocol: str | None = None,
    out: PathLike | None = None,
) -> Explanation:
    """Attribute the metric difference between two test configs of a ported model to their settings.

    The settings that differ are changed one at a time, and the model is evaluated after every
    change. Like an mmengine Runner, this sets the default scope and the multiprocessing start
    method from `config`.

    Args:
        config: The start config, of a model from `port`.
        checkpoint: The model.pth of that model.
        against: The target: 'darknet', 'darknet-map', 'yolov5', 'mmdet', or the path of another
            config with the same model and data.
        protocol: The target's evaluation protocol. The default is that of the target config, or
            for a recipe that of `config`.
        out: A directory for explanation.json, waterfall.png and report.html. By default no files
            are written.

    Returns:
        The primary metric at both ends, and each setting's contribution to the difference.

    Raises:
        InputError: If an argument or file is invalid, if mmdet is not installed, or if an output
            file would replace an input or a user's file.
    """
    against = os.fspath(against)
    if out is not None:
        inputs = InputFiles(paths=[config, checkpoint, against])
        OutputDirectory(Path(out), inputs).check_names(EXPLANATION_FILES)
    require_mmdet()
    register()
    with contextlib.redirect_stdout(sys.stderr):  # mmengine and pycocotools log to stdout
        explanation = _run_ablation(Path(config), Path(checkpoint), against, protocol)
    if out is not None:
        write_explanation(explanation, Path(out))
    return explanation


def get_config_settings(config: Mapping[str, Any], spec: ModelSpec, protocol: Protocol) -> Settings:
    """Return the settings of `config`. Head arguments that it omits are taken from `spec`."""
    head = dict(config['model'].get('bbox_head') or {})
    head.pop('type', None)
    test_cfg = head.pop('test_cfg', config['model'].get('test_cfg'))
    return {
        'resize': InputConfig.from_dataloader(config['test_dataloader']),
        **resolve_head_settings(spec, head),
        **vars(PostprocessConfig.from_test_cfg(test_cfg)),
        'protocol': protocol,
    }


def get_recipe_settings(recipe: str, start: Settings, spec: ModelSpec) -> Settings:
    """Return `start` with the post-processing and resize of `recipe`, at the same input size."""
    dataloader = start['resize'].dataloader
    resize = get_recipe_resize(recipe, spec, start['resize'].size)
    pipeline = list(dataloader['dataset']['pipeline'])
    pipeline[_find_resize_index(pipeline) :] = [
        resize.transform,
        dict(type='PackDetInputs', meta_keys=META_KEYS),
    ]
    dataloader = dict(
        dataloader,
        batch_size=resize.batch_size,
        batch_sampler=dict(type='RectBatchSampler') if resize.is_rect else None,
        dataset={**dataloader['dataset'], 'pipeline': pipeline},
    )
    postprocess_config = PostprocessConfig.from_test_cfg(get_recipe_test_cfg(recipe, spec))
    return {**start, 'resize': InputConfig.from_dataloader(dataloader), **vars(postprocess_config)}


def build_ablation_steps(
    start: Settings, end: Settings
) -> tuple[list[SettingChange], list[Settings]]:
    """Build the sequence that transforms `start` into `end`, one setting at a time.

    Returns:
        changes: The settings that differ, in execution order.
        sequence: `start`, then the settings after each change.
    """
    changes, sequence = [], [start]
    for name, value in end.items():
        if value != start[name]:
            before, after = _get_display_value(name, start[name]), _get_display_value(name, value)
            changes.append(SettingChange(name, before, after))
            sequence.append({**sequence[-1], name: value})
    return changes, sequence


def _run_ablation(
    config_path: Path, checkpoint_path: Path, against: str, protocol_name: str | None
) -> Explanation:
    if against not in RECIPES and not Path(against).is_file():
        raise InputError(
            f'`against` must be a config file or one of {", ".join(RECIPES)}, got {against!r}'
        )
    config = _read_config(config_path)
    init_default_scope(config.get('default_scope') or 'mmdet')
    set_multi_processing(**config.get('env_cfg', {}).get('mp_cfg', {}))
    model, metric = _load_model(config, checkpoint_path), _build_metric(config)
    spec = model.backbone.loaded_network.description
    start = get_config_settings(config, spec, metric.protocol)
    if against in RECIPES:
        end = get_recipe_settings(against, start, spec)
    else:
        target_config = _read_config(Path(against))
        target_invariants = _get_invariants(target_config)
        for name, value in _get_invariants(config).items():
            if value != target_invariants[name]:
                raise InputError(f'{against} differs in its {name}, which both configs must share')
        end = get_config_settings(target_config, spec, _build_metric(target_config).protocol)
    if protocol_name:
        end['protocol'] = build_protocol(protocol_name)
    if (end_metric := end['protocol'].primary_metric) != metric.protocol.primary_metric:
        raise InputError(
            f"the target's protocol must have the primary metric {metric.protocol.primary_metric}, "
            f'got {end_metric}'
        )
    changes, sequence = build_ablation_steps(start, end)
    results = _evaluate_sequence(sequence, model, metric)
    return Explanation.from_results(
        changes, results, *_get_display_names(config_path, Path(against))
    )


def _evaluate_sequence(
    sequence: Sequence[Settings], model: PortedYOLO, metric: DetCurvesMetric
) -> Iterator[Result]:
    """Yield one result per item. Consecutive items with equal inputs share one network pass."""
    for input_config, items in groupby(sequence, itemgetter('resize')):
        group = list(items)
        dataloader = Runner.build_dataloader(deepcopy(dict(input_config.dataloader)), seed=0)
        datasets = get_leaf_datasets(dataloader.dataset)
        class_names = get_class_names(dataloader.dataset.metainfo)
        input_size = max(dataset.yolov5_input_size for dataset in datasets)
        setups_by_protocol = {}
        for protocol in {settings['protocol'] for settings in group}:
            annotations = load_annotations(
                metric.ann_file, metric.backend_args, datasets, class_names, protocol
            )
            if not (annotations.ground_truth.is_annotated and len(annotations.ground_truth)):
                raise InputError(
                    f'the test data has no ground truth, so {protocol.primary_metric} is undefined'
                )
            setups_by_protocol[protocol] = EpochSetup(
                rebuild_protocol(protocol, input_size=input_size), class_names, annotations
            )
        epoch_setups = [setups_by_protocol[settings['protocol']] for settings in group]
        shards = _collect_detections(dataloader, model, group, epoch_setups)
        for epoch_setup in epoch_setups:
            shard = shards.pop(0)  # releases the detections once they are evaluated
            yield Epoch(epoch_setup, [shard], np.arange(len(shard.keys))).evaluate()


@torch.no_grad()
def _collect_detections(
    dataloader: Any, model: PortedYOLO, group: list[Settings], epoch_setups: list[EpochSetup]
) -> list[EpochShard]:
    """Run the network once per batch, and post-process its output under every item of `group`."""
    decoders = list(map(build_decoder, group))
    configs = [
        PostprocessConfig(**{key: settings[key] for key in _POSTPROCESS_KEYS}) for settings in group
    ]
    log_warning = logging.getLogger(__name__).warning
    collectors = [EpochCollector(setup, False, log_warning) for setup in epoch_setups]
    with show_progress('running inference', len(dataloader.dataset), 'images') as advance:
        for data in dataloader:
            batch = model.data_preprocessor(data)
            outputs, input_shape = model.extract_feat(batch['inputs']), batch['inputs'].shape[2:]
            metas = [sample.metainfo for sample in batch['data_samples']]
            geometries = list(map(get_image_geometry, metas))
            for collector, decoder, config in zip(collectors, decoders, configs, strict=True):
                predictions = postprocess(outputs, input_shape, geometries, decoder, config)
                for meta, instances in zip(metas, predictions, strict=True):
                    collector.add_sample({**meta, 'pred_instances': instances._asdict()})
            advance(len(metas))
    return [collector.get_shard() for collector in collectors]


def _read_config(path: Path) -> Any:
    try:
        config = Config.fromfile(path)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f'{path}: cannot be read as a config: {error}') from None
    if get_type_name(config.get('model') or {}) != PortedYOLO.__name__:
        raise InputError(
            f'{path}: explain requires a model from `detcurves port`. For other models, test both '
            'configs and run `detcurves compare`.'
        )
    if 'pipeline' not in (config.get('test_dataloader') or {}).get('dataset', {}):
        raise InputError(f'{path}: test_dataloader must have a single dataset with a pipeline')
    return config


def _load_model(config: Any, checkpoint_path: Path) -> PortedYOLO:
    try:
        checkpoint = torch.load(checkpoint_path, 'cpu', weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        cause = getattr(error, 'strerror', None) or 'it is not a model.pth from `detcurves port`'
        raise InputError(f'{checkpoint_path}: cannot be loaded: {cause}') from None
    state_dict = checkpoint.get('state_dict', checkpoint) if isinstance(checkpoint, dict) else {}
    model = MODELS.build(config.model).to(get_device())
    model.load_state_dict(state_dict)
    return model.eval()


def _build_metric(config: Any) -> DetCurvesMetric:
    evaluator = add_detcurves_metric(config.get('test_evaluator') or [])
    metrics = evaluator.get('metrics', [evaluator]) if isinstance(evaluator, dict) else evaluator
    return METRICS.build(next(metric for metric in metrics if get_type_name(metric) == METRIC_TYPE))


def _get_invariants(config: Any) -> dict[str, Any]:
    """Return the config values that must be equal in the start and the target config."""
    return {
        'dataset': {**config.test_dataloader.dataset, 'pipeline': None},
        'ground truth': _build_metric(config).ann_file,
        'data_preprocessor': config.model.get('data_preprocessor'),
    }


def _find_resize_index(pipeline: list[Mapping[str, Any]]) -> int:
    for index, transform in enumerate(pipeline):
        if get_type_name(transform) in ('DarknetResize', 'YOLOv5Letterbox', 'Resize'):
            return index
    raise InputError('the test pipeline has no DarknetResize, YOLOv5Letterbox or Resize')


def _get_display_value(name: str, value: Any) -> Any:
    """Return a JSON-serializable form of a setting's value, or None if the setting is disabled."""
    if isinstance(value, InputConfig):
        return value.description
    if isinstance(value, Protocol):
        return value.name
    if isinstance(value, NMSConfig):
        parts = [f'{value.type} {value.iou_threshold:g}']
        if value.type == 'diounms':
            parts.append(f'beta {value.beta:g}')
        parts += [flag for flag in ('relative', 'class_agnostic') if getattr(value, flag)]
        return ', '.join(parts)
    # Except for `clip`, the default value of a post-processing setting disables it.
    if name in _POSTPROCESS_KEYS and name != 'clip' and value == getattr(PostprocessConfig, name):
        return None
    return value


def _get_display_names(start_path: Path, end_path: Path) -> tuple[str, str]:
    """Return distinct short names. A config.py, as `port` writes it, takes its directory's name."""
    start_name, end_name = (
        path.absolute().parent.name if path.name == 'config.py' else path.name
        for path in (start_path, end_path)
    )
    return (str(start_path), str(end_path)) if start_name == end_name else (start_name, end_name)
