"""Helpers that run `detcurves port` and `detcurves test` in the test process."""

import json

import numpy as np

import detcurves_mm as dc
from detcurves_mm.cli.main import main

YOLO_FASTEST = 'darknet/yolo-fastest-1.1'
MATCH_TOLERANCES = (0.05, 0.05, 0.05, 0.05, 1e-4)  # for x, y, w, h in pixels, and the score


def load_expected_values(yolo_directory, case_name):
    """Return the original tool's recorded output for one case of the YOLO reference data."""
    return json.loads((yolo_directory / 'expected.json').read_text())[case_name]


def get_coco_mini_arguments(yolo_directory, annotations='instances.json'):
    """Return the `port` flags that select the coco_mini dataset."""
    root = yolo_directory / 'coco_mini'
    return ['--annotations', root / annotations, '--images', root / 'images']


def run_command(*arguments):
    """Run the command line with `arguments`, and return its exit code."""
    return main(list(map(str, arguments)))


def port_model(output_directory, *arguments):
    assert run_command('port', *arguments, '--out', output_directory) == 0
    return output_directory


def get_port_error(capsys, directory, *arguments):
    """Assert that `port` exits with code 2 and writes no files, and return its stderr."""
    output_directory = directory / 'out'
    assert run_command('port', *arguments, '--out', output_directory) == 2
    assert not output_directory.exists()
    return capsys.readouterr().err


def run_ported_model(port_directory, *cfg_options, config=None):
    """Run `detcurves test` on a ported model, and return the run directory."""
    work_dir = port_directory / 'work'
    model_files = config or port_directory / 'config.py', port_directory / 'model.pth'
    flags = ['--work-dir', work_dir, '--cfg-options', 'log_level=ERROR', *cfg_options]
    assert run_command('test', *model_files, *flags) == 0
    return work_dir / 'detcurves/test'


def load_metrics(run_directory):
    return json.loads((run_directory / 'metrics.json').read_text())['metrics']


def compute_matched_fraction(ground_truth, query_path, reference_path):
    """Return the fraction of the query detections that have a matching reference detection.

    A match has the same image and class, and differs by at most `MATCH_TOLERANCES`.
    """

    def read_rows(path):
        detections = dc.read_detections(path, ground_truth)
        group_ids = detections.image * ground_truth.catalog.class_count + detections.label
        return np.column_stack([detections.boxes, detections.score]), group_ids

    query_rows, query_groups = read_rows(query_path)
    reference_rows, reference_groups = read_rows(reference_path)
    match_count = 0
    for group_id in np.unique(query_groups):
        queries = query_rows[query_groups == group_id]
        references = reference_rows[reference_groups == group_id]
        is_match = (np.abs(queries[:, None] - references) <= MATCH_TOLERANCES).all(axis=2)
        match_count += is_match.any(axis=1).sum()
    return match_count / len(query_rows)
