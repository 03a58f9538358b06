"""Input that exceeds a limit is rejected with a clear error, in bounded memory and CPU time."""

import gzip
import json
import os
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import detcurves_mm as dc
from tests.support.cases import make_grid_case

RESOURCE_LIMITED_READER = """
import json, resource, sys, time
import scipy.io
import detcurves_mm as dc
from detcurves_mm.formats import text_table

text_table.MIN_FAST_PARSE_BYTES = 2**40  # JIT compilation would exceed the CPU time limit
ground_truth = dc.read_ground_truth(sys.argv[1])
seconds = int(time.process_time()) + 10
resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
if sys.platform == 'linux':
    size = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize() + 400 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
for path in sys.argv[2:]:
    try:
        if '/results' in path:
            dc.read_detections(path, ground_truth)
        elif '/sizes' in path:
            dc.read_ground_truth(sys.argv[1], image_sizes=path)
        else:
            dc.read_ground_truth(path)
        print(json.dumps('read'))
    except dc.InputError as error:
        print(json.dumps(str(error)))
"""
MIB = 2**20
MAT_HEADER = b'MATLAB 5.0'.ljust(124) + b'\0\1IM'
ENTITIES = ''.join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))


def encode_element(data_type, data):
    return struct.pack('<2I', data_type, len(data)) + data + bytes(-len(data) % 8)


def encode_matrix(array_class, shape, *elements, name=b'file_list'):
    header = encode_element(6, struct.pack('<2I', array_class, 0)) + encode_element(
        5, struct.pack('<2I', *shape)
    )
    return encode_element(14, header + encode_element(1, name) + b''.join(elements))


def compress_zeros(mebibytes):
    stream = zlib.compressobj()
    first_block, repeated_block = (
        stream.compress(bytes(MIB)) + stream.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    return first_block + repeated_block * mebibytes


def encode_nested_cells(depth):
    matrix = encode_matrix(6, (1, 1), encode_element(9, bytes(8)))
    for _ in range(depth):
        matrix = encode_matrix(1, (1, 1), matrix)
    return matrix


def encode_xml(declarations, name, xmax=9):
    box = f'<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>{xmax}</xmax><ymax>9</ymax></bndbox>'
    body = f'<annotation><object><name>{name}</name>{box}</object></annotation>'
    return f'<!DOCTYPE annotation [{declarations}]>{body}'.encode()


MAT_FILE = 'wider_face_val.mat'
CASES = {
    'oversized file': ('results.json', None, 'file size limit of 16 GiB'),
    'gzip compression ratio': ('results.json.gz', gzip.compress(b' ' * MIB) * 4000, '200 times'),
    'deeply nested JSON': ('results.json', b'[{"a":' + b'[' * 500_000, 'not a COCO results file'),
    'JSON coordinate magnitude': (
        'results.json',
        b'[{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1e200, 1e200], "score": 1}]',
        r'index 0 .* at most 1e\+100',
    ),
    'oversized count': ('results.txt', b'1\n999999999\n1 2 3 4 5\n', 'line 2: .* truncated'),
    'long numbers': ('results.txt', b'1\n1\n' + (b'9' * MIB + b' ') * 3 + b'x', 'line 3: expected'),
    'deeply nested image name': ('results.txt', b'a/' * MIB + b'b\n0\n', 'not in the ground truth'),
    'long whitespace run': (
        'sizes.txt',
        b'a' + b' ' * MIB + b'b',
        'line 1: expected `name width height`',
    ),
    'oversized class index': (
        '1.txt',
        b'2000000000 0.5 0.5 0.1 0.1\n',
        r'line 1: .* in \[0, 100,000\)',
    ),
    'XML entity expansion': (
        'a.xml',
        encode_xml('<!ENTITY e0 "ha">' + ENTITIES, '&e10;'),
        'amplification',
    ),
    'external XML entity': (
        'a.xml',
        encode_xml('<!ENTITY e SYSTEM "a.xml">', '&e;'),
        'undefined entity',
    ),
    'XML coordinate magnitude': (
        'a.xml',
        encode_xml('', 'cat', 1e200),
        r'object 1: .* at most 1e\+100',
    ),
    '.mat decompressed size': (
        MAT_FILE,
        MAT_HEADER + encode_element(15, compress_zeros(2000)),
        '128 MiB',
    ),
    '.mat cell count': (MAT_FILE, MAT_HEADER + encode_matrix(1, (10**9, 1)), 'corrupt'),
    '.mat string length': (
        MAT_FILE,
        MAT_HEADER + encode_matrix(4, (1, 10**9), encode_element(4, b'')),
        'corrupt',
    ),
    '.mat unknown data type': (
        MAT_FILE,
        MAT_HEADER + encode_matrix(6, (1, 1), encode_element(99, b'1')),
        'corrupt',
    ),
    '.mat cell depth': (MAT_FILE, MAT_HEADER + encode_nested_cells(500), 'corrupt'),
}


@pytest.fixture(scope='module')
def error_messages(tmp_path_factory):
    paths = [make_grid_case(1).write(tmp_path_factory.mktemp('ground_truth'))[0]]
    for name, content, _ in CASES.values():
        paths.append(tmp_path_factory.mktemp('case') / name)
        paths[-1].write_bytes(content or b'')
        if content is None:
            os.truncate(paths[-1], 17 * 2**30)  # a sparse file uses no disk space
    command = [sys.executable, '-c', RESOURCE_LIMITED_READER, *paths]
    process = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(dc.__file__).parents[1]
    )
    assert process.returncode == 0, process.stderr
    return dict(zip(CASES, map(json.loads, process.stdout.splitlines()), strict=True))


@pytest.mark.parametrize('case', CASES)
def test_reader_rejects_input_beyond_limit(case, error_messages):
    name, _, cause = CASES[case]
    assert re.search(f'{name}.*{cause}', error_messages[case])
    assert len(error_messages[case]) < 500
