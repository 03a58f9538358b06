"""FDDB-style text files."""

import re

import pytest

import detcurves_mm as dc
from detcurves_mm.formats import fddb
from detcurves_mm.formats.image_index import encode_image_sizes
from detcurves_mm.structures.records import Catalog
from tests.formats.helpers import read_case_records
from tests.support import faces
from tests.support.cases import assert_metrics_close, get_finding_kinds, make_random_case

DATASET = faces.make_random_fddb(3)
IMAGE_A, IMAGE_B, ROW = '2002/01/big/img_0', '2002/02/big/img_0', '10 20 30 40 0.5\n'


def make_line_edit(pattern, transform):
    return lambda text: re.sub(pattern, lambda match: transform(match[0]), text, flags=re.MULTILINE)


def make_row_edit(transform):
    return make_line_edit(r'^\S+( \S+){3,}$', transform)


def make_name_edit(transform):
    return make_line_edit(r'^2002/.*$', transform)


def edit_file(path, edit):
    path.write_bytes(edit(path.read_text()).encode())


EQUIVALENT_EDITS = {
    'CRLF and Ctrl-Z': lambda text: text.replace('\n', '\r\n') + '\x1a',
    'CR': lambda text: text.replace('\n', '\r'),
    'byte order mark': lambda text: '\ufeff' + text,
    'no final newline': str.rstrip,
    'blank lines': lambda text: '\n' + text.replace('\n', '\n \t\n'),
    'lines of no-break spaces': lambda text: text.replace('\n', '\xa0\n\xa0\n'),
    'header': lambda text: 'Results of run 7, 2 scales\nx y w h score\n' + text,
    'comment header': lambda text: '# my detector\n' + text,
    'tabs': make_row_edit(lambda row: row.replace(' ', '\t')),
    'commas': make_row_edit(lambda row: row.replace(' ', ', ')),
    'spreadsheet': lambda text: text.replace(' ', ',').replace('\n', ',,\n,,,\n'),
    'decimal commas': make_row_edit(lambda row: row.replace(' ', ';').replace('.', ',')),
    'quoted decimal commas': make_row_edit(
        lambda row: '"' + row.replace('.', ',').replace(' ', '","') + '"'
    ),
    'exponents': make_row_edit(
        lambda row: ' '.join(f'{float(token):+.16E}' for token in row.split())
    ),
    'extra columns': make_row_edit(lambda row: row + ' 31.5 40 7'),
    'float counts': make_line_edit(r'^\d+$', lambda count: count + '.0'),
    'reversed images': lambda text: ''.join(
        '2002/' + block for block in text.split('2002/')[:0:-1]
    ),
    'backslashes and suffix': make_name_edit(lambda name: name.replace('/', '\\') + '.JPG'),
    'uppercase names': make_name_edit(str.upper),
}


@pytest.fixture
def paths(tmp_path):
    """The fold directory and the result file."""
    return faces.write_fddb(DATASET, tmp_path)


@pytest.mark.parametrize('target', ['labels', 'results'])
@pytest.mark.parametrize('edit_name', EQUIVALENT_EDITS)
def test_reader_accepts_equivalent_text(edit_name, target, paths, tmp_path):
    fold_directory, results_path = paths
    options = dict(image_sizes=tmp_path / 'sizes.txt')
    expected = dc.evaluate(*paths, **options).to_dict()
    for path in [results_path] if target == 'results' else fold_directory.glob('*List.txt'):
        edit_file(path, EQUIVALENT_EDITS[edit_name])
    actual = dc.evaluate(*paths, **options).to_dict()
    assert actual['metrics'] == pytest.approx(expected['metrics'], abs=1e-14)
    assert (actual['counts'], actual['findings']) == (expected['counts'], [])


