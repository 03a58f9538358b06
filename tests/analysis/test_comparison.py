"""`compare`: verdicts, contributions, box counts and the command's output."""

import json
from dataclasses import astuple, dataclass, replace

import numpy as np
import pytest

import detcurves_mm as dc
from detcurves_mm.analysis.bootstrap import Interval
from detcurves_mm.analysis.comparison import Run, are_identical, classify_interval, compare_runs
from detcurves_mm.cli.main import main
from detcurves_mm.evaluation.pipeline import evaluate_records
from detcurves_mm.evaluation.protocols.base import ClassSlice, MetricSpec
from detcurves_mm.evaluation.protocols.registry import build_protocol
from detcurves_mm.evaluation.reducers import CurveReducer
from detcurves_mm.formats.ownership import MANIFEST_FILE
from detcurves_mm.structures.geometry import Geometry
from tests.support.browser import open_chromium
from tests.support.cases import make_grid_case, make_random_case
from tests.support.faces import (
    format_blocks,
    make_random_fddb,
    make_random_wider,
    write_fddb,
    write_wider,
)

HTML_CLASS_NAME = '<img src=x onerror=alert(1)> $x'


@dataclass(frozen=True)
class MissRate(CurveReducer):
    """A lower-is-better metric that is not a mean over classes."""

    def read_curve(self, curve, protocol):
        return 1 - curve.totals.tp / max(curve.gt_count, 1)


class StringGeometry(Geometry):
    """A geometry without numeric parameters, like a run-length encoded mask."""

    def __init__(self, shapes):
        self.shapes = list(shapes)

    def __len__(self):
        return len(self.shapes)

    def select(self, indices):
        return StringGeometry(self.shapes[index] for index in indices)

    def concatenate(self, others):
        raise NotImplementedError

    def equals(self, other):
        return isinstance(other, StringGeometry) and self.shapes == other.shapes


def read_case(case, directory):
    gt_path, detections_path = case.write(directory)
    ground_truth = dc.read_ground_truth(gt_path)
    return ground_truth, dc.read_detections(detections_path, ground_truth)


def compare(*inputs, **options):
    return dc.compare(*inputs, resamples=100, **options)


def compare_with_primary_metric(spec, ground_truth, *run_detections):
    """Compare the runs under `voc12`, with `spec` as its only metric."""
    protocol = replace(build_protocol('voc12'), metrics=(spec,), primary_metric=spec.key)
    runs = [
        Run(name, '', evaluate_records(ground_truth, detections, protocol))
        for name, detections in zip('AB', run_detections, strict=True)
    ]
    return compare_runs(runs, margin=0.002, resample_count=100, seed=0)


@pytest.fixture
def input_paths(tmp_path):
    """Return the paths of the ground truth, a run, and that run above its median score."""
    case = make_random_case(0, image_count=30, ties=False)
    case.ground_truth['categories'][0]['name'] = HTML_CLASS_NAME
    gt_path, a_path = case.write(tmp_path)
    threshold = np.median([row['score'] for row in case.detections])
    b_path = tmp_path / '<b>.json'
    b_path.write_text(json.dumps([row for row in case.detections if row['score'] > threshold]))
    return str(gt_path), str(a_path), str(b_path)


@pytest.mark.parametrize(
    ('low', 'high', 'expected_verdict'),
    [
        (-0.001, 0.001, 'equivalent'),
        (0.0005, 0.0015, 'equivalent'),
        (0.001, 0.003, 'different'),
        (-0.1, -0.05, 'different'),
        (-0.001, 0.003, 'undecided'),
        (0, 0.003, 'undecided'),
    ],
)
def test_classify_interval(low, high, expected_verdict):
    assert classify_interval(Interval((low + high) / 2, low, high), 0.002) == expected_verdict


@pytest.mark.parametrize(
    'protocol', ['coco', 'voc07', 'voc12', 'darknet', 'yolov5', 'max_iou', 'fddb']
)
def test_compare_multiple_runs_with_baseline(protocol, tmp_path):
    ground_truth, baseline = read_case(make_random_case(0, image_count=30, ties=False), tmp_path)
    reordered = baseline.select_rows(np.arange(len(baseline))[::-1])
    subset = baseline.select_rows(np.flatnonzero(baseline.image % 2))
    comparison = compare(ground_truth, baseline, reordered, subset, protocol=protocol)
    reordered_contrast, subset_contrast = comparison.contrasts
    assert (comparison.verdict, comparison.causes) == ('identical', [])
    assert set(map(astuple, reordered_contrast.delta.values())) == {(0, 0, 0)}
    assert [cause.kind for cause in subset_contrast.causes] == ['missing_images']
    a, b = (dc.evaluate(ground_truth, run, protocol).metrics for run in (baseline, subset))
    for key, interval in subset_contrast.delta.items():
        assert interval.low <= interval.value == b[key] - a[key] <= interval.high

    delta, top_image = subset_contrast.delta['mAP'].value, subset_contrast.images[0]
    assert sum(row.part for row in subset_contrast.classes) == pytest.approx(delta)
    image_ids = ground_truth.catalog.image_ids
    others = [index for index, image_id in enumerate(image_ids) if image_id != top_image.image_id]
    a, b = (
        dc.evaluate(ground_truth.select_images(others), run.select_images(others), protocol).metrics
        for run in (baseline, subset)
    )
    assert delta - top_image.part == pytest.approx(b['mAP'] - a['mAP'])


