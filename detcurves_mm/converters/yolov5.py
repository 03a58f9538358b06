"""Conversion of a YOLOv5 .pt checkpoint into a layer graph with weights."""

from collections.abc import Callable
from pathlib import Path

import torch

from ..evaluation.protocols.yolo import YOLOV5_INPUT_SIZE
from ..models.yolo.graph import (
    INPUT_INDEX,
    MAX_LAYERS,
    GraphBuilder,
    LayerError,
    ModelSpec,
    OutputLevel,
    PortedModel,
    fold_batch_norm,
)
from ..utils.errors import InputError
from .safe_unpickler import MALFORMED_DATA_ERRORS, ObjectStub, load_checkpoint

_ACTIVATIONS = {
    'Hardswish': 'hardswish',
    'Identity': 'linear',
    'LeakyReLU': 'leaky',
    'Mish': 'mish',
    'ReLU': 'relu',
    'ReLU6': 'relu6',
    'SiLU': 'swish',
}
_BATCH_NORM_KEYS = ('bias', 'weight', 'running_mean', 'running_var')


class SavedModule:
    """A read-only view of a pickled `nn.Module`. `name` is its dotted path in the model."""

    def __init__(self, stub: ObjectStub, name: str) -> None:
        self.name, self.class_name = name, stub.class_path.rpartition('.')[2]
        self.attributes = {**stub.state, **stub.state['_parameters'], **stub.state['_buffers']}

    @property
    def children(self) -> dict[str, 'SavedModule']:
        """The direct submodules, by attribute name."""
        stubs = self.attributes['_modules']
        return {name: SavedModule(stub, f'{self.name}.{name}') for name, stub in stubs.items()}

    def unpack_children(self, *names: str) -> list['SavedModule']:
        """Return the submodules `names`, and reject any others, which a fork may have added."""
        if (children := self.children).keys() != set(names):
            raise LayerError(
                f'{self.name} is a {self.class_name} with the submodules {", ".join(children)}; '
                f'expected {", ".join(names) or "none"}'
            )
        return [children[name] for name in names]

    def require_class(self, *class_names: str) -> 'SavedModule':
        """Return this module if its class is one of `class_names`, or raise `LayerError`."""
        if self.class_name not in class_names:
            raise LayerError(f'{self.name} is a {self.class_name}, which is not supported there')
        return self

    def get_int_pair(self, key: str) -> tuple[int, int]:
        """Return the attribute `key`, a scalar or a pair, as integers in (y, x) order."""
        value = self.attributes[key]
        y, x = value if isinstance(value, tuple | list) else (value, value)
        if (y, x) != (int(y), int(x)):
            raise LayerError(f'{self.name}.{key} must be an integer, got {value}')
        return int(y), int(x)


class YOLOv5Graph(GraphBuilder):
    """A graph built from saved modules. Methods take and return output indices."""

    def __init__(self, width: int, height: int) -> None:
        super().__init__(width, height)
        self.weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._module_count = 0

    def add_module(self, module: SavedModule, *inputs: int) -> int:
        """Add the layers of `module`, applied to `inputs`."""
        self._module_count += 1
        if self._module_count > 2 * MAX_LAYERS:
            raise LayerError(f'a network can have at most {MAX_LAYERS:,} layers')
        module.require_class(*_MODULE_BUILDERS)
        return _MODULE_BUILDERS[module.class_name](self, module, *inputs)

    def add_convolution(
        self,
        conv: SavedModule,
        source: int,
        norm: SavedModule | None = None,
        activation: SavedModule | None = None,
        norm_offset: int = 0,
    ) -> int:
        """Add `conv`, with `activation` and with the channels of `norm` from `norm_offset` on."""
        kernel = conv.require_class('Conv2d').attributes['weight']
        padding_y, padding_x = conv.get_int_pair('padding')
        activation_name, slope = 'linear', 0.0
        if activation:
            activation_name = _ACTIVATIONS[activation.require_class(*_ACTIVATIONS).class_name]
            slope = float(activation.attributes.get('negative_slope', 0))
        output_index = self.add_layer(
            'conv',
            source,
            channels=len(kernel),
            groups=int(conv.attributes['groups']),
            kernel=tuple(kernel.shape[2:]),
            stride=conv.get_int_pair('stride'),
            dilation=conv.get_int_pair('dilation'),
            padding=(2 * padding_y, 2 * padding_x),
            activation=activation_name,
            slope=slope,
        )
        is_zero_padded = conv.attributes['padding_mode'] == 'zeros'
        if kernel.shape != self.get_kernel_shape(output_index) or not is_zero_padded:
            raise LayerError(f'{conv.name} must match its input channels and use zero padding')
        batch_norm, eps = None, 0.0
        if norm:
            state = norm.require_class('BatchNorm2d', 'SyncBatchNorm').attributes
            channels = slice(norm_offset, norm_offset + len(kernel))
            batch_norm = torch.stack([state[key][channels].double() for key in _BATCH_NORM_KEYS])
            eps = state['eps']
        if (bias := conv.attributes.get('bias')) is not None:
            bias = bias.view(len(kernel))
        self.weights[output_index] = fold_batch_norm(kernel, bias, batch_norm, eps)
        return output_index


