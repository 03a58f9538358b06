"""Helpers that run mmdet's stock dataset configs on files written from a `CocoCase`."""

import json
import uuid
from pathlib import Path

import cv2
import numpy as np
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.runner import Runner

from tests.support.cases import IMAGE_SIZE
from tests.support.runners import ReplayModel, make_predictions


@MODELS.register_module()
class RegisteredReplayModel(ReplayModel):
    """A `ReplayModel` that a config can build. It replays the predictions in `cases[key]`."""

    cases = {}  # noqa: RUF012

    def __init__(self, key):
        super().__init__(self.cases[key])


def write_images(case, directory):
    directory.mkdir(parents=True, exist_ok=True)
    pixels = np.full((IMAGE_SIZE, IMAGE_SIZE, 3), 90, np.uint8)
    for image in case.ground_truth['images']:
        cv2.imwrite(str(directory / image['file_name']), pixels)


def write_coco(case, root):
    """Write the layout of mmdet's COCO configs, and return the image path relative to `root`."""
    annotation_directory = root / 'data/coco/annotations'
    annotation_directory.mkdir(parents=True)
    for split in 'train2017', 'val2017':
        write_images(case, root / 'data/coco' / split)
        (annotation_directory / f'instances_{split}.json').write_text(json.dumps(case.ground_truth))
    return 'data/coco/val2017'


def write_voc(case, root):
    """Write the layout of mmdet's VOC config, and return the image path relative to `root`.

    Crowd annotations become difficult objects.
    """
    voc_root = root / 'data/VOCdevkit/VOC2007'
    write_images(case, voc_root / 'JPEGImages')
    for subdirectory in 'Annotations', 'ImageSets/Main':
        (voc_root / subdirectory).mkdir(parents=True)
    class_names = {category['id']: category['name'] for category in case.ground_truth['categories']}
    image_ids = [image['id'] for image in case.ground_truth['images']]
    size_xml = f'<size><width>{IMAGE_SIZE}</width><height>{IMAGE_SIZE}</height></size>'
    objects_xml = dict.fromkeys(image_ids, '')
    for annotation in case.ground_truth['annotations']:
        x, y, width, height = annotation['bbox']
        objects_xml[annotation['image_id']] += (
            f'<object><name>{class_names[annotation["category_id"]]}</name>'
            f'<difficult>{annotation["iscrowd"]}</difficult>'
            f'<bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>'
            f'<xmax>{x + width + 1}</xmax><ymax>{y + height + 1}</ymax></bndbox></object>'
        )
    for image_id in image_ids:
        (voc_root / f'Annotations/{image_id}.xml').write_text(
            f'<annotation>{size_xml}{objects_xml[image_id]}</annotation>'
        )
    image_set = ''.join(f'{image_id}\n' for image_id in image_ids)
    (voc_root / 'ImageSets/Main/test.txt').write_text(image_set)
    return 'data/VOCdevkit/VOC2007/JPEGImages'


def make_stock_config(dataset_config_name, case, image_directory, evaluator):
    """Write ./config.py, which inherits an mmdet dataset config, and load it for a replay test."""
    Path('config.py').write_text(
        f"_base_ = ['mmdet::_base_/datasets/{dataset_config_name}.py', "
        "'mmdet::_base_/default_runtime.py']\n"
        "custom_imports = dict(imports=['detcurves_mm'])\n"
        f'test_evaluator = {evaluator!r}\n'
    )
    config = Config.fromfile('config.py')
    run_id = uuid.uuid4().hex
    config.experiment_name = config.visualizer.name = run_id
    RegisteredReplayModel.cases[run_id] = make_predictions(case, image_directory)
    config.update(model=dict(type='RegisteredReplayModel', key=run_id), work_dir='.', test_cfg={})
    config.update(train_dataloader=None, val_dataloader=None, val_evaluator=None)
    config.test_dataloader.update(num_workers=0, persistent_workers=False, batch_size=2)
    config.test_dataloader.dataset.metainfo = dict(classes=case.class_names)
    return config


def run_test(config):
    return Runner.from_cfg(config).test()
