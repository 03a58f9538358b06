"""Readers of COCO annotation and result files, and the writer of result files."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..structures.records import Catalog, Detections, GroundTruth, Id, ImageSize
from ..utils.arrays import FloatArray, IndexArray
from ..utils.errors import Finding, InputError, format_values
from ..utils.fileio import read_buffer
from .alignment.class_mapping import ClassColumn, build_detections
from .dataset_layout import SourceFiles
from .fast_parser.float_parser import MIN_FAST_PARSE_BYTES
from .fast_parser.json_scanner import scan_array
from .image_index import (
    CategoricalColumn,
    ImageNameIndex,
    ImageSource,
    argsort_ids,
    find_id_indices,
    normalize_id,
    normalize_image_name,
)
from .text_table import MAX_MAGNITUDE

RawId = int | float | str
ROWS_PER_WRITE = 50_000
_COMMON_KEY_WIDTHS = {'image_id': 1, 'category_id': 1, 'bbox': 4}
_TOP_LEVEL_ARRAY = re.compile(rb'\s*\[')
_ANNOTATIONS_ARRAY = re.compile(rb'"annotations"\s*:\s*\[')


class _Image(msgspec.Struct, gc=False):
    id: RawId
    file_name: str | None = None
    width: Any = None
    height: Any = None


class _Category(msgspec.Struct, gc=False):
    id: RawId
    name: str | int | None = None


class _Record(msgspec.Struct, gc=False):
    image_id: RawId
    category_id: RawId
    bbox: tuple[float, float, float, float]


class _Annotation(_Record, gc=False):
    area: float | None = None
    iscrowd: bool | float | None = None


class _Detection(_Record, gc=False):
    score: float


class _AnnotationFile(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] | None = None


class _ResultFile(msgspec.Struct):
    annotations: list[_Detection]


class RecordTable(NamedTuple):
    """The columns of N annotations or detections."""

    image_ids: CategoricalColumn
    category_ids: CategoricalColumn
    columns: dict[str, FloatArray]  # (N, 4) xywh `bbox`; (N,) `score`, or `area` and `iscrowd`

    def format_record(self, row: int, noun: str) -> str:
        """Identify the record at `row` in a message; `noun` is 'annotation' or 'detection'."""
        ids = f'image_id {self.image_ids[row]!r}, category_id {self.category_ids[row]!r}'
        return f'the {noun} at index {row} ({ids})'


class DecodedFile(NamedTuple):
    document: Any  # its record array may be a placeholder; `table` has the records
    table: RecordTable


def read_ground_truth(source: SourceFiles, images: ImageSource) -> GroundTruth:
    """Read an annotation file. Images are sorted by ID, the order in which pycocotools breaks ties.

    Args:
        source: One JSON file.
        images: The source of image paths and sizes.

    Returns:
        The annotations whose image and category the file lists.
    """
    [path] = source.files
    document, table = decode_annotations(read_buffer(path), path)
    image_ids = _get_unique_ids(document.images, path, 'image')
    class_ids = _get_unique_ids(document.categories, path, 'category')
    order = argsort_ids(image_ids)
    catalog = Catalog(
        image_ids=tuple(image_ids[index] for index in order),
        image_files=tuple(document.images[index].file_name or '' for index in order),
        image_sizes=tuple(_parse_image_size(document.images[index]) for index in order),
        class_ids=tuple(class_ids),
        class_names=tuple(
            str(category.id if category.name is None else category.name)
            for category in document.categories
        ),
    )
    image = find_id_indices(table.image_ids.values, catalog.image_ids)[table.image_ids.codes]
    label = find_id_indices(table.category_ids.values, catalog.class_ids)[table.category_ids.codes]
    _check_value_ranges(table, path, 'annotation')
    is_valid = (image >= 0) & (label >= 0)
    findings = []
    if not is_valid.all():
        message = (
            f'{path}: {np.count_nonzero(~is_valid):,} annotations refer to an image or category '
            'that the file does not list, and are excluded, as in pycocotools. The first is '
            f'{table.format_record(int(is_valid.argmin()), "annotation")}.'
        )
        findings.append(Finding('orphan_annotations', message))
    rows = is_valid if findings else slice(None)
    return GroundTruth(
        catalog=images.add_paths_and_sizes(catalog),
        image=image[rows],
        label=label[rows],
        boxes=table.columns['bbox'][rows],
        area=table.columns['area'][rows],
        # pycocotools overwrites an annotation's `ignore` with its `iscrowd`.
        is_ignored=table.columns['iscrowd'][rows] != 0,
        is_annotated=document.annotations is not None,
        findings=tuple(findings),
    )


def read_detections(source: SourceFiles, ground_truth: GroundTruth, as_written: bool) -> Detections:
    """Read one result file. `registry.read_detections` describes the arguments."""
    [path] = source.files
    table = decode_results(read_buffer(path), path)
    _check_value_ranges(table, path, 'detection')
    image = _find_image_indices(table.image_ids.values, ground_truth.catalog)[table.image_ids.codes]
    if (image < 0).any():
        raise InputError(
            f'{path}: {table.format_record(int((image < 0).argmax()), "detection")} refers to an '
            'image that is not in the ground truth. Check that both files belong to the same split.'
        )
    return build_detections(
        ground_truth,
        ClassColumn('id', table.category_ids),
        path,
        as_written=as_written,
        image=image,
        boxes=table.columns['bbox'],
        score=table.columns['score'],
    )


def encode_detections(detections: Detections) -> Iterator[bytes]:
    """Yield the chunks of a result file in which every number round-trips exactly."""
    image_ids, class_ids = detections.catalog.image_ids, detections.catalog.class_ids
    yield b'['
    for start in range(0, len(detections), ROWS_PER_WRITE):
        rows = slice(start, start + ROWS_PER_WRITE)
        records = map(
            _Detection,
            map(image_ids.__getitem__, detections.image[rows].tolist()),
            map(class_ids.__getitem__, detections.label[rows].tolist()),
            zip(*detections.boxes[rows].T.tolist(), strict=True),
            detections.score[rows].tolist(),
        )
        yield (b',' if start else b'') + msgspec.json.encode(list(records))[1:-1]
    yield b']\n'


def decode_annotations(content: memoryview, source: object) -> DecodedFile:
    """Decode the annotation file `content`, and fill in missing `area` and `iscrowd` values."""
    if scanned := _scan_file(content, _AnnotationFile, 'area', 'iscrowd'):
        area, is_crowd, boxes = (scanned.table.columns[key] for key in ('area', 'iscrowd', 'bbox'))
        np.copyto(area, boxes[:, 2] * boxes[:, 3], where=np.isnan(area))
        is_crowd[:] = np.nan_to_num(is_crowd) != 0
        return scanned
    document = _decode_json(content, _AnnotationFile, source, 'a COCO annotation file')
    rows = document.annotations or []
    areas = [row.bbox[2] * row.bbox[3] if row.area is None else row.area for row in rows]
    table = _build_table(rows, area=areas, iscrowd=[bool(row.iscrowd) for row in rows])
    return DecodedFile(document, table)


def decode_results(content: memoryview, source: object) -> RecordTable:
    """Decode `content` as an array of detections, or as annotations that have scores."""
    scanned = _scan_file(content, _ResultFile, 'score')
    if scanned and not np.isnan(scanned.table.columns['score']).any():
        return scanned.table
    document = _decode_json(content, list[_Detection] | _ResultFile, source, 'a COCO results file')
    rows = document if isinstance(document, list) else document.annotations
    return _build_table(rows, score=[row.score for row in rows])


def _scan_file(content: memoryview, schema: Any, *extra_keys: str) -> DecodedFile | None:
    """Decode `content` with the fast scanner, or return None to fall back to `_decode_json`."""
    if len(content) < MIN_FAST_PARSE_BYTES:
        return None
    top_level_match = _TOP_LEVEL_ARRAY.match(content) if schema is _ResultFile else None
    if not (match := top_level_match or _ANNOTATIONS_ARRAY.search(content)):
        return None
    start = match.end() - 1
    scanned = scan_array(content, start, _COMMON_KEY_WIDTHS | dict.fromkeys(extra_keys, 1))
    if scanned is None:
        return None
    columns = scanned.columns
    id_columns = columns.pop('image_id'), columns.pop('category_id')
    has_exact_ids = all(((np.rint(ids) == ids) & (np.abs(ids) < 2**53)).all() for ids in id_columns)
    if not has_exact_ids or np.isnan(columns['bbox'][:, 0]).any():
        return None
    # The regex may have matched a nested or duplicate key. Decode the rest of the document with a
    # sentinel record instead of the array, and verify that the decoder returns the sentinel.
    sentinel_id = random.SystemRandom().getrandbits(62)
    placeholder = msgspec.json.encode([_Detection(sentinel_id, 0, (0, 0, 0, 0), 0)])
    remainder = memoryview(b''.join([content[:start], placeholder, content[scanned.end :]]))
    try:
        document = _decode_json(remainder, list[_Detection] if top_level_match else schema, '', '')
    except InputError:
        return None
    records = document if top_level_match else document.annotations or ()
    if [record.image_id for record in records] != [sentinel_id]:
        return None
    image_ids, category_ids = map(CategoricalColumn.from_integers, id_columns)
    return DecodedFile(document, RecordTable(image_ids, category_ids, columns))


def _decode_json(content: memoryview, schema: Any, source: object, description: str) -> Any:
    try:
        try:
            return msgspec.json.decode(content, type=schema, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            # `json` accepts the non-standard NaN and Infinity, so that validation can identify the
            # record. It also reports the line number of a syntax error.
            return msgspec.convert(json.loads(str(content, 'utf-8')), type=schema, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(
            f'{source}, line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}'
        ) from None
    except UnicodeDecodeError:
        raise InputError(
            f'{source}: not UTF-8 text. Convert it to UTF-8, or add the suffix .gz if it is '
            'gzip-compressed.'
        ) from None
    except (msgspec.ValidationError, RecursionError, ValueError) as error:
        raise InputError(f'{source}: not {description}: {error}') from None


def _build_table(rows: Sequence[_Record], **extra_columns: Sequence[float]) -> RecordTable:
    coordinates = chain.from_iterable(map(attrgetter('bbox'), rows))
    columns: dict[str, FloatArray] = {
        'bbox': np.fromiter(coordinates, np.float64, 4 * len(rows)).reshape(-1, 4)
    }
    for key, values in extra_columns.items():
        columns[key] = np.fromiter(values, np.float64, len(rows))
    return RecordTable(
        CategoricalColumn.from_values([row.image_id for row in rows]),
        CategoricalColumn.from_values([row.category_id for row in rows]),
        columns,
    )


def _get_unique_ids(entries: Sequence[_Image | _Category], path: Path, noun: str) -> list[Id]:
    ids = [normalize_id(entry.id) for entry in entries]
    if duplicates := [value for value, count in Counter(ids).items() if count > 1]:
        raise InputError(f'{path}: {noun} {format_values(duplicates)} is listed more than once')
    return ids


def _find_image_indices(image_ids: Sequence[object], catalog: Catalog) -> IndexArray:
    """Resolve `image_ids` as IDs, else all as file stems (YOLO), else the unknown ones as names."""
    indices = find_id_indices(image_ids, catalog.image_ids)
    if (indices >= 0).all():
        return indices
    # YOLO tools write the stem 000012 as 12, which may also be the ID of another image.
    stems = [normalize_image_name(name).rpartition('/')[2] for name in catalog.image_files]
    stem_counts = Counter(stems)
    candidates = [index for index, stem in enumerate(stems) if stem_counts[stem] == 1]
    candidate_indices = find_id_indices(image_ids, [stems[index] for index in candidates])
    if (candidate_indices >= 0).all():
        return np.array(candidates, np.int32)[candidate_indices]
    name_index = ImageNameIndex.from_catalog(catalog)
    for index in np.flatnonzero(indices < 0).tolist():
        if isinstance(name := image_ids[index], str):
            indices[index] = name_index.find_index(name)
    return indices


def _parse_image_size(image: _Image) -> ImageSize | None:
    try:
        size = int(image.width), int(image.height)
    except (TypeError, ValueError, OverflowError):
        return None  # the COCO metrics do not depend on image sizes
    return size if 0 < min(size) <= max(size) <= MAX_MAGNITUDE else None


def _check_value_ranges(table: RecordTable, path: Path, noun: str) -> None:
    for key, column in table.columns.items():
        limit = MAX_MAGNITUDE**2 if key == 'area' else MAX_MAGNITUDE
        if len(column) and not -limit <= column.min() <= column.max() <= limit:
            row = int(np.argwhere(~(np.abs(column) <= limit))[0, 0])
            cause = (
                f'Absolute values must be at most {limit:g}'
                if np.isfinite(column[row]).all()
                else 'NaN and infinite values cannot be evaluated'
            )
            raise InputError(
                f'{path}: {table.format_record(row, noun)} has the {key} {column[row].tolist()}. '
                f'{cause}; fix or remove the record.'
            )
