"""Readers and writers of FDDB-style records, which include WIDER FACE results and text labels.

A row is `x y w h score`, or `major minor angle cx cy score` for an ellipse. Further attributes
follow as `key=value` fields, which the official evaluator skips.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from ..structures.geometry import Ellipses, compute_ellipse_boxes
from ..structures.records import WIDER_SUBSETS, Catalog, Detections, GroundTruth, Records
from ..utils.arrays import FloatArray, IndexArray
from ..utils.errors import InputError
from ..utils.fileio import iterate_with_progress
from .alignment.class_mapping import ClassColumn, build_detections
from .alignment.image_selection import find_block_images, get_unique_image_names
from .dataset_layout import SourceFiles, add_benchmark_images, read_run_settings
from .image_index import CategoricalColumn, ImageSource, find_id_indices, get_image_names
from .text_table import (
    SEPARATORS_TO_SPACES,
    BlockTable,
    Rows,
    TextFile,
    check_block_counts,
    encode_rows,
    is_number,
    read_blocks,
    truncate_repr,
)

WIDER_COLUMN_COUNT = 10  # x y w h blur expression illumination invalid occlusion pose
WIDER_INVALID_COLUMN = 7
_FIELD_KEYS = ('class', 'area', 'ignored', 'subsets')
_KEY_CHARACTERS = ascii_lowercase + '_'


class _ParsedFiles(NamedTuple):
    rows: BlockTable
    table: FloatArray  # (N, C) numeric columns
    fields: CategoricalColumn  # the `key=value` fields of each row, as a dict
    boxes: FloatArray  # (N, 4) xywh
    ellipses: Ellipses | None


def read_ground_truth(source: SourceFiles, images: ImageSource) -> GroundTruth:
    """Read labels, with the settings of the test run that wrote them, if any.

    Args:
        source: One file, or one file per fold.
        images: The source of image paths and sizes.

    Returns:
        The ground truth, with images in file order.
    """
    settings = read_run_settings(source.files[0])
    rows, table, fields, boxes, ellipses = _parse_files(source.files)
    image_names = get_unique_image_names(rows.blocks)
    ignore_flags = [values.get('ignored', '0') != '0' for values in fields.values]
    is_ignored = np.array(ignore_flags, np.bool_)[fields.codes]
    if table.shape[1] == WIDER_COLUMN_COUNT:
        is_ignored |= table[:, WIDER_INVALID_COLUMN] == 1
    area = _parse_areas(fields, rows)
    subsets = {}
    if any('subsets' in values for values in fields.values):
        for name in WIDER_SUBSETS:
            subset_flags = [name in values.get('subsets', '') for values in fields.values]
            subsets[name] = np.array(subset_flags)[fields.codes]
    # The official text labels of WIDER FACE lack the subsets that its protocol requires.
    is_wider_text = table.shape[1] >= WIDER_COLUMN_COUNT and '--' in image_names[0]
    default_protocol = 'voc12' if is_wider_text else 'fddb'
    classes = _parse_classes(fields, rows)
    all_names = [*settings.class_names, *(classes.values if classes else ())]
    class_names = tuple(dict.fromkeys(all_names)) or ('face',)
    label = np.zeros(len(table), np.int32)
    if classes:
        label = find_id_indices(classes.values, class_names)[classes.codes]
    folds = tuple(block.file.path.name for block in rows.blocks) if len(source.files) > 1 else ()
    catalog = Catalog(
        image_names, image_names, class_names, class_names, image_attributes={'fold': folds}
    )
    ground_truth = GroundTruth(
        catalog=ImageSource(size_file=settings.size_file).add_paths_and_sizes(catalog),
        image=rows.block_indices,
        label=label,
        boxes=boxes,
        geometry=ellipses,
        area=np.where(np.isnan(area), boxes[:, 2] * boxes[:, 3], area),
        is_ignored=is_ignored,
        attributes=subsets,
        format='fddb',
        protocol=settings.protocol or ('wider' if subsets else default_protocol),
        has_unnamed_class=not classes and len(class_names) == 1,
    )
    return add_benchmark_images(ground_truth, source.root, images)


def read_detections(source: SourceFiles, ground_truth: GroundTruth, as_written: bool) -> Detections:
    """Read one or more result files. `registry.read_detections` describes the arguments."""
    rows, table, fields, boxes, ellipses = _parse_files(source.files)
    images = find_block_images(rows.blocks, ground_truth.catalog)
    classes = _parse_classes(fields, rows)
    return build_detections(
        ground_truth,
        ClassColumn('name', classes) if classes else None,
        source.path,
        listed_images=images,
        as_written=as_written,
        image=np.array(images, np.int32)[rows.block_indices],
        boxes=boxes,
        geometry=ellipses,
        score=_get_scores(table, 4 if ellipses is None else 5, rows),
    )


def encode_detections(
    detections: Detections, image_names: Sequence[str] | None = None
) -> Iterator[bytes]:
    """Encode detections.

    Args:
        detections: The records to encode.
        image_names: One name per image. The default is `get_image_names`.

    Returns:
        One block of lines per image.
    """
    class_fields = _encode_class_fields(detections.catalog)

    def encode_fields(rows: IndexArray) -> list[bytes]:
        return [class_fields[label] for label in detections.label[rows].tolist()]

    if image_names is None:
        image_names = get_image_names(detections.catalog)
    return _encode_blocks(detections, image_names, detections.score, encode_fields)


def encode_ground_truth(ground_truth: GroundTruth) -> Iterator[bytes]:
    """Return one block of lines per image. Every score is 1, as in the official FDDB labels."""
    class_fields = _encode_class_fields(ground_truth.catalog)
    has_custom_area = ground_truth.area != ground_truth.boxes[:, 2] * ground_truth.boxes[:, 3]

    def encode_row_fields(row: int) -> bytes:
        fields = f' area={float(ground_truth.area[row])!r}' if has_custom_area[row] else ''
        if ground_truth.is_ignored[row]:
            fields += ' ignored=1'
        if WIDER_SUBSETS[0] in ground_truth.attributes:
            subsets = [name for name in WIDER_SUBSETS if ground_truth.attributes[name][row]]
            fields += f' subsets={"+".join(subsets) or "none"}'
        return class_fields[ground_truth.label[row]] + fields.encode()

    return _encode_blocks(
        ground_truth,
        get_image_names(ground_truth.catalog),
        np.ones(len(ground_truth)),
        lambda rows: list(map(encode_row_fields, rows.tolist())),
    )


def _parse_files(paths: Sequence[Path]) -> _ParsedFiles:
    rows = read_blocks(map(TextFile, iterate_with_progress(paths)))
    fields = _extract_fields(rows)
    try:
        table = rows.parse_table()
    except InputError:
        check_block_counts(rows.blocks)  # a wrong count is the more specific cause
        raise
    if not len(table):
        return _ParsedFiles(rows, table, fields, np.empty((0, 4)), None)
    if _has_ellipses(table, rows):
        parameters = table[:, :5]
        boxes = compute_ellipse_boxes(parameters)
        return _ParsedFiles(rows, table, fields, boxes, Ellipses(parameters))
    return _ParsedFiles(rows, table, fields, table[:, :4], None)


def _extract_fields(rows: Rows) -> CategoricalColumn:
    """Remove the `key=value` fields from `rows.lines`, and return them as dicts."""
    lines = rows.lines
    suffixes = CategoricalColumn([''] if lines else [], np.zeros(len(lines), np.int32))
    if '=' in ''.join(lines):
        rows.lines = [
            line.partition('=')[0].rstrip(_KEY_CHARACTERS) if '=' in line else line
            for line in lines
        ]
        suffixes = CategoricalColumn.from_values(list(map(str.removeprefix, lines, rows.lines)))
    fields = [
        dict(token.partition('=')[::2] for token in suffix.translate(SEPARATORS_TO_SPACES).split())
        for suffix in suffixes.values
    ]
    for code, values in enumerate(fields):
        if unknown_keys := values.keys() - _FIELD_KEYS:
            rows.raise_error(
                suffixes.find_first_row(code),
                f'unknown key {truncate_repr(unknown_keys.pop())}; expected one of {_FIELD_KEYS}',
            )
    return CategoricalColumn(fields, suffixes.codes)


def _has_ellipses(table: FloatArray, rows: Rows) -> bool:
    """Infer the geometry from the values, because extra columns make the column count ambiguous."""
    column_count = table.shape[1]
    if column_count <= 4:
        return False
    angles, fifth_column = np.abs(table[:, 2]), table[:, 4]
    if column_count != 6:
        max_angle = 2 * math.pi if column_count > 6 else math.pi
        return bool(angles.max() <= max_angle + 0.01 and fifth_column.max() > 2)
    is_score_range = ((fifth_column >= 0) & (fifth_column <= 1)).all()
    has_ellipses = angles.max() <= (math.pi if is_score_range else 4 * math.pi) + 0.01
    if not has_ellipses and not is_score_range:
        rows.raise_error(
            int(angles.argmax()),
            'six columns denote an ellipse (major minor angle cx cy score), but the third is not '
            'an angle in radians. Convert degrees to radians, or write boxes with five columns.',
        )
    return bool(has_ellipses)


def _get_scores(table: FloatArray, column: int, rows: Rows) -> FloatArray:
    if not len(table):
        return np.empty(0)
    if table.shape[1] <= column:
        rows.raise_error(0, f'the detections have no scores: the rows have only {column} columns')
    if table.shape[1] >= WIDER_COLUMN_COUNT and np.isin(table[:, column:], (-1, 0, 1, 2)).all():
        rows.raise_error(
            0,
            f'the detections have no scores: the {table.shape[1]} columns are a box and '
            'attribute flags, as in a label file',
        )
    return table[:, column]


def _parse_classes(fields: CategoricalColumn, rows: Rows) -> CategoricalColumn | None:
    """Return the class name of each row, or None if no row has a `class` field."""
    names = [unquote(values.get('class', '')) for values in fields.values]
    if not any(names):
        return None
    if '' in names:
        row = fields.find_first_row(names.index(''))
        rows.raise_error(row, 'this row has no class= field, but other rows have one')
    classes = CategoricalColumn.from_values(names)
    return CategoricalColumn(classes.values, classes.codes[fields.codes])


def _parse_areas(fields: CategoricalColumn, rows: Rows) -> FloatArray:
    """Return the (N,) `area` fields, with NaN for rows that have none."""
    areas = np.full(len(fields.values), np.nan)
    for code, values in enumerate(fields.values):
        if (text := values.get('area')) is not None:
            if not (is_number(text) and math.isfinite(float(text))):
                cause = f'area must be a finite number, got {truncate_repr(text)}'
                rows.raise_error(fields.find_first_row(code), cause)
            areas[code] = float(text)
    return areas[fields.codes]


def _encode_class_fields(catalog: Catalog) -> list[bytes]:
    if catalog.class_count == 1:
        return [b'']
    return [f' class={quote(name)}'.encode() for name in catalog.unique_class_names]


def _encode_blocks(
    records: Records,
    image_names: Sequence[str],
    scores: FloatArray,
    encode_fields: Callable[[IndexArray], list[bytes]],
) -> Iterator[bytes]:
    order, offsets = records.group_by_image()
    coordinates = records.boxes if records.ellipses is None else records.ellipses
    for name, (start, stop) in zip(image_names, pairwise(offsets), strict=True):
        rows = order[start:stop]
        table = np.hstack([coordinates[rows], scores[rows][:, None]])
        lines = map(bytes.__add__, encode_rows(table), encode_fields(rows))
        yield b'\n'.join([name.encode(), b'%d' % len(rows), *lines, b''])
