"""Loading of YOLOv5 checkpoints without YOLOv5's code, and mapping of their classes."""

import os
import pickle
import sys
import zipfile
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import detcurves_mm as dc
from detcurves_mm.converters.yolov5 import read_yolov5
from detcurves_mm.formats.alignment.class_mapping import resolve_model_classes
from detcurves_mm.models.yolo.network import Network
from detcurves_mm.structures.records import Catalog
from tests.support.conversion import get_port_error

pytestmark = pytest.mark.usefixtures('fake_yolov5_package')


class PickledCall:
    """An object whose pickle calls `function(*arguments)` on loading."""

    def __init__(self, function, *arguments):
        self.function, self.arguments = function, arguments

    def __reduce__(self):
        return self.function, self.arguments


@pytest.fixture
def fake_yolov5_package(monkeypatch):
    """Install an empty `models.yolo` module, in which `make_module` defines its classes."""
    for name in 'models', 'models.yolo':
        monkeypatch.setitem(sys.modules, name, ModuleType(name))


def make_module(class_name, **attributes):
    """Return an `nn.Module` that pickles as `models.yolo.<class_name>`."""
    module_class = type(class_name, (nn.Module,), {'__module__': 'models.yolo'})
    module = vars(sys.modules['models.yolo']).setdefault(class_name, module_class)()
    for name, value in {'f': -1, **attributes}.items():
        setattr(module, name, value)
    return module


def make_detector(head_class='Detect', **extra_children):
    """Return a detector with output strides 32 and 64, and two anchors per level."""

    def make_downsampling_block():
        norm = nn.BatchNorm2d(3, eps=0.05)
        norm.running_var.uniform_(0.01, 0.1)
        conv = nn.Conv2d(3, 3, 3, 2, 1)
        return make_module('Conv', conv=conv, bn=norm, act=nn.LeakyReLU(0.2), **extra_children)

    head_convs = nn.ModuleList(nn.Conv2d(3, 14, 1) for _ in range(2))
    head = make_module(head_class, f=[4, 5], nc=2, stride=torch.tensor([32.0, 64]), m=head_convs)
    head.register_buffer('anchors', torch.arange(1.0, 9).view(2, 2, 2))
    layers = nn.Sequential(*(make_downsampling_block() for _ in range(6)), head)
    return make_module('DetectionModel', model=layers, names={0: 'cat', 1: 'dog'}).eval()


def make_ground_truth(class_ids, class_names, format='coco'):
    empty = np.empty(0)
    columns = dict(image=empty, label=empty, boxes=np.empty((0, 4)), area=empty, is_ignored=empty)
    return dc.GroundTruth(catalog=Catalog((), (), class_ids, class_names), format=format, **columns)


def test_read_yolov5_uses_ema_model(tmp_path):
    torch.manual_seed(0)
    ema = make_detector()
    checkpoint = dict(model=make_detector(), ema=ema, opt={'data': tmp_path}, best=np.ones(1))
    torch.save(checkpoint, tmp_path / 'last.pt')
    model = read_yolov5(tmp_path / 'last.pt', (100, 100))
    spec = model.description
    assert (model.class_names, spec.stride, spec.size) == (('cat', 'dog'), 64, (128, 128))
    assert spec.anchors == ((32, 64), (96, 128), (320, 384), (448, 512))
    features = images = torch.rand(1, 3, 128, 64)
    for layer in ema.model[:6]:
        features = layer.act(layer.bn(layer.conv(features)))
    actual = Network(spec, model.weights)(images)[1]
    torch.testing.assert_close(actual, ema.model[6].m[1](features), rtol=1e-4, atol=1e-4)


