"""Access to the datasets inside mmengine's dataset wrappers, and to their class names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..formats.image_index import normalize_id
from ..structures.records import Id
from ..utils.errors import InputError

# An image's `img_id` and `img_path`; a pipeline may drop either. A plain tuple is used because one
# is created for every sample.
ImageKey = tuple[Id | None, str | None]


@dataclass(frozen=True)
class LeafDataset:
    """An mmengine dataset that wraps no other dataset."""

    dataset: Any

    @property
    def ann_file(self) -> str:
        return str(getattr(self.dataset, 'ann_file', ''))

    @property
    def backend_args(self) -> Any:
        return getattr(self.dataset, 'backend_args', None)

    @property
    def is_coco(self) -> bool:
        return hasattr(self.dataset, 'cat_ids') and self.ann_file.lower().endswith('.json')

    @property
    def has_instances(self) -> bool:
        return any('instances' in info for info in self.iterate_data_infos())

    @property
    def yolov5_input_size(self) -> int:
        """The size of YOLOv5's letterbox transform in the pipeline, or 0 if it has none."""
        transforms = getattr(getattr(self.dataset, 'pipeline', None), 'transforms', ())
        sizes = (getattr(transform, 'yolov5_input_size', 0) for transform in transforms)
        return max(sizes, default=0)

    @cached_property
    def image_keys(self) -> list[ImageKey]:
        return [get_image_key(info) for info in self.iterate_data_infos()]

    def uses_file(self, ann_file: str) -> bool:
        """Return whether `ann_file` is this dataset's annotation file."""
        return Path(self.ann_file).resolve() == Path(ann_file).resolve()

    def iterate_data_infos(self) -> Iterator[dict[str, Any]]:
        """Yield each image's data info, before any transform."""
        return map(self.dataset.get_data_info, range(len(self.dataset)))


def get_leaf_datasets(dataset: Any) -> list[LeafDataset]:
    """Return the leaves of `dataset` in order, or an empty list if any lacks `get_data_info`."""
    if hasattr(dataset, 'datasets'):
        groups = [get_leaf_datasets(child) for child in dataset.datasets]
        return [leaf for group in groups for leaf in group] if all(groups) else []
    if hasattr(dataset, 'dataset'):
        return get_leaf_datasets(dataset.dataset)
    return [LeafDataset(dataset)] if hasattr(dataset, 'get_data_info') else []


def get_image_key(info: Mapping[str, Any]) -> ImageKey:
    """Return the key of a data info or a data sample."""
    image_id, path = info.get('img_id'), info.get('img_path')
    return None if image_id is None else normalize_id(image_id), None if path is None else str(path)


def get_class_names(dataset_meta: Any) -> tuple[str, ...] | None:
    """Get the model's class names.

    Args:
        dataset_meta: A dataset's metainfo, None, or the list that a ConcatDataset has if the
            metainfo of its datasets differs.

    Returns:
        The names in label order, or None if they are unknown.
    """
    metas = [dataset_meta or {}] if isinstance(dataset_meta, Mapping | None) else dataset_meta
    # classes=('face') is a string, which mmdet's CocoDataset accepts as one class.
    name_lists = {
        (classes,) if isinstance(classes, str) else tuple(map(str, classes))
        for meta in metas
        if (classes := meta.get('classes')) is not None
    }
    if len(name_lists) > 1:
        raise InputError(
            'the concatenated datasets name different classes, so their labels are ambiguous. Give '
            'each the same metainfo=dict(classes=...).'
        )
    return next(iter(name_lists), None)
