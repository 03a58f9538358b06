"""COCO annotation and result files."""

import codecs
import gzip
import json

import numpy as np
import pytest

import detcurves_mm as dc
from detcurves_mm.formats import coco
from tests.support.cases import make_grid_case, make_random_case


def map_values(rows, key, transform):
    for row in rows:
        row[key] = transform(row[key])


def delete_key(rows, key, predicate=lambda row: True):
    for row in filter(predicate, rows):
        del row[key]


def get_annotations(case):
    return case.ground_truth['annotations']


def map_reference_ids(rows, transform):
    for key in 'image_id', 'category_id':
        map_values(rows, key, transform)


def map_all_ids(case, transform):
    map_values(case.ground_truth['images'] + case.ground_truth['categories'], 'id', transform)
    map_reference_ids(case.detections + get_annotations(case), transform)


EQUIVALENT_EDITS = {
    'zero-based annotation IDs': lambda case: map_values(
        get_annotations(case), 'id', lambda i: i - 1
    ),
    'duplicate annotation IDs': lambda case: map_values(get_annotations(case), 'id', lambda i: 1),
    'no annotation IDs': lambda case: delete_key(get_annotations(case), 'id'),
    'non-numeric IDs': lambda case: map_all_ids(case, lambda i: f'n{i}'),
    'string IDs in results': lambda case: map_reference_ids(case.detections, lambda i: f'{i:06}'),
    'float IDs': lambda case: map_all_ids(case, float),
    'float IDs in results': lambda case: map_reference_ids(case.detections, float),
    'IDs above 64 bits': lambda case: map_all_ids(case, lambda i: i + 2**70),
    'no info': lambda case: case.ground_truth.pop('info'),
    'NaN in an unused field': lambda case: case.ground_truth.update(info={'loss': np.nan}),
    'no file names': lambda case: delete_key(case.ground_truth['images'], 'file_name'),
    'no iscrowd': lambda case: delete_key(
        get_annotations(case), 'iscrowd', lambda row: not row['iscrowd']
    ),
    'boolean iscrowd': lambda case: map_values(get_annotations(case), 'iscrowd', bool),
    'string iscrowd': lambda case: map_values(get_annotations(case), 'iscrowd', str),
    'no area': lambda case: delete_key(
        get_annotations(case), 'area', lambda row: row['area'] == row['bbox'][2] * row['bbox'][3]
    ),
    'string coordinates': lambda case: map_values(
        case.detections, 'bbox', lambda box: list(map(str, box))
    ),
    'results as annotations': lambda case: setattr(
        case, 'detections', {'annotations': case.detections}
    ),
}


@pytest.mark.parametrize('edit_name', EQUIVALENT_EDITS)
def test_reader_accepts_equivalent_json(edit_name, tmp_path):
    case = make_random_case(0, ties=False)
    expected = case.evaluate(tmp_path).to_dict()
    EQUIVALENT_EDITS[edit_name](case)
    assert case.evaluate(tmp_path).to_dict() == expected


def test_reader_accepts_gzip_bom_crlf_and_directories(tmp_path):
    case = make_random_case(0)
    for name, document in ('gt', case.ground_truth), ('results', case.detections):
        content = codecs.BOM_UTF8 + json.dumps(document, indent=1).replace('\n', '\r\n').encode()
        (tmp_path / name).mkdir()
        (tmp_path / name / 'FILE.JSON.GZ').write_bytes(gzip.compress(content))
    result = dc.evaluate(tmp_path / 'gt', tmp_path / 'results')
    assert result.to_dict() == case.evaluate(tmp_path).to_dict()
    with pytest.raises(dc.InputError, match='several files'):
        dc.read_ground_truth(tmp_path)


def test_read_detections_with_large_file(tmp_path):
    case = make_random_case(0)
    gt_path, results_path = case.write(tmp_path)
    ground_truth = dc.read_ground_truth(gt_path)
    original = dc.read_detections(results_path, ground_truth)
    results_path.write_bytes(codecs.BOM_UTF8 + json.dumps(case.detections * 1000).encode())
    assert results_path.stat().st_size > 2**23
    for name, column in dc.read_detections(results_path, ground_truth).columns.items():
        assert np.array_equal(column, np.concatenate([original.columns[name]] * 1000))


def test_reader_distinguishes_classes_with_equal_names(tmp_path):
    case = make_random_case(0, class_count=2)
    map_values(case.ground_truth['categories'], 'name', lambda name: 'bat')
    expected = [f'bat ({category["id"]})' for category in case.ground_truth['categories']]
    assert list(case.evaluate(tmp_path).per_class) == expected