def read_yolov5(path: Path, size: tuple[int, int] | None = None) -> PortedModel:
    """Read a YOLOv5 detector of release 3.0 to 7.0, without YOLOv5's code.

    Args:
        path: The .pt checkpoint.
        size: The input (width, height), rounded up to a multiple of the stride as in val.py.

    Returns:
        The model and its class names, with batch normalization folded into the convolutions.
    """
    root = load_checkpoint(path)
    if isinstance(root, dict):
        # A training checkpoint also has exponential moving average weights, which val.py uses.
        root = root.get('ema') or root.get('model')
    if not isinstance(root, ObjectStub):
        raise InputError(
            f'{path}: not a YOLOv5 detector: it contains no pickled model, and a state dict is '
            'not sufficient'
        )
    if root.class_path not in ('models.yolo.Model', 'models.yolo.DetectionModel'):
        raise InputError(
            f'{path}: not a YOLOv5 detector of release 3.0 to 7.0: it is a {root.class_path}'
        )
    try:
        return _convert_model(SavedModule(root, 'model'), size or (YOLOV5_INPUT_SIZE,) * 2)
    except LayerError as error:
        raise InputError(f'{path}: not a YOLOv5 detector that can be ported: {error}') from None
    except MALFORMED_DATA_ERRORS as error:
        raise InputError(
            f'{path}: not a YOLOv5 detector: {type(error).__name__}: {error}'
        ) from None


