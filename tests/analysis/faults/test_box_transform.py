"""The box-transform model and its fitter, on synthetic pairs with outliers."""

import numpy as np
import pytest

from detcurves_mm.analysis.faults.box_transform import FRAMES, BoxModel, BoxPairs, fit_box_transform
from detcurves_mm.analysis.faults.hypotheses import HYPOTHESES

IMAGE_COUNT, BOXES_PER_IMAGE = 30, 12


def test_frames_all_have_a_hypothesis():
    assert FRAMES.keys() - HYPOTHESES.keys() == {'image'}


@pytest.mark.parametrize(
    'model',
    [
        *(BoxModel('xywh', frame, 'global', 'global') for frame in FRAMES),
        BoxModel(scale_scope='per_image', offset_scope='per_image'),
    ],
    ids=lambda model: f'{model.frame}-{model.scale_scope}',
)
def test_fit_box_transform_with_outliers_and_absent_pairs(model):
    rng = np.random.default_rng(0)
    image_sizes = rng.uniform(300, 900, (IMAGE_COUNT, 2))
    reference = rng.uniform(10, 150, (IMAGE_COUNT, BOXES_PER_IMAGE, 4))
    image_indices = np.arange(IMAGE_COUNT)[:, None]
    frame_map = FRAMES[model.frame].compute_map(image_sizes).select_rows(image_indices)
    observed = frame_map.apply(reference) * (3, 2, 3, 2) + (5, -7, 0, 0)
    corrupted = observed.copy()
    corrupted[:, 0] = rng.uniform(0, 1000, (IMAGE_COUNT, 4))
    corrupted[:, 1] = np.nan

    transform = fit_box_transform(model, BoxPairs(reference, corrupted, image_sizes))
    actual = transform.invert(observed, image_indices, image_sizes)
    np.testing.assert_allclose(actual, reference, atol=1e-6)