def test_reader_accepts_ids_and_sizes_that_overflow_float(tmp_path):
    case = make_grid_case(2)
    case.ground_truth['images'][0].update(id=10**400, width=10**400)
    for row in get_annotations(case) + case.detections:
        row['image_id'] = 10**400
    result = case.evaluate(tmp_path)
    assert (result.counts['tp'], result.ground_truth.catalog.image_sizes) == (2, (None,))


@pytest.mark.parametrize('stem_format', ['{:06}', 'a.jpg.rf.{}', 'mixed'])
def test_read_detections_with_file_stems_as_image_ids(stem_format, tmp_path):
    case = make_random_case(0, ties=False)
    image_ids = [image['id'] for image in case.ground_truth['images']]
    # Each numeric stem is the ID of another image.
    stem_list = map(stem_format.format, [*image_ids[1:], 999])
    if stem_format == 'mixed':
        stem_list = [*map(str, image_ids[1:]), 'last']
    stems = dict(zip(image_ids, stem_list, strict=True))
    for image in case.ground_truth['images']:
        image['file_name'] = f'val/{stems[image["id"]]}.jpg'
    expected = case.evaluate(tmp_path).to_dict()
    for row in case.detections:
        stem = stems[row['image_id']]
        row['image_id'] = int(stem) if stem.isnumeric() else stem
    assert case.evaluate(tmp_path).to_dict() == expected


@pytest.mark.parametrize(
    ('corrupt', 'message'),
    [
        (
            lambda case: case.detections[3].update(score=np.nan),
            r'results.json: the detection at index 3 .*score nan',
        ),
        (
            lambda case: case.detections[2].update(bbox=[0, 0, np.inf, 1]),
            r'results.json: the detection at index 2 .*bbox.*inf',
        ),
        (
            lambda case: case.detections[1].update(score='NaN'),
            r'results.json: the detection at index 1 .*score nan',
        ),
        (lambda case: case.detections[4].update(score=None), r'results.json.*null.*\[4\].score'),
        (
            lambda case: case.detections[5].pop('score'),
            r'results.json.*missing required field `score`.*\[5\]',
        ),
        (lambda case: case.detections[0]['bbox'].append(1), r'results.json.*length 4.*\[0\].bbox'),
        (
            lambda case: case.detections[6].update(image_id='x'),
            r"results.json.*index 6 \(image_id 'x'.*not in the ground",
        ),
        (
            lambda case: get_annotations(case)[0].update(area=-np.inf),
            r'truth.json: the annotation at index 0 .*area -inf',
        ),
        (
            lambda case: case.ground_truth['images'].append(case.ground_truth['images'][0]),
            r'truth.json: image \d+ is listed more than once',
        ),
        (
            lambda case: case.ground_truth.pop('categories'),
            r'truth.json.*missing required field `categories`',
        ),
        (
            lambda case: setattr(case, 'ground_truth', case.detections),
            r'truth.json: not a COCO annotation file',
        ),
        (lambda case: case.ground_truth.pop('annotations'), 'no annotations to evaluate'),
    ],
)
def test_reader_rejects_invalid_record(corrupt, message, tmp_path):
    case = make_random_case(0)
    corrupt(case)
    with pytest.raises(dc.InputError, match=message):
        case.evaluate(tmp_path)


@pytest.mark.parametrize(
    ('name', 'content', 'message'),
    [
        ('a.json', b'', 'line 1, column 1'),
        ('a.json', b'{"images":\n[{"id": 1}', 'line 2'),
        ('a.json', '{}'.encode('utf-16'), 'UTF-8'),
        ('a.json', b'{"info": ' + b'[' * 200_000, 'a.json'),
        ('a.json.gz', gzip.compress(b'{}')[:-6], 'cannot be read'),
    ],
    ids=['empty', 'truncated', 'utf-16', 'deeply nested', 'truncated gzip'],
)
def test_reader_rejects_corrupt_file(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(dc.InputError, match=message):
        dc.read_ground_truth(tmp_path / name)


def test_encode_detections_round_trip(tmp_path, monkeypatch):
    monkeypatch.setattr(coco, 'ROWS_PER_WRITE', 7)
    case = make_random_case(0)
    map_values(case.detections, 'score', lambda score: score / 3)
    gt_path, results_path = case.write(tmp_path)
    detections = dc.read_detections(results_path, dc.read_ground_truth(gt_path))
    assert json.loads(b''.join(coco.encode_detections(detections))) == case.detections
