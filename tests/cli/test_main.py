"""Tests of what the subcommands share: flags in messages, write errors and lazy imports."""

import argparse
import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import detcurves_mm as dc
from detcurves_mm.cli import eval as eval_command
from detcurves_mm.cli.common import replace_parameters_with_flags
from detcurves_mm.cli.main import main
from detcurves_mm.evaluation.protocols.registry import get_protocol_names
from tests.support.cases import CocoCase, make_grid_case, make_random_case

pytestmark = pytest.mark.usefixtures('chdir_tmp_path')


@pytest.mark.parametrize(
    ('message', 'expected'),
    [
        ('Pass `image_sizes` or `images`.', 'Pass --image-sizes or --images.'),
        ('`iou_thr`, `iou_thrs`, `wanted_precision`', '--iou, `iou_thrs`, --precision'),
        ('`detections` in `margin` images', '`detections` in `margin` images'),
    ],
)
def test_replace_parameters_uses_only_subcommand_flags(message, expected):
    parser = argparse.ArgumentParser()
    eval_command.add_arguments(parser)
    assert replace_parameters_with_flags(message, parser) == expected


@pytest.mark.parametrize(
    ('command', 'json_name'), [('eval', 'metrics.json'), ('compare', 'comparison.json')]
)
def test_findings_name_flags_in_all_outputs(command, json_name, tmp_path, capsys):
    paths = list(map(str, make_grid_case(120).write(tmp_path)))
    assert '`max_dets`' in dc.evaluate(*paths).findings[0].message
    if command == 'compare':
        paths.append(paths[1])
    assert main([command, *paths, '--json', '--out', 'out']) == 0
    output = capsys.readouterr()
    for text in *output, Path('out', json_name).read_text(), Path('out/report.html').read_text():
        assert '--max-dets' in text
        assert '`max_dets`' not in text


def test_fault_message_is_reworded_once_in_report(tmp_path, monkeypatch):
    case = make_random_case(0, image_count=200)
    detections = [{**row, 'bbox': [value / 2 for value in row['bbox']]} for row in case.detections]
    paths = list(map(str, CocoCase(case.ground_truth, detections).write(tmp_path)))
    monkeypatch.setattr(
        'detcurves_mm.cli.common.replace_parameters_with_flags', lambda message, parser: 'reworded'
    )
    assert main(['eval', *paths, '--out', 'out']) == 0
    findings = json.loads(Path('out/metrics.json').read_text())['findings']
    assert {finding['message'] for finding in findings} == {'reworded'}
    [fault] = dc.diagnose(dc.evaluate(*paths)).faults
    assert fault.kind in {finding['kind'] for finding in findings}
    assert Path('out/report.html').read_text().count('class="finding"') == len(findings)


@pytest.mark.parametrize('command', ['eval', 'compare'])
def test_write_error_exits_with_one_message(command, tmp_path, monkeypatch, capsys):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    paths = list(map(str, make_grid_case(3).write(tmp_path)))
    if command == 'compare':
        paths.append(paths[1])
    monkeypatch.setattr(Path, 'replace', raise_disk_full)
    assert main([command, *paths, '--out', 'out']) == 2
    expected = f'detcurves: error: out: cannot be written: {os.strerror(errno.ENOSPC)}\n'
    assert capsys.readouterr().err == expected


def test_read_error_is_not_reported_as_write_error(monkeypatch):
    monkeypatch.setattr(eval_command, 'run', lambda options: Path('absent.json').read_text())
    with pytest.raises(FileNotFoundError):
        main(['eval', 'gt.json', 'detections.json', '--out', 'out'])


def test_help_does_not_import_numpy():
    command = [sys.executable, '-X', 'importtime', '-m', 'detcurves_mm', '--help']
    repository_root = Path(dc.__file__).parents[1]
    process = subprocess.run(
        command, capture_output=True, text=True, check=True, cwd=repository_root
    )
    assert 'argparse' in process.stderr
    assert 'numpy' not in process.stderr


def test_help_lists_every_protocol(capsys):
    with pytest.raises(SystemExit):
        main(['eval', '--help'])
    words = capsys.readouterr().out.replace(',', ' ').split()
    assert set(get_protocol_names()) <= set(words)
