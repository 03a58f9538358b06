"""The intermediate representation into which darknet and YOLOv5 models are converted.

Checkpoints store `ModelSpec` as JSON, so the field names and literal values of the structs are
part of the checkpoint format.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch import Tensor

MAX_LAYERS = 5000
MAX_DIMENSION = 16384  # of a width or height, in pixels
_MAX_PARAMETERS = 10**9
_MAX_OUTPUT_ELEMENTS = 2**31  # per layer and image
INPUT_INDEX = 0  # Tensor index 0 is the image, and index i is the output of `layers[i - 1]`.

Pair = tuple[int, int]  # (y, x)
Shape = tuple[int, int, int]  # (channels, height, width)
# The box encoding. 'new_coords' equals 'yolov5', but the network has already applied the sigmoid.
Coding = Literal['exp', 'new_coords', 'yolov5']


class Layer(msgspec.Struct, frozen=True, omit_defaults=True):
    """One operation and its activation. The 'part' operation is a slice of channels."""

    op: Literal['conv', 'max', 'mean', 'upsample', 'focus', 'concat', 'part', 'add', 'multiply']
    inputs: tuple[int, ...]  # tensor indices
    activation: str = 'linear'
    slope: float = 0.0  # the negative slope of 'leaky'
    channels: int = 0  # the output channel count of 'conv' and 'part'
    first: int = 0  # the first channel of 'part'
    groups: int = 1
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Pair = (0, 0)  # the total per axis; an odd pixel goes to the bottom or right
    gain: float = 1.0  # multiplies the values of 'upsample'


class OutputLevel(msgspec.Struct, frozen=True):
    """The decoding parameters of one network output."""

    mask: tuple[int, ...]  # indices into `ModelSpec.anchors`
    scale_x_y: float
    coding: Coding


class ModelSpec(msgspec.Struct, frozen=True):
    """The complete description of a model, except for its weights."""

    format_version: Annotated[int, msgspec.Meta(le=1)]
    family: Literal['darknet', 'yolov5']
    layers: tuple[Layer, ...]
    outputs: tuple[int, ...]  # tensor indices, one per level
    classes: int  # the class count
    anchors: tuple[tuple[float, float], ...]  # (width, height) in input pixels
    levels: tuple[OutputLevel, ...]
    stride: int  # The input width and height must be multiples of it.
    size: tuple[int, int]  # the default input (width, height)
    # The validation settings of a darknet cfg.
    letterbox: bool = False
    nms: dict[str, Any] = msgspec.field(default_factory=lambda: {'type': 'iou'})


@dataclass(frozen=True)
class PortedModel:
    """A converted model: its description, its weights and, if known, its class names."""

    description: ModelSpec
    weights: dict[int, tuple[Tensor, Tensor]]  # (kernel, bias) by tensor index
    class_names: tuple[str, ...] = ()


class LayerError(ValueError):
    """An invalid layer. The converter adds the layer's location to the message."""


class GraphBuilder:
    """Collects layers, and infers and validates their shapes for a `width` x `height` input.

    Attributes:
        layers: The layers added so far.
        shapes: The (channels, height, width) of every tensor, by tensor index.
        parameter_count: The number of kernel and bias values, with batch normalization folded.
    """

    def __init__(self, width: int, height: int) -> None:
        self.layers: list[Layer] = []
        self.shapes: list[Shape] = [_validate_shape((3, height, width))]
        self.parameter_count = 0

    def add_layer(self, op: Any, *inputs: int, **settings: Any) -> int:
        """Append `Layer(op, inputs, **settings)`, and return the tensor index of its output."""
        if len(self.layers) == MAX_LAYERS:
            raise LayerError(f'a network can have at most {MAX_LAYERS:,} layers')
        layer = Layer(op, inputs, **settings)
        input_shapes = [self.shapes[index] for index in inputs]
        self.shapes.append(_validate_shape(_infer_shape(layer, input_shapes)))
        self.layers.append(layer)
        if op == 'conv':
            self.parameter_count += self.get_kernel_shape(len(self.layers)).numel() + layer.channels
            if self.parameter_count > _MAX_PARAMETERS:
                raise LayerError(
                    f'a network can have at most {_MAX_PARAMETERS:,} parameters, '
                    f'got {self.parameter_count:,}'
                )
        return len(self.layers)

    def get_kernel_shape(self, tensor_index: int) -> torch.Size:
        """Return the (out, in / groups, height, width) of the kernel that computes a tensor."""
        layer = self.layers[tensor_index - 1]
        channels_per_group = self.shapes[layer.inputs[0]][0] // layer.groups
        return torch.Size((layer.channels, channels_per_group, *layer.kernel))


