"""Directory conventions of datasets and test runs: where annotations, images and classes are."""

import json
from pathlib import Path
from typing import NamedTuple

from ..structures.records import GroundTruth
from ..utils.errors import InputError, format_values
from ..utils.fileio import find_files, read_bytes
from .image_index import IMAGE_SUFFIXES, ImageSource
from .text_table import TextFile

EVALUATIONS_DIRECTORY = 'detcurves'  # a subdirectory of mmengine's work_dir
TEST_RUN_DIRECTORY = 'test'
GROUND_TRUTH_FILE = 'ground_truth.txt'
IMAGE_SIZES_FILE = 'image_sizes.txt'
_ANNOTATION_DIRECTORIES = ('FDDB-folds', 'ground_truth', 'Annotations', 'labels')
_IMAGE_PROBE_COUNT = 50


class SourceFiles(NamedTuple):
    """The input of a reader."""

    format: str
    path: Path  # as the caller specified it, for messages
    root: Path  # the directory that image names are relative to
    files: list[Path]


class RunSettings(NamedTuple):
    """The settings of the test run that wrote a ground-truth file."""

    protocol: str | None = None
    class_names: tuple[str, ...] = ()
    size_file: Path | None = None


def is_class_list(path: Path) -> bool:
    """Return whether `path` is named classes.txt or has the suffix .names."""
    name = path.name.lower()
    return name == 'classes.txt' or name.endswith('.names')


def read_class_list(directory: Path) -> list[str]:
    """Return the names in the only class list of `directory`, else of its parent, else []."""
    for candidate in directory, directory.resolve().parent:
        if len(paths := list(filter(is_class_list, candidate.iterdir()))) == 1:
            return TextFile(paths[0]).lines
    return []


def find_annotation_directory(path: Path) -> Path:
    """Return the annotation subdirectory if `path` is a dataset root, else `path`."""
    directories = [path / name for name in _ANNOTATION_DIRECTORIES if (path / name).is_dir()]
    return directories[0] if len(directories) == 1 and not any(path.glob('*.json*')) else path


def find_yolo_image_directory(label_directory: Path) -> Path | None:
    """Return `label_directory` if it has images, else its counterpart under images/, else None."""
    if find_files(label_directory, IMAGE_SUFFIXES):
        return label_directory
    parts = list(label_directory.resolve().parts)
    if 'labels' in parts:
        parts[len(parts) - 1 - parts[::-1].index('labels')] = 'images'
        if Path(*parts).is_dir():
            return Path(*parts)
    return None


def add_benchmark_images(ground_truth: GroundTruth, root: Path, images: ImageSource) -> GroundTruth:
    """Add image paths and sizes to FDDB or VOC ground truth.

    Args:
        ground_truth: Records whose image files have no suffix.
        root: The annotation directory.
        images: If it has no directory, the official layouts around `root` are searched.

    Returns:
        The records with an updated catalog.
    """
    if images.directory is None:
        names, parent = ground_truth.catalog.image_files, root.resolve().parent
        probe_names = names[:: len(names) // _IMAGE_PROBE_COUNT + 1]
        candidates = parent / 'originalPics', root / 'originalPics', parent / 'JPEGImages'
        for directory in *candidates, parent, root:
            if any((directory / f'{name}.jpg').is_file() for name in probe_names):
                paths = (directory / f'{name}.jpg' for name in names)
                image_paths = tuple(str(path) if path.is_file() else None for path in paths)
                ground_truth = ground_truth.replace_catalog(image_paths=image_paths)
                break
    return images.update_catalog(ground_truth)


def find_test_run_file(work_dir: Path, name: str) -> Path | None:
    """Return the file `name` of the only test run under `work_dir`, or None.

    `work_dir` may also be the `EVALUATIONS_DIRECTORY` inside it.
    """
    root = work_dir / EVALUATIONS_DIRECTORY
    if not root.is_dir():
        if work_dir.absolute().name != EVALUATIONS_DIRECTORY:
            return None
        root = work_dir
    parents = root, *sorted(root.iterdir())  # a metric with a custom prefix uses a subdirectory
    candidates = (parent / TEST_RUN_DIRECTORY / name for parent in parents)
    paths = list(filter(Path.is_file, candidates))
    if len(paths) > 1:
        runs = format_values(path.parent.relative_to(work_dir).as_posix() for path in paths)
        raise InputError(f'{work_dir}: contains several test runs ({runs}); specify one of them')
    return paths[0] if paths else None


def read_run_settings(gt_path: Path) -> RunSettings:
    """Return the settings stored with `gt_path`, or the defaults if no test run wrote it."""
    settings = RunSettings()
    if gt_path.name != GROUND_TRUTH_FILE:
        return settings
    if (metrics_path := gt_path.with_name('metrics.json')).is_file():
        try:
            metrics = json.loads(read_bytes(metrics_path))
            settings = RunSettings(str(metrics['protocol']), tuple(metrics['per_class']))
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f'{metrics_path}: not the metrics file of a test run; move it to another directory'
            ) from None
    size_file = gt_path.with_name(IMAGE_SIZES_FILE)
    return settings._replace(size_file=size_file) if size_file.is_file() else settings
