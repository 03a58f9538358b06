"""Mapping of the class IDs, indices and names of a file or model to ground-truth classes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ...structures.records import Catalog, Detections, GroundTruth
from ...utils.arrays import Array, BoolArray, FloatArray, IndexArray
from ...utils.errors import Finding, InputError, format_values
from ...utils.sorting import group_by
from ..image_index import CategoricalColumn, argsort_ids, find_id_indices, fold_name

ClassKey = Literal['id', 'index', 'name']  # COCO category ID, YOLO class index, or class name
COCO_IDS = [i for i in range(1, 91) if i not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
MAX_SAMPLED_OBJECTS = 2000
_MIN_VOTES = 3


class ClassColumn(NamedTuple):
    """The class of each detection, as its file specifies it."""

    key: ClassKey
    column: CategoricalColumn


class ModelClasses(NamedTuple):
    names: tuple[str, ...]  # in the order of the model's outputs
    renamed: list[tuple[str, str]]  # (model name, annotation name) for classes mapped by index


class _Numbering(NamedTuple):
    description: str
    label_mapping: IndexArray


class _MatchedPairs(NamedTuple):
    gt_labels: IndexArray
    detection_rows: IndexArray


def build_detections(
    ground_truth: GroundTruth,
    classes: ClassColumn | None,
    source: object,
    listed_images: list[int] | None = None,
    as_written: bool = False,
    **columns: Any,
) -> Detections:
    """Build detections whose labels refer to the classes of `ground_truth`.

    Args:
        ground_truth: Defines the images and classes.
        classes: The classes of the N rows, or None if the file specifies none.
        source: The input, for messages.
        listed_images: The indices of the images in the file, if it lists empty images too.
        as_written: If True, never infer another class numbering from the boxes.
        **columns: (N,) `image`, (N, 4) xywh `boxes`, (N,) `score`, and optionally `geometry`.

    Returns:
        The detections. Rows of unknown classes are dropped if `ground_truth` is a COCO file.
        Otherwise, unknown names and indices are appended to the catalog's classes.
    """
    catalog, findings = ground_truth.catalog, []
    row_count = len(columns['score'])
    label = np.zeros(row_count, np.int32)
    if classes is None and row_count and catalog.class_count != 1:
        raise InputError(
            f'{source}: the rows specify no class, but the ground truth has {catalog.class_count} '
            'classes. Append class=NAME to each row.'
        )
    if classes is not None and row_count:
        key, column = classes
        mapping = find_labels(ground_truth, key, column.values, source)
        # The IDs of a COCO file are never reinterpreted, so that the metrics equal pycocotools'.
        is_uncertain = mapping.min() < 0 if key == 'name' else ground_truth.format != 'coco'
        if is_uncertain and not as_written:
            if key == 'name':
                _check_class_synonyms(ground_truth, column, mapping, columns, source)
            elif key == 'id' and (
                numbering := _infer_numbering(ground_truth, column, mapping, columns)
            ):
                mapping = numbering.label_mapping
                message = (
                    f'{source}: the classes were read as {numbering.description}, because that '
                    'numbering agrees with the ground-truth boxes.'
                )
                findings.append(Finding('class_numbering', message))
        label = mapping[column.codes]
        if (label < 0).any():
            unknown_codes = np.flatnonzero(mapping < 0)
            unknown_classes = [column.values[code] for code in unknown_codes.tolist()]
            message = (
                f'{source}: {np.count_nonzero(label < 0):,} detections have a class that the '
                f'ground truth lacks ({format_values(unknown_classes)})'
            )
            if ground_truth.format == 'coco':
                is_known = label >= 0
                label = label[is_known]
                for name, values in columns.items():
                    columns[name] = None if values is None else values[is_known]
                message += (
                    ', and are excluded, as in pycocotools. If the file has class indices instead '
                    'of category IDs, all metrics are wrong.'
                )
            elif key == 'id':
                raise InputError(f'{message}. Its classes are {format_values(catalog.class_ids)}.')
            else:  # the other formats omit classes that have no objects
                mapping[unknown_codes] = catalog.class_count + np.arange(len(unknown_codes))
                label = mapping[column.codes]
                catalog = replace(
                    catalog,
                    class_ids=(*catalog.class_ids, *unknown_classes),
                    class_names=(*catalog.class_names, *map(str, unknown_classes)),
                )
                message += ', and count as false positives.'
            findings.append(Finding('unknown_classes', message))
    if listed_images is not None:
        columns['listed_image_ids'] = frozenset(catalog.image_ids[i] for i in listed_images)
    return Detections(catalog=catalog, label=label, findings=tuple(findings), **columns)


def find_labels(
    ground_truth: GroundTruth, key: ClassKey, values: Sequence[Any], source: object
) -> IndexArray:
    """Map the classes of a detection file to ground-truth labels.

    Args:
        ground_truth: Defines the classes.
        key: The meaning of `values`.
        values: The K distinct classes in the file.
        source: The input, for messages.

    Returns:
        (K,) labels; -1 for an unknown class.
    """
    catalog = ground_truth.catalog
    has_only_names = ground_truth.format != 'coco' and str in map(type, catalog.class_ids)
    if ground_truth.has_unnamed_class:
        if len(values) > 1:
            raise InputError(
                f'{source}: has several classes ({format_values(values)}), but the ground truth '
                'has one. Keep only the detections of that class.'
            )
        return np.zeros(1, np.int32)
    if key == 'name' or (has_only_names and all(isinstance(value, str) for value in values)):
        names = catalog.unique_class_names
        exact_labels = find_id_indices(values, names)
        folded_labels = find_id_indices(list(map(fold_name, values)), list(map(fold_name, names)))
        return np.where(exact_labels < 0, folded_labels, exact_labels)
    if has_only_names:
        if catalog.class_count > 1 or len(values) > 1:
            raise InputError(
                f'{source}: the classes are numbers, but the ground-truth classes are names '
                f'({format_values(catalog.class_names)}). Add a classes.txt with the names in '
                'order to the ground-truth directory.'
            )
        return np.zeros(1, np.int32)
    if key == 'index':
        return _map_indices_to_labels(values, catalog)
    has_coco_ids = set(values) <= set(COCO_IDS) and max(values) >= len(COCO_IDS)
    if ground_truth.format == 'yolo' and catalog.class_count == len(COCO_IDS) and has_coco_ids:
        return find_id_indices(values, COCO_IDS)
    return find_id_indices(values, catalog.class_ids)


def resolve_model_classes(
    names: Sequence[str], class_count: int, ground_truth: GroundTruth, source: object
) -> ModelClasses:
    """Name a model's classes as the annotations do.

    As in darknet and YOLOv5, class k has the k-th smallest category ID. If `names` imply another
    order, they take precedence.

    Args:
        names: The model's class names, or () if it has none.
        class_count: The number of classes that the model predicts.
        ground_truth: The annotations.
        source: The annotation path, for messages.

    Returns:
        The `class_count` names, and the model's names that they replace.
    """
    catalog = ground_truth.catalog
    gt_names = tuple(catalog.class_names[label] for label in argsort_ids(catalog.class_ids))
    if _has_numeric_names(ground_truth) and len(gt_names) <= class_count:
        # The highest class indices may not occur in the labels.
        return ModelClasses(tuple(names) or tuple(map(str, range(class_count))), [])
    has_string_ids = str in map(type, catalog.class_ids) and not ground_truth.has_unnamed_class
    if has_string_ids and (names or class_count > 1):
        if not names:
            raise InputError(f'{source} has class names but no class numbers. Set `names`.')
        if len(gt_names) < class_count:  # such formats omit classes that have no objects
            gt_variants = {name.casefold(): name for name in gt_names}
            if gt_variants.keys() <= {name.casefold() for name in names}:
                resolved_names = tuple(gt_variants.get(name.casefold(), name) for name in names)
                return ModelClasses(resolved_names, [])
    if len(gt_names) != class_count:
        raise InputError(f'the model has {class_count} classes, and {source} has {len(gt_names)}')
    if not names or ground_truth.has_unnamed_class:
        return ModelClasses(tuple(names) or gt_names, [])
    gt_indices = {_fold_class_name(name): index for index, name in enumerate(gt_names)}
    matches = [
        index if name == gt_names[index] else gt_indices.get(_fold_class_name(name))
        for index, name in enumerate(names)
    ]
    if all(match in (None, index) for index, match in enumerate(matches)):
        renamed = [(names[i], gt_names[i]) for i, match in enumerate(matches) if match is None]
        return ModelClasses(gt_names, renamed)
    pairs = zip(names, matches, strict=True)
    if unresolved := [name for name, match in pairs if match is None or matches.count(match) > 1]:
        raise InputError(
            f"the model's class order differs from that of {source}, and "
            f"{format_values(unresolved)} cannot be found there. Set `names` to the file's names."
        )
    return ModelClasses(tuple(gt_names[match] for match in matches if match is not None), [])


def map_classes_to_labels(
    ground_truth: GroundTruth, names: Sequence[str], source: object
) -> IndexArray:
    """Map ground-truth classes to a model's labels.

    Args:
        ground_truth: Annotations with K classes.
        names: The model's class names.
        source: The annotation path, for messages.

    Returns:
        (K,) indices into `names`; -1 for a class that the model lacks.
    """
    gt_names = ground_truth.catalog.class_names
    if (ground_truth.has_unnamed_class and len(names) == 1) or (
        _has_numeric_names(ground_truth) and not set(gt_names) <= set(names)
    ):
        if len(gt_names) > len(names):
            raise InputError(
                f'the model has {len(names)} classes, and {source} has {len(gt_names)}'
            )
        return np.arange(len(gt_names), dtype=np.int32)
    if gt_names and not set(names) & set(gt_names):
        raise InputError(
            f'{source} has none of the classes {format_values(names)}; it has '
            f'{format_values(gt_names)}'
        )
    labels_by_name = defaultdict(list)  # classes with equal names are paired in order
    for label, name in enumerate(names):
        labels_by_name[name].append(label)
    return np.array([(labels_by_name[name] or [-1]).pop(0) for name in gt_names], np.int32)


def _infer_numbering(
    ground_truth: GroundTruth,
    class_ids: CategoricalColumn,
    mapping: IndexArray,
    columns: dict[str, Array],
) -> _Numbering | None:
    """Return an alternative to `mapping` that is correct for most objects on which they differ."""
    candidates = [
        numbering
        for numbering in _iterate_numberings(ground_truth.catalog, class_ids.values)
        if (numbering.label_mapping != mapping).any()
    ]
    if not candidates:
        return None
    pairs = _sample_matched_pairs(
        ground_truth, columns['image'], columns['boxes'], columns['score']
    )
    codes = class_ids.codes[pairs.detection_rows]
    candidates.sort(
        key=lambda candidate: -(candidate.label_mapping[codes] == pairs.gt_labels).sum()
    )
    for candidate in candidates:
        labels = candidate.label_mapping[codes]
        if _has_majority((labels == pairs.gt_labels)[labels != mapping[codes]]):
            return candidate
    return None


def _check_class_synonyms(
    ground_truth: GroundTruth,
    names: CategoricalColumn,
    mapping: IndexArray,
    columns: dict[str, Array],
    source: object,
) -> None:
    """Raise InputError if an unknown name mostly covers objects of a class that no name maps to."""
    pairs = _sample_matched_pairs(
        ground_truth, columns['image'], columns['boxes'], columns['score']
    )
    codes = names.codes[pairs.detection_rows]
    for code in np.unique(codes[mapping[codes] < 0]).tolist():
        gt_labels = pairs.gt_labels[codes == code]
        label = np.bincount(gt_labels).argmax()
        if label not in mapping and _has_majority(gt_labels == label):
            raise InputError(
                f'{source}: the ground truth has no class {names.values[code]!r}, and labels those '
                f'objects {ground_truth.catalog.unique_class_names[label]!r}. Use one name in both.'
            )


def _has_majority(votes: BoolArray) -> bool:
    vote_count = int(votes.sum())
    return vote_count > len(votes) / 2 and vote_count >= _MIN_VOTES


def _iterate_numberings(catalog: Catalog, class_ids: Sequence[Any]) -> Iterator[_Numbering]:
    """Yield the common numberings of detectors that include all `class_ids`."""
    for description, known_ids in {
        '1-based class indices': range(1, catalog.class_count + 1),
        'COCO category IDs (which darknet writes for any dataset)': COCO_IDS[: catalog.class_count],
    }.items():
        if (indices := find_id_indices(class_ids, known_ids)).min() >= 0:
            yield _Numbering(description, _map_indices_to_labels(indices, catalog))


def _sample_matched_pairs(
    ground_truth: GroundTruth, image: IndexArray, boxes: FloatArray, score: FloatArray
) -> _MatchedPairs:
    """Pair sampled objects with their highest-scoring nearby detection, regardless of class.

    Args:
        ground_truth: The objects to sample.
        image: (N,) image index of each detection.
        boxes: (N, 4) xywh boxes. A nearby box differs by at most a fifth of the object's size.
        score: (N,) scores.

    Returns:
        The (M,) labels of the paired objects, and the (M,) rows of their detections.
    """
    order, offsets = group_by(image, ground_truth.catalog.image_count)
    gt_labels, detection_rows = [], []
    for gt_row in range(0, len(ground_truth), len(ground_truth) // MAX_SAMPLED_OBJECTS + 1):
        image_index, gt_box = ground_truth.image[gt_row], ground_truth.boxes[gt_row]
        rows = order[offsets[image_index] : offsets[image_index + 1]]
        rows = rows[(np.abs(boxes[rows] - gt_box) <= np.tile(gt_box[2:], 2) / 5).all(axis=1)]
        if len(rows):
            gt_labels.append(ground_truth.label[gt_row])
            detection_rows.append(rows[score[rows].argmax()])
    return _MatchedPairs(np.array(gt_labels, np.int32), np.array(detection_rows, np.int32))


def _map_indices_to_labels(indices: Any, catalog: Catalog) -> IndexArray:
    """Map index k to the label with the k-th smallest ID, or to -1 if k is out of range."""
    labels = np.array([*argsort_ids(catalog.class_ids), -1], np.int32)
    return labels[np.minimum(indices, catalog.class_count)]


def _has_numeric_names(ground_truth: GroundTruth) -> bool:
    """Return whether `ground_truth` consists of YOLO labels without a class list."""
    names = ground_truth.catalog.class_names
    return ground_truth.format == 'yolo' and names == tuple(map(str, range(len(names))))


def _fold_class_name(name: str) -> str:
    return ' '.join(name.replace('_', ' ').casefold().split())