def fold_batch_norm(
    kernel: Tensor, bias: Tensor | None, batch_norm: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Fold a batch normalization into the preceding convolution.

    Args:
        kernel: (C, in / groups, height, width) convolution weights.
        bias: (C,) convolution bias, or None for zeros.
        batch_norm: (4, C) shift, scale, running mean and running variance, or None.
        eps: The value added to the variance.

    Returns:
        The float32 kernel and bias.

    Raises:
        LayerError: A resulting value is not finite.
    """
    kernel, bias = kernel.double(), torch.zeros(len(kernel)) if bias is None else bias
    if batch_norm is not None:
        shift, scale, mean, variance = batch_norm.double()
        gain = scale / (variance + eps).sqrt()
        kernel, bias = kernel * gain[:, None, None, None], shift + (bias - mean) * gain
    kernel, bias = kernel.float().contiguous(), bias.float().clone()
    if not (kernel.isfinite().all() and bias.isfinite().all()):
        raise LayerError('the weights contain NaN or infinite values, or a negative variance')
    return kernel, bias


def _infer_shape(layer: Layer, input_shapes: list[Shape]) -> Shape:
    """Return the output shape of `layer`, or raise `LayerError` if its inputs are incompatible."""
    if layer.op in ('conv', 'max'):
        return _infer_sliding_window_shape(layer, input_shapes[0])
    if layer.op == 'multiply':
        if any(size not in (1, target) for size, target in zip(*input_shapes, strict=True)):
            factor_shape, target_shape = map(_format_shape, input_shapes)
            raise LayerError(f'the shape {factor_shape} cannot be broadcast to {target_shape}')
        return input_shapes[1]
    if len({shape[1:] for shape in input_shapes}) > 1:
        raise LayerError(
            f'the inputs have different sizes ({" and ".join(map(_format_shape, input_shapes))}). '
            "The width and height must be multiples of the network's stride, which is usually 32."
        )
    channels, height, width = input_shapes[0]
    return {
        'mean': (channels, 1, 1),
        'upsample': (channels, height * layer.stride[0], width * layer.stride[1]),
        'focus': (4 * channels, height // 2, width // 2),
        'concat': (sum(shape[0] for shape in input_shapes), height, width),
        'part': (layer.channels, height, width),
        'add': input_shapes[0],
    }[layer.op]


def _infer_sliding_window_shape(layer: Layer, input_shape: Shape) -> Shape:
    """Validate a convolution or max pooling layer, and return its output shape."""
    if min(*layer.kernel, *layer.stride, *layer.dilation, layer.groups) < 1:
        raise LayerError(
            'the kernel size, stride, dilation and groups must be at least 1, '
            f'got {layer.kernel}, {layer.stride}, {layer.dilation} and {layer.groups}'
        )
    if min(layer.padding) < 0 or max(*layer.padding, *layer.kernel) > MAX_DIMENSION:
        raise LayerError(
            f'the kernel size and total padding must be in [0, {MAX_DIMENSION}], '
            f'got {layer.kernel} and {layer.padding}'
        )
    channels = input_shape[0]
    if channels % layer.groups or layer.channels % layer.groups:
        raise LayerError(
            f'{channels} channels and {layer.channels} filters cannot be split into '
            f'{layer.groups} groups'
        )
    height, width = (
        (size + padding - dilation * (kernel_size - 1) - 1) // stride + 1
        for size, padding, dilation, kernel_size, stride in zip(
            input_shape[1:], layer.padding, layer.dilation, layer.kernel, layer.stride, strict=True
        )
    )
    return layer.channels if layer.op == 'conv' else channels, height, width


def _validate_shape(shape: Shape) -> Shape:
    channels, height, width = shape
    element_count = channels * height * width
    if min(shape) < 1 or max(height, width) > MAX_DIMENSION or element_count > _MAX_OUTPUT_ELEMENTS:
        raise LayerError(
            f'the output shape would be {_format_shape(shape)}. Every dimension must be at least '
            f'1, the width and height at most {MAX_DIMENSION:,}, and the element count at most '
            f'{_MAX_OUTPUT_ELEMENTS:,}.'
        )
    return shape


def _format_shape(shape: Shape) -> str:
    """Format a shape in darknet's order: width x height x channels."""
    return ' x '.join(map(str, reversed(shape)))
