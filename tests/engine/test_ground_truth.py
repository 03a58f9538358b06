"""Tests of how the metric loads its ground truth in a Runner."""

import copy

import pytest

import detcurves_mm as dc
from detcurves_mm.formats.ownership import MANIFEST_FILE
from tests.support.cases import CocoCase, assert_metrics_close, make_random_case
from tests.support.runners import (
    concatenate_datasets,
    load_metrics_json,
    make_coco_dataset,
    make_predictions,
    make_runner,
)


def load_finding_kinds(work_dir):
    return [finding['kind'] for finding in load_metrics_json(work_dir)['findings']]


def renumber_images(case, image_ids):
    """Return a copy of `case` whose image IDs are `image_ids`, in the same sort order."""
    case = copy.deepcopy(case)
    old_ids = sorted(image['id'] for image in case.ground_truth['images'])
    id_mapping = dict(zip(old_ids, image_ids, strict=False))
    for image in case.ground_truth['images']:
        image['id'] = id_mapping[image['id']]
    for row in *case.ground_truth['annotations'], *case.detections:
        row['image_id'] = id_mapping[row['image_id']]
    return case


def make_two_splits():
    """Return two cases that both have the image IDs 1 to 9, and their union."""
    first, second = (renumber_images(make_random_case(seed), range(1, 10)) for seed in (0, 1))
    pairs = zip(second.ground_truth['categories'], first.ground_truth['categories'], strict=True)
    class_id_mapping = {source['id']: target['id'] for source, target in pairs}
    for row in *second.ground_truth['annotations'], *second.detections:
        row['category_id'] = class_id_mapping[row['category_id']]
    second.ground_truth['categories'] = first.ground_truth['categories']
    renumbered_second = renumber_images(second, range(10, 19))
    merged = copy.deepcopy(first)
    for key in 'images', 'annotations':
        merged.ground_truth[key] += renumbered_second.ground_truth[key]
    for annotation_id, annotation in enumerate(merged.ground_truth['annotations'], 1):
        annotation['id'] = annotation_id
    return (
        first,
        second,
        CocoCase(merged.ground_truth, first.detections + renumbered_second.detections),
    )


@pytest.mark.parametrize('has_ann_file', [False, True])
def test_dataset_subset_evaluates_selected_images(has_ann_file, tmp_path):
    case = make_random_case(0)
    data = make_coco_dataset(case, tmp_path, indices=[7, 2, 4])
    metric = dict(type='DetCurvesMetric', ann_file=data[0].ann_file if has_ann_file else None)
    metrics = make_runner(tmp_path, data, metric).test()
    image_ids = [case.ground_truth['images'][index]['id'] for index in (7, 2, 4)]
    assert_metrics_close(
        metrics, case.compute_reference_metrics(imgIds=image_ids), prefix='detcurves/'
    )
    assert (load_metrics_json(tmp_path)['counts']['images'], load_finding_kinds(tmp_path)) == (
        3,
        [],
    )


@pytest.mark.parametrize('inherits_ann_file', [False, True])
def test_concat_dataset_with_duplicate_image_ids(inherits_ann_file, tmp_path):
    first, second, merged = make_two_splits()
    data = concatenate_datasets(
        make_coco_dataset(first, tmp_path / 'a'), make_coco_dataset(second, tmp_path / 'b')
    )
    ann_file = str(tmp_path / 'a/truth.json') if inherits_ann_file else None
    metrics = make_runner(tmp_path, data, dict(type='DetCurvesMetric', ann_file=ann_file)).test()
    assert_metrics_close(metrics, merged.compute_reference_metrics(), prefix='detcurves/')
    assert load_finding_kinds(tmp_path) == (['ann_file_unused'] if inherits_ann_file else [])


def test_concat_dataset_with_repeated_dataset_doubles_counts(tmp_path):
    case = make_random_case(0, ties=False)
    data = make_coco_dataset(case, tmp_path)
    make_runner(tmp_path, concatenate_datasets(data, data)).test()
    single_counts = case.evaluate(tmp_path).counts
    assert load_metrics_json(tmp_path)['counts'] == {
        key: 2 * count for key, count in single_counts.items()
    }


def test_ann_file_of_other_split_raises_before_training(tmp_path):
    first, second, _ = make_two_splits()
    metric = dict(type='DetCurvesMetric', ann_file=str(first.write(tmp_path / 'a')[0]))
    runner = make_runner(tmp_path, make_coco_dataset(second, tmp_path / 'b'), metric)
    with pytest.raises(dc.InputError, match=r"in the dataset, but .* in the metric's ann_file"):
        runner.train()
    assert runner.iter == 0


@pytest.mark.parametrize('label_order', ['names', 'file'])
def test_label_order_differs_from_annotation_file(label_order, tmp_path):
    case = make_random_case(0)
    names = case.class_names[1:] + case.class_names[:1]
    dataset, _ = make_coco_dataset(case, tmp_path, names)
    predictions = make_predictions(
        case, tmp_path, names if label_order == 'names' else case.class_names
    )
    make_runner(tmp_path, (dataset, predictions)).test()
    expected = case.evaluate(tmp_path).per_class
    assert load_metrics_json(tmp_path)['per_class'] == expected
    assert load_finding_kinds(tmp_path) == ['class_order']
    format_only_metric = dict(type='DetCurvesMetric', format_only=True)
    make_runner(tmp_path / 'format_only', (dataset, predictions), format_only_metric).test()
    for work_dir in tmp_path, tmp_path / 'format_only':
        assert dc.evaluate(dataset.ann_file, work_dir / 'detcurves/test').per_class == expected


@pytest.mark.parametrize('annotations', [None, []])
def test_unannotated_test_set_writes_only_detections(annotations, tmp_path):
    case = make_random_case(0)
    dataset, predictions = make_coco_dataset(case, tmp_path)
    CocoCase({**case.ground_truth, 'annotations': annotations}, []).write(tmp_path)
    assert make_runner(tmp_path, (dataset, predictions)).test() == {}
    run_directory = tmp_path / 'detcurves/test'
    assert {path.name for path in run_directory.iterdir()} == {
        MANIFEST_FILE,
        'detections.json',
        'detections.txt',
        'image_sizes.txt',
    }
    assert_metrics_close(
        dc.evaluate(case.write(tmp_path)[0], run_directory).metrics,
        case.compute_reference_metrics(),
    )
