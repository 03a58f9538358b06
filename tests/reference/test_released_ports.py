"""Backward compatibility with the ported models that release e9955ff wrote."""

import json
import shutil

import pytest

from tests.support.conversion import load_metrics, port_model, run_ported_model
from tests.support.released import PORT_SOURCES, copy_released_directory

IMAGE_COUNT = 4


def copy_coco_subset(coco_mini, root):
    """Copy `IMAGE_COUNT` images and their annotations to the paths of a port's default config."""
    ground_truth = json.loads((coco_mini / 'instances.json').read_text())
    images = ground_truth['images'][:IMAGE_COUNT]
    image_ids = {image['id'] for image in images}
    annotations = [row for row in ground_truth['annotations'] if row['image_id'] in image_ids]
    for subdirectory in 'annotations', 'val2017':
        (root / subdirectory).mkdir(parents=True)
    (root / 'annotations/instances_val2017.json').write_text(
        json.dumps({**ground_truth, 'images': images, 'annotations': annotations})
    )
    for image in images:
        shutil.copy(coco_mini / 'images' / image['file_name'], root / 'val2017')


@pytest.mark.usefixtures('chdir_tmp_path')
@pytest.mark.parametrize('port_name', PORT_SOURCES)
def test_released_port_matches_fresh_port(port_name, reference_data, tmp_path):
    copy_coco_subset(reference_data / 'yolo/coco_mini', tmp_path / 'data/coco')
    source_paths = [reference_data / name for name in PORT_SOURCES[port_name]]
    released_run = run_ported_model(copy_released_directory(reference_data, port_name, tmp_path))
    fresh_run = run_ported_model(port_model(tmp_path / 'fresh_port', *source_paths))
    detections = json.loads((released_run / 'detections.json').read_text())
    assert len({detection['image_id'] for detection in detections}) == IMAGE_COUNT
    assert detections == json.loads((fresh_run / 'detections.json').read_text())
    assert load_metrics(released_run) == load_metrics(fresh_run)
