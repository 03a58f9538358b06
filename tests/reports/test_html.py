"""Tests of report.html in headless Chromium."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

import detcurves_mm as dc
from detcurves_mm.analysis.bootstrap import Interval
from detcurves_mm.reports.evaluation import build_evaluation_page
from detcurves_mm.reports.html import Page, Section
from detcurves_mm.structures.records import Catalog
from detcurves_mm.visualization.plotly_charts import build_bar_chart, build_waterfall_chart
from tests.support.browser import open_chromium
from tests.support.cases import IMAGE_SIZE, CocoCase, make_random_case

MARKUP_CLASS_NAMES = [
    '</script><script>document.title="run"</script>',
    '<img src=x onerror="document.title=1">',
    '<a href="b">&lt;</a>',
    '%{x} $\\frac{$ {{7*7}} <!--',
]
MARKUP_FILE_PREFIX = '"><b onclick=a>&amp;'


class Report(NamedTuple):
    result: dc.Result
    path: Path


def write_page(result, directory):
    path = directory / 'report.html'
    path.write_bytes(build_evaluation_page(result, dc.diagnose(result)).encode())
    return path


@pytest.fixture(scope='module')
def browser():
    with open_chromium() as chromium:
        yield chromium


@pytest.fixture(scope='module')
def report(browser, tmp_path_factory):
    """Write a report with markup in its names, two valid images and one corrupt image."""
    directory, case = tmp_path_factory.mktemp('report'), make_random_case(0, image_count=30)
    for category, name in zip(case.ground_truth['categories'], MARKUP_CLASS_NAMES, strict=True):
        category['name'] = name
    for image in case.ground_truth['images'][:2]:
        image['file_name'] = f'{MARKUP_FILE_PREFIX}{image["id"]}.jpg'
        Image.new('RGB', (IMAGE_SIZE, IMAGE_SIZE), 'gray').save(directory / image['file_name'])
    (directory / case.ground_truth['images'][2]['file_name']).write_text('not an image')
    result = case.evaluate(directory, images=directory)
    return Report(result, write_page(result, directory))


@pytest.fixture
def displayed_result(browser, report):
    """Return the report's result, with its page open in the browser."""
    if browser.driver.current_url != report.path.as_uri():
        browser.open(report.path)
    return report.result


def test_page_renders_without_network_requests(browser, report):
    browser.open(report.path)
    [summary] = browser.get_texts('.summary')
    assert summary.startswith(f'mAP is {report.result.metrics["mAP"]:.4f}.')
    assert len(browser.find_elements('.js-plotly-plot')) == 6
    image_widths = [image.get_property('naturalWidth') for image in browser.find_elements('img')]
    assert image_widths == [IMAGE_SIZE] * 2
    assert any(text.startswith('Not shown: ') for text in browser.get_texts('p'))
    assert browser.get_requests() == [report.path.as_uri()]
    assert browser.get_console_errors() == []


def test_page_escapes_class_and_file_names(browser, displayed_result):
    assert browser.driver.title.startswith('Protocol coco')
    assert not browser.find_elements('body b, body a[href], svg a, [onerror], [onclick]')
    assert set(MARKUP_CLASS_NAMES) <= set(browser.get_texts('td'))
    assert {f'class: {name}' for name in MARKUP_CLASS_NAMES} <= set(browser.get_texts('option'))
    assert MARKUP_CLASS_NAMES[2] in browser.get_texts('.xtick')
    assert all(text.startswith(MARKUP_FILE_PREFIX) for text in browser.get_texts('figcaption'))


@pytest.mark.parametrize(('selector', 'view_index'), [('.roc', 0), ('.f1', 0), ('.pr', 2)])
def test_tooltip_shows_exact_curve_point(selector, view_index, browser, displayed_result):
    browser.find_elements('option')[view_index].click()
    curve = [displayed_result.curve, *displayed_result.class_curves.values()][view_index]
    tooltip = dict(line.rsplit(' ', 1) for line in browser.hover(selector))
    [[index]] = np.nonzero(curve.score == float(tooltip['threshold']))
    assert float(tooltip['precision']) == pytest.approx(curve.precision[index], abs=5.1e-5)
    assert float(tooltip['recall']) == pytest.approx(curve.recall[index], abs=5.1e-5)


