"""The fast JSON scanner must give the same results and errors as the general decoder."""

import json
import random
import struct
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pytest

import detcurves_mm as dc
from detcurves_mm.formats import coco
from detcurves_mm.formats.fast_parser import json_scanner
from tests.support.cases import make_random_case

LONG_KEY = 'key that pads a record to minimum size'
UNUSED_VALUES = [
    [[10.5, 2, 3e-7, -4], []],
    {'size': [4, 4], 'counts': 'a\\b"}, {"image_id": 1'},
    [{'image_id': 3, 'score': {}}, {'bbox': [None, True, False]}],
    '\u00e9\n\U0001f600 "annotations": [',
    10**30,
]
MUTATION_TOKENS = [
    *(bytes([byte]) for byte in b'{}[],:"\\ \n\0\x0c\xff0-+.eE1tfn'),
    *(b'"score":7,', b'"bbox":[1,2,3],', b'"sc\\u006fre":2,', b'"area":null,', b'"iscrowd":2,'),
    *(b'NaN', b'null', b'true', b'-0', b'1e400', b'\\u12', b'\\ud800', b'9' * 17, b'}, {', b'[]'),
]


class DecodedContent(NamedTuple):
    metadata: str
    ids: list
    columns: dict


def scan_numbers(tokens):
    """Return the scanned values of `tokens`, or None if the scanner falls back."""
    text = '[' + ','.join(f'{{"{LONG_KEY}": {token}}}' for token in tokens) + ']'
    scanned = json_scanner.scan_array(memoryview(text.encode()), 0, {LONG_KEY: 1})
    return scanned and scanned.columns[LONG_KEY]


def make_random_document(rng, is_ground_truth):
    """Return a COCO file with random formatting, key order and unused keys."""
    case = make_random_case(rng.randrange(20), image_count=3, max_detections=6, max_gt_boxes=4)
    rows = case.ground_truth['annotations'] if is_ground_truth else case.detections
    key_orders = [rng.sample([*rows[0], 'extra'], len(rows[0]) + 1) for _ in range(3)]
    for index, row in enumerate(rows):
        row.update(extra=rng.choice(UNUSED_VALUES), bbox=[value / 3 for value in row['bbox']])
        omitted_key = rng.choice(['extra', 'area', 'iscrowd', ''])
        rows[index] = {key: row[key] for key in rng.choice(key_orders) if key != omitted_key}
    document = rows
    if is_ground_truth or rng.random() < 0.3:
        items = list({**case.ground_truth, 'annotations': rows}.items())
        document = dict(rng.sample(items, len(items)))
    style = rng.choice([{}, {'indent': '\t'}, {'separators': ',:'}, {'separators': (' ,', ' : ')}])
    return json.dumps(document, ensure_ascii=rng.random() < 0.5, **style).encode()


def decode_content(content, monkeypatch, *, is_ground_truth=False, is_scanner_enabled=True):
    """Return the decoded `content` in a comparable form, or the error message."""
    monkeypatch.setattr(coco, 'MIN_FAST_PARSE_BYTES', 0 if is_scanner_enabled else np.inf)
    try:
        if is_ground_truth:
            document, table = coco.decode_annotations(memoryview(content), 'file')
            metadata = document.images, document.categories, document.annotations is None
        else:
            metadata, table = None, coco.decode_results(memoryview(content), 'file')
    except dc.InputError as error:
        return str(error)
    id_columns = table.image_ids, table.category_ids
    ids = [[column[row] for row in range(len(column.codes))] for column in id_columns]
    columns = {key: column.tobytes() for key, column in table.columns.items()}
    return DecodedContent(repr(metadata), ids, columns)


def test_scan_array_is_bit_identical_to_float():
    rng = np.random.default_rng(0)
    values = rng.normal(size=20_000) * 10.0 ** rng.integers(-40, 9, 20_000)
    tokens = [*map(repr, values.tolist()), *map(repr, values.astype(np.float32).tolist())]
    tokens += [spec % value for spec in ('%f', '%.17E', '%g', '%d') for value in values[:5000]]
    tokens += ['-0.0', '-0e0', '0e-64', '1E+2', '0.' + '0' * 30 + '1', str(2**53 + 1), '9' * 18]
    assert scan_numbers(tokens).tobytes() == np.array(list(map(float, tokens))).tobytes()


def test_scan_array_rounds_midpoints_correctly_or_falls_back():
    rng, scanned_count = random.Random(0), 0
    for _ in range(2000):
        lower = rng.uniform(1, 2) * 2.0 ** rng.choice([rng.randint(-90, 90), rng.randint(50, 58)])
        midpoint = (Decimal(lower) + Decimal(np.nextafter(lower, np.inf))) / 2
        token = f'{midpoint:.{rng.choice([15, 16, 17, 17, 17, 24])}e}'
        if (values := scan_numbers([token])) is not None:
            scanned_count += 1
            assert values.tobytes() == struct.pack('d', float(token)), token
    assert 1000 < scanned_count < 2000


@pytest.mark.parametrize('is_ground_truth', [False, True])
def test_scanner_handles_any_formatting_and_thread_count(is_ground_truth, monkeypatch):
    rng, options = random.Random(1), dict(is_ground_truth=is_ground_truth)
    for thread_count in [1, 2, 3, 7] * 20:
        content = make_random_document(rng, is_ground_truth)
        expected = decode_content(content, monkeypatch, is_scanner_enabled=False, **options)
        with monkeypatch.context() as patch:
            patch.setattr(json_scanner, 'get_thread_count', lambda _, count=thread_count: count)
            patch.setattr(json_scanner, '_BYTES_PER_CALL', 400)
            patch.delattr(coco, '_build_table')  # makes a fallback fail the test
            assert decode_content(content, patch, **options) == expected


@pytest.mark.parametrize('is_ground_truth', [False, True])
def test_scanner_matches_general_decoder_on_mutated_files(is_ground_truth, monkeypatch):
    rng, options, error_count = random.Random(2), dict(is_ground_truth=is_ground_truth), 0
    monkeypatch.setattr(json_scanner, 'get_thread_count', lambda _: rng.choice([1, 1, 1, 3]))
    for original in [make_random_document(rng, is_ground_truth) for _ in range(20)] * 40:
        content, offset = bytearray(original), rng.randrange(len(original))
        if rng.random() < 0.3:
            offset = max(content.find(b'"', offset), 0)
        replacement = rng.choice([b'', *MUTATION_TOKENS])
        content[offset : offset + rng.choice([0, 0, 1, 1, 5, 10**6])] = replacement
        expected = decode_content(content, monkeypatch, is_scanner_enabled=False, **options)
        assert decode_content(content, monkeypatch, **options) == expected, content
        if isinstance(expected, str):
            error_count += 1
    assert 200 < error_count < 750


@pytest.mark.parametrize(
    'template',
    [
        '{"info": {"annotations": [%s]}, "annotations": [%s]}',
        '{"annotations": [%s], "annotations": [%s]}',
    ],
)
def test_decoder_ignores_nested_or_overridden_annotations(template, monkeypatch):
    record = '{"image_id": %d, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}'
    content = (template % (record % 1, record % 2**53)).encode()
    assert decode_content(content, monkeypatch).ids == [[2**53], [1]]


def test_decoder_distinguishes_ids_beyond_float_precision(monkeypatch):
    image_ids = [2**53, 2**53 + 1]
    rows = [dict(image_id=i, category_id=-1, bbox=[1, 2, 3, 4], score=1) for i in image_ids]
    assert decode_content(json.dumps(rows).encode(), monkeypatch).ids == [image_ids, [-1, -1]]
