"""The metric's ground truth, from `ann_file`, from the dataset, or else from the data samples."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from mmengine.fileio import get_local_path

from ..evaluation.protocols.base import Protocol
from ..formats.image_index import ImageNameIndex, argsort_ids, find_id_indices, normalize_image_name
from ..formats.registry import read_ground_truth
from ..structures.instance_buffer import (
    Columns,
    InstanceBatch,
    concatenate_columns,
    copy_to_host,
    make_gt_columns,
)
from ..structures.records import (
    MAX_CLASSES,
    Catalog,
    GroundTruth,
    Id,
    ImageSize,
    concatenate_ground_truth,
)
from ..utils.arrays import Array
from ..utils.errors import Finding, InputError, check_count, format_values
from ..utils.sorting import Groups
from .leaf_datasets import ImageKey, LeafDataset

ClassNames = Sequence[str] | None
LabelMapping = tuple[int, ...]  # for each of the model's labels, an index into its class names


@dataclass(frozen=True)
class Annotations:
    """Ground truth with the model's classes, and the lookup of a data sample's image in it.

    Attributes:
        ground_truth: The records.
        source: A description of their origin, for messages.
        key_images: The image indices of each key, if IDs can repeat. Otherwise IDs or names are
            looked up in the catalog.
        alternative_label_mappings: The datasets' label orders that differ from the name order.
    """

    ground_truth: GroundTruth
    source: str
    key_images: Mapping[ImageKey, list[int]] | None = None
    alternative_label_mappings: Sequence[LabelMapping] = ()

    @cached_property
    def fingerprint(self) -> Hashable:
        """A value that differs between processes which loaded different annotations."""
        checksums = map(zlib.crc32, self.ground_truth.columns.values())
        return (self.ground_truth.catalog.class_names, *checksums)

    def find_images(self, keys: Sequence[ImageKey], key_counts: Counter[ImageKey]) -> list[int]:
        """Look up data samples.

        Args:
            keys: The samples' keys.
            key_counts: The occurrences of each key so far, which this call updates. A repeated key
                cycles through the dataset's images with that key.

        Returns:
            The index of each sample's image, or -1.
        """
        if self.key_images is not None:
            indices = []
            for key in keys:
                images = self.key_images.get(key, (-1,))
                occurrence = key_counts.get(key, 0)
                indices.append(images[occurrence % len(images)])
                key_counts[key] = occurrence + 1
            return indices
        if new_keys := [key for key in keys if key not in self._catalog_indices]:
            image_ids = self.ground_truth.catalog.image_ids
            id_indices = find_id_indices([image_id for image_id, _ in new_keys], image_ids)
            for key, id_index in zip(new_keys, id_indices.tolist(), strict=True):
                name_index = self._name_index.find_index(key[1] or '') if self._name_index else -1
                self._catalog_indices[key] = name_index if name_index >= 0 else id_index
        return [self._catalog_indices[key] for key in keys]

    def require_images(self, keys: Sequence[ImageKey]) -> list[int]:
        """Call `find_images`, and raise `InputError` if a key has no image."""
        indices = self.find_images(keys, Counter())
        if -1 in indices:
            image_id, path = keys[indices.index(-1)]
            raise InputError(
                f'the image with img_id {image_id!r} ({path}) is not in {self.source}. Check that '
                "ann_file is the dataset's, and that PackDetInputs' meta_keys include img_id."
            )
        return indices

    def select_images(
        self,
        indices: Array,
        sizes: Sequence[ImageSize | None],
        paths: Sequence[str | None] = (),
    ) -> GroundTruth:
        """Return the images at the (K,) `indices`, with their samples' `sizes` and `paths`."""
        ground_truth = self.ground_truth.select_images(indices, self._groups)
        if None in sizes:
            annotated_sizes = ground_truth.catalog.optional_image_sizes
            sizes = [
                size or fallback for size, fallback in zip(sizes, annotated_sizes, strict=True)
            ]
        return ground_truth.replace_catalog(image_sizes=tuple(sizes), image_paths=tuple(paths))

    @cached_property
    def _groups(self) -> Groups:
        return self.ground_truth.group_by_image()

    @cached_property
    def _catalog_indices(self) -> dict[ImageKey, int]:
        """The cached lookups in the catalog."""
        return {}

    @cached_property
    def _name_index(self) -> ImageNameIndex | None:
        """The index of image names, for the formats that identify images by name."""
        if self.ground_truth.format == 'coco':
            return None
        return ImageNameIndex.from_catalog(self.ground_truth.catalog)


