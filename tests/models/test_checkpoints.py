"""Tests the backward compatibility of the ported checkpoint format."""

import pytest
import torch

import detcurves_mm as dc
from detcurves_mm.models.yolo.network import load_network

VERSION_1_DESCRIPTION = b"""{"format_version": 1, "family": "darknet", "outputs": [2], "classes": 1,
"layers": [{"op": "max", "inputs": [0], "kernel": [32, 32], "stride": [32, 32]},
           {"op": "conv", "inputs": [1], "activation": "leaky", "slope": 0.5, "channels": 6}],
"anchors": [[10.0, 14.0]], "levels": [{"mask": [0], "scale_x_y": 1.0, "coding": "exp"}],
"stride": 32, "size": [32, 32], "letterbox": false, "nms": {"type": "iou"}}"""


def make_state_dict(description):
    return {
        'backbone.description': torch.tensor(list(description), dtype=torch.uint8),
        'backbone.placeholder': torch.zeros(1),
        'backbone.network.kernels.2': torch.ones(6, 3, 1, 1),
        'backbone.network.biases.2': -torch.arange(6.0),
    }


def test_load_network_reads_format_version_1():
    [output] = load_network(make_state_dict(VERSION_1_DESCRIPTION))(torch.ones(1, 3, 32, 32))
    assert output.flatten().tolist() == [3, 2, 1, 0, -0.5, -1]


def test_load_network_rejects_newer_format_version():
    description = VERSION_1_DESCRIPTION.replace(b'version": 1', b'version": 2')
    with pytest.raises(dc.InputError, match='from a newer version of detcurves_mm'):
        load_network(make_state_dict(description))
