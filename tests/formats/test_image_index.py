"""Image names and sizes."""

import os

import pytest

import detcurves_mm as dc
from detcurves_mm.formats.image_index import get_image_names
from detcurves_mm.structures.records import Catalog
from tests.support.cases import make_grid_case


def test_get_image_names_returns_unique_single_line_names():
    assert get_image_names(Catalog((1, 2), ('a.jpg', 'a.png'), (), ())) == ['1', '2']
    assert get_image_names(Catalog(('a\nb',) * 2, ('', ''), (), ())) == ['a b#1', 'a b#2']


def test_pipe_is_accepted_for_image_sizes_but_not_detections(tmp_path):
    gt_path, _ = make_grid_case(1).write(tmp_path)
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b'1 30 20\n')
    os.close(write_descriptor)
    with pytest.raises(dc.InputError, match='is a pipe'):
        dc.evaluate(gt_path, f'/dev/fd/{read_descriptor}')
    catalog = dc.read_ground_truth(gt_path, image_sizes=f'/dev/fd/{read_descriptor}').catalog
    os.close(read_descriptor)
    assert catalog.image_sizes == ((30, 20),)