def load_annotations(
    ann_file: str | None,
    backend_args: Any,
    datasets: Sequence[LeafDataset],
    class_names: ClassNames,
    protocol: Protocol,
) -> Annotations:
    """Load the ground truth from `ann_file` if it covers `datasets`, and else from `datasets`.

    Args:
        ann_file: The metric's annotation file, or None.
        backend_args: The storage backend of `ann_file`.
        datasets: The evaluated datasets. It may be empty if there is an `ann_file`.
        class_names: The model's classes.
        protocol: The protocol, which determines the image order and the source of the boxes.

    Returns:
        The annotations of the model's classes.
    """
    if ann_file is None:
        return _load_from_datasets(datasets, class_names, protocol)
    dataset_files = {dataset.ann_file for dataset in datasets}
    if len(dataset_files) > 1 and (
        any(dataset.uses_file(ann_file) for dataset in datasets) or _has_repeated_ids(datasets)
    ):
        annotations = _load_from_datasets(datasets, class_names, protocol)
        message = (
            f'ann_file ({ann_file}) cannot describe all {len(dataset_files)} concatenated '
            'datasets, so each was evaluated against its own annotations. Set ann_file=None to '
            'select this behavior.'
        )
        ground_truth = annotations.ground_truth.add_findings(Finding('ann_file_unused', message))
        return replace(annotations, ground_truth=ground_truth)
    annotations = Annotations(_read_file(ann_file, backend_args, class_names), ann_file)
    label_mappings = []
    for dataset in datasets:
        if dataset.uses_file(ann_file):
            label_mappings.append(_get_label_mapping(dataset, annotations.ground_truth))
            continue
        _check_image_names(dataset, annotations)
        if dataset.is_coco:
            ground_truth = _read_file(dataset.ann_file, dataset.backend_args, class_names)
            label_mappings.append(_get_label_mapping(dataset, ground_truth))
    return replace(annotations, alternative_label_mappings=_get_distinct(label_mappings))


def build_sample_annotations(
    keys: Sequence[ImageKey],
    gt_columns: Sequence[Columns | None],
    predictions: Iterable[InstanceBatch],
    class_names: ClassNames,
    protocol: Protocol,
) -> Annotations:
    """Build the ground truth from data samples, if there is no other source.

    Args:
        keys: The samples' keys.
        gt_columns: The result of `read_sample_ground_truth` for each sample.
        predictions: The predictions, whose labels extend the classes if `class_names` is None.
        class_names: The model's classes.
        protocol: The protocol, which determines the image order.

    Returns:
        The annotations.
    """
    is_annotated = any(columns is not None for columns in gt_columns)
    batch = InstanceBatch.from_images([columns or _read_instances([]) for columns in gt_columns])
    if class_names is None:
        max_label = max(int(b.get_labels().max(initial=-1)) for b in (batch, *predictions))
        check_count(max_label + 1, 'classes, according to the highest label', MAX_CLASSES)
        class_names = [str(label) for label in range(max_label + 1)]
    ground_truth, indices = _build_ground_truth(
        keys, batch, range(len(class_names)), class_names, protocol
    )
    message = (
        'The ground truth was taken from the data samples, because there is no ann_file and no '
        "dataset that lists its annotations. Samples lack COCO's area, which changes the metrics "
        'by size. Their boxes are assumed to be in original image coordinates, which is true only '
        'if LoadAnnotations comes after Resize. Set ann_file to get the official metrics.'
    )
    findings = (Finding('ground_truth_from_samples', message),) if is_annotated else ()
    ground_truth = replace(ground_truth, is_annotated=is_annotated, findings=findings)
    return Annotations(ground_truth, 'the samples', _index_keys(keys, indices))


