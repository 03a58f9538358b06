"""The reader and writer of VOC XML annotations, and the reader of per-class VOC result files.

VOC files have 1-based xyxy coordinates. Records are 0-based, like mmdet's predictions.
"""

import re
from collections.abc import Sequence
from functools import partial
from html import escape
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from ..structures.geometry import xywh_to_xyxy, xyxy_to_xywh
from ..structures.records import Catalog, Detections, GroundTruth, Id, ImageSize
from ..utils.arrays import expand_group_indices
from ..utils.errors import InputError, format_values
from ..utils.fileio import FileContents, get_relative_stem, iterate_with_progress, read_bytes
from .alignment.class_mapping import ClassColumn, build_detections, find_labels
from .alignment.image_selection import find_image
from .dataset_layout import SourceFiles, add_benchmark_images, read_class_list
from .image_index import (
    CategoricalColumn,
    ImageNameIndex,
    ImageSource,
    find_id_indices,
    fold_name,
    get_file_stems,
)
from .text_table import MAX_MAGNITUDE, Rows, TextFile, is_number, truncate_repr

VOC_CLASSES = (
    *('aeroplane', 'bicycle', 'bird', 'boat', 'bottle', 'bus', 'car', 'cat', 'chair', 'cow'),
    *('diningtable', 'dog', 'horse', 'motorbike', 'person', 'pottedplant', 'sheep', 'sofa'),
    *('train', 'tvmonitor'),
)
_XYXY_TAGS = ('xmin', 'ymin', 'xmax', 'ymax')
_SIZE_TEMPLATE = '  <size>\n    <width>%d</width>\n    <height>%d</height>\n  </size>\n'
_OBJECT_TEMPLATE = (
    '  <object>\n    <name>%s</name>\n    <difficult>%d</difficult>\n    <bndbox>\n'
    + ''.join(f'      <{tag}>%d</{tag}>\n' for tag in _XYXY_TAGS)
    + '    </bndbox>\n  </object>\n'
)
_RESULT_FILE_NAME = re.compile(r'comp\d_(?:.*_)?det_[a-z]+_(.+)\.txt(?:\.gz)?', re.IGNORECASE)


class _Object(NamedTuple):
    class_name: str
    xyxy: list[float]
    is_difficult: bool


class _Annotation(NamedTuple):
    objects: list[_Object]
    image_size: ImageSize | None
    dataset_name: str | None


def read_ground_truth(source: SourceFiles, images: ImageSource) -> GroundTruth:
    """Read XML annotations.

    Args:
        source: One file per image, named after the image. A class list sets the class order.
        images: The source of image paths and sizes.

    Returns:
        The ground truth, in which difficult objects are ignored.
    """
    listed_names: Sequence[str] = read_class_list(source.root)
    annotations = list(map(_read_annotation, iterate_with_progress(source.files)))
    objects = [instance for annotation in annotations for instance in annotation.objects]
    object_names = [instance.class_name for instance in objects]
    used_names = tuple(sorted(set(object_names)))
    if not listed_names and used_names == VOC_CLASSES:
        listed_names = VOC_CLASSES
    class_names = tuple(dict.fromkeys([*listed_names, *used_names]))
    class_ids: Sequence[Id] = range(len(class_names)) if listed_names else class_names
    image_ids = tuple(get_relative_stem(source.root, path) for path in source.files)
    sizes = tuple(annotation.image_size for annotation in annotations)
    boxes = xyxy_to_xywh(np.array([instance.xyxy for instance in objects]) - 1)
    is_voc2007 = 'VOC2007' in (annotations[0].dataset_name, *source.root.resolve().parts)
    ground_truth = GroundTruth(
        catalog=Catalog(image_ids, image_ids, tuple(class_ids), class_names, image_sizes=sizes),
        image=expand_group_indices([len(annotation.objects) for annotation in annotations]),
        label=find_id_indices(object_names, class_names),
        boxes=boxes,
        area=boxes[:, 2] * boxes[:, 3],
        is_ignored=np.array([instance.is_difficult for instance in objects], np.bool_),
        format='voc',
        protocol='voc07' if is_voc2007 else 'voc12',
    )
    return add_benchmark_images(ground_truth, source.root, images)


