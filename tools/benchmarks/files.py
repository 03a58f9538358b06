"""Benchmark jobs that read and write the same records in every file format."""

import gzip
import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

import detcurves_mm as dc
from detcurves_mm.formats.image_index import encode_image_sizes
from detcurves_mm.structures.geometry import xywh_to_xyxy
from detcurves_mm.structures.records import WIDER_SUBSETS, Detections, GroundTruth, Records

from .timing import Job

POLYGON_VERTEX_COUNT = 27  # Gives about the file size of the real COCO annotations.


def build_file_jobs(
    ground_truth: GroundTruth, detections: Detections, directory: Path
) -> dict[str, Job]:
    """Write the input files of every reader, and build one job per reader and writer.

    Args:
        ground_truth: Ground truth whose catalog has image sizes.
        detections: Detections on the same images.
        directory: Directory for all files, including those that the jobs write.

    Returns:
        The jobs, sorted by their row label.
    """
    face_gt, face_detections = _merge_classes(ground_truth), _merge_classes(detections)
    directory.mkdir(parents=True, exist_ok=True)
    sizes_path = directory / 'sizes.txt'
    sizes_path.write_bytes(b''.join(encode_image_sizes(ground_truth.catalog)))
    # Every write uses a new path, because overwriting files would mostly measure the disk.
    output_paths = (directory / f'written-{index}' for index in count())

    def write_records(writer: Callable[..., None], records: Records, file_format: str) -> Path:
        path = next(output_paths).with_suffix('.json' if file_format == 'coco' else '')
        writer(records, path, file_format)
        return path

    jobs: dict[str, Job] = {}
    for file_format in 'fddb', 'wider', 'voc', 'yolo':
        format_gt = face_gt if file_format == 'wider' else ground_truth
        write_job = partial(write_records, dc.write_ground_truth, format_gt, file_format)
        image_sizes = sizes_path if file_format == 'yolo' else None
        jobs[f'write {file_format} labels'] = write_job
        jobs[f'read {file_format} labels'] = partial(
            dc.read_ground_truth, write_job(), image_sizes=image_sizes
        )
    for file_format in 'coco', 'fddb', 'wider', 'yolo':
        format_gt = face_gt if file_format == 'wider' else ground_truth
        format_detections = face_detections if file_format == 'wider' else detections
        write_job = partial(write_records, dc.write_detections, format_detections, file_format)
        jobs[f'write {file_format} results'] = write_job
        jobs[f'read {file_format} results'] = partial(dc.read_detections, write_job(), format_gt)
    for label, path in {
        'coco labels': _write_coco_annotations(ground_truth, directory / 'boxes.json', 0),
        'coco labels with polygons': _write_coco_annotations(
            ground_truth, directory / 'polygons.json', POLYGON_VERTEX_COUNT
        ),
        'wider .mat labels': _write_wider_mat_files(face_gt, directory / 'mat'),
    }.items():
        jobs[f'read {label}'] = partial(dc.read_ground_truth, path)
    for label, path in {
        'coco .gz results': _compress_file(write_records(dc.write_detections, detections, 'coco')),
        'voc results': _write_voc_results(detections, directory / 'voc-results'),
    }.items():
        jobs[f'read {label}'] = partial(dc.read_detections, path, ground_truth)
    return dict(sorted(jobs.items()))


def _merge_classes(records: Records) -> Any:
    """Return a copy of `records` with the single class `face`."""
    relabeled = replace(records, label=np.zeros(len(records), np.int32))
    return relabeled.replace_catalog(class_ids=('face',), class_names=('face',))


def _write_coco_annotations(ground_truth: GroundTruth, path: Path, vertex_count: int) -> Path:
    """Write an annotation file with a random polygon of `vertex_count` vertices per box."""
    catalog, rng = ground_truth.catalog, np.random.default_rng(0)
    annotations = []
    for row, box in enumerate(ground_truth.boxes):
        polygon = (box[:2] + rng.random((vertex_count, 2)) * box[2:]).round(2).ravel().tolist()
        annotations.append(
            dict(
                segmentation=[polygon] if vertex_count else [],
                area=ground_truth.area[row],
                iscrowd=int(ground_truth.is_ignored[row]),
                image_id=catalog.image_ids[ground_truth.image[row]],
                bbox=box.tolist(),
                category_id=catalog.class_ids[ground_truth.label[row]],
                id=row + 1,
            )
        )
    images = zip(catalog.image_ids, catalog.image_files, strict=True)
    classes = zip(catalog.class_ids, catalog.class_names, strict=True)
    content = dict(
        images=[dict(id=image_id, file_name=file_name) for image_id, file_name in images],
        annotations=annotations,
        categories=[dict(id=class_id, name=name) for class_id, name in classes],
    )
    path.write_text(json.dumps(content))
    return path


def _write_wider_mat_files(ground_truth: GroundTruth, directory: Path) -> Path:
    """Write WIDER FACE ground truth with a single event, and every face in every subset."""
    from scipy.io import savemat

    def make_cell_array(values: list[Any]) -> Any:
        return np.fromiter(values, object, len(values))[:, None]

    def make_single_event(values_per_image: list[Any]) -> Any:
        return make_cell_array([make_cell_array(values_per_image)])

    rows, offsets = ground_truth.group_by_image()
    boxes_per_image = np.split(ground_truth.boxes[rows], offsets[1:-1])
    face_variables = dict(
        event_list=make_cell_array(['0--All']),
        file_list=make_single_event(list(map(str, ground_truth.catalog.image_ids))),
        face_bbx_list=make_single_event(boxes_per_image),
    )
    face_indices = [1 + np.arange(len(boxes))[:, None] for boxes in boxes_per_image]
    subset_variables = dict(gt_list=make_single_event(face_indices))
    directory.mkdir(exist_ok=True)
    savemat(directory / 'wider_face_val.mat', face_variables, do_compression=True)
    for subset in WIDER_SUBSETS:
        savemat(directory / f'wider_{subset}_val.mat', subset_variables, do_compression=True)
    return directory


def _write_voc_results(detections: Detections, directory: Path) -> Path:
    """Write one VOC results file per class, with 1-based xyxy boxes."""
    catalog = detections.catalog
    table = np.column_stack([detections.score, xywh_to_xyxy(detections.boxes) + 1])
    directory.mkdir(exist_ok=True)
    for label, class_name in enumerate(catalog.unique_class_names):
        is_in_class = detections.label == label
        rows = zip(detections.image[is_in_class].tolist(), table[is_in_class].tolist(), strict=True)
        lines = (
            '{} {:f} {:f} {:f} {:f} {:f}\n'.format(catalog.image_ids[image_index], *values)
            for image_index, values in rows
        )
        (directory / f'comp4_det_test_{class_name}.txt').write_text(''.join(lines))
    return directory


def _compress_file(path: Path) -> Path:
    """Write a gzip copy of `path`, and return the path of the copy."""
    gzip_path = path.with_name(f'{path.name}.gz')
    with path.open('rb') as source, gzip.open(gzip_path, 'wb', compresslevel=1) as target:
        shutil.copyfileobj(source, target)
    return gzip_path