def read_sample_ground_truth(sample: Mapping[str, Any]) -> Columns | None:
    """Return the ground truth of a data sample as host columns, or None if it has none."""
    if 'instances' in sample:
        return _read_instances(sample['instances'])
    groups = [
        make_gt_columns(group['bboxes'], group['labels'], [is_ignored] * len(group['labels']))
        for name, is_ignored in (('gt_instances', False), ('ignored_instances', True))
        if 'bboxes' in (group := sample.get(name, {}))
    ]
    columns = concatenate_columns(groups)
    return {name: copy_to_host(column) for name, column in columns.items()} or None


def _read_instances(instances: Sequence[Mapping[str, Any]]) -> Columns:
    """Convert the `instances` of a data info, which no transform has changed."""
    columns = make_gt_columns(
        [instance['bbox'] for instance in instances],
        [instance['bbox_label'] for instance in instances],
        [instance.get('ignore_flag', 0) for instance in instances],
    )
    if any('ellipse' in instance for instance in instances):
        columns['ellipses'] = np.array([instance['ellipse'] for instance in instances], np.float64)
    return columns


def _load_from_datasets(
    datasets: Sequence[LeafDataset], class_names: ClassNames, protocol: Protocol
) -> Annotations:
    if class_names is None:
        raise InputError('the dataset names no classes. Set its metainfo=dict(classes=...).')
    loaded, label_mappings, keys, indices, image_count = [], [], [], [], 0
    for dataset in datasets:
        ground_truth, dataset_indices = _load_from_dataset(dataset, class_names, protocol)
        loaded.append(ground_truth)
        label_mappings.append(_get_label_mapping(dataset, ground_truth))
        keys += dataset.image_keys
        indices += [image_count + index for index in dataset_indices]
        image_count += ground_truth.catalog.image_count
    return Annotations(
        concatenate_ground_truth(loaded),
        "the dataset's annotations",
        _index_keys(keys, indices),
        _get_distinct(label_mappings),
    )


def _load_from_dataset(
    dataset: LeafDataset, class_names: Sequence[str], protocol: Protocol
) -> tuple[GroundTruth, list[int]]:
    """Return one dataset's ground truth, and the image index of each of its data infos."""
    class_ids: Sequence[Id] = range(len(class_names))
    has_instances, keys = dataset.has_instances, dataset.image_keys
    if dataset.is_coco:
        ground_truth = _read_file(dataset.ann_file, dataset.backend_args, class_names)
        if protocol.reads_annotation_file or not (has_instances and ground_truth.is_annotated):
            return ground_truth, Annotations(ground_truth, dataset.ann_file).require_images(keys)
        class_ids = ground_truth.catalog.class_ids
    images = [_read_instances(info.get('instances') or []) for info in dataset.iterate_data_infos()]
    ground_truth, indices = _build_ground_truth(
        keys, InstanceBatch.from_images(images), class_ids, class_names, protocol
    )
    label_mapping = _get_label_mapping(dataset, ground_truth)
    labels = np.array(label_mapping)[ground_truth.label] if label_mapping else ground_truth.label
    return replace(ground_truth, label=labels, is_annotated=has_instances), indices


def _build_ground_truth(
    keys: Sequence[ImageKey],
    batch: InstanceBatch,
    class_ids: Sequence[Id],
    class_names: Sequence[str],
    protocol: Protocol,
) -> tuple[GroundTruth, list[int]]:
    """Return the ground truth in the protocol's image order, and the image index of each key."""
    image_ids = [index if key[0] is None else key[0] for index, key in enumerate(keys)]
    file_names = [PurePosixPath((path or '').replace('\\', '/')).name for _, path in keys]
    catalog = Catalog(tuple(image_ids), tuple(file_names), tuple(class_ids), tuple(class_names))
    order = argsort_ids(image_ids) if protocol.tie_break == 'image_id' else range(len(keys))
    ground_truth = batch.to_ground_truth(catalog, batch.get_labels()).select_images(order)
    return ground_truth, np.argsort(order).tolist()


