"""Conversion of a darknet .cfg and .weights pair into a layer graph with weights."""

import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from ..models.yolo.graph import (
    INPUT_INDEX,
    GraphBuilder,
    LayerError,
    ModelSpec,
    OutputLevel,
    PortedModel,
    fold_batch_norm,
)
from ..models.yolo.network import ACTIVATIONS
from ..utils.errors import InputError
from .darknet_cfg import Section, read_sections

BATCH_NORM_EPS = 1e-5
_LEAKY_SLOPES = {'leaky': 0.1, 'relie': 0.01}
# darknet implements fewer activations outside convolutional layers.
_CONV_ACTIVATIONS = sorted({*_LEAKY_SLOPES, *ACTIVATIONS} - {'hardswish'})
_SHORTCUT_ACTIVATIONS = [name for name in _CONV_ACTIVATIONS if name != 'hard_mish']
_BASIC_ACTIVATIONS = [name for name in _SHORTCUT_ACTIVATIONS if name not in ('mish', 'swish')]
_NET_KEYS = ('width', 'height', 'channels', 'letter_box')
# Options that affect only training or tracking.
_IGNORED_LAYER_KEYS = """
    angle assisted_excitation burnin_update clip dont_update dropblock dropblock_size_abs
    dropblock_size_rel grad_centr learning_rate onlyforward probability stopbackward stream
    train_only_bn wait_stream weights_normalization
""".split()  # noqa: SIM905
_IGNORED_YOLO_KEYS = """
    cls_normalizer counters_per_class delta_normalizer dets_for_show dets_for_track embedding_layer
    focal_loss ignore_thresh iou_loss iou_normalizer iou_thresh iou_thresh_kind jitter
    label_smooth_eps learning_rate max max_delta obj_normalizer objectness_smooth onlyforward random
    resize show_details sim_thresh stopbackward track_ciou_norm track_history_size truth_thresh
    uc_normalizer
""".split()  # noqa: SIM905
_UNSUPPORTED_FLAGS = """
    antialiasing bin_output binary coordconv dontload dontloadscales flipped maxpool_depth
    maxpool_zero_nonmax rotate stretch stretch_sway sway xnor
""".split()  # noqa: SIM905


class Convolution(NamedTuple):
    """A convolutional section, whose parameters are stored in the .weights file."""

    section: Section
    output_index: int
    has_batch_norm: bool


class DarknetGraph(GraphBuilder):
    """A graph built from cfg sections. One section maps to any number of graph layers."""

    def __init__(self, width: int, height: int) -> None:
        super().__init__(width, height)
        self.convolutions: list[Convolution] = []
        self._section_outputs: list[int | None] = []  # None for a [yolo] section

    def add_section(self, section: Section) -> None:
        """Add the layers of a section other than [yolo]."""
        if section.kind not in _SECTION_BUILDERS:
            section.raise_error('this layer type is not supported')
        try:
            self._section_outputs.append(_SECTION_BUILDERS[section.kind](self, section))
        except LayerError as error:
            section.raise_error(str(error))
        section.check_unread_options(_IGNORED_LAYER_KEYS, _UNSUPPORTED_FLAGS)

    def add_yolo_section(self, section: Section) -> int:
        """Record a [yolo] section, and return the index of the output that it decodes."""
        output_index = self.get_input(section)
        self._section_outputs.append(None)
        return output_index

    def get_input(self, section: Section) -> int:
        """Return the output index of the section that precedes `section`."""
        return self._get_section_output(section, -1) if self._section_outputs else INPUT_INDEX

    def get_referenced_outputs(self, section: Section, key: str) -> list[int]:
        """Return the output indices of the sections that the option `key` lists."""
        if not (indices := section.get_ints(key)):
            section.raise_error(f'the required option {key} is missing')
        return [self._get_section_output(section, index, key) for index in indices]

    def _get_section_output(self, section: Section, index: int, key: str = '') -> int:
        if not -len(self._section_outputs) <= index < len(self._section_outputs):
            section.raise_error(f'there is no earlier layer {index}', key)
        if (output_index := self._section_outputs[index]) is None:
            section.raise_error("reading a [yolo] layer's output is not supported", key)
        return output_index


