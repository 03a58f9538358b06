"""The `fddb` and `wider` protocols against the official tools' output for real detectors."""

import json
import tarfile

import numpy as np
import pytest

import detcurves_mm as dc
from detcurves_mm.cli.main import main
from detcurves_mm.formats.fddb_roc import encode_roc
from detcurves_mm.utils.fileio import read_bytes
from tests.support.cases import assert_metrics_close, get_finding_kinds

REFERENCE_KEY_BY_COUNT = {
    'images': 'images',
    'ground_truth': 'faces',
    'detections': 'detections',
    'tp': 'final_tp',
    'fp': 'final_fp',
}


@pytest.fixture(scope='module')
def face_data(reference_data):
    return reference_data / 'faces'


def parse_roc(content):
    return np.loadtxt(content.decode().splitlines())


@pytest.mark.parametrize(
    'detector', ['mtcnn', 'retinaface', 's3fd', 'faceboxes_dense', 'ellipses_fold01']
)
def test_fddb_matches_official_program(detector, face_data):
    expected = json.loads((face_data / 'expected.json').read_text())['fddb'][detector]
    fddb_root = face_data / 'fddb'
    result = dc.evaluate(
        fddb_root / 'folds', face_data / expected['file'], image_sizes=fddb_root / 'image_sizes.txt'
    )
    for key, reference_key in REFERENCE_KEY_BY_COUNT.items():
        assert result.counts[key] == expected[reference_key]
    assert get_finding_kinds(result) == (['folds'] if len(expected['folds']) < 10 else [])

    # The official solver misses the optimal assignment on some images, by a recorded amount.
    solver_error = expected['gap_to_optimal_assignment']
    is_official_optimal = not solver_error['images']
    for roc_kind, max_tpr_error in (
        ('Disc', solver_error['max_tp'] / expected['faces']),
        ('Cont', solver_error['max_continuous_tpr']),
    ):
        expected_roc = read_bytes(next(fddb_root.glob(f'official/{detector}{roc_kind}ROC.txt*')))
        actual_roc = encode_roc(result, is_continuous=roc_kind == 'Cont')
        if is_official_optimal:
            assert actual_roc == expected_roc
        errors = np.abs(parse_roc(actual_roc) - parse_roc(expected_roc)).max(axis=0)
        # The columns are TPR (rounded to six digits), false positives and, if present, the score.
        tolerances = [max_tpr_error + 1.5e-6, solver_error['max_tp'], 0]
        assert (errors <= tolerances[: len(errors)]).all()
    if is_official_optimal:
        for prefix, curve_name in ('', 'discrete'), ('cont_', 'continuous'):
            expected_rates = {
                f'{prefix}tpr@{fp_count}fp': rate or 0
                for fp_count, rate in expected[f'{curve_name}_tpr_at_fp'].items()
            }
            assert_metrics_close(result.metrics, expected_rates, 5e-7)


def test_wider_matches_official_tools(face_data, tmp_path):
    expected = json.loads((face_data / 'expected.json').read_text())['wider']
    with tarfile.open(face_data / 'wider/retinaface_mnet.tar.gz') as archive:
        archive.extractall(tmp_path, filter='data')
    result = dc.evaluate(face_data / 'wider/ground_truth', tmp_path)
    subset_aps = {
        f'mAP_{subset}': expected['retinaface_mnet'][subset]
        for subset in ('easy', 'medium', 'hard')
    }
    assert_metrics_close(result.metrics, {**subset_aps, 'mAP': subset_aps['mAP_hard']}, 1e-6)
    gt_counts = {subset: curve.gt_count for subset, curve in result.other_curves.items()}
    assert gt_counts.items() < expected['faces'].items()


@pytest.mark.parametrize(
    ('file_stem', 'message'),
    [
        ('counts_too_high', 'line 5: the count of image'),
        ('decimal_counts_cut_short', 'is 30, but 22 rows follow. The file is truncated'),
        ('no_scores', 'line 3: the detections have no scores'),
        ('other_order_ten_columns', 'line 3: the detections have no scores'),
        ('jpg_names_no_counts', 'line 2: the detections have no scores'),
    ],
)
def test_eval_rejects_malformed_fddb_files(file_stem, message, face_data, capsys):
    path = face_data / f'fddb/as_saved/{file_stem}.txt'
    assert main(['eval', str(face_data / 'fddb/folds'), str(path)]) == 2
    stderr = capsys.readouterr().err
    assert str(path) in stderr
    assert message in stderr


@pytest.mark.parametrize(('file_stem', 'row_count'), [('crlf_ctrl_z', 6), ('negative_sizes', 44)])
def test_reads_nonstandard_fddb_detections(file_stem, row_count, face_data):
    path = face_data / f'fddb/as_saved/{file_stem}.txt'
    counts = dc.evaluate(face_data / 'fddb/folds', path, listed_only=True).counts
    assert (counts['images'], counts['detections']) == (4, row_count)


@pytest.mark.parametrize(
    ('file_stem', 'image_count', 'row_count'),
    [('other_order_ten_columns', 4, 8), ('jpg_names_no_counts', 3, 5)],
)
def test_reads_nonstandard_fddb_ground_truth(file_stem, image_count, row_count, face_data):
    ground_truth = dc.read_ground_truth(face_data / f'fddb/as_saved/{file_stem}.txt')
    assert (ground_truth.catalog.image_count, len(ground_truth)) == (image_count, row_count)
    assert ground_truth.protocol == 'fddb'
