"""Compares resizing, networks and decoding with arrays saved by darknet and YOLOv5."""

import hashlib

import numpy as np
import pytest
import torch

from detcurves_mm.converters.darknet import read_darknet
from detcurves_mm.converters.yolov5 import read_yolov5
from detcurves_mm.models.yolo.network import Network
from detcurves_mm.models.yolo.postprocess import Decoder
from detcurves_mm.models.yolo.resize import letterbox_darknet, stretch_darknet
from tests.support.conversion import load_expected_values
from tests.support.darknet import make_seeded_weights

STOCK_CFGS = ['yolov3', 'yolov3-tiny', 'yolov3-spp', 'yolov4', 'yolov4-tiny', 'yolov4-csp']


def run_model(model, image):
    """Return the raw outputs, and per box its cxcywh, objectness and class probabilities."""
    description = model.description
    outputs = Network(description, model.weights)(torch.from_numpy(image)[None].float() / 255)
    decoded = Decoder(description.anchors, description.levels)(outputs, image.shape[1:], 0)
    top_left, bottom_right = decoded.boxes_xyxy.double().T.chunk(2, dim=1)
    centers, sizes = (top_left + bottom_right) / 2, bottom_right - top_left
    columns = [centers, sizes, decoded.objectness[:, None], decoded.class_probabilities]
    return [output[0].numpy() for output in outputs], torch.cat(columns, 1).numpy()


def test_resize_matches_darknet_exactly(reference_data):
    arrays = np.load(reference_data / 'yolo/darknet/preprocess.npz')
    cases = [name.removesuffix('_image') for name in arrays if name.endswith('_image')]
    assert len(cases) == 4
    for case in cases:
        image = arrays[f'{case}_image'].transpose(1, 2, 0)
        for mode, resize in ('resize', stretch_darknet), ('letterbox', letterbox_darknet):
            actual = resize(image, (64, 48)).image.transpose(2, 0, 1)
            np.testing.assert_array_equal(actual, arrays[f'{case}_{mode}'])


@pytest.mark.parametrize('cfg_name', STOCK_CFGS)
def test_stock_cfg_outputs_match_darknet(reference_data, cfg_name, tmp_path):
    root, weights_path = reference_data / 'yolo', tmp_path / 'seeded.weights'
    case = load_expected_values(root, f'darknet/stock/{cfg_name}')
    weights_path.write_bytes(make_seeded_weights(root / case['cfg'], case['gain']))
    assert hashlib.sha256(weights_path.read_bytes()).hexdigest() == case['weights_sha256']
    model = read_darknet(root / case['cfg'], weights_path, (128, 96))
    weights_path.unlink()
    outputs, decoded = run_model(model, np.load(root / case['input'])['image'])
    expected = np.load(root / case['outputs'])
    for level, output in enumerate(outputs):
        np.testing.assert_allclose(output, expected[f'conv_{level}'], rtol=0, atol=1e-4)
    # The absolute tolerance covers centers near 0, where the relative error is not meaningful.
    np.testing.assert_allclose(decoded[:, :4], expected['boxes'], rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(decoded[:, 4], expected['objectness'], rtol=0, atol=1e-4)
    scores = decoded[:, 5:] * decoded[:, 4:5]
    np.testing.assert_allclose(scores, expected['scores'], rtol=0, atol=1e-4)


def test_network_outputs_match_yolov5_release_3(reference_data):
    directory = reference_data / 'yolo/yolov5/v3_0'
    arrays = np.load(directory / 'outputs.npz')
    outputs, decoded = run_model(read_yolov5(directory / 'yolov5_v3_0_narrow.pt'), arrays['image'])
    # YOLOv5 orders a level's boxes by anchor and then by cell, and `Decoder` by cell first.
    level_indices, offset = [], 0
    for level, output in enumerate(outputs):
        anchor_major = output.reshape(3, 85, *output.shape[1:]).transpose(0, 2, 3, 1)
        np.testing.assert_allclose(anchor_major, arrays[f'raw_{level}'], rtol=0, atol=1e-4)
        box_count = output[:3].size
        level_indices.append(offset + np.arange(box_count).reshape(3, -1).T.ravel())
        offset += box_count
    expected = arrays['decoded'][np.concatenate(level_indices)]
    np.testing.assert_allclose(decoded[:, :4], expected[:, :4], rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(decoded[:, 4:], expected[:, 4:], rtol=0, atol=1e-4)