def read_detections(source: SourceFiles, ground_truth: GroundTruth, as_written: bool) -> Detections:
    """Read one result file per class. `as_written` has no effect, because classes are names."""
    class_names = _resolve_file_classes(source, ground_truth)
    rows, row_counts = Rows(), []
    for file in map(TextFile, iterate_with_progress(source.files)):
        rows.add_lines(file, 0, len(file.lines))
        row_counts.append(len(file.lines))
    image_names = []
    for row, line in enumerate(rows.lines):
        if len(tokens := line.rsplit(None, 5)) < 6:
            cause = f'expected `image score xmin ymin xmax ymax`, got {truncate_repr(line)}'
            rows.raise_error(row, cause)
        image_names.append(tokens[0])
        rows.lines[row] = line[len(tokens[0]) :].lstrip()
    table = rows.parse_table() if image_names else np.empty((0, 5))
    if table.shape[1] != 5:
        rows.raise_error(0, f'expected 5 numbers after the image name, got {table.shape[1]}')
    name_index = ImageNameIndex.from_catalog(ground_truth.catalog)
    codes = CategoricalColumn.from_values(image_names).codes
    images = [
        find_image(name_index, image_names[row], partial(rows.raise_error, row))
        for row in np.unique(codes, return_index=True)[1].tolist()
    ]
    return build_detections(
        ground_truth,
        ClassColumn('name', CategoricalColumn(class_names, expand_group_indices(row_counts))),
        source.path,
        image=np.array(images, np.int32)[codes],
        boxes=xyxy_to_xywh(table[:, 1:] - 1),
        score=table[:, 0],
    )


def encode_annotation_files(ground_truth: GroundTruth) -> FileContents:
    """Yield one XML file per image, with coordinates rounded to integers."""
    catalog = ground_truth.catalog
    order, offsets = ground_truth.group_by_image()
    columns = (
        ground_truth.label,
        ground_truth.is_ignored,
        np.rint(xywh_to_xyxy(ground_truth.boxes) + 1),
    )
    class_names = [escape(name, quote=False) for name in catalog.unique_class_names]
    images = get_file_stems(catalog), catalog.image_files, catalog.optional_image_sizes
    for stem, file_name, size, (start, stop) in zip(*images, pairwise(offsets), strict=True):
        objects = zip(*(column[order[start:stop]].tolist() for column in columns), strict=True)
        parts = [
            f'<annotation>\n  <filename>{escape(file_name or stem, quote=False)}</filename>\n',
            _SIZE_TEMPLATE % size if size else '',
            *(
                _OBJECT_TEMPLATE % (class_names[label], is_difficult, *xyxy)
                for label, is_difficult, xyxy in objects
            ),
            '</annotation>\n',
        ]
        yield f'{stem}.xml', ''.join(parts).encode()


def is_result_format(paths: Sequence[Path], first_line: str) -> bool:
    """Return whether `paths` are VOC result files.

    darknet's -out option changes the standard file names, so a `first_line` that ends with a score
    and a 1-based xyxy box also identifies the format.
    """
    if any(_RESULT_FILE_NAME.fullmatch(path.name) for path in paths):
        return True
    tokens = first_line.rsplit(None, 5)[1:]
    if len(tokens) < 5 or not all(map(is_number, tokens)):
        return False
    score, left, top, right, bottom = map(float, tokens)
    return 0 <= score <= 1 and min(left, top) >= 1 and max(right, bottom) > 2