def test_class_table_sorts_undefined_values_last(browser, displayed_result):
    section = 'section:nth-of-type(4)'
    buttons = {button.text: button for button in browser.find_elements(f'{section} th button')}
    class_aps = displayed_result.get_class_values('mAP')
    ascending_names = sorted((name for name, ap in class_aps.items() if ap >= 0), key=class_aps.get)
    for expected_names in ascending_names[::-1], ascending_names:
        buttons['mAP'].click()
        actual_names = browser.get_texts(f'{section} td:first-child')
        assert actual_names == [*expected_names, MARKUP_CLASS_NAMES[3]]


def test_charts_escape_labels(browser, tmp_path):
    name = MARKUP_CLASS_NAMES[2]
    charts = [
        build_bar_chart(name, {name: 0.5}, 'AP'),
        build_waterfall_chart(name, 0.3, {name: Interval(-0.1, -0.15, -0.05)}, name, 'mAP'),
    ]
    (tmp_path / 'page.html').write_bytes(Page(name, name, [Section(name, charts)]).encode())
    browser.open(tmp_path / 'page.html')
    assert browser.get_texts('.gtitle, h1, h2, .summary') == [name] * 4
    assert browser.get_texts('.wide .xtick') == [name] * 3
    assert browser.hover('.wide') == [f'{name}: -0.1000 (95% CI -0.1500 to -0.0500)']
    assert browser.get_console_errors() == []


def test_page_without_detections(browser, tmp_path):
    result = CocoCase(make_random_case(0).ground_truth, []).evaluate(tmp_path)
    browser.open(write_page(result, tmp_path))
    assert browser.get_texts('.summary') == ['mAP is 0.0000. There are no true positives.']
    assert browser.get_console_errors() == []


def test_page_with_1000_classes_is_below_10_mb(tmp_path):
    rng, image_count, class_count, gt_count = np.random.default_rng(0), 5000, 1000, 37_000
    noise_path = tmp_path / 'noise.png'  # the worst case for JPEG compression
    Image.fromarray(rng.integers(256, size=(900, 900, 3), dtype=np.uint8)).save(noise_path)
    class_names = tuple(f'a class with a long name, number {i}' for i in range(class_count))
    file_names = tuple(f'{i}.png' for i in range(image_count))
    catalog = Catalog(tuple(range(image_count)), file_names, tuple(range(class_count)), class_names)
    ground_truth = dc.GroundTruth(
        catalog=catalog,
        image=rng.integers(image_count, size=gt_count),
        label=rng.integers(class_count, size=gt_count),
        boxes=rng.uniform(20, 300, (gt_count, 4)),
        area=np.ones(gt_count),
        is_ignored=np.zeros(gt_count, bool),
    ).replace_catalog(image_paths=(str(noise_path),) * image_count)
    gt_indices = rng.integers(gt_count, size=500_000)
    detections = dc.Detections(
        catalog=catalog,
        image=ground_truth.image[gt_indices],
        label=ground_truth.label[gt_indices],
        boxes=ground_truth.boxes[gt_indices] * rng.lognormal(0, 0.3, (len(gt_indices), 4)),
        score=rng.random(len(gt_indices)),
    )
    result = dc.evaluate(ground_truth, detections)
    html = write_page(result, tmp_path).read_text('utf-8')
    assert html.count('<figure>') == 9
    assert len(html.encode()) < 10_000_000
    views = json.loads(html.partition('application/json">')[2].partition('</script>')[0])
    [pooled_curve], [last_class_curve] = views[0], views[-1]
    assert (pooled_curve['tp'][-1], pooled_curve['fp'][-1]) == result.curve.totals
    assert float(f'{result.metrics["best_f1_threshold"]:.6g}') in pooled_curve['score']
    assert len(last_class_curve['score']) > 50