def read_darknet(
    cfg_path: Path, weights_path: Path, size: tuple[int, int] | None = None
) -> PortedModel:
    """Read a darknet model.

    Args:
        cfg_path: The .cfg file.
        weights_path: The .weights file.
        size: The input (width, height). The default is the cfg's.

    Returns:
        The model, with batch normalization folded into the convolutions.
    """
    spec, graph = parse_darknet_cfg(cfg_path, size)
    try:
        with weights_path.open('rb') as file:
            _skip_weights_header(file, weights_path, graph)
            weights = {
                conv.output_index: _read_convolution(file, weights_path, graph, conv)
                for conv in graph.convolutions
            }
    except OSError as error:
        raise InputError(f'{weights_path}: cannot be read: {error.strerror}') from None
    return PortedModel(spec, weights)


def parse_darknet_cfg(
    cfg_path: Path, size: tuple[int, int] | None = None
) -> tuple[ModelSpec, DarknetGraph]:
    """Build a model's structure from its cfg, without weights.

    Args:
        cfg_path: The .cfg file.
        size: The input (width, height). The default is the cfg's.

    Returns:
        The model specification, and the graph with the shape of every layer output.
    """
    net, *sections = read_sections(cfg_path)
    graph = _create_graph(net, size)
    outputs, levels, class_counts = [], [], set()
    anchors: list[tuple[float, float]] = []
    nms: dict[str, Any] = {}
    for section in sections:
        if section.kind != 'yolo':
            graph.add_section(section)
            continue
        outputs.append(graph.add_yolo_section(section))
        levels.append(_parse_output_level(section, anchors))
        class_counts.add(_parse_class_count(section, graph.shapes[outputs[-1]][0], levels[-1]))
        if len(class_counts) > 1:
            section.raise_error('an earlier [yolo] layer has a different class count', 'classes')
        nms = _parse_nms(section)  # darknet uses the last [yolo] layer's NMS options
        section.check_unread_options(_IGNORED_YOLO_KEYS)
    if not outputs:
        raise InputError(f'{cfg_path}: not a YOLOv3 or YOLOv4 detector: it has no [yolo] layer')
    _, height, width = graph.shapes[INPUT_INDEX]
    max_stride = max(math.ceil(width / graph.shapes[index][2]) for index in outputs)
    spec = ModelSpec(
        format_version=1,
        family='darknet',
        layers=tuple(graph.layers),
        outputs=tuple(outputs),
        classes=class_counts.pop(),
        anchors=tuple(anchors),
        levels=tuple(levels),
        stride=max(32, 1 << (max_stride - 1).bit_length()),  # rounded up to a power of two
        size=(width, height),
        letterbox=bool(net.get_int('letter_box', 0)),
        nms=nms,
    )
    return spec, graph


def _create_graph(net: Section, size: tuple[int, int] | None) -> DarknetGraph:
    """Validate the [net] section, and return an empty graph with its input size or `size`."""
    for key in net.options:
        if key.lower() in _NET_KEYS and key != key.lower():
            net.raise_error(f'darknet ignores {key}; write {key.lower()}, or remove it', key)
    if (channels := net.get_int('channels', 0)) != 3:
        net.raise_error(f'channels={channels} is not supported; expected 3 (RGB)', 'channels')
    try:
        return DarknetGraph(*(size or (net.get_int('width', 0), net.get_int('height', 0))))
    except LayerError as error:
        net.raise_error(str(error), 'width')