def _convert_model(root: SavedModule, size: tuple[int, int]) -> PortedModel:
    *body, head = root.children['model'].children.values()
    strides = list(map(int, head.require_class('Detect').attributes['stride']))
    max_stride = max(32, *strides)
    width, height = (-(-length // max_stride) * max_stride for length in size)
    graph = YOLOv5Graph(width, height)
    body_outputs: list[int] = []

    def get_inputs(module: SavedModule) -> list[int]:
        indices = module.attributes['f']  # the earlier modules that this one reads
        if isinstance(indices, int):
            indices = [indices]
        return [body_outputs[index] if body_outputs else INPUT_INDEX for index in indices]

    for module in body:
        body_outputs.append(graph.add_module(module, *get_inputs(module)))
    [head_convs] = head.unpack_children('m')
    outputs = tuple(
        graph.add_convolution(conv, source)
        for conv, source in zip(head_convs.children.values(), get_inputs(head), strict=True)
    )
    class_count, anchors = int(head.attributes['nc']), _get_anchors(head, strides)
    anchors_per_level = anchors.shape[1]
    channels = anchors_per_level * (5 + class_count)
    for output_index, stride in zip(outputs, strides, strict=True):
        if graph.shapes[output_index] != (channels, height // stride, width // stride):
            raise LayerError(
                f'the output shape at stride {stride} does not match {class_count} classes'
            )
    masks = torch.arange(len(outputs) * anchors_per_level).view(len(outputs), -1).tolist()
    spec = ModelSpec(
        format_version=1,
        family='yolov5',
        layers=tuple(graph.layers),
        outputs=outputs,
        classes=class_count,
        anchors=tuple((w, h) for w, h in anchors.flatten(0, 1).tolist()),
        levels=tuple(OutputLevel(tuple(mask), 2.0, 'yolov5') for mask in masks),
        stride=max_stride,
        size=(width, height),
    )
    names = root.attributes.get('names') or ()  # a list, or a dict keyed by label
    class_names = tuple(str(names[label]) for label in range(len(names)))
    return PortedModel(spec, graph.weights, class_names)


def _get_anchors(head: SavedModule, strides: list[int]) -> torch.Tensor:
    """Return (level_count, anchors_per_level, 2) anchor widths and heights in input pixels."""
    if head.attributes['anchors'].numel() > 2 * MAX_LAYERS:
        raise LayerError(f'a network can have at most {MAX_LAYERS:,} anchors')
    anchors = head.attributes['anchors'].float() * torch.tensor(strides).view(-1, 1, 1)
    # Releases before 6.0 decode with the `anchor_grid` buffer, which is already in pixels.
    return head.attributes['_buffers'].get('anchor_grid', anchors).reshape(anchors.shape).float()


def _add_conv_block(graph: YOLOv5Graph, module: SavedModule, source: int) -> int:
    if 'bn' in module.children:
        conv, norm, activation = module.unpack_children('conv', 'bn', 'act')
        return graph.add_convolution(conv, source, norm, activation)
    conv, activation = module.unpack_children('conv', 'act')  # batch norm is already folded
    return graph.add_convolution(conv, source, activation=activation)


def _add_sequential(graph: YOLOv5Graph, module: SavedModule, source: int) -> int:
    for child in module.children.values():
        source = graph.add_module(child, source)
    return source


def _add_focus(graph: YOLOv5Graph, module: SavedModule, source: int) -> int:
    [conv] = module.unpack_children('conv')
    return graph.add_module(conv, graph.add_layer('focus', source))


def _add_bottleneck(graph: YOLOv5Graph, module: SavedModule, source: int) -> int:
    input_conv, output_conv = module.unpack_children('cv1', 'cv2')
    residual = graph.add_module(output_conv, graph.add_module(input_conv, source))
    return graph.add_layer('add', source, residual) if module.attributes['add'] else residual


def _add_bottleneck_csp(graph: YOLOv5Graph, module: SavedModule, source: int) -> int:
    children = module.unpack_children('cv1', 'm', 'cv3', 'cv2', 'bn', 'act', 'cv4')
    input_conv, blocks, main_conv, shortcut_conv, norm, activation, output_conv = children
    # The batch norm and activation that follow the concatenation are per-channel operations, so
    # they fold into the last convolution of the two branches.
    main = graph.add_module(blocks, graph.add_module(input_conv, source))
    main = graph.add_convolution(main_conv, main, norm, activation)
    shortcut = graph.add_convolution(
        shortcut_conv, source, norm, activation, norm_offset=graph.shapes[main][0]
    )
    return graph.add_module(output_conv, graph.add_layer('concat', main, shortcut))


def _add_c3(graph: YOLOv5Graph, module: SavedModule, source: int) -> int:
    input_conv, blocks, shortcut_conv, output_conv = module.unpack_children(
        'cv1', 'm', 'cv2', 'cv3'
    )
    main = graph.add_module(blocks, graph.add_module(input_conv, source))
    shortcut = graph.add_module(shortcut_conv, source)
    return graph.add_module(output_conv, graph.add_layer('concat', main, shortcut))


def _add_pyramid_pooling(graph: YOLOv5Graph, module: SavedModule, source: int) -> int:
    input_conv, pooling, output_conv = module.unpack_children('cv1', 'm', 'cv2')
    branches = [graph.add_module(input_conv, source)]
    if module.class_name == 'SPPF':  # one pooling layer, applied three times in series
        for _ in range(3):
            branches.append(graph.add_module(pooling, branches[-1]))
    else:  # several pooling layers in parallel
        branches += [graph.add_module(pool, branches[0]) for pool in pooling.children.values()]
    return graph.add_module(output_conv, graph.add_layer('concat', *branches))


def _add_max_pool(graph: YOLOv5Graph, module: SavedModule, source: int) -> int:
    if module.attributes['ceil_mode'] or module.get_int_pair('dilation') != (1, 1):
        raise LayerError(f'{module.name} uses ceil_mode or dilation, which is not supported')
    padding = tuple(2 * pixels for pixels in module.get_int_pair('padding'))
    kernel, stride = module.get_int_pair('kernel_size'), module.get_int_pair('stride')
    return graph.add_layer('max', source, kernel=kernel, stride=stride, padding=padding)


def _add_upsample(graph: YOLOv5Graph, module: SavedModule, source: int) -> int:
    if (mode := module.attributes['mode']) != 'nearest':
        raise LayerError(f"{module.name}.mode must be 'nearest', got {mode!r}")
    return graph.add_layer('upsample', source, stride=module.get_int_pair('scale_factor'))


def _add_concat(graph: YOLOv5Graph, module: SavedModule, *inputs: int) -> int:
    if module.unpack_children() or module.attributes['d'] != 1 or module.attributes['_parameters']:
        raise LayerError(f'{module.name} is not a plain concatenation along the channel axis')
    return graph.add_layer('concat', *inputs)


# A builder adds a module's layers and returns the index of its output.
_MODULE_BUILDERS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(['Conv', 'DWConv'], _add_conv_block),
    **dict.fromkeys(['Bottleneck', 'CrossConv'], _add_bottleneck),
    **dict.fromkeys(['C3', 'C3x', 'C3SPP'], _add_c3),
    **dict.fromkeys(['SPP', 'SPPF'], _add_pyramid_pooling),
    'BottleneckCSP': _add_bottleneck_csp,
    'Concat': _add_concat,
    'Conv2d': YOLOv5Graph.add_convolution,
    'Focus': _add_focus,
    'MaxPool2d': _add_max_pool,
    'Sequential': _add_sequential,
    'Upsample': _add_upsample,
}