def test_port_rejects_non_detector_checkpoint(tmp_path, capsys):
    path = tmp_path / 'model.pt'
    for checkpoint, expected_message in [
        (make_detector().state_dict(), 'contains no pickled model'),
        ({'model': nn.Linear(1, 1)}, 'it is a torch.nn.modules.linear.Linear'),
        ({'model': make_module('ClassificationModel')}, 'it is a models.yolo.ClassificationModel'),
        ({'model': make_detector('Segment')}, 'model.model.6 is a Segment'),
        ({'model': make_detector(gate=nn.Sigmoid())}, 'submodules conv, bn, act, gate'),
        ({'model': make_module('Model')}, 'KeyError'),
    ]:
        torch.save(checkpoint, path)
        message = get_port_error(capsys, tmp_path, path)
        assert 'not a YOLOv5 detector' in message
        assert expected_message in message
    for content in b'', b'<html>', path.read_bytes()[:-30]:
        path.write_bytes(content)
        assert 'not a complete checkpoint' in get_port_error(capsys, tmp_path, path)


def test_port_rejects_pickled_call_without_executing_it(tmp_path, capsys):
    marker_path, path = tmp_path / 'marker', tmp_path / 'model.pt'
    for call in (
        PickledCall(os.mkdir, str(marker_path)),
        PickledCall(exec, f'open({str(marker_path)!r}, "w")'),
        PickledCall(Path.touch, marker_path),
    ):
        torch.save({'model': make_detector(), 'extra': call}, path)
        assert 'could run code' in get_port_error(capsys, tmp_path, path)
        path.write_bytes(pickle.dumps(call))
        get_port_error(capsys, tmp_path, path)
        assert not marker_path.exists()


def test_read_yolov5_corrupted_pickle_loads_or_raises_input_error(tmp_path):
    path, rng, error_count = tmp_path / 'model.pt', np.random.default_rng(0), 0
    torch.save({'model': make_detector()}, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for _ in range(150):
        corrupted = bytearray(members['model/data.pkl'])
        corrupted[rng.integers(len(corrupted))] = rng.integers(128)
        with zipfile.ZipFile(path, 'w') as archive:
            for name, content in {**members, 'model/data.pkl': corrupted}.items():
                archive.writestr(name, content)
        try:
            assert read_yolov5(path).description.layers
        except dc.InputError:
            error_count += 1
    assert error_count > 50


@pytest.mark.parametrize('put', [b'r\x00\x00\x00\x04', b'p67108864\n'], ids=['binary', 'text'])
def test_read_yolov5_rejects_memo_index_that_would_allocate_gigabytes(put, tmp_path):
    with zipfile.ZipFile(tmp_path / 'model.pt', 'w') as archive:
        archive.writestr('model/data.pkl', b'\x80\x02}' + put + b'.')
    with pytest.raises(dc.InputError, match='memo index 67108864'):
        read_yolov5(tmp_path / 'model.pt')


@pytest.mark.parametrize(
    ('model_names', 'ground_truth', 'expected_names'),
    [
        ((), make_ground_truth((9, 2, 5), ('c', 'a', 'b')), 'a b c'),
        (('C', 'a', 'b'), make_ground_truth((9, 2, 5), ('c', 'a', 'b')), 'c a b'),
        (('a', 'sofa', 'c'), make_ground_truth((1, 2, 3), ('a', 'couch', 'c')), 'a couch c'),
        (('a', 'b', 'c'), make_ground_truth((0, 1), ('0', '1'), 'yolo'), 'a b c'),
        (('c', 'B', 'a'), make_ground_truth(('a', 'b'), ('a', 'b'), 'voc'), 'c b a'),
    ],
)
def test_resolve_model_classes_by_name_or_index(model_names, ground_truth, expected_names):
    actual_names = resolve_model_classes(model_names, 3, ground_truth, 'file')[0]
    assert actual_names == tuple(expected_names.split())


@pytest.mark.parametrize(
    ('model_names', 'ground_truth', 'pattern'),
    [
        (('c', 'x', 'a'), make_ground_truth((1, 2, 3), ('a', 'b', 'c')), "'x' cannot be found"),
        ((), make_ground_truth(('a', 'b', 'c'), ('a', 'b', 'c'), 'voc'), 'Set `names`'),
        ((), make_ground_truth((0, 1, 2, 3), tuple('0123'), 'yolo'), '3 classes, and file has 4'),
    ],
)
def test_resolve_model_classes_rejects_mismatch(model_names, ground_truth, pattern):
    with pytest.raises(dc.InputError, match=pattern):
        resolve_model_classes(model_names, 3, ground_truth, 'file')