@pytest.mark.parametrize('has_interval', [True, False])
def test_compare_and_diagnose_with_lower_is_better_pooled_metric(has_interval, tmp_path):
    ground_truth, baseline = read_case(make_random_case(0, image_count=30, ties=False), tmp_path)
    subset = baseline.select_rows(np.flatnonzero(baseline.image % 2))
    spec = MetricSpec('miss_rate', MissRate(), higher_is_better=False, has_interval=has_interval)
    comparison = compare_with_primary_metric(spec, ground_truth, baseline, subset)
    [contrast], (a, b) = comparison.contrasts, (run.result for run in comparison.runs)
    assert (contrast.verdict, list(contrast.delta)) == ('different', ['miss_rate'])
    delta = contrast.delta['miss_rate']
    assert 0 < delta.low < delta.value == b.primary_value - a.primary_value
    assert [(cause.kind, cause.share) for cause in contrast.causes] == [('missing_images', 1)]
    assert contrast.classes == []
    assert json.loads(comparison.to_json())['verdict'] == 'different'

    top_image, image_ids = contrast.images[0], ground_truth.catalog.image_ids
    others = [index for index, image_id in enumerate(image_ids) if image_id != top_image.image_id]
    records = (records.select_images(others) for records in (ground_truth, baseline, subset))
    expected_delta = compare_with_primary_metric(spec, *records).delta['miss_rate']
    assert delta.value - top_image.part == pytest.approx(expected_delta.value)

    expected_diagnosis = dc.diagnose(dc.evaluate(ground_truth, baseline, 'voc12'))
    assert dc.diagnose(a).to_dict() == expected_diagnosis.to_dict()


def test_class_contributions_with_class_slice(tmp_path):
    ground_truth, baseline = (
        records.replace_catalog(class_attributes={'is_rare': (True, False, True, True)})
        for records in read_case(make_random_case(0, image_count=30, ties=False), tmp_path)
    )
    subset = baseline.select_rows(np.flatnonzero(baseline.image % 2))
    spec = replace(build_protocol('voc12').primary_spec, class_slice=ClassSlice('is_rare', True))
    [contrast] = compare_with_primary_metric(spec, ground_truth, baseline, subset).contrasts
    # The fourth class has no ground truth.
    assert {row.name for row in contrast.classes} == set(ground_truth.catalog.class_names[::2])
    assert sum(row.part for row in contrast.classes) == pytest.approx(contrast.delta['mAP'].value)


@pytest.mark.parametrize(
    ('shapes', 'is_identical'),
    [('abbc', True), ('bbac', True), ('aabc', False), ('abcb', False), (None, False)],
)
def test_are_identical_compares_geometry(shapes, is_identical, tmp_path):
    _, detections = read_case(make_grid_case(2), tmp_path)
    detections = detections.select_rows(np.array([0, 0, 0, 1]))  # three rows with equal columns
    a = replace(detections, geometry=StringGeometry('abbc'))
    b = replace(detections, geometry=StringGeometry(shapes) if shapes else None)
    b = b.select_rows(np.array([3, 0, 1, 2]))
    assert are_identical(a, b) == are_identical(b, a) == is_identical


def test_box_counts_by_category(tmp_path):
    ground_truth, a = read_case(make_grid_case(12), tmp_path)
    b = a.select_rows(np.arange(11))
    b.boxes[0] += 0.01  # within the tolerance
    b.boxes[1:3, 0] += 2  # moved
    b.score[3:6] -= 0.1  # rescored
    b.boxes[6, 1] += 200  # unmatched in both runs
    assert astuple(compare(ground_truth, a, b).contrasts[0].boxes) == (5, 2, 3, 2, 1)


