"""An output directory never mixes two evaluations, and a failed write loses no file."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import detcurves_mm as dc
from detcurves_mm.cli.main import main
from detcurves_mm.formats.ownership import MANIFEST_FILE
from detcurves_mm.formats.staging import stage_files
from detcurves_mm.reports.writer import REPORT_FILE_NAMES
from detcurves_mm.visualization import curve_plots
from tests.support.cases import make_random_case

FILE_NAMES = ('metrics.json', 'a', 'b')
KILL_AT_RENAME_SCRIPT = f"""
import os, signal, sys
from pathlib import Path
from detcurves_mm.formats.staging import stage_files

remaining_renames, original_replace = int(sys.argv[2]), Path.replace

def replace_or_kill(*paths):
    global remaining_renames
    if not remaining_renames:
        os.kill(os.getpid(), signal.SIGKILL)
    remaining_renames -= 1
    return original_replace(*paths)

Path.replace = replace_or_kill
with stage_files(Path(sys.argv[1]), {FILE_NAMES}) as staging_directory:
    for name in {FILE_NAMES}:
        (staging_directory / name).write_text('new')
"""


def read_files(directory, pattern='*'):
    paths = (path for path in directory.glob(pattern) if MANIFEST_FILE not in path.name)
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def write_file_set(directory, content):
    with stage_files(directory, FILE_NAMES) as staging_directory:
        for name in FILE_NAMES:
            (staging_directory / name).write_text(content)


@pytest.mark.parametrize('rename_count', range(9))
def test_stage_files_is_consistent_after_kill(rename_count, tmp_path):
    write_file_set(tmp_path, 'old')
    process = subprocess.run(
        [sys.executable, '-c', KILL_AT_RENAME_SCRIPT, tmp_path, str(rename_count)]
    )
    files = read_files(tmp_path)
    assert process.returncode == (-9 if rename_count < 8 else 0)
    assert len(set(files.values())) <= 1
    assert ('metrics.json' in files) == (len(files) == 3)
    all_files = filter(Path.is_file, tmp_path.rglob('*'))
    old_paths = [path for path in all_files if path.read_text() == 'old']
    assert len(old_paths) == (3 if rename_count < 7 else 0)
    write_file_set(tmp_path, 'rerun')
    assert {path.name for path in tmp_path.iterdir()} == {*FILE_NAMES, MANIFEST_FILE}


def test_stage_files_keeps_complete_sets_with_concurrent_writers(tmp_path):
    def write_run(run_index):
        with stage_files(tmp_path / 'test', FILE_NAMES, tmp_path / 'replaced') as staging_directory:
            for name in FILE_NAMES:
                (staging_directory / name).write_text(str(run_index))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(write_run, range(60)))
    file_sets = map(read_files, [tmp_path / 'test', *(tmp_path / 'replaced').iterdir()])
    assert sorted(file_sets, key=lambda files: int(files['a'])) == [
        dict.fromkeys(FILE_NAMES, str(run_index).encode()) for run_index in range(60)
    ]


def test_report_rerun_removes_stale_files_and_failure_modifies_none(tmp_path, monkeypatch, capsys):
    case, output_directory = make_random_case(0), tmp_path / 'out'
    paths = list(map(str, case.write(tmp_path)))
    for name in 'DISPLAY', 'WAYLAND_DISPLAY':
        monkeypatch.delenv(name, raising=False)
    assert (
        main(['eval', *paths, '--protocol', 'fddb', '--diagnose', '--out', str(output_directory)])
        == 0
    )
    assert set(read_files(output_directory)) == set(REPORT_FILE_NAMES) - {
        'curves.png',
        'pr_subsets.png',
    }
    (output_directory / 'notes.txt').write_text('user content')
    dc.write_report(case.evaluate(tmp_path), output_directory)
    expected_files = read_files(output_directory)
    assert {path.name for path in output_directory.iterdir()} - {MANIFEST_FILE} == {
        *('metrics.json', 'curves.json', 'report.html', 'roc.png', 'pr.png', 'f1.png', 'notes.txt')
    }

    def raise_permission_error(_):
        raise PermissionError(13, 'Permission denied')

    monkeypatch.setitem(curve_plots.PLOT_FUNCTIONS, 'roc', raise_permission_error)
    assert main(['eval', *paths, '--protocol', 'voc12', '--out', str(output_directory)]) == 2
    captured = capsys.readouterr()
    assert 'Protocol voc12' in captured.out
    assert f'{output_directory}: cannot be written: Permission denied' in captured.err
    assert read_files(output_directory, '**/*') == expected_files
