"""Format detection, and the table of each format's readers and writers."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..structures.records import Detections, GroundTruth, Records
from ..utils.errors import InputError, format_values
from ..utils.fileio import PathLike, find_files
from . import coco, dataset_layout, fddb, voc, wider_face, yolo
from .dataset_layout import GROUND_TRUTH_FILE, SourceFiles
from .image_index import ImageSource
from .ownership import (
    InputFiles,
    InputSource,
    get_sources,
    register_sources,
    write_file,
    write_files,
)
from .text_table import TextFile, is_row


class Writer(NamedTuple):
    write: Callable[[Path, Any, InputFiles], None]  # `write_file` or `write_files`
    encode: Callable[[Any], Any]  # converts records to the content that `write` takes


@dataclass(frozen=True)
class Format:
    """The readers and writers of a file format. An unsupported operation is None.

    Attributes:
        suffixes: The lowercase file suffixes that identify the format without reading the file.
        input_patterns: Glob patterns of further files in the root that the reader opens.
    """

    read_ground_truth: Callable[[SourceFiles, ImageSource], GroundTruth] | None = None
    read_detections: Callable[[SourceFiles, GroundTruth, bool], Detections] | None = None
    ground_truth_writer: Writer | None = None
    detection_writer: Writer | None = None
    suffixes: tuple[str, ...] = ()
    input_patterns: tuple[str, ...] = ()


FORMATS = {
    'coco': Format(
        coco.read_ground_truth,
        coco.read_detections,
        detection_writer=Writer(write_file, coco.encode_detections),
        suffixes=('.json', '.json.gz'),
    ),
    'fddb': Format(
        fddb.read_ground_truth,
        fddb.read_detections,
        ground_truth_writer=Writer(write_file, fddb.encode_ground_truth),
        detection_writer=Writer(write_file, fddb.encode_detections),
    ),
    # The text files that the WIDER FACE writers produce are read as 'fddb'.
    'wider': Format(
        wider_face.read_ground_truth,
        ground_truth_writer=Writer(write_file, wider_face.encode_ground_truth),
        detection_writer=Writer(write_files, wider_face.encode_detection_files),
        suffixes=('.mat',),
        input_patterns=('*.[mM][aA][tT]',),
    ),
    'voc': Format(
        voc.read_ground_truth,
        ground_truth_writer=Writer(write_files, voc.encode_annotation_files),
        suffixes=('.xml',),
    ),
    'voc_results': Format(read_detections=voc.read_detections),
    'yolo': Format(
        yolo.read_ground_truth,
        yolo.read_detections,
        ground_truth_writer=Writer(write_files, yolo.encode_files),
        detection_writer=Writer(write_files, yolo.encode_files),
    ),
}
_SPLIT_NAMES = {'train', 'val', 'valid', 'test', 'train2017', 'val2017'}
_ARCHIVE_SUFFIXES = ('.zip', '.tar', '.tar.gz', '.tgz', '.7z', '.rar')


def read_ground_truth(
    path: PathLike, *, images: PathLike | None = None, image_sizes: PathLike | None = None
) -> GroundTruth:
    """Read COCO, FDDB, WIDER FACE, VOC or YOLO annotations.

    Args:
        path: An annotation file, an annotation or dataset directory, or a test run's directory.
        images: The image directory.
        image_sizes: A text file of `name width height` lines.

    Returns:
        The ground truth, with xywh boxes in pixels.

    Raises:
        InputError: The input is unreadable, invalid or ambiguous.
    """
    source = _detect_source(Path(path), GROUND_TRUTH_FILE)
    if len(splits := _SPLIT_NAMES & {file.parent.name for file in source.files}) > 1:
        raise InputError(
            f'{source.root}: contains the splits {format_values(sorted(splits))}; specify only one'
        )
    file_format = FORMATS[source.format]
    if file_format.read_ground_truth is None:
        raise InputError(f'{path}: contains detections. Pass the ground truth first.')
    ground_truth = file_format.read_ground_truth(source, ImageSource(images, image_sizes))
    input_paths = [*source.files, image_sizes, *ground_truth.catalog.image_paths]
    for pattern in file_format.input_patterns:
        input_paths += source.root.glob(pattern)
    register_sources(ground_truth, [InputSource.from_paths(input_paths)])
    return ground_truth


def read_detections(
    path: PathLike, ground_truth: GroundTruth, *, as_written: bool = False
) -> Detections:
    """Read COCO, FDDB, WIDER FACE, VOC or YOLO detections.

    Args:
        path: A result file, a result directory, or a test run's directory or `work_dir`.
        ground_truth: Defines the images and classes that the detections refer to.
        as_written: If True, never infer another class numbering from the boxes.

    Returns:
        The detections, with xywh boxes in pixels.

    Raises:
        InputError: The input is unreadable, invalid or ambiguous.
    """
    source = _detect_source(Path(path), _get_detection_file_name(ground_truth))
    if (read := FORMATS[source.format].read_detections) is None:
        raise InputError(
            f'{source.path}: contains annotations without scores. Pass the ground truth first.'
        )
    detections = read(source, ground_truth, as_written)
    register_sources(detections, [InputSource.from_paths(source.files), *get_sources(ground_truth)])
    return detections


def list_detection_files(path: PathLike, ground_truth: GroundTruth) -> list[Path]:
    """Return the files that `read_detections` reads for the same arguments."""
    return _detect_source(Path(path), _get_detection_file_name(ground_truth)).files


def write_ground_truth(ground_truth: GroundTruth, path: PathLike, format: str) -> None:
    """Write ground truth as a file or a directory.

    An existing file at `path` is replaced, unless records were read from it. In a directory, only
    files that this package wrote are replaced.

    Args:
        ground_truth: The records to write.
        path: The target file or directory.
        format: 'fddb' or 'wider' for a file; 'voc' or 'yolo' for a directory.

    Raises:
        InputError: A target is an input, or a user's file in the target directory.
    """
    writers = {name: entry.ground_truth_writer for name, entry in FORMATS.items()}
    _write_records(ground_truth, Path(path), format, writers)


def write_detections(detections: Detections, path: PathLike, format: str) -> None:
    """Write detections as a file or a directory.

    An existing file at `path` is replaced, unless records were read from it. In a directory, only
    files that this package wrote are replaced.

    Args:
        detections: The records to write.
        path: The target file or directory.
        format: 'coco' or 'fddb' for a file; 'wider' or 'yolo' for a directory.

    Raises:
        InputError: A target is an input, or a user's file in the target directory.
    """
    writers = {name: entry.detection_writer for name, entry in FORMATS.items()}
    _write_records(detections, Path(path), format, writers)


def _write_records(
    records: Records, path: Path, format: str, writers: dict[str, Writer | None]
) -> None:
    if (writer := writers.get(format)) is None:
        choices = format_values((name for name in writers if writers[name]), len(writers))
        raise InputError(f'format must be one of {choices}, got {format!r}')
    writer.write(path, writer.encode(records), InputFiles([records], include_process=True))


def _get_detection_file_name(ground_truth: GroundTruth) -> str:
    return 'detections.json' if ground_truth.format == 'coco' else 'detections.txt'


def _detect_source(path: Path, run_file_name: str) -> SourceFiles:
    """Resolve `path` to files of one format. From a test run, select the file `run_file_name`."""
    is_ground_truth = run_file_name == GROUND_TRUTH_FILE
    target = path
    if (path / run_file_name).is_file():
        target = path / run_file_name
    elif is_ground_truth:
        target = dataset_layout.find_annotation_directory(path)
    if target.is_dir():
        entries = list(target.iterdir())
        if any(entry.suffix.lower() == '.mat' for entry in entries):
            return SourceFiles('wider', path, target, [])
        # FDDB-folds/ also has an image list per fold, which must not be read as annotations.
        if is_ground_truth and (folds := _filter_by_suffix(entries, 'ellipselist.txt')):
            return SourceFiles('fddb', path, target, sorted(folds))
        # Benchmark files take precedence, because their directory may have been a work_dir.
        if not (run_file := dataset_layout.find_test_run_file(target, run_file_name)):
            return _detect_directory_source(path, target)
        target = run_file
    return SourceFiles(_detect_file_format(target), path, target.parent, [target])


def _detect_directory_source(path: Path, root: Path) -> SourceFiles:
    json_suffixes = FORMATS['coco'].suffixes
    files = find_files(root, ('.xml', '.txt', *json_suffixes))
    json_files, xml_files = (
        _filter_by_suffix(files, *json_suffixes),
        _filter_by_suffix(files, '.xml'),
    )
    text_files = [
        file for file in _filter_by_suffix(files, '.txt') if not dataset_layout.is_class_list(file)
    ]
    candidates = json_files + xml_files[:1] + text_files[:1]
    if not candidates:
        raise InputError(f'{root}: the directory contains no .json, .txt, .xml or .mat file')
    if len(candidates) > 1:
        raise InputError(
            f'{root}: the directory contains several files that could be the input '
            f'({format_values(file.name for file in candidates)}); specify the file or subdirectory'
        )
    if json_files:
        return SourceFiles('coco', path, root, json_files)
    if xml_files:
        return SourceFiles('voc', path, root, xml_files)
    lines = next(filter(None, (TextFile(file).lines for file in text_files)), None)
    if voc.is_result_format(text_files, lines[0] if lines else ''):
        return SourceFiles('voc_results', path, root, text_files)
    is_yolo = lines is None or yolo.is_yolo_format(lines)
    return SourceFiles('yolo' if is_yolo else 'fddb', path, root, text_files)


def _detect_file_format(path: Path) -> str:
    file_name = path.name.lower()
    if file_name.endswith(_ARCHIVE_SUFFIXES):
        raise InputError(f'{path}: is an archive. Extract it, and pass the directory.')
    for name, file_format in FORMATS.items():
        if file_name.endswith(file_format.suffixes):
            return name
    if path.is_fifo():  # format detection would consume the pipe's content
        raise InputError(f'{path}: is a pipe. Save its content to a file.')
    line = TextFile(path).first_line
    if voc.is_result_format([path], line):
        return 'voc_results'
    if not line:
        raise InputError(f'{path}: the file is empty')
    if re.match(r'\{|\[\s*(\{|\]|$)', line):
        return 'coco'
    return 'yolo' if is_row(line) else 'fddb'


def _filter_by_suffix(paths: list[Path], *suffixes: str) -> list[Path]:
    return [path for path in paths if path.name.lower().endswith(suffixes)]
