"""The reader of WIDER FACE's .mat ground truth, and the writers of its results and text labels."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ..structures.records import WIDER_SUBSETS, Catalog, Detections, GroundTruth
from ..utils.arrays import Array, BoolArray, expand_group_indices
from ..utils.errors import InputError
from ..utils.fileio import FileContents
from . import fddb, matlab
from .dataset_layout import SourceFiles
from .image_index import ImageSource, get_file_stems
from .text_table import MAX_MAGNITUDE, encode_rows


def read_ground_truth(source: SourceFiles, images: ImageSource) -> GroundTruth:
    """Read the official validation ground truth.

    Args:
        source: Its root contains wider_face_val.mat and the easy, medium and hard files.
        images: The source of image paths and sizes.

    Returns:
        The faces, with one boolean attribute per subset.
    """
    try:
        faces = _load_variables(source.root, 'face', 'event_list', 'file_list', 'face_bbx_list')
        events = zip(faces['event_list'][:, 0], faces['file_list'][:, 0], strict=True)
        files = tuple(f'{event[0]}/{name[0]}' for event, names in events for name in names[:, 0])
        image_boxes = [
            cell if cell.size else np.empty((0, 4))
            for cell in _flatten_events(faces['face_bbx_list'])
        ]
        if any(cell.shape[1:] != (4,) for cell in image_boxes):
            raise ValueError('each box must be a row of x y w h')
        box_counts = np.array([len(cell) for cell in image_boxes])
        subsets = {name: _read_subset_mask(source.root, name, box_counts) for name in WIDER_SUBSETS}
        boxes = np.concatenate(image_boxes).astype(np.float64)
        if len(files) != len(image_boxes) or len(set(files)) < len(files):
            raise ValueError('each image must have a unique name and a list of boxes')
        if not (np.abs(boxes) <= MAX_MAGNITUDE).all():
            raise ValueError(f'coordinates must be finite and at most {MAX_MAGNITUDE:g}')
    except InputError:
        raise
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise InputError(f'{source.root}: invalid WIDER FACE .mat files: {error}') from None
    image_ids = tuple(file.rpartition('/')[2] for file in files)
    return GroundTruth(
        catalog=images.add_paths_and_sizes(Catalog(image_ids, files, ('face',), ('face',))),
        image=expand_group_indices(box_counts),
        label=np.zeros(len(boxes), np.int32),
        boxes=boxes,
        area=boxes[:, 2] * boxes[:, 3],
        is_ignored=np.zeros(len(boxes), np.bool_),
        attributes=subsets,
        format='wider',
        protocol='wider',
        has_unnamed_class=True,
    )


def encode_detection_files(detections: Detections) -> FileContents:
    """Return one `event/image.txt` per image, by descending score as the official tools require."""
    stems = get_file_stems(detections.catalog)
    order = np.argsort(-detections.score, kind='stable')
    detections = replace(detections, geometry=None).select_rows(order)
    blocks = fddb.encode_detections(detections, [stem.rpartition('/')[2] for stem in stems])
    return ((f'{stem}.txt', block) for stem, block in zip(stems, blocks, strict=True))


def encode_ground_truth(ground_truth: GroundTruth) -> Iterator[bytes]:
    """Yield ten-column text labels, one block per image. All flags except `invalid` are 0."""
    catalog = ground_truth.catalog
    if catalog.class_count > 1:
        raise InputError(
            f"format 'wider' supports one class, got {catalog.class_count}; use format 'fddb'"
        )
    table = np.zeros((len(ground_truth), fddb.WIDER_COLUMN_COUNT))
    table[:, :4] = ground_truth.boxes
    table[:, fddb.WIDER_INVALID_COLUMN] = ground_truth.is_ignored
    order, offsets = ground_truth.group_by_image()
    for stem, (start, stop) in zip(get_file_stems(catalog), pairwise(offsets), strict=True):
        rows = table[order[start:stop]] if stop > start else np.zeros((1, fddb.WIDER_COLUMN_COUNT))
        lines = [f'{stem}.jpg'.encode(), b'%d' % (stop - start)]
        lines += [(line + b' ').replace(b'.0 ', b' ') for line in encode_rows(rows)]
        yield b'\n'.join([*lines, b''])


def _read_subset_mask(directory: Path, subset: str, box_counts: Array) -> BoolArray:
    """Return the (sum(box_counts),) mask of the faces in `subset`."""
    cells = _flatten_events(_load_variables(directory, subset, 'gt_list')['gt_list'])
    image = expand_group_indices([cell.size for cell in cells])
    indices = np.concatenate([cell.ravel() for cell in cells]).astype(np.float64) - 1  # 1-based
    if len(cells) != len(box_counts) or not ((indices >= 0) & (indices < box_counts[image])).all():
        raise ValueError(f'the {subset} list does not match the images and boxes')
    offsets = np.cumsum(box_counts) - box_counts
    mask = np.zeros(box_counts.sum(), np.bool_)
    mask[offsets[image] + indices.astype(np.int64)] = True
    return mask


def _load_variables(directory: Path, kind: str, *names: str) -> dict[str, Any]:
    file_name = f'wider_{kind}_val.mat'
    for path in directory.iterdir():
        if path.name.lower() == file_name:
            return matlab.load_variables(path, names)
    raise InputError(f'{directory}: {file_name} is missing; all four .mat files are required')


def _flatten_events(cells: Any) -> list[Any]:
    """Flatten a cell array of events, each a cell array of images, to one entry per image."""
    return [cell for event in cells[:, 0] for cell in event[:, 0]]
