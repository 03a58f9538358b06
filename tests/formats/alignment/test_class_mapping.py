"""Mapping of class names, and of the class numbers that darknet and YOLOv5 write."""

import json
import unicodedata

import pytest

import detcurves_mm as dc
from detcurves_mm.formats.alignment.class_mapping import COCO_IDS
from detcurves_mm.formats.image_index import encode_image_sizes
from tests.formats.helpers import VOC_OPTIONS, convert_indices_to_ids, make_indexed_case
from tests.support.cases import assert_metrics_close, get_finding_kinds, make_random_case


def format_darknet_json(detections):
    template = '{"image_id":%d, "category_id":%d, "bbox":[%f, %f, %f, %f], "score":%f}'
    records = (
        template % (row['image_id'], COCO_IDS[row['category_id']], *row['bbox'], row['score'])
        for row in detections
    )
    return '[\n' + ',\n'.join(records) + '\n]\n'


def convert_to_yolo_labels(ground_truth, directory):
    dc.write_ground_truth(ground_truth, directory / 'labels', 'yolo')
    (directory / 'sizes').write_bytes(b''.join(encode_image_sizes(ground_truth.catalog)))
    return dc.read_ground_truth(directory / 'labels', image_sizes=directory / 'sizes')


@pytest.mark.parametrize(
    'category_ids', [[1], [1, 2, 3], [0, 1, 2], [5, 9], list(range(1, 15)), COCO_IDS], ids=len
)
@pytest.mark.parametrize('format_results', [json.dumps, format_darknet_json])
def test_detector_numbering_against_yolo_labels(format_results, category_ids, tmp_path):
    case = make_indexed_case(category_ids)
    expected = convert_indices_to_ids(case, category_ids).evaluate(tmp_path, **VOC_OPTIONS)
    (tmp_path / 'results.json').write_text(format_results(case.detections))
    ground_truth = convert_to_yolo_labels(expected.ground_truth, tmp_path)
    result = dc.evaluate(ground_truth, tmp_path / 'results.json', **VOC_OPTIONS)
    assert_metrics_close(result.metrics, {'mAP': expected.metrics['mAP']})


def test_one_based_indices_against_yolo_labels(tmp_path):
    category_ids = list(range(1, 15))
    case = convert_indices_to_ids(make_indexed_case(category_ids), category_ids)
    expected, results_path = case.evaluate(tmp_path, **VOC_OPTIONS), tmp_path / 'results.json'
    ground_truth = convert_to_yolo_labels(expected.ground_truth, tmp_path)
    result = dc.evaluate(ground_truth, results_path, **VOC_OPTIONS)
    assert result.per_class == expected.per_class
    assert get_finding_kinds(result) == ['class_numbering']
    with pytest.raises(dc.InputError, match='a class that the ground truth lacks'):
        dc.read_detections(results_path, ground_truth, as_written=True)


def test_class_indices_against_coco_file_match_pycocotools(tmp_path):
    case = make_indexed_case([1, 2, 3])
    result = case.evaluate(tmp_path)
    assert_metrics_close(result.metrics, case.compute_reference_metrics())
    assert 'unknown_classes' in get_finding_kinds(result)


def test_darknet_numbering_without_detections_of_last_class(tmp_path):
    case = make_indexed_case([1, 2, 3])
    case.detections = [row for row in case.detections if row['category_id'] < 2]
    expected = convert_indices_to_ids(case, [1, 2]).evaluate(tmp_path, **VOC_OPTIONS)
    convert_to_yolo_labels(expected.ground_truth, tmp_path)
    (tmp_path / 'results.json').write_text(format_darknet_json(case.detections))
    paths = tmp_path / 'labels', tmp_path / 'results.json'
    result = dc.evaluate(*paths, image_sizes=tmp_path / 'sizes', **VOC_OPTIONS)
    assert result.per_class == expected.per_class


def test_darknet_json_of_interrupted_or_diverged_run_is_rejected(tmp_path):
    case = make_indexed_case([1, 2])
    gt_path, results_path = case.write(tmp_path)
    valid_text = format_darknet_json(case.detections[:2])
    truncated_text, nan_text = valid_text[:-3] + ',\n', valid_text.replace(':0.0', ':-nan', 1)
    for text, line_pattern in (truncated_text, '[34]'), (nan_text, '2'):
        results_path.write_text(text)
        with pytest.raises(
            dc.InputError, match=f'results.json, line {line_pattern}.*not valid JSON'
        ):
            dc.evaluate(gt_path, results_path)


def test_names_match_across_unicode_form_case_and_whitespace(tmp_path):
    case = make_random_case(0, ties=False)
    category, image = case.ground_truth['categories'][0], case.ground_truth['images'][0]
    category['name'] = image['file_name'] = 'caf\u00e9 noir'
    expected = case.evaluate(tmp_path)
    dc.write_detections(expected.detections, tmp_path / 'results.txt', 'fddb')
    category['name'] = image['file_name'] = unicodedata.normalize('NFD', ' Caf\u00e9\u00a0noir')
    result = dc.evaluate(case.write(tmp_path)[0], tmp_path / 'results.txt')
    assert (result.metrics, result.findings) == (expected.metrics, ())


def test_class_synonym_is_rejected(tmp_path):
    case = make_random_case(0, image_count=30)
    case.ground_truth['categories'][0]['name'] = 'motorbike'
    dc.write_detections(case.evaluate(tmp_path).detections, tmp_path / 'results.txt', 'fddb')
    case.ground_truth['categories'][0]['name'] = 'motorcycle'
    with pytest.raises(dc.InputError, match=r"no class 'motorbike', and labels .* 'motorcycle'"):
        dc.evaluate(case.write(tmp_path)[0], tmp_path / 'results.txt')