def _parse_output_level(section: Section, model_anchors: list[tuple[float, float]]) -> OutputLevel:
    """Parse a [yolo] section, and append its anchors unless `model_anchors` starts with them."""
    count, values = section.get_int('num', 1), section.get_floats('anchors')
    anchors = list(zip(values[::2], values[1::2], strict=False))[: max(count, 0)]
    # The default mask is range(num). One index past the anchors suffices for the error below.
    mask = section.get_ints('mask') or range(max(min(count, len(anchors) + 1), 1))
    if not 0 <= min(mask) <= max(mask) < len(anchors):
        section.raise_error(
            f'mask refers to anchor {max(mask, key=abs)}, but num and anchors define '
            f'{len(anchors)} anchors',
            'mask',
        )
    offset = 0 if model_anchors[: len(anchors)] == anchors else len(model_anchors)
    model_anchors[offset : offset + len(anchors)] = anchors
    return OutputLevel(
        tuple(offset + index for index in mask),
        section.get_float('scale_x_y', 1.0),
        'new_coords' if section.get_int('new_coords', 0) else 'exp',
    )


def _parse_class_count(section: Section, filter_count: int, level: OutputLevel) -> int:
    class_count = section.get_int('classes', 20)
    expected_count = len(level.mask) * (5 + class_count)
    if class_count < 1 or filter_count != expected_count:
        section.raise_error(
            f'{class_count} classes and {len(level.mask)} anchors require {expected_count} '
            f'filters in the preceding layer, got {filter_count}',
            'classes',
        )
    return class_count


def _parse_nms(section: Section) -> dict[str, Any]:
    kind = section.get_choice('nms_kind', 'default', ['default', 'greedynms', 'diounms'])
    beta = section.get_float('beta_nms', 0.6)
    if kind == 'diounms':
        return {'type': kind, 'beta': beta}
    return {'type': 'iou' if kind == 'default' else kind}


def _parse_stride(section: Section) -> tuple[int, int]:
    stride = section.get_int('stride', 1)
    return section.get_int('stride_y', stride), section.get_int('stride_x', stride)


def _parse_activation(section: Section, default: str, choices: list[str]) -> dict[str, Any]:
    name = section.get_choice('activation', default, choices)
    if name in _LEAKY_SLOPES:
        return dict(activation='leaky', slope=_LEAKY_SLOPES[name])
    return dict(activation=name)


def _add_convolution(graph: DarknetGraph, section: Section) -> int:
    size = section.get_int('size', 1)
    dilation, padding = section.get_int('dilation', 1), section.get_int('padding', 0)
    if size == 1:
        dilation = 1
    if section.get_int('pad', 0):
        padding = size // 2
    if dilation > 1 and 2 * padding != size - 1:
        section.raise_error('dilation is supported only with an odd size and pad=1', 'dilation')
    output_index = graph.add_layer(
        'conv',
        graph.get_input(section),
        channels=section.get_int('filters', 1),
        groups=section.get_int('groups', 1),
        kernel=(size, size),
        stride=_parse_stride(section),
        dilation=(dilation, dilation),
        padding=(2 * padding * dilation,) * 2,
        **_parse_activation(section, 'logistic', _CONV_ACTIVATIONS),
    )
    # No short-circuit evaluation: both options must be marked as read.
    has_batch_norm = any([section.get_int('batch_normalize', 0), section.get_int('cbn', 0)])
    graph.convolutions.append(Convolution(section, output_index, has_batch_norm))
    return output_index


def _add_max_pool(graph: DarknetGraph, section: Section) -> int:
    size = section.get_int('size', section.get_int('stride', 1))
    window = dict(kernel=(size, size), padding=(section.get_int('padding', size - 1),) * 2)
    return graph.add_layer('max', graph.get_input(section), stride=_parse_stride(section), **window)


def _add_average_pool(graph: DarknetGraph, section: Section) -> int:
    return graph.add_layer('mean', graph.get_input(section))


