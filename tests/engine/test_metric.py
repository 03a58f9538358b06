"""Tests of the metric without a Runner: options, inherited keys and ground truth."""

import json

import pytest
import torch

import detcurves_mm as dc
from tests.support.cases import (
    COCO_KEYS,
    CocoCase,
    assert_metrics_close,
    get_finding_kinds,
    make_random_case,
)
from tests.support.runners import run_metric


def make_metric(case, directory, **options):
    return dc.DetCurvesMetric(ann_file=case.write(directory)[0], **options)


def test_metric_without_runner_writes_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = make_random_case(0, image_count=300, max_detections=5)
    metric = make_metric(case, tmp_path)
    for _epoch in range(2):
        metrics = run_metric(metric, case.make_samples(), case.class_names)
        assert_metrics_close(metrics, case.compute_reference_metrics(), prefix='detcurves/')
    keys = [*COCO_KEYS, 'auc', 'best_f1', 'best_f1_threshold']
    assert list(metrics) == [f'detcurves/{key}' for key in keys]
    assert {type(value) for value in metrics.values()} == {float}
    assert sorted(path.name for path in tmp_path.iterdir()) == ['results.json', 'truth.json']


def test_metric_matches_classes_by_name(tmp_path):
    case = make_random_case(1)
    names = [case.class_names[2], case.class_names[0]]
    metric = make_metric(case, tmp_path, classwise=True)
    metrics = run_metric(metric, case.make_samples(names=names), names)
    class_ids = {category['name']: category['id'] for category in case.ground_truth['categories']}
    assert_metrics_close(
        metric.result.metrics,
        case.compute_reference_metrics(catIds=[class_ids[name] for name in names]),
    )
    expected = {
        name: case.compute_reference_metrics(catIds=[class_ids[name]])['mAP'] for name in names
    }
    assert_metrics_close(metrics, expected, prefix='detcurves/mAP/')


def test_metric_rejects_unknown_class_or_image(tmp_path):
    case = make_random_case(1)
    with pytest.raises(dc.InputError, match=r"truth.json has no class named 'unicorn'"):
        run_metric(make_metric(case, tmp_path), case.make_samples(), [*case.class_names, 'unicorn'])
    with pytest.raises(dc.InputError, match='img_id 999'):
        run_metric(
            make_metric(case, tmp_path),
            [{**case.make_samples()[0], 'img_id': 999}],
            case.class_names,
        )


def test_class_key_avoids_mmengine_smoothing(tmp_path):
    case = make_random_case(1)
    case.ground_truth['categories'][0]['name'] = 'glossy ibis'
    metrics = run_metric(
        make_metric(case, tmp_path, classwise=True), case.make_samples(), case.class_names
    )
    assert 'detcurves/mAP/gLossy ibis' in metrics


def test_metric_falls_back_to_sample_ground_truth():
    case = make_random_case(2)
    samples = case.make_samples()
    for annotation in case.ground_truth['annotations']:
        annotation['area'] = annotation['bbox'][2] * annotation['bbox'][3]
    for sample in samples:
        target = case.make_tensors(sample['img_id'])[1]
        for name, is_crowd in ('gt_instances', 0), ('ignored_instances', 1):
            mask = target['iscrowd'] == is_crowd
            sample[name] = {'bboxes': target['boxes'][mask], 'labels': target['labels'][mask]}
    metric = dc.DetCurvesMetric()
    assert_metrics_close(
        run_metric(metric, samples, case.class_names),
        case.compute_reference_metrics(),
        prefix='detcurves/',
    )
    assert get_finding_kinds(metric.result) == ['ground_truth_from_samples']


def test_metric_is_empty_if_unannotated_or_format_only(tmp_path):
    case = make_random_case(3)
    assert run_metric(dc.DetCurvesMetric(), case.make_samples(), case.class_names) == {}
    content = {key: value for key, value in case.ground_truth.items() if key != 'annotations'}
    metric = make_metric(CocoCase(content, []), tmp_path)
    assert run_metric(metric, case.make_samples(), case.class_names) == {}
    metric = make_metric(case, tmp_path, format_only=True, outfile_prefix=str(tmp_path / 'a/b'))
    assert run_metric(metric, case.make_samples(), case.class_names) == {}
    saved_detections = json.loads((tmp_path / 'a/b.bbox.json').read_text())
    assert_metrics_close(
        CocoCase(case.ground_truth, saved_detections).compute_reference_metrics(),
        case.compute_reference_metrics(),
    )


@pytest.mark.parametrize(
    ('options', 'protocol_name', 'last_key'),
    [
        (dict(metric='bbox', format_only=False, backend_args=None), 'coco', 'AR_l@100'),
        (dict(metric=['bbox'], use_mp_eval=True, collect_device='gpu'), 'coco', 'AR_l@100'),
        (dict(proposal_nums=(100, 300, 1000), metric_items=['AR@300']), 'coco', 'AR_l@1000'),
        (dict(proposal_nums=(100, 1, 10), max_dets=50), 'coco', 'AR_l@50'),
        (dict(metric='mAP'), 'voc07', 'AP50'),
        (dict(metric='mAP', eval_mode='area', iou_thrs=0.7, scale_ranges=None), 'voc12', 'AP70'),
        (dict(metric='mAP', eval_mode='11points', protocol='coco'), 'coco', 'AR_l@100'),
    ],
)
def test_inherited_keys_configure_protocol(options, protocol_name, last_key):
    protocol = dc.DetCurvesMetric(**options).protocol
    assert (protocol.name, protocol.metrics[-4].key) == (protocol_name, last_key)


@pytest.mark.parametrize(
    ('options', 'expected_text'),
    [
        (dict(metric=['bbox', 'segm']), 'segm'),
        (dict(metric='proposal_fast'), 'proposal_fast'),
        (dict(metric='recall'), 'recall'),
        (dict(scale_ranges=[(0, 32)]), 'scale_ranges'),
        (dict(file_client_args={}), 'file_client_args'),
        (dict(metric_items=['AR@300']), 'AR@300'),
        (dict(eval_mode='101points'), '101points'),
        (dict(clasiswise=True), 'clasiswise'),
    ],
)
def test_unsupported_keys_are_named_in_error(options, expected_text):
    with pytest.raises(dc.InputError, match=expected_text):
        dc.DetCurvesMetric(**options)


def test_process_rejects_sample_without_labels():
    with pytest.raises(dc.InputError, match="pred_instances lack 'labels'"):
        dc.DetCurvesMetric().process(None, [{'pred_instances': {'bboxes': [], 'scores': []}}])


@pytest.mark.cuda
def test_cuda_predictions_match_cpu_without_synchronization(tmp_path):
    case = make_random_case(0, image_count=200)
    expected = run_metric(make_metric(case, tmp_path), case.make_samples(), case.class_names)
    metric, samples = make_metric(case, tmp_path), case.make_samples(device='cuda')
    metric.dataset_meta = {'classes': case.class_names}
    torch.cuda.set_sync_debug_mode('error')
    try:
        for sample in samples:
            metric.process(None, [sample])
    finally:
        torch.cuda.set_sync_debug_mode('default')
    assert metric.evaluate(len(samples)) == expected
