"""Parsing of darknet cfg and weights files, and rejection of those that cannot be reproduced."""

import random
import re
import struct

import pytest
import torch

import detcurves_mm as dc
from detcurves_mm.converters.darknet import parse_darknet_cfg, read_darknet
from detcurves_mm.models.yolo.network import Network
from tests.support.cases import make_random_case
from tests.support.conversion import get_port_error, port_model
from tests.support.darknet import SMALL_CFG, make_seeded_weights, write_small_model

FUZZ_SECTIONS = [
    *('[route]\nlayers=-1,-1', '[shortcut]\nfrom=-1', '[upsample]'),
    *('[sam]\nfrom=-1', '[avgpool]', '[maxpool]'),
]
FUZZ_KEYS = [
    *('size', 'stride', 'stride_x', 'pad', 'padding'),
    *('groups', 'dilation', 'group_id', 'mask', 'num'),
]
FUZZ_VALUES = [-1, 0, 1, 2, 3, 4, '', '1,1', 'x']


@pytest.mark.parametrize(
    'encode_cfg',
    [
        lambda text: text.replace('\n', '\r\n').encode('utf-8-sig'),
        lambda text: text.replace('=', '\t= ').replace('\n', '  \n\n').encode(),
        lambda text: f'My model\n# größe\n;note\n{text}'.encode('latin-1'),
        lambda text: text.replace('size=3', 'size=3 # was 5\nsize=5\nxnor=0').encode(),
        lambda text: text.replace('[convolutional]', '[Conv] # a').replace('58', '58,').encode(),
    ],
    ids=['bom_and_crlf', 'whitespace', 'latin1_preamble', 'duplicate_key', 'section_alias'],
)
def test_parse_cfg_formatting_variants(encode_cfg, tmp_path):
    cfg, _ = write_small_model(tmp_path)
    expected = parse_darknet_cfg(cfg)[0]
    cfg.write_bytes(encode_cfg(SMALL_CFG))
    assert parse_darknet_cfg(cfg)[0] == expected
    assert (expected.size, expected.classes, expected.levels[0].mask) == ((64, 32), 2, (0, 1))


def test_read_darknet_legacy_weights_header(tmp_path):
    cfg, weights = write_small_model(tmp_path)
    expected = read_darknet(cfg, weights).weights
    weights.write_bytes(make_seeded_weights(cfg, header=struct.pack('<iiii', 0, 1, 0, 64000)))
    torch.testing.assert_close(read_darknet(cfg, weights).weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ('old', 'new', 'line_number', 'expected_message'),
    [
        ('[maxpool]', '[reorg]', 15, '[reorg]: this layer type is not supported'),
        ('pad=1', 'pad=1\nantialiasing=1', 13, "'antialiasing=1' is not supported"),
        ('pad=1', 'pad=1\nshare_index=0', 13, "'share_index=0' is not supported"),
        ('stride=2', 'Stride=2', 11, "'Stride=2' is not supported"),
        ('leaky', 'leaky # note', 13, "'leaky#note' is not supported"),
        ('num=3', 'num=3\nnms_kind=cornersnms', 29, "'cornersnms' is not supported"),
        ('num=3', 'num=3\nscale_x_y=1,05', 29, 'takes one number'),
        ('mask = 0,1', 'mask = 0,3', 25, 'refers to anchor 3'),
        ('classes=2', 'classes=3', 27, 'require 16 filters'),
        ('channels=3', 'channels=1', 4, 'channels=1 is not supported'),
        ('channels=3', 'channels=3\nLetter_Box=1', 5, 'ignores Letter_Box'),
        ('23,27,', '23,27,\n', 27, 'expected key=value'),
        ('[maxpool]', '[route]\nlayers=-2\n[maxpool]', 16, 'no earlier layer -2'),
        ('stride=4', 'stride=4\n[route]\nlayers=-1,0', 18, 'different sizes'),
        ('num=3', 'num=3\n[maxpool]', 29, "reading a [yolo] layer's output"),
        ('filters=8', 'filters=999999999', 7, 'at most'),
        ('width=64', 'width=99999999', 2, 'at most'),
    ],
)
def test_port_reports_unsupported_cfg_line(
    old, new, line_number, expected_message, tmp_path, capsys
):
    cfg, weights = write_small_model(tmp_path)
    cfg.write_text(SMALL_CFG.replace(old, new))
    message = get_port_error(capsys, tmp_path, cfg, weights)
    assert f'{cfg}, line {line_number}: ' in message
    assert expected_message in message


