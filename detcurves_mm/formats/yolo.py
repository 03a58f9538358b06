"""Readers and the writer of YOLO text: one file per image, with rows `class cx cy w h [score]`.

Coordinates are normalized by the image size.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..structures.records import Catalog, Detections, GroundTruth
from ..utils.arrays import FloatArray, IndexArray
from ..utils.errors import InputError
from ..utils.fileio import FileContents, get_relative_stem, iterate_with_progress
from .alignment.class_mapping import ClassColumn, build_detections
from .alignment.image_selection import find_block_images, get_unique_image_names
from .dataset_layout import SourceFiles, find_yolo_image_directory, read_class_list
from .image_index import CategoricalColumn, ImageSource, argsort_ids, get_file_stems
from .text_table import BlockTable, Rows, TextFile, encode_rows, is_row

MAX_CLASSES = 100_000
_MIN_FILES_FOR_DUPLICATE_CHECK = 10


def read_ground_truth(source: SourceFiles, images: ImageSource) -> GroundTruth:
    """Read label files.

    Args:
        source: The label files. A class list provides the class names.
        images: The source of image paths and sizes. The default is YOLO's directory layout.

    Returns:
        The ground truth, sorted by image name. An image without a label file has no objects.
    """
    if images == ImageSource():
        images = ImageSource(find_yolo_image_directory(source.root))
    listed_names = read_class_list(source.root)
    rows = _read_rows(source)
    table = _parse_rows(rows, has_scores=False)
    label = table[:, 0].astype(np.int32)
    if listed_names and len(label) and label.max() >= len(listed_names):
        cause = f'class {label.max()} is out of range for a list of {len(listed_names)} classes'
        rows.raise_error(int(label.argmax()), cause)
    class_names = tuple(listed_names) or tuple(map(str, range(label.max(initial=-1) + 1)))
    image_ids = get_unique_image_names(rows.blocks)
    image_ids += images.find_unlisted_images(image_ids)
    catalog = Catalog(image_ids, image_ids, tuple(range(len(class_names))), class_names)
    catalog, image = images.add_paths_and_sizes(catalog), rows.block_indices
    boxes = _denormalize_boxes(table[:, 1:5], _get_image_sizes(image, catalog, source.root))
    ground_truth = GroundTruth(
        catalog=catalog,
        image=image,
        label=label,
        boxes=boxes,
        area=boxes[:, 2] * boxes[:, 3],
        is_ignored=np.zeros(len(boxes), np.bool_),
        format='yolo',
    )
    return ground_truth.select_images(argsort_ids(image_ids))


def read_detections(source: SourceFiles, ground_truth: GroundTruth, as_written: bool) -> Detections:
    """Read one result file per image. `registry.read_detections` describes the arguments."""
    rows = _read_rows(source)
    table = _parse_rows(rows, has_scores=True)
    file_lines = [block.file.lines for block in rows.blocks if block.file.lines]
    if len(file_lines) >= _MIN_FILES_FOR_DUPLICATE_CHECK and all(
        lines[0] in lines[1:] for lines in file_lines
    ):
        raise InputError(
            f'{source.root}: every file contains duplicate rows. YOLOv5 appends to existing files; '
            'clear the directory and run it again.'
        )
    catalog = ground_truth.catalog
    image = np.array(find_block_images(rows.blocks, catalog), np.int32)[rows.block_indices]
    return build_detections(
        ground_truth,
        ClassColumn('index', CategoricalColumn.from_integers(table[:, 0])),
        source.root,
        as_written=as_written,
        image=image,
        boxes=_denormalize_boxes(table[:, 1:5], _get_image_sizes(image, catalog, source.root)),
        score=table[:, 5],
    )


def encode_files(records: GroundTruth | Detections) -> FileContents:
    """Yield one file per image, and classes.txt. The format cannot represent ignored objects."""
    catalog = records.catalog
    if isinstance(records, GroundTruth):
        records = records.select_rows(np.flatnonzero(~records.is_ignored))
    class_order = list(range(catalog.class_count))
    if int in map(type, catalog.class_ids):
        class_order = argsort_ids(catalog.class_ids)
    boxes, sizes = records.boxes, _get_image_sizes(records.image, catalog, "format 'yolo'")
    columns = [(boxes[:, :2] + boxes[:, 2:] / 2) / sizes, boxes[:, 2:] / sizes]
    if isinstance(records, Detections):
        columns.append(records.score[:, None])
    table, class_indices = np.hstack(columns), np.argsort(class_order)[records.label]
    order, offsets = records.group_by_image()
    for stem, (start, stop) in zip(get_file_stems(catalog), pairwise(offsets), strict=True):
        rows = order[start:stop]
        lines = zip(class_indices[rows].tolist(), encode_rows(table[rows]), strict=True)
        yield f'{stem}.txt', b''.join(b'%d %s\n' % line for line in lines)
    class_names = catalog.unique_class_names
    yield 'classes.txt', ''.join(f'{class_names[label]}\n' for label in class_order).encode()


def is_yolo_format(lines: Sequence[str]) -> bool:
    """Return whether `lines` start with a numeric row, optionally after a header line."""
    has_header = len(re.split(r'[ \t,;]+', lines[0].lstrip('# '))) > 2
    return any(map(is_row, lines[: 2 if has_header else 1]))


def _read_rows(source: SourceFiles) -> BlockTable:
    rows = BlockTable()
    for file in map(TextFile, iterate_with_progress(source.files)):
        start = 1 if file.lines and _is_header(file.lines[0]) else 0
        image_name = get_relative_stem(source.root, file.path)
        rows.add_block(image_name, file, 0, range(start, len(file.lines)))
    return rows


def _is_header(line: str) -> bool:
    """Return whether `line` is a header, as opposed to a row with a valid or invalid class."""
    after_class = re.split(r'[ \t,;"]+', line, maxsplit=1)[-1]
    return not (line[0].isdigit() or is_row(line) or is_row(after_class))


def _parse_rows(rows: Rows, has_scores: bool) -> FloatArray:
    """Return the validated (N, 5) labels, or (N, 6) detections if `has_scores` is true."""
    column_count = 6 if has_scores else 5
    table = rows.parse_table()
    if not len(table):
        return np.empty((0, column_count))
    if table.shape[1] != column_count:
        expected = 'labels have 5: class cx cy w h'
        if has_scores:
            expected = 'detections have 6: class cx cy w h score. Curves require scores.'
        rows.raise_error(0, f'this row has {table.shape[1]} columns, but YOLO {expected}')
    classes = table[:, 0]
    is_invalid = (classes != np.rint(classes)) | (classes < 0) | (classes >= MAX_CLASSES)
    if is_invalid.any():
        row = int(is_invalid.argmax())
        rows.raise_error(
            row, f'the class must be an integer in [0, {MAX_CLASSES:,}), got {classes[row]:g}'
        )
    # A label's center is near its image, but a minority of detections may be far outside it.
    is_in_pixels = (np.abs(table[:, 1:3]) > 2).any(axis=1)
    if has_scores and is_in_pixels.mean() <= 0.5:
        is_in_pixels = (table[:, 1:5] > 2).all(axis=1)
    if is_in_pixels.any():
        cause = 'the coordinates appear to be in pixels, but must be normalized by the image size'
        rows.raise_error(int(is_in_pixels.argmax()), cause)
    return table


def _denormalize_boxes(boxes: FloatArray, sizes: FloatArray) -> FloatArray:
    """Convert (N, 4) normalized cxcywh `boxes` to xywh pixels, given (N, 2) image `sizes`."""
    return np.hstack([(boxes[:, :2] - boxes[:, 2:] / 2) * sizes, boxes[:, 2:] * sizes])


def _get_image_sizes(image: IndexArray, catalog: Catalog, source: object) -> FloatArray:
    """Return the (N, 2) width and height for the (N,) indices `image`."""
    catalog_sizes = [size or (0, 0) for size in catalog.optional_image_sizes]
    sizes = np.array(catalog_sizes, np.float64).reshape(-1, 2)[image]
    if not sizes.all():
        raise InputError(
            f'{source}: YOLO coordinates are normalized, but the size of image '
            f'{catalog.image_ids[image[sizes[:, 0].argmin()]]!r} is unknown. Set `images` or '
            '`image_sizes`.'
        )
    return sizes
