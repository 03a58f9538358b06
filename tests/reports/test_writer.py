import json

import numpy as np
import pytest
from PIL import Image

import detcurves_mm as dc
from detcurves_mm.evaluation.curves import Curve
from detcurves_mm.visualization.curve_plots import PLOT_FUNCTIONS
from tests.support.cases import CocoCase, make_random_case


@pytest.mark.parametrize('detection_count', [0, 1, None])
def test_write_report_writes_metrics_curves_and_plots(detection_count, tmp_path):
    case = make_random_case(0)
    result = CocoCase(case.ground_truth, case.detections[:detection_count]).evaluate(tmp_path)
    dc.write_report(result, tmp_path / 'out')
    assert json.loads((tmp_path / 'out/metrics.json').read_text()) == result.to_dict()
    assert all(Image.open(tmp_path / f'out/{name}.png').width > 1000 for name in PLOT_FUNCTIONS)
    curves_json = json.loads((tmp_path / 'out/curves.json').read_text())
    pooled = curves_json['pooled']
    columns = (np.array(pooled[key]) for key in ('score', 'tp', 'fp'))
    curve = Curve(*columns, pooled['ground_truth'], curves_json['images'])
    assert curve.compute_auc(1.0) == pytest.approx(result.metrics['auc'], abs=1e-15)
    assert curve.best_f1 == result.curve.best_f1
    assert list(curves_json['per_class']) == case.class_names
