"""WIDER FACE's .mat files, result directories and text labels."""

import numpy as np
import pytest
from scipy.io import loadmat, savemat

import detcurves_mm as dc
from tests.support import faces


@pytest.fixture
def paths(tmp_path):
    """The ground-truth directory and the result directory."""
    return faces.write_wider(faces.make_random_wider(0), tmp_path)


def rewrite_mat_files(directory, transform=lambda array: array, **options):
    """Apply `transform` to every numeric array, and add an unrelated struct variable."""

    def transform_recursively(value):
        if value.dtype != object:
            return value if value.dtype.kind == 'U' else transform(value)
        return np.fromiter(map(transform_recursively, value.flat), object).reshape(value.shape)

    for path in directory.glob('*.mat'):
        variables = {
            name: transform_recursively(value)
            for name, value in loadmat(path).items()
            if not name.startswith('__')
        }
        savemat(path, {'notes': {'year': 2016}, **variables}, **options)


def rename_to_uppercase(directory):
    for path in list(directory.iterdir()):
        path.rename(path.with_name(path.name.upper()))


@pytest.mark.parametrize(
    'edit',
    [
        lambda directory: rewrite_mat_files(directory, do_compression=True),
        lambda directory: rewrite_mat_files(directory, lambda array: array.astype(np.float64)),
        lambda directory: rewrite_mat_files(
            directory, lambda array: array if array.size else np.zeros((0, 0))
        ),
        lambda directory: rewrite_mat_files(
            directory, lambda array: array.T if array.shape[1] == 1 else array
        ),
        rename_to_uppercase,
    ],
    ids=['compressed', 'float64', '0x0 empty arrays', 'row vectors', 'uppercase names'],
)
def test_reader_accepts_equivalent_mat_files(edit, paths):
    expected = dc.evaluate(*paths).to_dict()
    edit(paths[0])
    assert dc.evaluate(*paths).to_dict() == expected


@pytest.mark.parametrize(
    ('transform', 'message'),
    [
        (lambda array: array.T, 'each box must be a row'),
        (lambda array: array * np.nan if array.shape[1] == 4 else array, 'must be finite'),
        (lambda array: array - 1 if array.shape[1] == 1 else array, 'list does not match'),
    ],
    ids=['transposed boxes', 'NaN', 'zero-based indices'],
)
def test_reader_rejects_invalid_arrays(transform, message, paths):
    rewrite_mat_files(paths[0], transform)
    with pytest.raises(dc.InputError, match=message):
        dc.read_ground_truth(paths[0])


def test_reader_rejects_mat_version_7_3(tmp_path):
    (tmp_path / 'wider_face_val.mat').write_bytes(b'MATLAB 7.3'.ljust(124) + b'\0\2IM' + bytes(999))
    with pytest.raises(dc.InputError, match='save -v7'):
        dc.read_ground_truth(tmp_path)


@pytest.mark.parametrize('fault', ['missing', 'truncated'])
def test_reader_rejects_incomplete_subset_file(fault, paths):
    subset_path = paths[0] / 'wider_easy_val.mat'
    if fault == 'missing':
        subset_path.unlink()
    else:
        subset_path.write_bytes(subset_path.read_bytes()[:300])
    with pytest.raises(dc.InputError, match=r'ground_truth.+wider_easy_val\.mat'):
        dc.read_ground_truth(paths[0])


def test_round_trip_of_results_subsets_and_text_labels(paths, tmp_path):
    expected, result_directory = dc.evaluate(*paths), tmp_path / 'exported'
    dc.write_detections(expected.detections, result_directory, 'wider')
    scores = np.loadtxt(result_directory / '0--Event/0_Event_1.txt', skiprows=2)[:, 4].tolist()
    assert scores == sorted(scores, reverse=True)
    dc.write_ground_truth(expected.ground_truth, tmp_path / 'records.txt', 'fddb')
    assert dc.evaluate(tmp_path / 'records.txt', result_directory).to_dict() == expected.to_dict()

    label_path = tmp_path / 'labels.txt'
    expected.ground_truth.is_ignored[0] = True
    dc.write_ground_truth(expected.ground_truth, label_path, 'wider')
    assert label_path.read_text().startswith('0--Event/0_Event_0.jpg\n0\n0 0 0 0 0 0 0 0 0 0 \n')
    voc_result = dc.evaluate(expected.ground_truth, expected.detections, 'voc12')
    assert dc.evaluate(label_path, result_directory).to_dict() == voc_result.to_dict()
    with pytest.raises(dc.InputError, match=r'only the official \.mat files'):
        dc.evaluate(label_path, result_directory, 'wider')
