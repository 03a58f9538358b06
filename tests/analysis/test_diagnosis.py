"""`diagnose`: error kinds, confusion matrix, operating points and calibration."""

import json
from dataclasses import replace

import numpy as np
import pytest

import detcurves_mm as dc
from detcurves_mm.analysis.diagnosis import diagnose, format_metrics_json, round_threshold_down
from detcurves_mm.cli.main import main
from detcurves_mm.reports.diagnosis import format_diagnosis
from detcurves_mm.structures.records import WIDER_SUBSETS
from tests.support.cases import CocoCase, make_grid_case, make_random_case

PROTOCOLS = ['coco', 'voc07', 'voc12', 'fddb', 'wider', 'max_iou', 'darknet', 'yolov5']


def evaluate_case(case, directory, protocol='coco', **options):
    """Evaluate `case` under any protocol. For `wider`, all objects are in all subsets."""
    gt_path, detections_path = case.write(directory)
    ground_truth = dc.read_ground_truth(gt_path)
    if protocol == 'wider':
        subsets = dict.fromkeys(WIDER_SUBSETS, np.ones(len(ground_truth), bool))
        ground_truth = replace(ground_truth, attributes=subsets)
    detections = dc.read_detections(detections_path, ground_truth)
    return dc.evaluate(ground_truth, detections, protocol, **options)


def make_error_kinds_case():
    """Return four cats and one dog, with exactly one error of each kind."""
    case = make_grid_case(5)
    case.ground_truth['categories'] = [dict(id=1, name='cat'), dict(id=2, name='dog')]
    case.ground_truth['annotations'][4]['category_id'] = 2
    predictions = [  # by descending score
        (2, [20, 0, 16, 16]),  # class
        (1, [40, 0, 16, 5]),  # localization
        (2, [0, 0, 16, 5]),  # both
        (1, [200, 200, 16, 16]),  # background
        (1, [0, 0, 16, 16]),  # true positive
        (1, [0, 0, 16, 15]),  # duplicate
        (2, [80, 0, 16, 16]),  # true positive
    ]
    detections = [
        dict(image_id=1, category_id=class_id, bbox=box, score=0.95 - rank / 10)
        for rank, (class_id, box) in enumerate(predictions)
    ]
    return CocoCase(case.ground_truth, detections)


@pytest.mark.parametrize('protocol', ['voc12', 'fddb', 'wider', 'darknet'])
def test_lost_ap_with_one_error_per_kind(protocol, tmp_path):
    diagnosis = diagnose(evaluate_case(make_error_kinds_case(), tmp_path, protocol))
    assert [loss.count for loss in diagnosis.lost_ap.values()] == [1] * 6
    cat_ap, dog_ap = 1 / 3 / 4, 1 / 3  # The only true positive of each class ranks third.
    expected_fixed_ap = {
        'class': ((1 + 2 / 4) / 4, 1 / 2),
        'localization': ((1 + 2 / 3) / 4, dog_ap),
        'both': (cat_ap, 1 / 2),
        'duplicate': (cat_ap, dog_ap),
        'background': (1 / 2 / 4, dog_ap),
        'missed': (1 / 3 / 3, dog_ap),
    }
    assert list(diagnosis.metrics) == [f'lost_ap/{kind}' for kind in expected_fixed_ap]
    assert diagnosis.ap == pytest.approx((cat_ap + dog_ap) / 2)
    for kind, (fixed_cat_ap, fixed_dog_ap) in expected_fixed_ap.items():
        loss = diagnosis.lost_ap[kind]
        expected_per_class = {'cat': fixed_cat_ap - cat_ap, 'dog': fixed_dog_ap - dog_ap}
        assert loss.per_class == pytest.approx(expected_per_class)
        assert loss.ap == pytest.approx((fixed_cat_ap + fixed_dog_ap) / 2 - diagnosis.ap)


def test_confusion_matrix_with_one_error_per_kind(tmp_path):
    confusion = diagnose(evaluate_case(make_error_kinds_case(), tmp_path)).confusion
    names, counts = confusion.matrix()
    assert (names, counts.tolist()) == (['cat', 'dog'], [[1, 1, 2], [0, 1, 0], [3, 1, 0]])
    assert confusion.misclassifications == [('cat', 'dog', 1)]
    names, counts = confusion.matrix(0)
    assert (names, counts.tolist()) == (['(2 more)'], [[3, 2], [4, 0]])


@pytest.mark.parametrize('protocol', PROTOCOLS)
@pytest.mark.parametrize('seed', range(3))
def test_diagnosis_is_consistent_with_evaluation(seed, protocol, tmp_path):
    case = make_random_case(seed, image_count=20, ties=seed > 0)
    result = evaluate_case(case, tmp_path, protocol)
    diagnosis, matches = diagnose(result, 0.3), result.match_result
    *fp_counts, missed_count = (loss.count for loss in diagnosis.lost_ap.values())
    assert sum(fp_counts) == np.count_nonzero(matches.tp_increments == 0)
    assert missed_count <= np.count_nonzero(matches.gt_valid[0] & ~matches.gt_matched)
    assert sum(diagnosis.calibration.detections) == result.counts['tp'] + result.counts['fp']
    assert diagnosis.thresholds['best_f1'].f1 == result.metrics['best_f1']

    def evaluate_above(threshold):
        ground_truth, detections = result.inputs
        indices = np.flatnonzero(detections.score > threshold)
        return dc.evaluate(ground_truth, detections.select_rows(indices), protocol)

    for point in filter(None, diagnosis.thresholds.values()):
        curve = evaluate_above(point.threshold).curve
        assert (curve.precision[-1], curve.recall[-1]) == (point.precision, point.recall)
    filtered = evaluate_above(diagnosis.confusion.threshold)
    _, counts = diagnosis.confusion.matrix()
    assert counts[:-1].sum() == result.counts['ground_truth']
    assert counts.trace() == filtered.counts['tp'] - filtered.metrics.get('duplicates', 0)
    assert counts[:, :-1].sum() - counts.trace() == filtered.counts['fp']