@pytest.mark.parametrize('seed', range(12))
def test_box_counts_partition_degenerate_runs(seed, tmp_path):
    rng = np.random.default_rng(seed)
    case = make_random_case(seed, image_count=1 + seed, class_count=1 + seed % 3)
    ground_truth, detections = read_case(case, tmp_path)
    a, b = (
        detections.select_rows(np.flatnonzero(rng.random(len(detections)) < keep_probability))
        for keep_probability in (1 - seed % 6 / 5, seed % 4 / 3)
    )
    b = replace(b, boxes=b.boxes * [1, 1, -1, 0, 1e150][seed % 5], score=b.score * (1 - seed % 3))
    comparison = compare(ground_truth, a, b)
    counts = comparison.contrasts[0].boxes
    match_count = counts.twins + counts.moved + counts.rescored
    assert (match_count + counts.only_a, match_count + counts.only_b) == (len(a), len(b))
    assert json.loads(comparison.to_json())['verdict'] == comparison.verdict


def test_compare_runs_with_different_listed_images(tmp_path):
    dataset = make_random_fddb(0, image_count=8, ellipse_detections=True)
    gt_path, full_path = write_fddb(dataset, tmp_path)
    fold_path = tmp_path / 'fold.txt'
    fold_path.write_text(format_blocks({name: dataset[name][1] for name in list(dataset)[::2]}))

    def get_image_counts(comparison):
        return [run.result.counts['images'] for run in comparison.runs]

    assert get_image_counts(compare(gt_path, fold_path, fold_path)) == [4, 4]
    intersection = compare(gt_path, full_path, fold_path, listed_only=True)
    assert (get_image_counts(intersection), intersection.verdict) == ([4, 4], 'identical')
    union = compare(gt_path, full_path, fold_path)
    assert get_image_counts(union) == [8, 8]
    assert [finding.kind for finding in union.runs[1].result.findings] == ['missing_images']


def test_compare_wider_has_subset_intervals(tmp_path):
    gt_path, detections_path = write_wider(make_random_wider(0), tmp_path)
    comparison = compare(gt_path, detections_path, detections_path)
    assert {'mAP_easy', 'mAP_medium', 'mAP_hard'} < set(comparison.delta)


def test_compare_run_with_additional_class(tmp_path):
    ground_truth, a = read_case(make_grid_case(8), tmp_path)
    b = a.replace_catalog(class_ids=(1, 7), class_names=('face', 'mask'))
    comparison = compare(ground_truth, a, replace(b, label=a.label + 1))
    assert comparison.delta['mAP'].value == -1
    assert [cause.kind for cause in comparison.causes] == ['class_mapping']


def test_compare_command_prints_json(input_paths, capsys):
    assert main(['compare', *input_paths, '--json']) == 0
    content = json.loads(capsys.readouterr().out)
    assert content == dc.compare(*input_paths).to_dict()
    assert (content['format_version'], content['verdict']) == (1, 'different')
    assert list(content['delta']['mAP']) == ['value', 'low', 'high']
    assert content['causes'][0]['kind'] == 'score_floor'


def test_compare_command_require_equivalent_exit_status(input_paths):
    gt_path, a_path, b_path = input_paths
    arguments = ['compare', '--require-equivalent', '--resamples', '100', gt_path, a_path, a_path]
    assert main(arguments) == 0
    assert main([*arguments, b_path]) == 1
    assert main([*arguments, b_path, '--margin', '1']) == 0


@pytest.mark.parametrize(
    ('option', 'value'), [('margin', 'nan'), ('resamples', '3'), ('seed', '-1')]
)
def test_compare_command_rejects_invalid_option(option, value, input_paths, capsys):
    assert main(['compare', *input_paths, f'--{option}', value]) == 2
    assert option in capsys.readouterr().err


def test_compare_command_writes_output_files(input_paths, tmp_path, capsys):
    output_directory = tmp_path / 'out'
    assert main(['compare', *input_paths, '--out', str(output_directory)]) == 0
    assert 'Cause (score_floor)' in capsys.readouterr().out
    expected_names = {MANIFEST_FILE, 'comparison.json', 'pr.png', 'report.html', 'roc.png'}
    assert {path.name for path in output_directory.iterdir()} == expected_names


def test_comparison_page_shows_verdict_and_escapes_names(input_paths, tmp_path):
    output_directory = tmp_path / 'out'
    with open_chromium() as browser:
        assert main(['compare', *input_paths, '--out', str(output_directory)]) == 0
        browser.open(output_directory / 'report.html')
        assert browser.get_texts('.summary')[0].startswith('Different: B is worse.')
        assert HTML_CLASS_NAME in browser.get_texts('td, th')
        assert (browser.find_elements('img[src=x]'), browser.get_console_errors()) == ([], [])
