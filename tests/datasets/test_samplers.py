"""Compares rectangular batches with those of YOLOv5's val.py."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmengine.structures import BaseDataElement

from detcurves_mm.datasets import samplers
from detcurves_mm.datasets.transforms import YOLOv5Letterbox
from detcurves_mm.models.yolo.detector import PortedYOLOPreprocessor

INPUT_SIZE, STRIDE = 128, 32


class ListDataset(list):
    def get_data_info(self, index):
        return self[index]


def compute_reference_batch_shape(image_shapes):
    """Return val.py's input (height, width) for a batch with the given (height, width) pairs."""
    aspect_ratios = [height / width for height, width in image_shapes]
    fractions = 1, 1
    if max(aspect_ratios) < 1:
        fractions = max(aspect_ratios), 1
    elif min(aspect_ratios) > 1:
        fractions = 1, 1 / min(aspect_ratios)
    return tuple(math.ceil(fraction * INPUT_SIZE / STRIDE + 0.5) * STRIDE for fraction in fractions)


def preprocess_blank_images(image_shapes):
    letterbox = YOLOv5Letterbox(INPUT_SIZE, STRIDE)
    images, samples = [], []
    for shape in image_shapes:
        results = letterbox({'img': np.zeros((*shape, 3), np.uint8), 'ori_shape': shape})
        images.append(torch.from_numpy(results.pop('img')).permute(2, 0, 1))
        samples.append(BaseDataElement(metainfo=results))
    return PortedYOLOPreprocessor()(dict(inputs=images, data_samples=samples))['inputs']


@pytest.mark.parametrize('world_size', [1, 2, 3, 7])
def test_rect_batches_match_yolov5_for_any_world_size(world_size, monkeypatch):
    sizes = np.random.default_rng(0).choice([40, 64, 90, 200], (23, 2)).tolist()
    dataset = ListDataset(
        dict(width=width, height=height, img_path=f'{99 - index}.jpg')
        for index, (width, height) in enumerate(sizes)
    )
    batches = []
    for rank in range(world_size):
        monkeypatch.setattr(samplers, 'get_dist_info', lambda rank=rank: (rank, world_size))
        batches += samplers.RectBatchSampler(SimpleNamespace(dataset=dataset), 5)
    order = sorted(range(23), key=lambda index: (sizes[index][1] / sizes[index][0], -index))
    assert sorted(batches) == sorted(order[offset : offset + 5] for offset in range(0, 23, 5))
    for batch in batches:
        image_shapes = [sizes[index][::-1] for index in batch]
        expected_shape = compute_reference_batch_shape(image_shapes)
        assert preprocess_blank_images(image_shapes).shape[2:] == expected_shape