def _read_annotation(path: Path) -> _Annotation:
    content = read_bytes(path).lstrip()
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f'{path}: not valid XML: {error}') from None
    for element in root.iter():
        element.tag = element.tag.rpartition('}')[2].lower()  # removes the namespace
    if root.tag != 'annotation':
        raise InputError(f'{path}: not a VOC annotation: the root element is <{root.tag}>')
    objects = [
        _parse_object(element, f'{path}, object {number}')
        for number, element in enumerate(root.findall('object'), 1)
    ]
    return _Annotation(objects, _parse_image_size(root), root.findtext('folder'))


def _parse_object(element: ElementTree.Element, location: str) -> _Object:
    class_name = ' '.join(element.findtext('name', '').split())
    if not class_name:
        raise InputError(f'{location}: has no <name>')
    xyxy, box = [], element.find('bndbox')
    for tag in _XYXY_TAGS:
        text = None if box is None else box.findtext(tag)
        try:
            xyxy.append(float(int(float(text or ''))))  # mmdet truncates to an integer
        except (ValueError, OverflowError):
            raise InputError(
                f'{location}: <{tag}> must be a finite number, got {text and truncate_repr(text)}'
            ) from None
        if abs(xyxy[-1]) > MAX_MAGNITUDE:
            raise InputError(
                f'{location}: the absolute value of <{tag}> must be at most {MAX_MAGNITUDE:g}, '
                f'got {truncate_repr(str(text))}'
            )
    difficult = element.findtext('difficult', '').strip().lower()
    if difficult not in ('', '0', '1', '0.0', '1.0', 'false', 'true', 'unspecified'):
        raise InputError(f'{location}: <difficult> must be 0 or 1, got {truncate_repr(difficult)}')
    return _Object(class_name, xyxy, difficult in ('1', '1.0', 'true'))


def _parse_image_size(root: ElementTree.Element) -> ImageSize | None:
    width, height = (
        re.fullmatch(r'0*([1-9]\d{0,8})(?:\.0*)?', root.findtext(f'size/{tag}', '').strip())
        for tag in ('width', 'height')
    )
    return (int(width[1]), int(height[1])) if width and height else None


def _resolve_file_classes(source: SourceFiles, ground_truth: GroundTruth) -> list[str]:
    """Return each file's class name, and require one file, possibly empty, per annotated class."""
    gt_names = ground_truth.catalog.unique_class_names
    names = _parse_class_names(source.files, gt_names)
    first_paths: dict[str, Path] = {}
    for path, name in zip(source.files, names, strict=True):
        if first_paths.setdefault(name, path) != path:
            raise InputError(f'{path}: duplicates the class {name!r} of {first_paths[name]}')
    labels = find_labels(ground_truth, 'name', names, source.path)
    if missing_names := [gt_names[label] for label in np.setdiff1d(ground_truth.label, labels)]:
        remedy = 'Pass the directory that contains all result files.'
        if unknown_names := [name for name, label in zip(names, labels, strict=True) if label < 0]:
            remedy = (
                f'Rename the files for {format_values(unknown_names, 10)}, which the ground truth '
                'lacks, or rename the ground-truth classes.'
            )
        raise InputError(
            f'{source.path}: there is no file for the classes {format_values(missing_names, 10)}. '
            f'{remedy}'
        )
    return names


def _parse_class_names(paths: Sequence[Path], gt_names: Sequence[str]) -> list[str]:
    """Remove VOC's prefix from the stems, or else the common prefix that yields most `gt_names`."""
    matches = [_RESULT_FILE_NAME.fullmatch(path.name) for path in paths]
    if any(matches):
        if None in matches:
            raise InputError(
                f'{paths[matches.index(None)]}: is not named comp4_det_test_CLASS.txt like the '
                'other files'
            )
        return [match[1] for match in matches if match]
    stems, known_names = [path.stem for path in paths], set(map(fold_name, gt_names))
    prefixes = takewhile(
        lambda prefix: all(stem.startswith(prefix) for stem in stems),
        (stems[0][:length] for length in range(len(stems[0]))),
    )
    candidates = ([stem.removeprefix(prefix) for stem in stems] for prefix in prefixes)
    return max(candidates, key=lambda names: len(known_names.intersection(map(fold_name, names))))