def _add_route(graph: DarknetGraph, section: Section) -> int:
    group_count, group_id = section.get_int('groups', 1), section.get_int('group_id', 0)
    inputs = []
    for source in graph.get_referenced_outputs(section, 'layers'):
        channels = graph.shapes[source][0]
        if not 0 <= group_id < group_count or channels % group_count:
            section.raise_error(
                f'cannot select group_id={group_id} of groups={group_count} from {channels} '
                'channels',
                'groups',
            )
        group = dict(channels=channels // group_count, first=group_id * channels // group_count)
        inputs.append(source if group_count == 1 else graph.add_layer('part', source, **group))
    return inputs[0] if len(inputs) == 1 else graph.add_layer('concat', *inputs)


def _add_shortcut(graph: DarknetGraph, section: Section) -> int:
    section.get_choice('weights_type', 'none', ['none'])
    inputs = graph.get_input(section), *graph.get_referenced_outputs(section, 'from')
    return graph.add_layer(
        'add', *inputs, **_parse_activation(section, 'linear', _SHORTCUT_ACTIVATIONS)
    )


def _add_product(graph: DarknetGraph, section: Section) -> int:
    section.get_int('scale_wh', 0)  # redundant: the input shapes determine the broadcast
    inputs = graph.get_input(section), graph.get_referenced_outputs(section, 'from')[0]
    activation = _parse_activation(section, 'linear', _BASIC_ACTIVATIONS)
    return graph.add_layer('multiply', *inputs, **activation)


def _add_upsample(graph: DarknetGraph, section: Section) -> int:
    if (stride := section.get_int('stride', 2)) < 1:
        section.raise_error(f'stride must be at least 1, got {stride}', 'stride')
    gain = section.get_float('scale', 1.0)
    return graph.add_layer('upsample', graph.get_input(section), stride=(stride, stride), gain=gain)


def _add_activation(graph: DarknetGraph, section: Section) -> int:
    source = graph.get_input(section)
    return graph.add_layer(
        'add', source, **_parse_activation(section, 'linear', _BASIC_ACTIVATIONS)
    )


# A builder adds a section's layers and returns the index of its output.
_SECTION_BUILDERS: dict[str, Callable[[DarknetGraph, Section], int]] = {
    **dict.fromkeys(['convolutional', 'conv'], _add_convolution),
    **dict.fromkeys(['maxpool', 'max'], _add_max_pool),
    **dict.fromkeys(['avgpool', 'avg'], _add_average_pool),
    **dict.fromkeys(['sam', 'scale_channels'], _add_product),
    'activation': _add_activation,
    'dropout': DarknetGraph.get_input,
    'route': _add_route,
    'shortcut': _add_shortcut,
    'upsample': _add_upsample,
}


def _skip_weights_header(file: BinaryIO, path: Path, graph: DarknetGraph) -> None:
    """Check the file size, which darknet itself does not, and seek to the first parameter."""
    major, minor = struct.unpack('<ii', file.read(8).ljust(8, b'\xff'))
    # Version 0.2 widened the header's image counter from 4 to 8 bytes.
    header_size = 16 if 0 <= major * 10 + minor < 2 else 20
    norm_channels = sum(
        graph.shapes[conv.output_index][0] for conv in graph.convolutions if conv.has_batch_norm
    )
    expected_size = header_size + 4 * (graph.parameter_count + 3 * norm_channels)
    if (size := path.stat().st_size) != expected_size:
        raise InputError(
            f'{path}: too {"short" if size < expected_size else "long"} for this cfg: the file has '
            f'{size} bytes, and the cfg needs {expected_size}. Check that the download is '
            "complete, and that the cfg's classes and filters are those used in training."
        )
    file.seek(header_size)


def _read_convolution(
    file: BinaryIO, path: Path, graph: DarknetGraph, conv: Convolution
) -> tuple[torch.Tensor, torch.Tensor]:
    """Read the next convolution's parameters, and return its folded kernel and bias."""

    def read_tensor(*shape: int) -> torch.Tensor:
        values = np.frombuffer(file.read(4 * math.prod(shape)), '<f4')
        return torch.from_numpy(values.astype(np.float32)).view(shape)

    shape = graph.get_kernel_shape(conv.output_index)
    if conv.has_batch_norm:
        bias, batch_norm = None, read_tensor(4, shape[0])
    else:
        bias, batch_norm = read_tensor(shape[0]), None
    try:
        return fold_batch_norm(read_tensor(*shape), bias, batch_norm, BATCH_NORM_EPS)
    except LayerError as error:
        raise InputError(f'{path}: the layer at cfg line {conv.section.line}: {error}') from None
