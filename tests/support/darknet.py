"""A minimal darknet .cfg, and a generator of seeded .weights files."""

import struct
from itertools import pairwise

import numpy as np

from detcurves_mm.converters.darknet import parse_darknet_cfg
from detcurves_mm.converters.darknet_cfg import read_sections

SMALL_CFG = """[net]
width=64
height=32
channels=3
learning_rate=0.001

[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=leaky

[maxpool]
size=4
stride=4

[convolutional]
filters=14
size=1
activation=linear

[yolo]
mask = 0,1
anchors = 10,14,  23,27,  37,58
classes=2
num=3
"""


def make_seeded_weights(cfg_path, gain=1.4, header=None):
    """Return the bytes of a .weights file, sampled as in the reference data's yolo/SOURCES.md."""
    rng = np.random.RandomState(0)
    _, graph = parse_darknet_cfg(cfg_path)
    lines_before_shortcut = {
        section.line
        for section, next_section in pairwise(read_sections(cfg_path))
        if next_section.kind == 'shortcut'
    }

    def sample_uniform(low, high, count):
        return (low + (high - low) * rng.random_sample(count)).astype('<f4').tobytes()

    chunks = [header or struct.pack('<iiiQ', 0, 2, 5, 0)]
    for section, layer_index, has_batch_norm in graph.convolutions:
        kernel_shape = graph.get_kernel_shape(layer_index)
        channel_count, weight_count = kernel_shape[0], kernel_shape.numel()
        if has_batch_norm:
            layer_gain = gain * 0.25 if section.line in lines_before_shortcut else gain
            # The order is bias, scale, running mean and running variance.
            channel_ranges = [(-0.1, 0.1), (0.8, 1.2), (-0.1, 0.1), (0.5, 1.5)]
        else:
            layer_gain, channel_ranges = 1, [(-1, 1)]
        bound = layer_gain * np.sqrt(3 / (weight_count // channel_count))
        chunks += [sample_uniform(low, high, channel_count) for low, high in channel_ranges]
        chunks.append(sample_uniform(-bound, bound, weight_count))
    return b''.join(chunks)


def write_small_model(directory, text=SMALL_CFG):
    """Write `text` as a .cfg file with matching seeded weights, and return both paths."""
    cfg_path, weights_path = directory / 'small.cfg', directory / 'small.weights'
    cfg_path.write_text(text)
    weights_path.write_bytes(make_seeded_weights(cfg_path))
    return cfg_path, weights_path