def _read_file(ann_file: str, backend_args: Any, class_names: ClassNames) -> GroundTruth:
    """Read `ann_file`, and keep the model's classes, in the model's order."""
    with get_local_path(ann_file, backend_args=backend_args) as path:
        ground_truth = read_ground_truth(Path(path))
    if class_names is None:
        raise InputError(
            f"the model's classes are unknown, so they cannot be mapped to those of {ann_file}. "
            'Set metainfo=dict(classes=...) on the dataset, or dataset_meta on the metric.'
        )
    if ground_truth.has_unnamed_class and len(class_names) == 1:
        return ground_truth.replace_catalog(class_ids=(0,), class_names=tuple(class_names))
    file_classes = defaultdict(list)
    for index, name in enumerate(ground_truth.catalog.class_names):
        file_classes[name].append(index)
    if missing := [name for name in class_names if name not in file_classes]:
        raise InputError(
            f'{ann_file} has no class named {format_values(missing, 20)}; it has '
            f"{format_values(file_classes, 10)}. Set the dataset's metainfo=dict(classes=...) to "
            'the names in the file.'
        )
    name_counts = Counter(class_names)
    if ambiguous := [name for name in name_counts if name_counts[name] != len(file_classes[name])]:
        raise InputError(
            f'the model and {ann_file} have different numbers of classes named '
            f'{format_values(ambiguous)}. Give each class a unique name.'
        )
    return ground_truth.select_classes([file_classes[name].pop(0) for name in class_names])


def _get_label_mapping(dataset: LeafDataset, ground_truth: GroundTruth) -> LabelMapping | None:
    """Return CocoDataset's labels, which follow its file, if they differ from the name order."""
    if not dataset.is_coco:
        return None
    class_ids = ground_truth.catalog.class_ids
    mapping = find_id_indices(list(dataset.dataset.cat_ids), class_ids).tolist()
    identity = list(range(len(class_ids)))
    return tuple(mapping) if mapping != identity and sorted(mapping) == identity else None


def _get_distinct(label_mappings: Iterable[LabelMapping | None]) -> tuple[LabelMapping, ...]:
    return tuple(dict.fromkeys(mapping for mapping in label_mappings if mapping))


def _index_keys(keys: Sequence[ImageKey], indices: Sequence[int]) -> dict[ImageKey, list[int]]:
    """Index the images by key, and by each partial key that a pipeline may leave."""
    key_images = defaultdict(list)
    for (image_id, path), index in zip(keys, indices, strict=True):
        for key in {(image_id, path), (image_id, None), (None, path), (None, None)}:
            key_images[key].append(index)
    return dict(key_images)


def _has_repeated_ids(datasets: Sequence[LeafDataset]) -> bool:
    keys = {key for dataset in datasets for key in dataset.image_keys}
    return len({image_id for image_id, _ in keys}) < len(keys)


def _check_image_names(dataset: LeafDataset, annotations: Annotations) -> None:
    """Reject another split's annotation file, whose image IDs often equal the dataset's."""
    file_names, keys = annotations.ground_truth.catalog.image_files, dataset.image_keys
    for (image_id, path), index in zip(keys, annotations.require_images(keys), strict=True):
        names = map(normalize_image_name, (path or '', file_names[index]))
        if len({name.rpartition('/')[2] for name in names} - {''}) > 1:
            raise InputError(
                f'image {image_id!r} is {path} in the dataset, but {file_names[index]} in the '
                f"metric's ann_file, {annotations.source}. Set ann_file=None to use the dataset's "
                'own annotations.'
            )
