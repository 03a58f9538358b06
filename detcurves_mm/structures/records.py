"""Ground truth and detections, stored as columns with one row per instance."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from ..utils.arrays import (
    Array,
    BoolArray,
    FloatArray,
    IndexArray,
    expand_group_indices,
    expand_ranges,
    is_all_finite,
)
from ..utils.errors import Finding, InputError, check_count
from ..utils.sorting import Groups, group_by
from .geometry import Ellipses, Geometry

Id = int | str
ImageSize = tuple[int, int]  # width and height
RecordsT = TypeVar('RecordsT', bound='Records')
MAX_ROWS = 2_000_000_000  # row indices are int32
MAX_CLASSES = 1_000_000
WIDER_SUBSETS = ('hard', 'medium', 'easy')  # boolean attributes of WIDER FACE ground truth
_IMAGE_FIELDS = ('image_ids', 'image_files', 'image_sizes', 'image_paths')


@dataclass(frozen=True, repr=False)
class Catalog:
    """The images and classes of an evaluation. The image order breaks ties between scores.

    Attributes:
        image_ids: One ID per image.
        image_files: The file names in the annotations; '' where there is none.
        class_ids: One ID per class.
        class_names: One name per class.
        image_sizes: Empty, or one entry per image.
        image_paths: Empty, or one entry per image.
        image_attributes: Format-specific values by name, one per image, such as FDDB's `fold`.
        class_attributes: Format-specific values by name, one per class.
    """

    image_ids: tuple[Id, ...]
    image_files: tuple[str, ...]
    class_ids: tuple[Id, ...]
    class_names: tuple[str, ...]
    image_sizes: tuple[ImageSize | None, ...] = field(default=(), compare=False)
    image_paths: tuple[str | None, ...] = field(default=(), compare=False)
    image_attributes: Mapping[str, tuple[Any, ...]] = field(default_factory=dict, compare=False)
    class_attributes: Mapping[str, tuple[Any, ...]] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        check_count(self.image_count, 'images', MAX_ROWS)
        check_count(self.class_count, 'classes', MAX_CLASSES)

    def __repr__(self) -> str:
        return f'Catalog({self.image_count} images, {self.class_count} classes)'

    @property
    def image_count(self) -> int:
        return len(self.image_ids)

    @property
    def class_count(self) -> int:
        return len(self.class_ids)

    @property
    def unique_class_names(self) -> tuple[str, ...]:
        """The class names, with the ID appended to those that several classes share."""
        name_counts = Counter(self.class_names)
        return tuple(
            name if name_counts[name] == 1 else f'{name} ({class_id})'
            for name, class_id in zip(self.class_names, self.class_ids, strict=True)
        )

    @property
    def optional_image_sizes(self) -> tuple[ImageSize | None, ...]:
        """One entry per image, even if `image_sizes` is empty."""
        return self.image_sizes or (None,) * self.image_count

    def select_images(self, indices: Sequence[int]) -> 'Catalog':
        """Return the catalog of the images at `indices`, in that order."""
        fields = _select_entries({name: getattr(self, name) for name in _IMAGE_FIELDS}, indices)
        attributes = _select_entries(self.image_attributes, indices)
        return replace(self, image_attributes=attributes, **fields)

    def select_classes(self, indices: Sequence[int]) -> 'Catalog':
        """Return the catalog of the classes at `indices`, in that order."""
        fields = _select_entries(
            {'class_ids': self.class_ids, 'class_names': self.class_names}, indices
        )
        attributes = _select_entries(self.class_attributes, indices)
        return replace(self, class_attributes=attributes, **fields)


class ColumnType(NamedTuple):
    dtype: type
    row_shape: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True, eq=False)
class Records:
    """The columns that ground truth and detections share.

    Attributes:
        catalog: The images and classes that `image` and `label` index.
        image: (N,) image indices.
        label: (N,) class indices.
        boxes: (N, 4) xywh boxes, in pixels of the original image.
        geometry: N shapes, if the instances are not plain boxes.
        attributes: Format-specific (N,) columns by name, such as `WIDER_SUBSETS`.
        findings: Notes from reading the records.
    """

    COLUMN_TYPES: ClassVar[dict[str, ColumnType]] = {
        'image': ColumnType(np.int32),
        'label': ColumnType(np.int32),
        'boxes': ColumnType(np.float64, (4,)),
    }

    catalog: Catalog
    image: IndexArray
    label: IndexArray
    boxes: FloatArray
    geometry: Geometry | None = None
    attributes: Mapping[str, Array] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()

    def __post_init__(self) -> None:
        # Kernels do not check bounds, so every column is validated here.
        check_count(len(self), 'instances', MAX_ROWS)
        _check_indices('image', np.asarray(self.image), self.catalog.image_count)
        _check_indices('label', np.asarray(self.label), self.catalog.class_count)
        for name, (dtype, row_shape) in self.COLUMN_TYPES.items():
            column = np.require(getattr(self, name), dtype, ['C', 'A', 'W'])
            if column.shape != (shape := (len(self), *row_shape)):
                raise InputError(f'{name} must have the shape {shape}, got {column.shape}')
            if dtype is np.float64 and not is_all_finite(column):
                raise InputError(f'{name} contains NaN or infinite values')
            object.__setattr__(self, name, column)
        for name, values in [('geometry', self.geometry), *self.attributes.items()]:
            if values is not None and len(values) != len(self):
                raise InputError(f'{name} must have {len(self)} rows, got {len(values)}')

    def __len__(self) -> int:
        return len(self.image)

    @property
    def columns(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in self.COLUMN_TYPES}

    @property
    def ellipses(self) -> FloatArray | None:
        """(N, 5) parameters if `geometry` is `Ellipses`, else None."""
        return self.geometry.values if isinstance(self.geometry, Ellipses) else None

    def group_by_image(self) -> Groups:
        """Group the row indices by image, and keep their order within each image."""
        return group_by(self.image, self.catalog.image_count)

    def select_images(
        self: RecordsT, indices: Sequence[int] | Array, groups: Groups | None = None
    ) -> RecordsT:
        """Select images. A repeated index gives two separate images.

        Args:
            indices: (K,) image indices, in the order of the new catalog.
            groups: The result of `group_by_image`, to reuse it over many selections.

        Returns:
            The records of these images, ordered by image.
        """
        indices = np.asarray(indices, np.int64)
        rows, offsets = groups or self.group_by_image()
        counts = offsets[indices + 1] - offsets[indices]
        return self.select_rows(
            rows[expand_ranges(offsets[indices], counts)],
            catalog=self.catalog.select_images(indices.tolist()),
            image=expand_group_indices(counts),
        )

    def select_classes(self: RecordsT, indices: Sequence[int]) -> RecordsT:
        """Return the records of the classes at `indices`, relabeled in that order."""
        label_mapping = np.full(self.catalog.class_count, -1, np.int32)
        label_mapping[list(indices)] = np.arange(len(indices))
        labels = label_mapping[self.label]
        rows = np.flatnonzero(labels >= 0)
        catalog = self.catalog.select_classes(indices)
        return self.select_rows(rows, catalog=catalog, label=labels[rows])

    def select_rows(self: RecordsT, indices: Array, **changes: Any) -> RecordsT:
        """Return the rows at the (M,) `indices`, with the fields in `changes` replaced."""
        columns = {
            name: column.take(indices, axis=0)
            for name, column in self.columns.items()
            if name not in changes
        }
        fields = {
            'geometry': None if self.geometry is None else self.geometry.select(indices),
            'attributes': {name: column[indices] for name, column in self.attributes.items()},
        }
        return replace(self, **{**columns, **fields, **changes})

    def replace_catalog(self: RecordsT, **changes: Any) -> RecordsT:
        """Return the records with the catalog fields in `changes` replaced."""
        return replace(self, catalog=replace(self.catalog, **changes))

    def add_findings(self: RecordsT, *findings: Finding) -> RecordsT:
        """Return the records with `findings` appended."""
        return replace(self, findings=(*self.findings, *findings))


@dataclass(frozen=True, kw_only=True, eq=False)
class GroundTruth(Records):
    """Annotated objects.

    Attributes:
        area: (N,) areas that the area ranges test. COCO's is the area of the mask.
        is_ignored: (N,) COCO's crowd, VOC's difficult or WIDER's invalid flag.
        format: The name of the source's file format.
        protocol: The name of the source's default protocol.
        is_annotated: False for a list of images without annotations, such as COCO's test-dev.
        has_unnamed_class: True if the source has one class and does not name it.
    """

    COLUMN_TYPES: ClassVar[dict[str, ColumnType]] = {
        **Records.COLUMN_TYPES,
        'area': ColumnType(np.float64),
        'is_ignored': ColumnType(np.bool_),
    }

    area: FloatArray
    is_ignored: BoolArray
    format: str = 'coco'
    protocol: str = 'coco'
    is_annotated: bool = True
    has_unnamed_class: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Detections(Records):
    """A detector's predictions, in its output order.

    Attributes:
        score: (N,) confidence scores.
        listed_image_ids: The images in the source, if its format lists empty images too.
    """

    COLUMN_TYPES: ClassVar[dict[str, ColumnType]] = {
        **Records.COLUMN_TYPES,
        'score': ColumnType(np.float64),
    }

    score: FloatArray
    listed_image_ids: frozenset[Id] | None = None


class RecordPair(NamedTuple):
    """Ground truth and detections with equal catalogs."""

    ground_truth: GroundTruth
    detections: Detections


def concatenate_ground_truth(datasets: Sequence[GroundTruth]) -> GroundTruth:
    """Concatenate datasets that have the same classes.

    Args:
        datasets: At least one record set.

    Returns:
        All images in order. If any image ID repeats, each ID gets its dataset's number as a prefix.
    """
    first, *others = datasets
    if len({(type(dataset.geometry), *dataset.attributes) for dataset in datasets}) > 1:
        raise InputError('ground truth of boxes cannot be concatenated with that of other shapes')
    catalogs = [dataset.catalog for dataset in datasets]
    image_offsets = np.cumsum([0, *(catalog.image_count for catalog in catalogs)])

    def concatenate_entries(entries: list[tuple[Any, ...]]) -> tuple[Any, ...]:
        """Concatenate per-image values, unless a dataset lacks them."""
        values = tuple(value for entry in entries for value in entry)
        return values if len(values) == image_offsets[-1] else ()

    image_fields: dict[str, Any] = {
        name: concatenate_entries([getattr(catalog, name) for catalog in catalogs])
        for name in _IMAGE_FIELDS
    }
    if others and len(set(image_fields['image_ids'])) < image_offsets[-1]:
        image_fields['image_ids'] = tuple(
            f'{number}/{image_id}'
            for number, catalog in enumerate(catalogs, 1)
            for image_id in catalog.image_ids
        )
    image_fields['image_attributes'] = {
        name: concatenate_entries([catalog.image_attributes.get(name, ()) for catalog in catalogs])
        for name in first.catalog.image_attributes
    }
    columns: dict[str, Any] = {
        name: np.concatenate([dataset.columns[name] for dataset in datasets])
        for name in first.columns
    }
    columns['image'] += np.repeat(image_offsets[:-1], list(map(len, datasets)))
    if first.geometry is not None:
        columns['geometry'] = first.geometry.concatenate([other.geometry for other in others])
    return replace(
        first,
        catalog=replace(first.catalog, **image_fields),
        attributes={
            name: np.concatenate([dataset.attributes[name] for dataset in datasets])
            for name in first.attributes
        },
        findings=tuple(dict.fromkeys(f for dataset in datasets for f in dataset.findings)),
        is_annotated=all(dataset.is_annotated for dataset in datasets),
        **columns,
    )


def _select_entries(
    fields: Mapping[str, tuple[Any, ...]], indices: Sequence[int]
) -> dict[str, Any]:
    return {
        name: tuple(map(values.__getitem__, indices)) if values else ()
        for name, values in fields.items()
    }


def _check_indices(name: str, column: Array, count: int) -> None:
    """Validate `column` before its cast to int32, which would wrap or truncate invalid values."""
    is_integral = column.dtype.kind in 'iub' or np.array_equal(column, np.rint(column))
    if column.size and not (is_integral and 0 <= column.min() <= column.max() < count):
        raise InputError(f'{name} must contain integers in [0, {count - 1}]')
