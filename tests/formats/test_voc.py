"""VOC XML annotations and per-class result files."""

import pytest

import detcurves_mm as dc
from tests.formats.helpers import (
    VOC_OPTIONS,
    convert_indices_to_ids,
    make_indexed_case,
    read_case_records,
)
from tests.support.cases import assert_metrics_close, make_random_case


def test_annotation_round_trip(tmp_path):
    case = make_random_case(0, ties=False)
    case.ground_truth['categories'][0]['name'] = 'R&D <"lab">'
    ground_truth, detections = read_case_records(case, tmp_path)
    dc.write_ground_truth(ground_truth, tmp_path / 'VOC2007/Annotations', 'voc')
    dc.write_detections(detections, tmp_path / 'b.txt', 'fddb')
    result = dc.evaluate(tmp_path / 'VOC2007', tmp_path / 'b.txt')
    assert_metrics_close(result.metrics, dc.evaluate(ground_truth, detections, 'voc07').metrics)
    with pytest.raises(dc.InputError, match=r'classes are numbers.*classes\.txt'):
        dc.evaluate(tmp_path / 'VOC2007', tmp_path / 'coco/results.json')


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        ('<annotation>\n<object>', 'not valid XML.*line 2'),
        ('<?xml version="1.0" encoding="GB2312"?><annotation/>', 'not valid XML.*encoding'),
        ('<html/>', 'not a VOC annotation'),
        (
            '<annotation><object><name>a</name></object></annotation>',
            'object 1: <xmin> .* got None',
        ),
    ],
)
def test_reader_rejects_invalid_xml(content, message, tmp_path):
    (tmp_path / 'a.xml').write_text(content)
    with pytest.raises(dc.InputError, match=rf'a\.xml[:,] {message}'):
        dc.read_ground_truth(tmp_path)


def test_writer_confines_image_names_to_output_directory(tmp_path):
    case, output_directory = make_random_case(0, image_count=2), tmp_path / 'a/b/out'
    file_names = '../../up.jpg', f'{tmp_path}/a.jpg'
    for image, file_name in zip(case.ground_truth['images'], file_names, strict=True):
        image['file_name'] = file_name
    dc.write_ground_truth(read_case_records(case, tmp_path)[0], output_directory, 'voc')
    xml_paths = list(tmp_path.rglob('*.xml'))
    assert len(xml_paths) == 2
    assert all(path.is_relative_to(output_directory) for path in xml_paths)


@pytest.fixture
def voc_results(tmp_path):
    """The expected result, and a directory of result files in which that of class 2 is empty."""
    case = convert_indices_to_ids(make_indexed_case([1, 2, 3]), [1, 2, 3])
    case.detections = [row for row in case.detections if row['category_id'] != 2]
    directory = tmp_path / 'results'
    directory.mkdir()
    for category in case.ground_truth['categories']:
        with (directory / f'comp4_det_test_{category["name"]}.txt').open('w') as file:
            for row in case.detections:
                x, y, width, height = row['bbox']
                if row['category_id'] == category['id']:
                    values = row['score'], x + 1, y + 1, x + width + 1, y + height + 1
                    print(row['image_id'], *map(repr, values), file=file)
    return case.evaluate(tmp_path, **VOC_OPTIONS), directory


@pytest.mark.parametrize('prefix', ['comp4_det_test_', 'comp3_4f2a_det_val_', 'yolo', ''])
def test_read_detections_with_file_name_prefix(prefix, voc_results, tmp_path):
    expected, directory = voc_results
    for path in list(directory.iterdir()):
        path.rename(directory / path.name.replace('comp4_det_test_', prefix))
    dc.write_ground_truth(expected.ground_truth, tmp_path / 'voc', 'voc')
    for gt_source in expected.ground_truth, tmp_path / 'voc':
        assert dc.evaluate(gt_source, directory, **VOC_OPTIONS).per_class == expected.per_class


@pytest.mark.parametrize(
    ('file_name', 'content', 'message'),
    [
        (
            'comp4_det_test_sofa.txt',
            '',
            "no file for the classes 'class 2'. Rename the files for 'sofa'",
        ),
        ('comp4_det_test_class 2.txt', 'x 0.5 1 2 3 4', "2.txt, line 1: the image 'x' is not in"),
        ('comp4_det_test_class 2.txt', '7 0.5 1', '2.txt, line 1: expected `image score'),
        ('comp4_det_test_class 2.txt', '7 -nan 1 2 3 4', '2.txt, line 1: NaN'),
        ('comp4_det_val_class 1.txt', '', "duplicates the class 'class 1'"),
        ('notes.txt', '', 'notes.txt: is not named comp4'),
    ],
)
def test_read_detections_rejects_invalid_file(file_name, content, message, voc_results):
    expected, directory = voc_results
    (directory / 'comp4_det_test_class 2.txt').rename(directory / file_name).write_text(content)
    with pytest.raises(dc.InputError, match=message):
        dc.evaluate(expected.ground_truth, directory)
