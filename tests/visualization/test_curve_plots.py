import json

import numpy as np
import pytest
from PIL import Image

import detcurves_mm as dc
from detcurves_mm.cli.main import main
from detcurves_mm.evaluation.curves import Curve
from detcurves_mm.formats.fddb_roc import read_published_curve
from detcurves_mm.reports.tables import format_summary
from detcurves_mm.visualization import curve_plots
from tests.support import faces
from tests.support.cases import make_random_case


def get_legend_labels(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


@pytest.mark.parametrize(('class_count', 'entry_count'), [(1, 1), (4, 4), (80, 8)])
def test_plots_have_labels_and_unclipped_legend(class_count, entry_count, tmp_path, rendered_axes):
    case = make_random_case(0, image_count=40, class_count=class_count)
    for category in case.ground_truth['categories']:
        category['name'] = f'a rather long name for a class, number {category["id"]}'
    result = case.evaluate(tmp_path)
    for plot_function in curve_plots.PLOT_FUNCTIONS.values():
        plot_function(result)
    roc_axes, pr_axes, f1_axes = rendered_axes
    assert f'AUC {result.metrics["auc"]:.3f}' in get_legend_labels(roc_axes)[0]
    assert f'AP {result.metrics["mAP_50"]:.3f}' in get_legend_labels(pr_axes)[0]
    assert f'{result.metrics["best_f1"]:.3f}' in get_legend_labels(f1_axes)[0]
    assert roc_axes.get_xscale() == 'symlog'
    for axes in rendered_axes:
        assert axes.get_xlabel()
        assert axes.get_ylabel()
        assert len(get_legend_labels(axes)) == entry_count
        legend_box = axes.get_legend().get_window_extent()
        assert all(axes.figure.bbox.contains(*corner) for corner in legend_box.corners())
        assert not legend_box.overlaps(axes.xaxis.label.get_window_extent())


def test_class_names_are_rendered_as_plain_text(tmp_path, rendered_axes):
    case = make_random_case(0)
    names = [r'$\frac{$', '_hidden', 'a\nb\x1b[2J']
    for category, name in zip(case.ground_truth['categories'], names, strict=False):
        category['name'] = name
    result = case.evaluate(tmp_path)
    curve_plots.plot_pr(result)
    class_labels = get_legend_labels(rendered_axes[0])[1:]
    assert [label.split(':')[0] for label in class_labels] == [*names[:2], 'a b [2J']
    assert '\x1b' not in format_summary(result, classwise=True)


def test_pr_line_decimation_preserves_area_and_endpoint():
    rng = np.random.default_rng(0)
    is_tp = rng.random(200_000) < np.linspace(1, 0, 200_000) ** 4
    curve = Curve(np.linspace(1, 0, 200_000), is_tp.cumsum(), (~is_tp).cumsum(), 50_000, 1000)
    recall, precision = curve_plots.compute_pr_line(curve)
    assert len(recall) < 20_000
    assert recall[-1] == curve.recall[-1]
    expected_area = (np.diff(curve.recall, prepend=0) * curve.precision).sum()
    actual_area = (np.diff(recall) * precision[1:]).sum()
    assert actual_area == pytest.approx(expected_area, abs=1 / curve_plots.GRID_SIZE)


def test_draw_curves_writes_plot_and_overlays(
    fddb_paths, tmp_path, monkeypatch, capsys, rendered_axes
):
    monkeypatch.chdir(tmp_path)
    gt_path, detections_path = fddb_paths
    result = dc.draw_curves(detections_path, gt_path, True, 0.3)
    assert (result.protocol.name, result.protocol.curve_iou) == ('fddb', 0.3)
    roc_axes, pr_axes = rendered_axes[-1].figure.axes
    assert get_legend_labels(roc_axes) == [f'face: AUC {result.metrics["auc"]:.3f}']
    assert get_legend_labels(pr_axes) == [f'face: mAP {result.metrics["mAP"]:.3f}']
    assert Image.open('work_dirs/curves/curves.png').width > 2000
    assert len(list(tmp_path.glob('work_dirs/curves/images/a/*.jpg'))) == 2
    assert 'work_dirs/curves' in capsys.readouterr().out


def test_fddb_plots_include_published_curves(fddb_paths, tmp_path, capsys, rendered_axes):
    command = ['eval', *map(str, fddb_paths)]
    assert main([*command, '--out', str(tmp_path / 'first')]) == 0
    assert (tmp_path / 'first/DiscROC.txt').read_text() == '0.666667 1 0.5\n0 1 0.9\n'
    (tmp_path / 'Other-DiscROC.txt').write_text('TPR,FP\r\n0.95,1500\r\n0.9,800\r\n')
    sources = [f'{tmp_path}/Other-DiscROC.txt', f'$old$={tmp_path}/first/ContROC.txt']
    capsys.readouterr()
    flags = ['--out', str(tmp_path / 'second'), '--json', '--show-images', '--published', *sources]
    assert main([*command, *flags]) == 0
    rate = json.loads(capsys.readouterr().out)['metrics']['cont_tpr@1000fp']
    discrete_labels, continuous_labels = map(get_legend_labels, rendered_axes[-2:])
    assert discrete_labels == ['this detector (0.667)', 'Other (0.900)']
    assert continuous_labels == [f'this detector ({rate:.3f})', f'$old$ ({rate:.3f})']
    assert (tmp_path / 'second/images/a/errors.jpg').is_file()
    with pytest.raises(dc.InputError, match=r'results\.txt, line \d'):
        read_published_curve(fddb_paths[1])


def test_wider_plot_has_one_panel_per_subset(tmp_path, rendered_axes):
    result = dc.evaluate(*faces.write_wider(faces.make_random_wider(0), tmp_path))
    dc.write_report(result, tmp_path / 'out')
    expected = [[f'AP {result.metrics[f"mAP_{name}"]:.3f}'] for name in ('easy', 'medium', 'hard')]
    assert [get_legend_labels(axes) for axes in rendered_axes[-1].figure.axes] == expected
