"""The torch module that executes a layer graph, and its checkpoint format."""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...utils.errors import InputError
from .graph import INPUT_INDEX, Layer, ModelSpec, PortedModel

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    'elu': functional.elu,
    'gelu': partial(functional.gelu, approximate='tanh'),
    'hard_mish': lambda x: x * (x / 2 + 1).clamp(0, 1),
    'hardswish': functional.hardswish,
    'linear': lambda x: x,
    'logistic': torch.sigmoid,
    'mish': functional.mish,
    'relu': torch.relu,
    'relu6': functional.relu6,
    'swish': functional.silu,
    'tanh': torch.tanh,
}
DESCRIPTION_KEY = 'description'  # the buffer that stores `ModelSpec` as JSON bytes
_BACKBONE_PREFIX = 'backbone.'


class Network(nn.Module):
    """Executes the layers of a `ModelSpec`, for inference only.

    Args:
        description: The layer graph.
        weights: The (kernel, bias) of every convolution, by tensor index. They are copied.
    """

    def __init__(self, description: ModelSpec, weights: Mapping[int, tuple[Tensor, Tensor]]):
        super().__init__()
        self.description = description
        self.kernels, self.biases = nn.ParameterDict(), nn.ParameterDict()
        for index, (kernel, bias) in weights.items():
            self.kernels[str(index)] = kernel.clone(memory_format=torch.channels_last)
            self.biases[str(index)] = bias.clone()
        self.requires_grad_(False)
        # An intermediate tensor is freed after the last layer that reads it.
        self._last_consumers = {
            input_index: index
            for index, layer in enumerate(description.layers, 1)
            for input_index in layer.inputs
            if input_index not in description.outputs
        }

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Compute the raw outputs.

        Args:
            images: (B, 3, H, W) RGB values in [0, 1].

        Returns:
            One (B, anchor_count * (5 + class_count), h, w) tensor per level.
        """
        tensors = {INPUT_INDEX: images.contiguous(memory_format=torch.channels_last)}
        for index, layer in enumerate(self.description.layers, 1):
            output = self._apply_layer(str(index), layer, [tensors[i] for i in layer.inputs])
            if layer.activation == 'leaky':
                tensors[index] = functional.leaky_relu(output, layer.slope)
            else:
                tensors[index] = ACTIVATIONS[layer.activation](output)
            for input_index in set(layer.inputs):
                if self._last_consumers.get(input_index) == index:
                    del tensors[input_index]
        return tuple(tensors[index] for index in self.description.outputs)

    def _apply_layer(self, key: str, layer: Layer, inputs: list[Tensor]) -> Tensor:
        """Apply `layer`, without its activation. `key` selects its kernel and bias."""
        x, (pad_y, pad_x) = inputs[0], layer.padding
        match layer.op:
            case 'conv':
                options = layer.stride, (pad_y // 2, pad_x // 2), layer.dilation, layer.groups
                return functional.conv2d(x, self.kernels[key], self.biases[key], *options)
            case 'max':
                padding = pad_x // 2, pad_x - pad_x // 2, pad_y // 2, pad_y - pad_y // 2
                padded = functional.pad(x, padding, value=-torch.inf)
                return functional.max_pool2d(padded, layer.kernel, layer.stride)
            case 'mean':
                return x.mean((2, 3), keepdim=True)
            case 'upsample':
                return functional.interpolate(x * layer.gain, scale_factor=layer.stride)
            case 'focus':
                return torch.cat([x[..., i % 2 :: 2, i // 2 :: 2] for i in range(4)], 1)
            case 'concat':
                return torch.cat(inputs, 1)
            case 'part':
                return x[:, layer.first : layer.first + layer.channels]
            case 'multiply':
                return x * inputs[1]
            case 'add':
                for addend in inputs[1:]:
                    x = x + _match_channel_count(addend, x.shape[1])
                return x


def encode_checkpoint(model: PortedModel, class_names: Sequence[str]) -> bytes:
    """Serialize `model` and its `class_names` as an mmdet checkpoint of `PortedYOLO`."""
    description_json = bytearray(msgspec.json.encode(model.description))
    tensors = {
        DESCRIPTION_KEY: torch.frombuffer(description_json, dtype=torch.uint8),
        'placeholder': torch.zeros(1),
    }
    for index, (kernel, bias) in model.weights.items():
        tensors[f'network.kernels.{index}'] = kernel
        tensors[f'network.biases.{index}'] = bias
    state_dict = {_BACKBONE_PREFIX + key: tensor for key, tensor in tensors.items()}
    meta = {'dataset_meta': {'classes': tuple(class_names), 'palette': 'random'}}
    buffer = io.BytesIO()
    torch.save({'meta': meta, 'state_dict': state_dict}, buffer)
    return buffer.getvalue()


def load_network(state_dict: Mapping[str, Tensor], prefix: str = _BACKBONE_PREFIX) -> Network:
    """Build the network that `encode_checkpoint` stored.

    Args:
        state_dict: The checkpoint's tensors.
        prefix: The prefix of the backbone's keys in `state_dict`.

    Returns:
        The network, with its weights.
    """
    try:
        description_json = state_dict[prefix + DESCRIPTION_KEY].cpu().numpy().tobytes()
        description = msgspec.json.decode(description_json, type=ModelSpec)
        weights = {
            index: (
                state_dict[f'{prefix}network.kernels.{index}'],
                state_dict[f'{prefix}network.biases.{index}'],
            )
            for index, layer in enumerate(description.layers, 1)
            if layer.op == 'conv'
        }
    except KeyError as error:
        raise InputError(
            f'the checkpoint is not from `detcurves port`: the key {error} is missing'
        ) from None
    except msgspec.DecodeError as error:
        raise InputError(
            f'the checkpoint is corrupt, or from a newer version of detcurves_mm: {error}'
        ) from None
    return Network(description, weights)


def _match_channel_count(x: Tensor, channel_count: int) -> Tensor:
    """Truncate or zero-pad the channels of `x`, because darknet adds only the common channels."""
    if x.shape[1] == channel_count:
        return x
    return functional.pad(x, (0, 0, 0, 0, 0, channel_count - x.shape[1]))
