"""YOLO label and result directories."""

import pytest
from PIL import Image

import detcurves_mm as dc
from tests.formats.helpers import (
    VOC_OPTIONS,
    convert_indices_to_ids,
    make_indexed_case,
    read_case_records,
)
from tests.support.cases import IMAGE_SIZE, get_finding_kinds, make_random_case


@pytest.fixture
def ground_truth(tmp_path):
    return read_case_records(make_random_case(0), tmp_path)[0]


@pytest.fixture
def result_path(ground_truth, tmp_path):
    """The path of the first image's result file, in an empty directory."""
    (tmp_path / 'results').mkdir()
    return tmp_path / f'results/{ground_truth.catalog.image_ids[0]}.txt'


def append_yolov5_results(detections, directory):
    """Write COCO `detections` as YOLOv5's --save-txt --save-conf does."""
    directory.mkdir(exist_ok=True)
    for row in detections:
        x, y, width, height = (value / IMAGE_SIZE for value in row['bbox'])
        values = row['category_id'], x + width / 2, y + height / 2, width, height, row['score']
        with (directory / f'{row["image_id"]}.txt').open('a') as file:
            print(*(f'{value:g}' for value in values), file=file)


def test_round_trip_of_labels_and_results(tmp_path):
    case = make_random_case(0, ties=False)
    empty_image_id = case.ground_truth['images'][1]['id']
    case.ground_truth['annotations'] = [
        {**row, 'iscrowd': 0}
        for row in case.ground_truth['annotations']
        if row['image_id'] != empty_image_id
    ]
    ground_truth, detections = read_case_records(case, tmp_path)
    label_directory, result_directory = tmp_path / 'labels/val', tmp_path / 'results'
    dc.write_ground_truth(ground_truth, label_directory, 'yolo')
    dc.write_detections(detections, result_directory, 'yolo')
    (label_directory / f'{empty_image_id}.txt').unlink()  # optional for an image without objects
    with pytest.raises(dc.InputError, match='Set `images` or `image_sizes`'):
        dc.read_ground_truth(label_directory)

    (tmp_path / 'images/val').mkdir(parents=True)
    for image in case.ground_truth['images']:
        Image.new('L', (IMAGE_SIZE, IMAGE_SIZE)).save(tmp_path / 'images/val' / image['file_name'])
    expected = dc.evaluate(ground_truth, detections, **VOC_OPTIONS)
    for gt_source in label_directory, ground_truth:
        result = dc.evaluate(gt_source, result_directory, **VOC_OPTIONS)
        assert (result.per_class, get_finding_kinds(result)) == (expected.per_class, [])

    dc.write_ground_truth(ground_truth, tmp_path / 'labels/train', 'yolo')
    with pytest.raises(dc.InputError, match="splits 'train', 'val'"):
        dc.read_ground_truth(tmp_path / 'labels')


@pytest.mark.parametrize(
    ('rows', 'message'),
    [
        ('0 0.5 0.5 0.1 0.1', 'require scores'),
        ('0 50 50 10 10 0.9', 'appear to be in pixels'),
        ('0 50 1 10 2 0.9', 'appear to be in pixels'),
        ('0 50 50 10 10 0.9' + '\n0 0.5 0.5 0.1 0.1 0.9' * 3, 'appear to be in pixels'),
        ('0.9 0.5 0.5 0.1 0.1 0', 'must be an integer'),
    ],
)
def test_read_detections_rejects_invalid_row(rows, message, ground_truth, result_path):
    result_path.write_text(f'\n{rows}\n')
    with pytest.raises(dc.InputError, match=f'txt, line 2: .*{message}'):
        dc.read_detections(result_path.parent, ground_truth)


def test_read_detections_accepts_box_far_outside_image(ground_truth, result_path):
    result_path.write_text('0 0.5 0.5 0.25 0.5 0.9\n0 2.5 -3 2 1 0.1\n')
    boxes = dc.read_detections(result_path.parent, ground_truth).boxes
    assert boxes.tolist() == [[150, 100, 100, 200], [600, -1400, 800, 400]]


def test_read_detections_distinguishes_header_from_image_name(ground_truth, result_path):
    result_path.write_bytes(b'class,cx,cy,w,h,score\r\n0,0.5,0.5,0.25,0.5,0.9\r\n')
    boxes = dc.read_detections(result_path.parent, ground_truth).boxes
    assert boxes.tolist() == [[150, 100, 100, 200]]
    result_path.write_text(f'{result_path.stem}\n10 20 30 40 0.9\n')
    with pytest.raises(dc.InputError, match='line 2: expected the count'):
        dc.read_detections(result_path.parent, ground_truth)


def test_read_detections_rejects_class_name_in_first_row(ground_truth, result_path):
    stems = sorted(map(str, ground_truth.catalog.image_ids))
    for stem, class_token in zip(stems, ['0', 'cat'], strict=False):
        result_path.with_stem(stem).write_text(f'{class_token} 0.5 0.5 0.1 0.1 0.9\n')
    with pytest.raises(dc.InputError, match="line 1: 'cat' is not a number"):
        dc.read_detections(result_path.parent, ground_truth)


def test_read_detections_rejects_appended_second_run(tmp_path):
    case, directory = make_indexed_case([2, 5, 9]), tmp_path / 'labels'
    expected = convert_indices_to_ids(case, [2, 5, 9]).evaluate(tmp_path, **VOC_OPTIONS)
    append_yolov5_results(case.detections, directory)
    result = dc.evaluate(expected.ground_truth, directory, **VOC_OPTIONS)
    assert result.per_class == expected.per_class
    append_yolov5_results(case.detections, directory)
    with pytest.raises(dc.InputError, match='labels: every file contains duplicate rows'):
        dc.evaluate(expected.ground_truth, directory)
