"""A new protocol needs no change outside its own module. This file defines one."""

import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest

import detcurves_mm as dc
from detcurves_mm.evaluation import streaming
from detcurves_mm.evaluation.protocols import registry
from detcurves_mm.evaluation.protocols.base import ClassSlice, MetricSpec, ObjectSlice, Transform
from detcurves_mm.evaluation.protocols.coco import build_coco_protocol
from detcurves_mm.evaluation.reducers import COMMON_METRICS, CurveReducer
from tests.support.cases import CocoCase, make_random_case, run_evaluator
from tests.support.devices import DEVICES, enable_torch_path
from tests.support.runners import load_metrics_json, make_coco_dataset, make_runner

MIN_SCORE = 0.25
AREA_LIMITS = [100 * 2**power for power in range(9)]


@dataclass(frozen=True)
class MissRate(CurveReducer):
    def read_curve(self, curve, protocol):
        return 1 - curve.get_recall_at_fp(curve.image_count)


@dataclass(frozen=True)
class DropRows(Transform):
    """Drops crowds and low scores, and marks the first two classes as frequent."""

    def transform_ground_truth(self, ground_truth):
        is_frequent = tuple(index < 2 for index in range(ground_truth.catalog.class_count))
        ground_truth = ground_truth.select_rows(np.flatnonzero(~ground_truth.is_ignored))
        return ground_truth.replace_catalog(class_attributes={'is_frequent': is_frequent})

    def transform_detections(self, ground_truth, detections):
        return detections.select_rows(np.flatnonzero(detections.score >= MIN_SCORE))


def build_example_protocol(name, options):
    coco = build_coco_protocol(name, options)
    slices = [ObjectSlice(f'up_to_{limit}', 0, limit) for limit in AREA_LIMITS]
    return replace(
        coco,
        preprocess=(DropRows(),),
        slices=(coco.slices[0], *slices),
        metrics=(
            MetricSpec('miss_rate', MissRate(), 100, higher_is_better=False),
            MetricSpec('AP', coco.ap_reducer, 100),
            MetricSpec('AP_f', coco.ap_reducer, 100, class_slice=ClassSlice('is_frequent', True)),
            *(MetricSpec(item.name, coco.ap_reducer, 100, slice_name=item.name) for item in slices),
            *COMMON_METRICS,
        ),
        primary_metric='miss_rate',
        summary_metrics=('AP',),
        class_table_metrics=('AP',),
    )


@pytest.fixture(autouse=True)
def register_example_protocol(monkeypatch):
    registry.get_protocol_names()
    monkeypatch.setattr(registry, '_BUILDERS', dict(registry._BUILDERS))
    registry.register_protocol('example')(build_example_protocol)


def drop_rows(case):
    annotations = [row for row in case.ground_truth['annotations'] if not row['iscrowd']]
    detections = [row for row in case.detections if row['score'] >= MIN_SCORE]
    return CocoCase({**case.ground_truth, 'annotations': annotations}, detections)


@pytest.mark.parametrize('seed', range(3))
def test_ten_object_slices_and_class_slice_equal_pycocotools(seed, tmp_path):
    case = make_random_case(seed, image_count=20)
    result, reference = case.evaluate(tmp_path, protocol='example'), drop_rows(case)
    area_ranges = [[0, 1e10], *([0, limit] for limit in AREA_LIMITS)]
    labels = ['all', *map(str, AREA_LIMITS)]
    precision = reference.run_pycocotools(areaRng=area_ranges, areaRngLbl=labels).eval['precision']
    class_ids = result.ground_truth.catalog.class_ids
    frequent = [sorted(class_ids).index(class_id) for class_id in class_ids[:2]]
    values = {'AP': precision[..., 0, -1], 'AP_f': precision[..., 0, -1][..., frequent]}
    values |= {f'up_to_{limit}': precision[..., i, -1] for i, limit in enumerate(AREA_LIMITS, 1)}
    for key, table in values.items():
        expected = table[table > -1].mean() if (table > -1).any() else -1
        assert result.metrics[key] == pytest.approx(expected, abs=1e-12), key
    assert len(result.inputs.detections) == len(case.detections) > len(result.detections)


@pytest.mark.parametrize('device', DEVICES)
def test_preprocessing_that_drops_rows_works_in_chunks(device, monkeypatch):
    case = make_random_case(0, image_count=20)
    expected = run_evaluator(drop_rows(case), protocol='example')
    monkeypatch.setattr(streaming, 'IMAGES_PER_CHUNK', 3)
    enable_torch_path(monkeypatch, device)
    assert run_evaluator(case, protocol='example', device=device).per_class == expected.per_class


def test_primary_metric_need_not_be_map(tmp_path):
    case = make_random_case(0, image_count=40)
    exact = [
        dict(image_id=row['image_id'], category_id=row['category_id'], bbox=row['bbox'], score=2.0)
        for row in case.ground_truth['annotations']
    ]
    weaker = CocoCase(case.ground_truth, case.detections + exact[::3])
    case.detections += exact[: len(exact) * 3 // 4]
    (gt_path, path_a), (_, path_b) = case.write(tmp_path / 'a'), weaker.write(tmp_path / 'b')
    result = dc.evaluate(gt_path, path_a, 'example')
    dc.write_report(result, tmp_path / 'report', diagnosis=dc.diagnose(result))
    assert 'miss_rate' in (tmp_path / 'report/report.html').read_text()

    comparison = dc.compare(gt_path, path_a, path_b, protocol='example', resamples=100)
    expected_delta = dc.evaluate(gt_path, path_b, 'example').primary_value - result.primary_value
    assert comparison.delta['miss_rate'].value == expected_delta > 0
    assert comparison.verdict == 'different'
    dc.write_comparison(comparison, tmp_path / 'comparison')
    assert 'miss_rate' in (tmp_path / 'comparison/report.html').read_text()

    evaluator = dict(type='DetCurvesMetric', protocol='example', classwise=True)
    runner = make_runner(tmp_path / 'run', make_coco_dataset(case, tmp_path / 'data'), evaluator)
    scalars = runner.test()
    assert scalars['detcurves/miss_rate'] == result.primary_value
    assert f'detcurves/miss_rate/{case.class_names[0]}' in scalars
    assert load_metrics_json(tmp_path / 'run')['metrics']['miss_rate'] == result.primary_value


@pytest.mark.parametrize('name', registry.get_protocol_names())
def test_protocols_are_picklable_and_hashable(name):
    protocol = registry.build_protocol(name)
    assert pickle.loads(pickle.dumps(protocol)) == protocol
    assert len({protocol, registry.build_protocol(name)}) == 1
