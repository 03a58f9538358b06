import numpy as np
import pytest
from PIL import Image

import detcurves_mm as dc
from detcurves_mm.cli.main import main
from detcurves_mm.formats.signatures import is_overlay
from detcurves_mm.visualization.overlays import COLORS, OverlayRenderer
from tests.support import faces


def test_overlay_colors_match_categories(fddb_paths):
    renderer = OverlayRenderer(dc.evaluate(*fddb_paths))
    indices = renderer.rank_images_by_errors()
    assert [renderer.names[index] for index in indices] == ['a/errors', 'a/correct']
    pixels = np.asarray(renderer.draw(indices[0]))
    outline_points = {
        'true positive': (40, 54),
        'false positive': (60, 85),
        'missed': (95, 55),
        'ground truth': (35, 50),
    }
    for category, (x, y) in outline_points.items():
        neighborhood = pixels[y - 2 : y + 3, x - 2 : x + 3]
        assert (neighborhood == COLORS[category]).all(axis=2).any(), category


@pytest.mark.parametrize('size', [(120, 100), (640, 480), (200, 2000)])
def test_overlay_matches_content_signature(size, fddb_paths, tmp_path):
    renderer = OverlayRenderer(dc.evaluate(*fddb_paths))
    for path in renderer.paths:
        Image.new('RGB', size).save(path)
    assert [is_overlay(path) for path in renderer.write(tmp_path / 'overlays')] == [True, True]


def test_show_images_without_image_files_writes_nothing(tmp_path, capsys):
    paths = faces.write_fddb(faces.make_random_fddb(0), tmp_path, with_images=False)
    assert main(['eval', *map(str, paths), '--show-images', '--out', str(tmp_path / 'out')]) == 2
    assert '--images' in capsys.readouterr().err
    assert not (tmp_path / 'out').exists()
