import numpy as np
import pytest

from tests.support import faces


@pytest.fixture(autouse=True)
def use_headless_backend(monkeypatch):
    monkeypatch.setattr('matplotlib.pyplot.get_backend', lambda: 'agg')


@pytest.fixture
def fddb_paths(tmp_path):
    """Write ground truth and detections for two images, one with a false positive and a miss."""
    ellipses = np.array([[15, 15, 0, 25, 40], [15, 10, np.pi / 2, 95, 40]])
    true_positive, false_positive = [10, 25, 30, 30, 0.5], [50, 65, 20, 20, 0.9]
    images = {
        'a/correct': (ellipses[:1], np.array([true_positive])),
        'a/errors': (ellipses, np.array([true_positive, false_positive])),
    }
    return faces.write_fddb(images, tmp_path)
