"""Tests of the output and exit status of `detcurves eval`."""

import json
import subprocess
import sys

import pytest

from detcurves_mm.cli.main import main
from tests.support.cases import assert_metrics_close, make_grid_case, make_random_case


def test_eval_json_is_only_stdout_content(tmp_path):
    case, output_directory = make_grid_case(120), tmp_path / 'out'
    arguments = ['eval', *case.write(tmp_path), '--json', '--out', output_directory]
    process = subprocess.run(
        [sys.executable, '-m', 'detcurves_mm', *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    output = json.loads(process.stdout)
    assert output == json.loads((output_directory / 'metrics.json').read_text())
    assert (output['format_version'], output['protocol']) == (1, 'coco')
    assert output['counts'] == dict(
        images=1, detections=100, ground_truth=120, tp=100, fp=0, over_cap=20
    )
    assert_metrics_close(output['metrics'], case.compute_reference_metrics())
    assert output['findings'][0]['message'] in process.stderr


def test_eval_applies_protocol_flags(tmp_path, capsys):
    case = make_random_case(0)
    flags = ['--protocol', 'VOC12', '--iou', '0.7', '--max-dets', '3', '--max-fppi', '2']
    assert main(['eval', *map(str, case.write(tmp_path)), *flags, '--classwise']) == 0
    expected = case.evaluate(tmp_path, protocol='voc12', iou_thr=0.7, max_dets=3, max_fppi=2)
    table = capsys.readouterr().out
    assert all(f'{value:.4f}' in table for value in expected.metrics.values())
    assert all(name in table for name in case.class_names)


@pytest.mark.parametrize('fault', ['nan_score', 'missing_file', 'invalid_option'])
def test_eval_invalid_input_exits_with_one_message(fault, tmp_path, capsys):
    case = make_grid_case(3)
    case.detections[1]['score'] = float('nan') if fault == 'nan_score' else 0.5
    gt_path, detection_path = map(str, case.write(tmp_path))
    arguments, expected_message = {
        'nan_score': ([gt_path, detection_path], f'{detection_path}: the detection at index 1'),
        'missing_file': ([gt_path, 'absent.json'], 'absent.json: cannot be read'),
        'invalid_option': ([gt_path, detection_path, '--iou', '50'], '--iou must be'),
    }[fault]
    assert main(['eval', *arguments, '--json', '--out', str(tmp_path / 'out')]) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count('\n')) == ('', 1)
    assert expected_message in output.err
    assert not (tmp_path / 'out').exists()