def test_reader_accepts_path_prefix_class_column_and_result_directory(paths, tmp_path):
    fold_directory, results_path = paths
    expected = dc.evaluate(*paths).to_dict()
    edit_file(results_path, make_name_edit(lambda name: f'C:\\my data\\originalPics/{name}.jpg'))
    edit_file(results_path, make_row_edit(lambda row: row + ' 0' if row[0] != 'C' else row))
    (tmp_path / 'out').mkdir()
    for fold, block in enumerate(results_path.read_text().split('C:')[1:]):
        (tmp_path / f'out/fold-{fold}.TXT').write_text(block)
    assert dc.evaluate(fold_directory, tmp_path / 'out').to_dict() == expected


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        (f'{IMAGE_A}\n3\n{ROW}{IMAGE_B}\n0\n', 'line 2: the count .* is 3, but 1 rows follow.$'),
        (
            f'{IMAGE_A}\n3\n{ROW}{IMAGE_B}\n1\n{ROW}',
            'line 2: the count .* is 3, but 1 rows follow.$',
        ),
        (
            f'{IMAGE_A}\n4\n{ROW}{IMAGE_B}\n1\n{ROW}',
            'line 2: the count .* is 4, but 1 rows follow.$',
        ),
        (f'{IMAGE_A}\n\n1\n{ROW}{ROW}', 'line 3: the count .* is 1, but 2 rows follow'),
        (f'{IMAGE_A}\n0\n{ROW}', 'line 2: the count .* is 0, but 1 rows follow'),
        (f'{IMAGE_A}\n999999999\n{ROW}', 'line 2: .* truncated'),
        (f'{IMAGE_A}\n2\n{ROW}10 20 30 4', 'line 4: .* truncated'),
        (f'{IMAGE_A}\n2\n{ROW}10 2', 'line 4: .* truncated'),
        (f'{IMAGE_A}\n1\n{ROW}{IMAGE_B}', 'line 4: the file is truncated'),
        (f'{IMAGE_A}\n{ROW}', 'line 2: expected the count'),
        (f'{IMAGE_A}\n1.5\n{ROW}', 'line 2: expected the count'),
        (f'{IMAGE_A}\n2\n{ROW}\n1 2 3 4 NaN\n', 'line 5: NaN and infinite'),
        (f'{IMAGE_A}\n1\n1 2 1e308 4 1\n', 'line 3: absolute values must be at most'),
        (f'{IMAGE_A}\n1\n1 2 -inf 4 1\n', 'line 3: NaN and infinite'),
        (f'{IMAGE_A}\n2\n{ROW}1 2 3 4 high\n', "line 4: 'high' is not a number"),
        (f'{IMAGE_A}\n3\n{ROW}class=a\n{ROW}', 'line 4: this row contains no numbers'),
        (f'{IMAGE_A}\n3\n{ROW}\u2003\n{ROW}', 'line 4: this row contains no numbers'),
        (f'{IMAGE_A}\n1\n10 20 30 40\n', 'line 3: the detections have no scores'),
        (f'{IMAGE_A}\n1\n30 20 1.5 50 60\n', 'line 3: the detections have no scores'),
        (f'{IMAGE_A}\n1\n30 20 85 50 60 0.9\n', 'line 3: .* not an angle in radians'),
        (f'{IMAGE_A}\n0\n{IMAGE_B}\n0\n{IMAGE_A}.jpg\n0\n', 'line 5: .* listed twice; .* line 1'),
        ('2003/01/big/img_0\n0\n', 'line 1: .* is not in the ground truth'),
        ('img_0\n0\n', 'line 1: .* matches several images'),
        (f'{IMAGE_A}\n1\n1 2 3 4 1 kind=a\n', "line 3: unknown key 'kind'"),
    ],
)
def test_reader_rejects_invalid_results_with_line_number(text, message, paths):
    paths[1].write_text(text)
    with pytest.raises(dc.InputError, match=f'results.txt, {message}'):
        dc.evaluate(*paths)


def test_evaluate_rejects_oversized_ellipse(paths):
    paths[1].write_text(f'{IMAGE_A}\n1\n1e9 1e9 0 50 60 0.9\n')
    with pytest.raises(dc.InputError, match='semi-axis can be at most 32,767'):
        dc.evaluate(*paths)


def test_evaluate_with_missing_images_and_complete_folds(paths):
    def evaluate_subset(names, **options):
        paths[1].write_text(faces.format_blocks({name: DATASET[name][1] for name in names}))
        result = dc.evaluate(*paths, **options)
        return result.counts['images'], get_finding_kinds(result)

    names = list(DATASET)
    assert evaluate_subset(names[::2]) == (3, ['folds'])
    assert evaluate_subset(names[:4]) == (6, ['missing_images'])
    assert evaluate_subset(names[:4], listed_only=True) == (4, ['listed_only'])


