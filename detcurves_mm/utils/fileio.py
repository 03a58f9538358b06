"""File discovery, size-limited reading, and atomic writing."""

import codecs
import gzip
import os
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np

from .errors import InputError
from .parallel import MIN_ROWS_PER_THREAD, get_thread_count, run_parallel
from .progress import show_progress

PathLike = str | os.PathLike[str]
FileContents = Iterable[tuple[str, bytes]]  # the relative path and the content of each file
MAX_FILE_BYTES = 16 * 2**30  # about 100 million detections
MAX_PIPE_BYTES = 64 * 2**20
MAX_COMPRESSION_RATIO = 200  # real files have ratios of 3 to 30
_RATIO_EXEMPT_BYTES = 64 * 2**20  # MAX_COMPRESSION_RATIO does not apply up to this output size
_CHUNK_BYTES = 2**22


def find_files(root: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Recursively list the files under `root` that have one of the lowercase `suffixes`.

    The order is deterministic. Hidden files, hidden directories and `__MACOSX` are skipped.
    """
    paths = []
    for directory, subdirectories, file_names in os.walk(root):
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(('.', '__MACOSX'))
        )
        matches = (name for name in file_names if name.lower().endswith(suffixes))
        paths += [Path(directory, name) for name in sorted(matches) if name[0] != '.']
    return paths


def iterate_with_progress(paths: Sequence[Path]) -> Iterator[Path]:
    """Yield `paths`, and advance a progress bar after each one."""
    with show_progress('reading', len(paths), 'files') as advance:
        for path in paths:
            yield path
            advance(1)


def get_relative_stem(root: Path, path: Path) -> str:
    """Return `path` relative to `root`, with forward slashes and without its suffix."""
    return '/'.join([*path.parts[len(root.parts) : -1], path.stem])


def read_bytes(path: Path) -> bytes:
    """Return the result of `read_buffer(path)` as bytes."""
    return bytes(read_buffer(path))


def read_buffer(path: Path) -> memoryview:
    """Read a file or a pipe.

    Args:
        path: The input. It is decompressed if its suffix is `.gz`.

    Returns:
        The content, without a UTF-8 byte order mark.

    Raises:
        InputError: `path` is unreadable or exceeds a size limit.
    """
    try:
        with path.open('rb') as file:
            size = os.fstat(file.fileno()).st_size
            if size > MAX_FILE_BYTES:
                raise InputError(
                    f'{path}: exceeds the file size limit of {MAX_FILE_BYTES >> 30} GiB'
                )
            if path.suffix.lower() == '.gz':
                content = _decompress_gzip(file, path)
            elif size > _CHUNK_BYTES:
                content = _read_in_parallel(path, size)
            else:
                read_limit = size if size or path.is_file() else MAX_PIPE_BYTES + 1
                content = memoryview(file.read(read_limit))
                if len(content) > MAX_PIPE_BYTES:
                    raise InputError(
                        f'{path}: exceeds the pipe limit of {MAX_PIPE_BYTES >> 20} MiB'
                    )
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, 'strerror', None) or error
        raise InputError(f'{path}: cannot be read: {cause}') from None
    return content[3:] if bytes(content[:3]) == codecs.BOM_UTF8 else content


def write_atomic(path: Path, chunks: Iterable[bytes]) -> None:
    """Write `chunks` to a temporary file and rename it, so that a failure preserves `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f'.{path.name}.{uuid.uuid4().hex}.partial')
    try:
        with temporary_path.open('wb') as file:
            file.writelines(chunks)
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def write_directory(root: Path, files: FileContents) -> None:
    """Atomically write each of `files` under `root`."""
    for name, content in files:
        write_atomic(root / sanitize_relative_path(name), [content])


def sanitize_relative_path(name: str) -> PurePosixPath:
    """Convert `name` to a relative path that cannot escape the directory it is joined to."""
    parts = PurePosixPath(name.replace('\\', '/').replace(':', '_').replace('\0', '_')).parts
    return PurePosixPath(*('_' if part == '..' else part for part in parts if part.strip('/')))


def _read_in_parallel(path: Path, size: int) -> memoryview:
    content = np.empty(size, np.uint8).data  # numpy requests huge pages, which reduces page faults

    def read_range(start: int, stop: int) -> None:
        with path.open('rb') as file:
            file.seek(start)
            if file.readinto(content[start:stop]) < stop - start:
                raise EOFError('the file was truncated during the read')

    thread_count = get_thread_count(size * MIN_ROWS_PER_THREAD // _CHUNK_BYTES)
    offsets = [size * index // thread_count for index in range(thread_count + 1)]
    run_parallel([partial(read_range, *span) for span in pairwise(offsets)], thread_count)
    return content


def _decompress_gzip(file: BinaryIO, path: Path) -> memoryview:
    content = bytearray()
    with gzip.open(file) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            content += chunk
            max_size = max(_RATIO_EXEMPT_BYTES, MAX_COMPRESSION_RATIO * file.tell())
            if len(content) > min(max_size, MAX_FILE_BYTES):
                raise InputError(
                    f'{path}: the decompressed size must be at most {MAX_COMPRESSION_RATIO} times '
                    f'the file size, and at most {MAX_FILE_BYTES >> 30} GiB'
                )
    return memoryview(content)