@pytest.mark.parametrize('size_delta', [-4, 4, -1400])
def test_port_rejects_wrong_weights_size(size_delta, tmp_path, capsys):
    cfg, weights = write_small_model(tmp_path)
    size = weights.stat().st_size
    weights.write_bytes((weights.read_bytes() + bytes(4))[: size + size_delta])
    message = get_port_error(capsys, tmp_path, cfg, weights)
    assert f'too {"long" if size_delta > 0 else "short"}' in message
    assert f'has {size + size_delta} bytes, and the cfg needs {size}' in message


def test_port_invalid_input_writes_nothing(tmp_path, capsys):
    cfg, weights = write_small_model(tmp_path)
    gt_path, _ = make_random_case(0, image_count=1, class_count=3).write(tmp_path)
    (tmp_path / 'one.names').write_text('cat\n')
    for arguments, pattern in [
        ([cfg], 'requires two files'),
        ([weights, cfg], 'not a darknet cfg|expected'),
        ([cfg, tmp_path / 'missing'], 'cannot be read'),
        ([cfg, weights, '--annotations', gt_path], 'the model has 2 classes, and .* has 3'),
        ([cfg, weights, '--names', tmp_path / 'one.names'], 'has 2 classes, but .* lists 1'),
        ([cfg, weights, '--masks', '0,1,2'], r'--masks .*, got \[3\]'),
        ([cfg, weights, '--masks', '0,3'], 'anchors 0 to 2'),
        ([cfg, weights, '--resize', 'rect'], 'requires a square --size'),
    ]:
        assert re.search(pattern, get_port_error(capsys, tmp_path, *arguments))
    weights.write_bytes(weights.read_bytes()[:-4] + struct.pack('<f', float('nan')))
    assert re.search('line 19: .*weights .*NaN', get_port_error(capsys, tmp_path, cfg, weights))


def test_port_backs_up_edited_config(tmp_path):
    model_files = write_small_model(tmp_path)
    config = port_model(tmp_path / 'out', *model_files) / 'config.py'
    edited_text = config.read_text() + '# edited\n'
    config.write_text(edited_text)
    port_model(tmp_path / 'out', *model_files, '--masks', '1,2')
    assert 'masks=[(1, 2)]' in config.read_text()
    assert config.with_stem('config_earlier_1').read_text() == edited_text
    assert len(list(config.parent.iterdir())) == 3


def test_port_yolov3_tiny_prints_mask_note(reference_data, tmp_path, capsys):
    cfg, weights = reference_data / 'yolo/darknet/stock/yolov3-tiny.cfg', tmp_path / 'tiny.weights'
    weights.write_bytes(make_seeded_weights(cfg))
    port_model(tmp_path, cfg, weights)
    assert '--masks 3,4,5 1,2,3' in capsys.readouterr().err


def test_parse_cfg_fuzzed_shapes_match_network(tmp_path):
    rng, path, valid_count = random.Random(0), tmp_path / 'mutated.cfg', 0
    for _ in range(400):
        lines = SMALL_CFG.splitlines()
        for _ in range(rng.randint(1, 2)):
            option = f'{rng.choice(FUZZ_KEYS)}={rng.choice(FUZZ_VALUES)}'
            index = rng.randrange(len(lines))
            lines.insert(index, rng.choice([option, option, rng.choice(FUZZ_SECTIONS)]))
        path.write_text('\n'.join(lines))
        try:
            spec, graph = parse_darknet_cfg(path)
        except dc.InputError:
            continue
        weights = {}
        for conv in graph.convolutions:
            shape = graph.get_kernel_shape(conv.output_index)
            weights[conv.output_index] = torch.zeros(shape), torch.zeros(shape[0])
        [output] = Network(spec, weights)(torch.zeros(1, 3, 32, 64))
        assert output.shape[1:] == graph.shapes[spec.outputs[0]]
        valid_count += 1
    assert valid_count > 50
