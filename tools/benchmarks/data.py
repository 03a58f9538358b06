"""Synthetic COCO datasets whose detections resemble those of a real detector."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import detcurves_mm as dc
from detcurves_mm.structures.geometry import xywh_to_xyxy, xyxy_to_xywh

IMAGE_WIDTH, IMAGE_HEIGHT = 640, 480


@dataclass(frozen=True)
class DatasetShape:
    """The dimensions of a generated dataset."""

    image_count: int
    class_count: int
    mean_gt_per_image: float
    detections_per_image: int
    median_box_size: float = 60


SHAPES = {
    'coco': DatasetShape(5000, 80, 7.5, 100),
    'crowded': DatasetShape(1500, 1, 150, 300, median_box_size=25),
    'many-classes': DatasetShape(5000, 1000, 7.5, 100),
    'small': DatasetShape(200, 80, 7.5, 100),
}


class GeneratedImage(NamedTuple):
    """The G ground truth boxes of one image, and its D detections in descending score."""

    gt_boxes: NDArray[np.float64]  # (G, 4) xywh
    gt_labels: NDArray[np.int64]
    gt_areas: NDArray[np.float64]
    gt_is_crowd: NDArray[np.bool_]
    boxes: NDArray[np.float32]  # (D, 4) xyxy
    labels: NDArray[np.int64]
    scores: NDArray[np.float32]


class CocoFiles(NamedTuple):
    """The paths of a COCO annotation file and of a COCO results file."""

    ground_truth: Path
    detections: Path

    def read(self) -> tuple[dc.GroundTruth, dc.Detections]:
        """Read both files into records."""
        ground_truth = dc.read_ground_truth(self.ground_truth)
        return ground_truth, dc.read_detections(self.detections, ground_truth)


def generate_images(shape: DatasetShape, rng: np.random.Generator) -> Iterator[GeneratedImage]:
    """Generate the images of a dataset whose class frequencies follow Zipf's law.

    40% of the detections are jittered ground truth boxes, whose score decreases with the jitter.
    The others are random boxes, of which half take the class of one of the image's objects.
    """
    cumulative_weights = np.cumsum(1 / np.arange(1, shape.class_count + 1))
    detection_count = shape.detections_per_image
    for _ in range(shape.image_count):
        gt_count = 1 + rng.poisson(shape.mean_gt_per_image - 1)
        gt_boxes = _sample_boxes(rng, gt_count, shape.median_box_size).round(2)
        image_classes = 1 + cumulative_weights.searchsorted(rng.random(4) * cumulative_weights[-1])
        gt_labels = image_classes[rng.integers(4, size=gt_count)]
        gt_areas = gt_boxes[:, 2] * gt_boxes[:, 3] * rng.uniform(0.4, 0.9, gt_count)
        gt_is_crowd = rng.random(gt_count) < 0.012

        gt_indices = rng.integers(gt_count, size=detection_count)
        is_jittered_gt = rng.random(detection_count) < 0.4
        jitter = rng.uniform(0.02, 0.5, detection_count)
        noise = rng.normal(size=(detection_count, 4)) * jitter[:, None]
        jittered_boxes = gt_boxes[gt_indices] + noise * np.tile(gt_boxes[gt_indices, 2:], 2)
        random_boxes = _sample_boxes(rng, detection_count, shape.median_box_size)
        boxes = np.abs(np.where(is_jittered_gt[:, None], jittered_boxes, random_boxes))
        random_labels = rng.integers(1, shape.class_count + 1, detection_count)
        has_gt_label = is_jittered_gt | (rng.random(detection_count) < 0.5)
        labels = np.where(has_gt_label, gt_labels[gt_indices], random_labels)
        max_scores = np.where(is_jittered_gt, np.exp(-6 * jitter), 0.4)
        scores = max_scores * rng.beta(2, 2, detection_count)
        order = np.argsort(-scores)
        yield GeneratedImage(
            gt_boxes,
            gt_labels,
            gt_areas,
            gt_is_crowd,
            boxes=xywh_to_xyxy(boxes[order]).astype(np.float32),
            labels=labels[order],
            scores=scores[order].astype(np.float32),
        )


def write_coco_files(directory: Path, shape: DatasetShape, seed: int) -> CocoFiles:
    """Generate a dataset, and write its detections in the format of mmdet's `CocoMetric`."""
    rng = np.random.default_rng(seed)
    annotations: list[dict[str, object]] = []
    detections: list[dict[str, object]] = []
    image_ids = rng.permutation(10 * shape.image_count)[: shape.image_count].tolist()
    for image_id, image in zip(image_ids, generate_images(shape, rng), strict=True):
        gt_columns = image.gt_boxes, image.gt_labels, image.gt_areas, image.gt_is_crowd
        for box, label, area, is_crowd in zip(*map(np.ndarray.tolist, gt_columns), strict=True):
            fields = dict(image_id=image_id, category_id=label, bbox=box, area=area)
            annotations.append(dict(id=len(annotations) + 1, iscrowd=int(is_crowd), **fields))
        columns = image.labels, xyxy_to_xywh(image.boxes), image.scores
        detections += [
            dict(image_id=image_id, category_id=label, bbox=box, score=score)
            for label, box, score in zip(*map(np.ndarray.tolist, columns), strict=True)
        ]
    ground_truth = dict(
        info={},
        images=[
            dict(
                id=image_id, file_name=f'{image_id:012}.jpg', width=IMAGE_WIDTH, height=IMAGE_HEIGHT
            )
            for image_id in image_ids
        ],
        categories=[
            dict(id=label, name=f'class {label}') for label in range(1, shape.class_count + 1)
        ],
        annotations=annotations,
    )
    files = CocoFiles(directory / 'annotations.json', directory / 'results.json')
    files.ground_truth.write_text(json.dumps(ground_truth))
    files.detections.write_text(json.dumps(detections))
    return files


def _sample_boxes(rng: np.random.Generator, count: int, median_size: float) -> NDArray[np.float64]:
    """Sample (count, 4) xywh boxes inside the image, with log-normal widths and heights."""
    sizes = median_size * rng.lognormal(0, 0.8, (count, 1)) * rng.lognormal(0, 0.3, (count, 2))
    sizes = sizes.clip(2, (IMAGE_WIDTH, IMAGE_HEIGHT))
    return np.hstack([rng.random((count, 2)) * ((IMAGE_WIDTH, IMAGE_HEIGHT) - sizes), sizes])