def test_image_sizes_from_file_directory_or_official_layout(paths, tmp_path):
    fold_directory, results_path = paths
    expected = dc.evaluate(*paths).to_dict()
    assert dc.evaluate(tmp_path, results_path).to_dict() == expected

    (tmp_path / 'originalPics').rename(tmp_path / 'moved')
    unclipped = dc.evaluate(*paths)
    assert get_finding_kinds(unclipped) == ['not_official']
    assert unclipped.metrics != expected['metrics']
    assert dc.evaluate(*paths, images=tmp_path / 'moved').to_dict() == expected

    size_file, header = tmp_path / 'sizes.txt', 'name,width,height\n'
    edit_file(size_file, lambda text: header + text.replace(' ', ',').replace(',', '.jpg,', 1))
    ground_truth = dc.read_ground_truth(fold_directory)
    assert dc.evaluate(ground_truth, results_path, image_sizes=size_file).to_dict() == expected

    edit_file(size_file, lambda text: text.replace(IMAGE_A, 'other'))
    with pytest.raises(dc.InputError, match=f"size of image '{IMAGE_A}' is unknown"):
        dc.evaluate(*paths, image_sizes=size_file)


def test_encode_detections_with_one_class_has_official_columns():
    catalog = Catalog((1, 2), ('2002/img_1.jpg', '2002/img_2.jpg'), (1,), ('face',))
    boxes = [[1, 2, 3.5, 4], [5, 6, 7, 8]]
    detections = dc.Detections(
        catalog=catalog, image=[1, 1], label=[0, 0], boxes=boxes, score=[0.1, 0.9]
    )
    assert b''.join(fddb.encode_detections(detections)) == (
        b'2002/img_1\n0\n2002/img_2\n2\n1.0 2.0 3.5 4.0 0.1\n5.0 6.0 7.0 8.0 0.9\n'
    )


def test_encode_ground_truth_appends_class_area_and_ignored_fields():
    ground_truth = dc.GroundTruth(
        catalog=Catalog((7,), ('',), (1, 2), ('cat', 'hot dog')),
        image=[0, 0],
        label=[1, 0],
        boxes=[[0, 0, 2, 3]] * 2,
        area=[6, 4],
        is_ignored=[0, 1],
    )
    assert b''.join(fddb.encode_ground_truth(ground_truth)).decode().splitlines() == [
        '7',
        '2',
        '0.0 0.0 2.0 3.0 1.0 class=hot%20dog',
        '0.0 0.0 2.0 3.0 1.0 class=cat area=4.0 ignored=1',
    ]


@pytest.mark.parametrize('class_count', [1, 4])
@pytest.mark.parametrize('protocol', ['coco', 'voc07', 'fddb', 'max_iou'])
def test_round_trip_with_ties_crowds_areas_and_empty_class(protocol, class_count, tmp_path):
    case = make_random_case(0, class_count=class_count)
    ground_truth, detections = read_case_records(case, tmp_path)
    gt_path, results_path, size_file = (tmp_path / name for name in ('a.txt', 'b.txt', 'sizes.txt'))
    dc.write_ground_truth(ground_truth, gt_path, 'fddb')
    dc.write_detections(detections, results_path, 'fddb')
    size_file.write_bytes(b''.join(encode_image_sizes(ground_truth.catalog)))
    expected = dc.evaluate(ground_truth, detections, protocol)
    for gt_source in gt_path, ground_truth:
        result = dc.evaluate(gt_source, results_path, protocol, image_sizes=size_file)
        assert_metrics_close(result.metrics, expected.metrics)
        assert result.counts == expected.counts


def test_round_trip_with_ellipses(tmp_path):
    dataset = faces.make_random_fddb(1, ellipse_detections=True)
    expected = dc.evaluate(*faces.write_fddb(dataset, tmp_path))
    dc.write_ground_truth(expected.ground_truth, tmp_path / 'a.txt', 'fddb')
    dc.write_detections(expected.detections, tmp_path / 'b.txt', 'fddb')
    assert dc.evaluate(tmp_path / 'a.txt', tmp_path / 'b.txt').to_dict() == expected.to_dict()