@pytest.mark.parametrize('protocol', PROTOCOLS)
def test_background_fix_equals_removing_background_detections(protocol, tmp_path):
    case = make_random_case(4, image_count=20, ties=False)
    max_score = max(detection['score'] for detection in case.detections)
    background_detections = [
        {**detection, 'bbox': [300, 300, 50, 50], 'score': detection['score'] + 2**-21}
        for detection in case.detections[::3]
        if detection['score'] < max_score  # preserves WIDER's score range
    ]
    noisy_case = CocoCase(case.ground_truth, case.detections + background_detections)
    original = diagnose(evaluate_case(case, tmp_path, protocol))
    noisy = diagnose(evaluate_case(noisy_case, tmp_path, protocol))
    assert noisy.ap < original.ap
    expected_ap = original.ap + original.lost_ap['background'].ap
    assert noisy.ap + noisy.lost_ap['background'].ap == pytest.approx(expected_ap, abs=1e-12)


@pytest.mark.parametrize('seed', range(10))
def test_operating_points_are_optimal(seed, tmp_path):
    result = evaluate_case(make_random_case(seed, image_count=20), tmp_path, max_fppi=0.4)
    diagnosis = diagnose(result, 0.35)
    curves = [result.curve, *result.class_curves.values()]
    points_per_curve = [diagnosis.thresholds, *diagnosis.class_thresholds.values()]
    for curve, points in zip(curves, points_per_curve, strict=True):
        constraints = {'precision': curve.precision >= 0.35, 'fppi': curve.fppi <= 0.4}
        for target, is_feasible in constraints.items():
            max_recall = curve.recall[is_feasible].max(initial=0)
            if max_recall:
                min_fppi = curve.fppi[is_feasible & (curve.recall == max_recall)].min()
                assert (points[target].recall, points[target].fppi) == (max_recall, min_fppi)
            else:
                assert points[target] is None


def test_rounded_threshold_is_between_adjacent_scores():
    rng = np.random.default_rng(0)
    for score in [0.0, *(rng.normal(size=300) * 10.0 ** rng.integers(-30, 30, 300)).tolist()]:
        next_score = score - (abs(score) or 1) * 10.0 ** -rng.integers(13)
        assert next_score < round_threshold_down(score, next_score) < score
    assert round_threshold_down(0.5, np.nextafter(0.5, 0)) == 0.5


def test_calibration_of_probabilities_and_logits(tmp_path):
    case = make_grid_case(40)
    for index, detection in enumerate(case.detections):
        detection['score'] = 0.75 if index < 20 else 0.25
        if not 5 <= index < 25:
            detection['bbox'] = [350, 350, 9, 9]
    bins = diagnose(evaluate_case(case, tmp_path)).calibration
    assert (bins.score, bins.precision, bins.error) == ([0.25, 0.75], [0.25, 0.75], 0)
    for detection in case.detections:
        detection['score'] = 8 * detection['score'] - 4
    bins = diagnose(evaluate_case(case, tmp_path)).calibration
    assert (bins.score, bins.precision, bins.error) == ([-2, 2], [0.25, 0.75], None)


@pytest.mark.parametrize('protocol', PROTOCOLS)
@pytest.mark.parametrize('empty_input', ['detections', 'ground_truth'])
def test_diagnosis_with_empty_input(empty_input, protocol, tmp_path):
    case = make_random_case(0)
    (case.detections if empty_input == 'detections' else case.ground_truth['annotations']).clear()
    result = evaluate_case(case, tmp_path, protocol)
    diagnosis = diagnose(result)
    content = json.loads(format_metrics_json(result, diagnosis))
    assert content['diagnosis']['thresholds']['fppi'] is None
    assert set(diagnosis.metrics.values()) == {0}
    assert diagnosis.lost_ap['missed'].count == result.counts['ground_truth']
    assert format_diagnosis(diagnosis, classwise=True).startswith('There are no true positives')


def test_eval_command_prints_diagnosis(tmp_path, capsys):
    case = make_random_case(1, image_count=40)
    paths = list(map(str, case.write(tmp_path)))
    assert main(['eval', *paths, '--precision', '0.3', '--json']) == 0
    content = json.loads(capsys.readouterr().out)['diagnosis']
    expected_point = diagnose(case.evaluate(tmp_path), 0.3).thresholds['precision']
    assert content['thresholds']['precision'] == vars(expected_point)
    assert main(['eval', *paths, '--diagnose', '--classwise']) == 0
    assert f'{content["lost_ap"]["localization"]["ap"]:.4f}' in capsys.readouterr().out
    assert main(['eval', *paths, '--precision', '90']) == 2
    assert 'must be in (0, 1], got 90' in capsys.readouterr().err


def test_eval_command_reports_fault_without_diagnose_flag(tmp_path, capsys):
    case = make_random_case(1, image_count=60)
    case.detections[:] = [
        {**annotation, 'bbox': [value / 2 for value in annotation['bbox']], 'score': 0.5}
        for annotation in case.ground_truth['annotations']
    ]
    assert main(['eval', *map(str, case.write(tmp_path)), '--json']) == 0
    output = capsys.readouterr()
    assert [finding['kind'] for finding in json.loads(output.out)['findings']] == ['box_scale']
    assert 'scaled by 0.5.' in output.err
