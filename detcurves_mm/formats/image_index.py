"""Lookup of images by ID or name, and of their paths and sizes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..structures.records import Catalog, GroundTruth, Id, ImageSize
from ..utils.arrays import FloatArray, IndexArray
from ..utils.errors import InputError
from ..utils.fileio import PathLike, find_files
from .text_table import TextFile, truncate_repr

IMAGE_SUFFIXES = ('.jpg', '.jpeg', '.png', '.bmp', '.ppm', '.pgm', '.tif', '.tiff', '.webp')
MISSING, AMBIGUOUS = -1, -2
_INTEGER = re.compile(r'\s*(-?\d{1,30})(\.0*)?\s*')
_SIZE_LINE = re.compile(r'(.*[^ \t,;"])[ \t,;"]+(\d{1,9})(?:\.0*)?[ \t,;"]+(\d{1,9})(?:\.0*)?')
_MAX_PATH_DEPTH = 50  # listing the tails of a path takes quadratic time in its depth
_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)


@dataclass(frozen=True, eq=False)
class CategoricalColumn:
    """A dictionary-encoded column of IDs or names, so that each distinct value is resolved once.

    Attributes:
        values: The distinct values.
        codes: (N,) index of each row's value in `values`.
    """

    values: Sequence[Any]
    codes: IndexArray

    @classmethod
    def from_values(cls, values: Sequence[Any]) -> 'CategoricalColumn':
        """Encode N hashable `values`, numbered in order of first occurrence."""
        value_codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
        codes = np.fromiter(map(value_codes.__getitem__, values), np.int32, len(values))
        return cls(list(value_codes), codes)

    @classmethod
    def from_integers(cls, values: FloatArray) -> 'CategoricalColumn':
        """Encode (N,) floats that represent integers exactly, numbered in ascending order."""
        integers = values.astype(np.int64)
        if len(integers) and 0 <= integers.min() <= integers.max() < 2 * len(integers):
            is_present = np.bincount(integers) > 0  # a dense range needs no sort
            codes = (is_present.cumsum(dtype=np.int32) - 1)[integers]
            return cls(np.flatnonzero(is_present).tolist(), codes)
        # The rows of an image are usually consecutive, so only one value per run is sorted.
        run_starts = np.flatnonzero(np.diff(integers, prepend=integers[:1] - 1))
        unique_values, run_codes = np.unique(integers[run_starts], return_inverse=True)
        run_lengths = np.diff(run_starts, append=len(integers))
        return cls(unique_values.tolist(), np.repeat(run_codes.astype(np.int32), run_lengths))

    def __getitem__(self, row: int) -> Any:
        return self.values[self.codes[row]]

    def find_first_row(self, code: int) -> int:
        """Return the index of the first row whose value is `values[code]`."""
        return int((self.codes == code).argmax())


class ImageNameIndex:
    """Image lookup that tolerates differences in slashes, suffix, case and leading directories.

    Args:
        name_lists: Alternative lists with one name per image. Earlier lists take precedence.
    """

    def __init__(self, *name_lists: Sequence[str]) -> None:
        self._name_lists = [
            list(map(normalize_image_name, names))
            for names in dict.fromkeys(map(tuple, name_lists))
        ]
        self._exact_names = _build_name_table(map(enumerate, self._name_lists))

    @classmethod
    def from_catalog(cls, catalog: Catalog) -> 'ImageNameIndex':
        """Index the images of `catalog` by name, file name and ID."""
        return cls(get_image_names(catalog), catalog.image_files, list(map(str, catalog.image_ids)))

    def find_index(self, name: str) -> int:
        """Return the index of the image `name`, `MISSING` or `AMBIGUOUS`."""
        if name in self._exact_names:
            return self._exact_names[name]
        name = normalize_image_name(name)
        if name in self._exact_names:
            return self._exact_names[name]
        tails, folded_names = _list_path_tails(name), self._folded_names
        if tails[0] not in folded_names and tails[0] in self._path_tails:
            return self._path_tails[tails[0]]
        return next((folded_names[tail] for tail in tails if tail in folded_names), MISSING)

    @cached_property
    def _folded_names(self) -> dict[str, int]:
        return _build_name_table(enumerate(map(fold_name, names)) for names in self._name_lists)

    @cached_property
    def _path_tails(self) -> dict[str, int]:
        return _build_name_table(
            ((index, tail) for index, name in enumerate(names) for tail in _list_path_tails(name))
            for names in self._name_lists
        )


@dataclass(frozen=True)
class ImageSource:
    """The optional sources of image paths and sizes.

    Attributes:
        directory: A directory that is searched recursively for images.
        size_file: A text file of `name width height` lines.
    """

    directory: PathLike | None = None
    size_file: PathLike | None = None

    def add_paths_and_sizes(self, catalog: Catalog) -> Catalog:
        """Return `catalog` with image paths and sizes.

        A size is taken from `size_file`, else from `catalog`, else from the image's header.
        """
        if self.directory is not None:
            paths = _map_images(catalog, self._paths, self.directory)
            catalog = replace(catalog, image_paths=tuple(path and str(path) for path in paths))
        sizes = catalog.optional_image_sizes
        if self.size_file is not None:
            new_sizes = _map_images(catalog, self._sizes, self.size_file)
            sizes = tuple(new or old for new, old in zip(new_sizes, sizes, strict=True))
        if catalog.image_paths:
            pairs = zip(sizes, catalog.image_paths, strict=True)
            sizes = tuple(size or (read_image_size(path) if path else None) for size, path in pairs)
        return replace(catalog, image_sizes=sizes)

    def update_catalog(self, ground_truth: GroundTruth) -> GroundTruth:
        """Return `ground_truth` with `add_paths_and_sizes` applied to its catalog."""
        return replace(ground_truth, catalog=self.add_paths_and_sizes(ground_truth.catalog))

    def find_unlisted_images(self, listed_names: Sequence[str]) -> tuple[str, ...]:
        """Return the other images in the directories that contain any of `listed_names`."""
        names = list(self._sizes if self.directory is None else self._paths)
        listed = {
            index for index in map(ImageNameIndex(names).find_index, listed_names) if index >= 0
        }
        directories = {names[index].rpartition('/')[0] for index in listed}
        return tuple(
            normalize_image_name(name)
            for index, name in enumerate(names)
            if index not in listed and name.rpartition('/')[0] in directories
        )

    @cached_property
    def _paths(self) -> dict[str, Path]:
        root = Path(self.directory or '')
        if not root.is_dir():
            raise InputError(f'{root}: no such image directory')
        paths = find_files(root, IMAGE_SUFFIXES)
        return {path.relative_to(root).as_posix(): path for path in paths}

    @cached_property
    def _sizes(self) -> dict[str, ImageSize]:
        if self.size_file is None:
            return {}
        file = TextFile(Path(self.size_file))
        sizes: dict[str, ImageSize] = {}
        for index, line in enumerate(file.lines):
            if match := _SIZE_LINE.fullmatch(line):
                name, size = normalize_image_name(match[1]), (int(match[2]), int(match[3]))
                if 0 in size:
                    cause = f'the size of image {truncate_repr(name)} must be positive, got {size}'
                    file.raise_error(index, cause)
                if sizes.setdefault(name, size) != size:
                    cause = f'the image {truncate_repr(name)} has sizes {sizes[name]} and {size}'
                    file.raise_error(index, cause)
            elif sizes or index + 1 == len(file.lines):  # header lines may precede the first size
                file.raise_error(index, f'expected `name width height`, got {truncate_repr(line)}')
        return sizes


def normalize_id(value: Any) -> Id:
    """Convert an integral number to an int, and any other `value` to a string."""
    if isinstance(value, str):
        return value
    return int(value) if isinstance(value, int) or float(value).is_integer() else str(value)


def argsort_ids(ids: Sequence[Id]) -> list[int]:
    """Return the indices that sort `ids`; as strings if any is a string, as in pycocotools."""
    keys: Sequence[Any] = list(map(str, ids)) if str in map(type, ids) else ids
    return sorted(range(len(ids)), key=keys.__getitem__)


def find_id_indices(query_ids: Sequence[Any], known_ids: Sequence[Id]) -> IndexArray:
    """Look up IDs exactly, or else by a unique numeric value, so that '007' matches 7.

    Args:
        query_ids: N IDs to look up.
        known_ids: The IDs to search.

    Returns:
        (N,) indices into `known_ids`; -1 for an unknown ID.
    """
    indices: dict[Any, int] = {value: index for index, value in enumerate(known_ids)}
    if unknown_ids := set(query_ids) - indices.keys():
        keys = list(map(_coerce_integer, known_ids))
        key_counts = Counter(keys)
        key_indices = {key: index for index, key in enumerate(keys) if key_counts[key] == 1}
        indices |= {value: key_indices.get(_coerce_integer(value), -1) for value in unknown_ids}
    return np.fromiter(map(indices.__getitem__, query_ids), np.int32, len(query_ids))


def normalize_image_name(name: str) -> str:
    r"""Return `name` with forward slashes and single spaces, and without an image suffix.

    >>> normalize_image_name(r'2002\\08\\img_591.JPG')
    '2002/08/img_591'
    """
    name = ' '.join(name.replace('\\', '/').replace('//', '/').removeprefix('./').split())
    stem, dot, suffix = name.rpartition('.')
    return stem if stem and dot + suffix.lower() in IMAGE_SUFFIXES else name


def fold_name(name: str) -> str:
    """Return a comparison key for `name` that ignores case, whitespace and Unicode form."""
    return ' '.join(unicodedata.normalize('NFKC', name).casefold().split())


def get_image_names(catalog: Catalog) -> list[str]:
    """Return a unique name per image: the IDs if all are strings, else `get_file_stems`."""
    has_string_ids = all(isinstance(image_id, str) for image_id in catalog.image_ids)
    return (has_string_ids and _normalize_if_unique(catalog.image_ids)) or get_file_stems(catalog)


def get_file_stems(catalog: Catalog) -> list[str]:
    """Return a unique stem per image: from the file names, else the IDs, else numbered IDs."""
    return (
        _normalize_if_unique(catalog.image_files)
        or _normalize_if_unique(catalog.image_ids)
        or [
            f'{normalize_image_name(str(image_id))}#{number}'
            for number, image_id in enumerate(catalog.image_ids, 1)
        ]
    )


def read_image_size(path: PathLike) -> ImageSize:
    """Read (width, height) from the header of `path`, applying EXIF orientation like OpenCV."""
    from PIL import Image

    try:
        with Image.open(path) as image:
            orientation = (
                image.getexif().get(_EXIF_ORIENTATION_TAG) if 'exif' in image.info else None
            )
            return image.size[::-1] if orientation in _TRANSPOSED_ORIENTATIONS else image.size
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f'{path}: cannot be read as an image: {error}') from None


def encode_image_sizes(catalog: Catalog) -> Iterator[bytes]:
    """Yield a `name width height` line for each image in `catalog` that has a size."""
    for name, size in zip(get_image_names(catalog), catalog.image_sizes, strict=True):
        if size:
            yield f'{name} {size[0]} {size[1]}\n'.encode()


def _coerce_integer(value: Any) -> Any:
    """Convert a string that represents an integer, and return any other `value` unchanged."""
    match = _INTEGER.fullmatch(value) if isinstance(value, str) else None
    return int(match[1]) if match else value


def _normalize_if_unique(values: Sequence[object]) -> list[str]:
    """Return `values` as normalized image names, or [] if any is empty or duplicated."""
    names = [normalize_image_name(str(value)) for value in values]
    return names if all(names) and len(set(names)) == len(names) else []


def _list_path_tails(name: str) -> list[str]:
    """Return the folded `name` with 0, 1, 2, ... leading directories removed."""
    parts = fold_name(name).rsplit('/', _MAX_PATH_DEPTH)
    return ['/'.join(parts[start:]) for start in range(len(parts))]


def _build_name_table(entry_lists: Iterable[Iterable[tuple[int, str]]]) -> dict[str, int]:
    """Map each name to its index, or to `AMBIGUOUS`. Earlier lists take precedence."""
    table: dict[str, int] = {}
    for entries in entry_lists:
        indices: dict[str, int] = {}
        for index, name in entries:
            indices[name] = index if indices.get(name, index) == index else AMBIGUOUS
        table = indices | table
    table.pop('', None)
    return table


def _map_images(catalog: Catalog, values_by_name: dict[str, Any], source: object) -> list[Any]:
    """Return the entry of `values_by_name` for each image in `catalog`, or None if it has none."""
    names, values = list(values_by_name), list(values_by_name.values())
    name_index = ImageNameIndex(names)
    indices = [
        index if (index := name_index.find_index(name)) >= 0 else name_index.find_index(file_name)
        for name, file_name in zip(get_image_names(catalog), catalog.image_files, strict=True)
    ]
    first_images: dict[int, int] = {}
    for image, index in enumerate(indices):
        if index >= 0 and first_images.setdefault(index, image) != image:
            raise InputError(
                f'{source}: {names[index]} matches both of the images '
                f'{catalog.image_ids[first_images[index]]!r} and {catalog.image_ids[image]!r}'
            )
    if indices and not first_images:
        raise InputError(f'{source}: has none of the images, such as {catalog.image_ids[0]!r}')
    return [values[index] if index >= 0 else None for index in indices]
