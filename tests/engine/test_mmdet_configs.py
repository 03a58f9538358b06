"""Tests of the metric in configs that inherit from mmdet's dataset configs."""

import copy

import pytest

import detcurves_mm as dc
from tests.support.cases import COCO_KEYS, assert_metrics_close, make_random_case
from tests.support.mmdet_helpers import make_stock_config, run_test, write_coco, write_voc
from tests.support.runners import load_metrics_json

pytestmark = pytest.mark.usefixtures('chdir_tmp_path')

METRIC = dict(type='DetCurvesMetric')
ANN_FILE = 'data/coco/annotations/instances_val2017.json'


def load_annotations_first(config):
    load_image, resize, load_annotations, pack = config.test_dataloader.dataset.pipeline
    config.test_dataloader.dataset.pipeline = [load_image, load_annotations, resize, pack]


def remove_annotation_loading(config):
    del config.test_dataloader.dataset.pipeline[2]


parametrize_pipelines = pytest.mark.parametrize(
    'modify_pipeline', [copy.copy, load_annotations_first, remove_annotation_loading]
)


@parametrize_pipelines
@pytest.mark.parametrize(
    'evaluator', [METRIC, dict(_delete_=True, **METRIC)], ids=['merged', 'replaced']
)
def test_metric_with_coco_base_config(evaluator, modify_pipeline, tmp_path):
    case = make_random_case(0)
    # CocoDataset drops a box that is less than 1 pixel wide, but pycocotools counts it.
    case.ground_truth['annotations'].append(
        {**case.ground_truth['annotations'][0], 'id': 999, 'bbox': [1, 1, 0.5, 9]}
    )
    config = make_stock_config('coco_detection', case, write_coco(case, tmp_path), evaluator)
    modify_pipeline(config)
    assert_metrics_close(run_test(config), case.compute_reference_metrics(), prefix='detcurves/')
    assert load_metrics_json(tmp_path)['findings'] == []
    for gt_path in ANN_FILE, 'detcurves/test':
        assert dc.evaluate(gt_path, 'detcurves/test').to_dict() == load_metrics_json(tmp_path)


@parametrize_pipelines
def test_metric_with_voc_base_config(modify_pipeline, tmp_path):
    case = make_random_case(1, ties=False)
    image_directory = write_voc(case, tmp_path)
    expected = run_test(make_stock_config('voc0712', case, image_directory, {}))['pascal_voc/mAP']
    config = make_stock_config('voc0712', case, image_directory, METRIC)
    modify_pipeline(config)
    assert run_test(config)['detcurves/mAP'] == pytest.approx(expected, abs=1e-6)
    assert expected > 0
    assert load_metrics_json(tmp_path)['protocol'] == 'voc07'
    for gt_path in 'data/VOCdevkit/VOC2007', 'detcurves/test':
        assert dc.evaluate(gt_path, 'detcurves/test').metrics['mAP'] == pytest.approx(
            expected, abs=1e-6
        )


def test_coco_protocol_on_voc_dataset(tmp_path):
    case = make_random_case(1, ties=False)
    for annotation in case.ground_truth['annotations']:
        annotation['area'] = annotation['bbox'][2] * annotation['bbox'][3]
    config = make_stock_config(
        'voc0712', case, write_voc(case, tmp_path), dict(protocol='coco', **METRIC)
    )
    assert_metrics_close(run_test(config), case.compute_reference_metrics(), prefix='detcurves/')


def test_metric_equals_coco_metric_with_same_max_dets(tmp_path):
    case = make_random_case(2, image_count=3, class_count=2, max_detections=400, max_gt_boxes=150)
    evaluator = [
        dict(type='CocoMetric', ann_file=ANN_FILE),
        dict(max_dets=(100, 300, 1000), **METRIC),
    ]
    metrics = run_test(
        make_stock_config('coco_detection', case, write_coco(case, tmp_path), evaluator)
    )
    for key in COCO_KEYS[:6]:
        assert round(metrics[f'detcurves/{key}'], 3) == metrics[f'coco/bbox_{key}']
    assert metrics['detcurves/mAP_50'] != case.evaluate(tmp_path).metrics['mAP_50']


def test_metric_equals_voc_metric_on_coco_dataset(tmp_path):
    case = make_random_case(3, ties=False)
    case.ground_truth['annotations'][0]['ignore'] = 1
    evaluator = [dict(type='VOCMetric', eval_mode='area'), dict(protocol='voc12', **METRIC)]
    metrics = run_test(
        make_stock_config('coco_detection', case, write_coco(case, tmp_path), evaluator)
    )
    assert metrics['detcurves/mAP'] == pytest.approx(metrics['pascal_voc/mAP'], abs=1e-6)


def test_metric_rejects_unknown_class(tmp_path):
    case = make_random_case(0)
    config = make_stock_config('coco_detection', case, write_coco(case, tmp_path), METRIC)
    config.test_dataloader.dataset.metainfo.classes = [*case.class_names, 'unicorn']
    with pytest.raises(dc.InputError, match="no class named 'unicorn'"):
        run_test(config)


def test_multi_datasets_evaluator_with_metric_per_dataset(tmp_path):
    case = make_random_case(0)
    config = make_stock_config('coco_detection', case, write_coco(case, tmp_path), METRIC)
    indices_by_prefix = {'a': [0, 1, 2], 'b': [2, 5, 6, 8]}
    dataset = config.test_dataloader.dataset
    datasets = [{**dataset, 'indices': indices} for indices in indices_by_prefix.values()]
    config.test_dataloader.dataset = dict(type='ConcatDataset', datasets=datasets)
    config.test_evaluator = dict(
        type='MultiDatasetsEvaluator',
        metrics=[METRIC, METRIC],
        dataset_prefixes=list(indices_by_prefix),
    )
    metrics = run_test(config)
    for name, indices in indices_by_prefix.items():
        expected = case.compute_reference_metrics(
            imgIds=[case.ground_truth['images'][index]['id'] for index in indices]
        )
        assert_metrics_close(metrics, expected, prefix=f'{name}/detcurves/')
        assert_metrics_close(
            load_metrics_json(tmp_path, f'{name}_detcurves/test')['metrics'], expected
        )
