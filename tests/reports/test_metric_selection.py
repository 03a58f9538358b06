"""The protocol selects the metrics that reports show, and their direction of improvement."""

from dataclasses import dataclass, replace

import pytest

import detcurves_mm as dc
from detcurves_mm.evaluation.protocols import registry
from detcurves_mm.evaluation.protocols.base import MetricSpec
from detcurves_mm.evaluation.reducers import COMMON_METRICS, Reducer
from detcurves_mm.reports.comparison_summary import format_comparison
from detcurves_mm.reports.evaluation import build_evaluation_page
from detcurves_mm.reports.tables import build_class_table, format_summary
from detcurves_mm.visualization import curve_plots
from detcurves_mm.visualization.history import History
from tests.support import faces
from tests.support.cases import CocoCase, make_random_case
from tests.visualization.test_curve_plots import get_legend_labels

MISS_RATE_LABEL = 'miss_rate (lower is better)'


@dataclass(frozen=True)
class PooledMissRate(Reducer):
    """A metric without per-class values."""

    def compute(self, spec, accumulator, weights=None):
        matches = accumulator.match_result
        tp_counts = accumulator.count_rows(matches.detections, matches.is_true_positive, weights)
        gt_counts = accumulator.count_rows(matches.ground_truth, matches.gt_valid[0], weights)
        return 1 - tp_counts / gt_counts.clip(1)


def build_miss_rate_protocol(name, options):
    spec = MetricSpec('miss_rate', PooledMissRate(), higher_is_better=False)
    return replace(
        registry.build_protocol('voc12'),
        name=name,
        options=options,
        metrics=(spec, *COMMON_METRICS),
        primary_metric=spec.key,
    )


@pytest.fixture
def protocol_name(monkeypatch):
    registry.get_protocol_names()
    monkeypatch.setitem(registry._BUILDERS, 'example', build_miss_rate_protocol)
    return 'example'


@pytest.mark.parametrize(
    ('protocol', 'tile_keys', 'column_keys'),
    [
        ('coco', ['mAP_50'], ['mAP_50', 'mAP_75']),
        ('yolov5', ['mAP_50'], ['mAP_50', 'mAP_75']),
        ('voc07', [], []),
        ('darknet', [], []),
        ('max_iou', [], []),
        ('fddb', ['tpr@1000fp'], []),
        ('wider', ['mAP_easy', 'mAP_medium'], []),
    ],
)
def test_report_metrics_of_builtin_protocols(protocol, tile_keys, column_keys, tmp_path):
    if protocol == 'wider':
        paths = faces.write_wider(faces.make_random_wider(0), tmp_path)
    else:
        paths = faces.write_fddb(faces.make_random_fddb(0), tmp_path)
    result = dc.evaluate(*paths, protocol)
    page = build_evaluation_page(result, dc.diagnose(result))
    assert list(page.metric_tiles) == ['mAP', *tile_keys, 'auc', 'best_f1']
    assert build_class_table(result).columns[4:] == ['mAP', *column_keys, 'auc', 'best_f1']


def test_evaluation_report_with_lower_is_better_metric(protocol_name, tmp_path, rendered_axes):
    result = make_random_case(0, image_count=40).evaluate(tmp_path, protocol=protocol_name)
    page = build_evaluation_page(result, dc.diagnose(result))
    assert page.summary.startswith(f'miss_rate is {result.primary_value:.4f}')
    assert list(page.metric_tiles) == [MISS_RATE_LABEL, 'auc', 'best_f1']
    assert b'miss_rate' in page.encode()
    assert build_class_table(result).columns[4:] == ['auc', 'best_f1']
    assert 'mAP' not in format_summary(result, classwise=True)

    history = History()
    history.add_snapshot(1, result)
    history.plot(result)
    curve_plots.plot_pr(result)
    history_labels, pr_labels = map(get_legend_labels, rendered_axes)
    assert history_labels[0] == f'{MISS_RATE_LABEL}: {result.primary_value:.3f}'
    assert pr_labels[0] == f'all classes: mean AP {result.mean_curve_ap:.3f}'


@pytest.mark.parametrize(('order', 'expected_verdict'), [(1, 'worse'), (-1, 'better')])
def test_comparison_with_lower_is_better_metric(order, expected_verdict, protocol_name, tmp_path):
    case = make_random_case(0, image_count=40)
    gt_path, full_path = case.write(tmp_path / 'full')
    _, subset_path = CocoCase(case.ground_truth, case.detections[::3]).write(tmp_path / 'subset')
    run_paths = [full_path, subset_path][::order]
    comparison = dc.compare(gt_path, *run_paths, protocol=protocol_name, resamples=100)
    text = format_comparison(comparison)
    assert f"Different: B is {expected_verdict}. B's miss_rate minus A's" in text
    assert MISS_RATE_LABEL in text
    assert 'mAP' not in text
    dc.write_comparison(comparison, tmp_path / 'out')
    html = (tmp_path / 'out/report.html').read_text('utf-8')
    assert f'<dt>B: {MISS_RATE_LABEL}</dt>' in html
    assert f'<option>class: {case.class_names[0]}</option>' in html
