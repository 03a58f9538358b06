"""File ownership: a writer modifies only files that this package wrote, and never an input.

Each output directory has a manifest of SHA-256 digests. A file is owned if its content matches the
manifest. `signatures` identifies the output of releases that wrote no manifest.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import sys
import time
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ..structures.records import Records
from ..utils.errors import InputError
from ..utils.fileio import FileContents, PathLike, sanitize_relative_path, write_atomic
from ..utils.progress import show_progress
from . import signatures

MANIFEST_FILE = '.detcurves-manifest.json'
_STAGING_NAME = re.compile(r'\.[0-9a-f]{12}\.(partial|replaced)|\..+\.[0-9a-f]{32}\.partial')
_STALE_AGE_SECONDS = 24 * 3600  # applies only where the file system has no locks


class FileIdentity(NamedTuple):
    """A key that is equal for all paths to a file, including symbolic and hard links."""

    device: int
    inode: int
    size: int
    modification_time: int


class InputSource(NamedTuple):
    """Input paths, and the working directory that the relative ones refer to."""

    working_directory: str
    paths: tuple[str, ...]

    @classmethod
    def from_paths(cls, paths: Iterable[PathLike | None]) -> 'InputSource':
        """Return the source for `paths`, without the empty ones."""
        return cls(str(Path.cwd()), tuple(os.fspath(path) for path in paths if path))


# Keyed by the `id` of a column array, because `dataclasses.replace` preserves the arrays.
_column_sources: dict[int, set[InputSource]] = {}
_process_sources: set[InputSource] = set()
_written_files: set[FileIdentity | None] = set()


def register_sources(records: Records, sources: Collection[InputSource]) -> None:
    """Record that `records` were read from `sources`."""
    _process_sources.update(sources)
    for column in records.columns.values():
        if id(column) not in _column_sources:
            weakref.finalize(column, _column_sources.pop, id(column), None)
        _column_sources.setdefault(id(column), set()).update(sources)


def get_sources(records: Records) -> set[InputSource]:
    """Return the registered sources of `records`; empty if they were built in memory."""
    columns = records.columns.values()
    return {source for column in columns for source in _column_sources.get(id(column), ())}


class InputFiles:
    """The files that a command or function has read, and therefore must not modify.

    Args:
        records: Records whose source files and images are inputs.
        paths: Additional input files.
        include_process: Also include every file that this process has read records from and did
            not write. Implied if some `records` have no known source, as after `select_images`.
    """

    def __init__(
        self,
        records: Iterable[Records] = (),
        paths: Iterable[PathLike | None] = (),
        include_process: bool = False,
    ) -> None:
        self._sources = {InputSource.from_paths(paths)}
        for record_set in records:
            sources = get_sources(record_set)
            include_process = include_process or not sources
            self._sources |= {*sources, InputSource.from_paths(record_set.catalog.image_paths)}
        self._process_sources = set(_process_sources) if include_process else set()

    def __contains__(self, path: Path) -> bool:
        identity = _get_identity(path)
        return identity is not None and identity in self._identities

    @cached_property
    def _identities(self) -> set[FileIdentity | None]:
        def get_identities(sources: set[InputSource]) -> set[FileIdentity | None]:
            return {
                _get_identity(Path(source.working_directory, path))
                for source in sources
                for path in source.paths
            }

        process_inputs = get_identities(self._process_sources) - _written_files
        return get_identities(self._sources) | process_inputs


class OutputDirectory:
    """A snapshot of which files in a directory may be replaced.

    Args:
        path: The directory. It need not exist.
        inputs: Files that must not be replaced, even if they are owned.
    """

    def __init__(self, path: Path, inputs: InputFiles | None = None) -> None:
        self.path, self._inputs = path, inputs or InputFiles()

    def is_replaceable(self, name: str) -> bool:
        """Return whether the file `name` exists, is owned, and is not an input."""
        return self._is_owned(name, self.path / name) and self.path / name not in self._inputs

    def find_conflict(self, name: str) -> str | None:
        """Return the reason why the file `name` must not be written, or None."""
        return _find_conflict(
            self.path / name, self._inputs, lambda path: self._is_owned(name, path)
        )

    def check_names(self, names: Iterable[str]) -> None:
        """Raise InputError if writing the files `names` would modify an input or a user's file."""
        if not next(filter(os.path.lexists, (self.path, *self.path.parents))).is_dir():
            raise InputError(f'{self.path}: cannot be written: {os.strerror(errno.ENOTDIR)}')
        for name in signatures.RECORD_FILES:
            if self.path / name in self._inputs and name in self._digests:
                raise InputError(
                    f'{self.path / name}: is an input, so its run directory {self.path} cannot '
                    'also be the output directory. Choose another output directory.'
                )
        for name in names:
            _raise_on_conflict(self.find_conflict(name))

    def check_staged_files(self, digests: Mapping[str, str]) -> list[str]:
        """Check new files, given by name and digest, for conflicts.

        Returns:
            The names to write. A file that already has the new content is omitted.
        """
        names = []
        for name, digest in digests.items():
            path = self.path / name
            old_digest = compute_digest(path)
            is_input = bool(old_digest) and path in self._inputs
            if old_digest == digest and not is_input:
                continue
            if is_input or old_digest not in self._digests.get(name, ()) or path.is_symlink():
                _raise_on_conflict(self.find_conflict(name))
            names.append(name)
        return names

    @contextmanager
    def update_manifest(
        self, digests: Mapping[str, str], removed_names: Collection[str] = ()
    ) -> Iterator[None]:
        """Record the new files' `digests` around a block that moves them into the directory.

        During the block the manifest lists the old and the new content, so that a killed run
        leaves no file unowned. The caller holds the directory's lock.
        """
        old_digests = self._digests
        combined = {name: [*old_digests.get(name, []), digest] for name, digest in digests.items()}
        self._write_manifest(old_digests | combined)
        yield
        retained = {name: old_digests[name] for name in old_digests if name not in removed_names}
        self._write_manifest(retained | {name: [digest] for name, digest in digests.items()})
        _written_files.update(_get_identity(self.path / name) for name in digests)

    def remove_stale_staging(self, subdirectory: Path = Path()) -> None:
        """Delete the staging files of killed runs. The caller holds the directory's lock."""
        for path in list((self.path / subdirectory).glob('.*')):
            if not _STAGING_NAME.fullmatch(path.name) or path.is_symlink():
                continue
            with suppress(OSError):
                if not _is_stale(path.with_suffix('.partial')):
                    continue
                if path.is_file():
                    path.unlink()
                elif path.suffix == '.partial':
                    shutil.rmtree(path)
                else:
                    self._remove_owned_files(path)

    def _remove_owned_files(self, directory: Path) -> None:
        """Delete only owned files, because earlier releases also moved users' files here."""
        released_names = signatures.find_released_files(directory)
        for path in list(directory.rglob('*')):
            name = path.relative_to(directory).as_posix()
            if (name in released_names or self._is_owned(name, path)) and path not in self._inputs:
                path.unlink()
        for parent, _, _ in os.walk(directory, topdown=False):
            Path(parent).rmdir()

    def _is_owned(self, name: str, path: Path) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        if name in self._digests:
            return compute_digest(path) in self._digests[name]
        return signatures.is_overlay(path)

    @cached_property
    def _digests(self) -> dict[str, list[str]]:
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            files = json.loads((self.path / MANIFEST_FILE).read_bytes())['files']
            return {name: list(digests) for name, digests in files.items()}
        names = signatures.find_released_files(self.path)
        return {name: [compute_digest(self.path / name)] for name in names}

    def _write_manifest(self, digests: Mapping[str, list[str]]) -> None:
        content = json.dumps({'format_version': 1, 'files': digests})
        write_atomic(self.path / MANIFEST_FILE, [content.encode()])


def check_target(
    path: Path, inputs: InputFiles, is_owned: Callable[[Path], bool] = Path.is_file
) -> None:
    """Raise InputError if `path` is an input, or exists and `is_owned(path)` is false."""
    _raise_on_conflict(_find_conflict(path, inputs, is_owned))


def check_no_inputs(directories: Iterable[Path], inputs: InputFiles) -> None:
    """Raise InputError if one of `directories` directly contains an input."""
    for directory in directories:
        for path in sorted(directory.glob('*')):
            if path in inputs:
                raise InputError(
                    f'{path}: is an input, so no images can be written to {directory}. Choose '
                    'another output directory.'
                )


def write_file(path: Path, chunks: Iterable[bytes], inputs: InputFiles) -> None:
    """Atomically write a file that the caller named, replacing any file that is not an input."""
    check_target(path, inputs)
    path.parent.mkdir(parents=True, exist_ok=True)
    with create_staging_directory(path.parent, inputs) as staging_directory:
        write_atomic(staging_directory / path.name, chunks)
        (staging_directory / path.name).replace(path)
    _written_files.add(_get_identity(path))


def write_files(directory: Path, files: FileContents, inputs: InputFiles) -> None:
    """Write `files` under `directory`. On a conflict, raise InputError and modify no file."""
    OutputDirectory(directory).check_names(())
    directory.mkdir(parents=True, exist_ok=True)
    with create_staging_directory(directory, inputs) as staging_directory:
        digests, subdirectories = {}, set()
        with show_progress('writing', None, 'files') as advance:
            for name, content in files:
                name = str(sanitize_relative_path(name))
                if (subdirectory := name.rpartition('/')[0]) not in subdirectories:
                    subdirectories.add(subdirectory)
                    (staging_directory / subdirectory).mkdir(parents=True, exist_ok=True)
                (staging_directory / name).write_bytes(content)
                digests[name] = hashlib.sha256(content).hexdigest()
                advance(1)
        with lock_path(directory):
            output = OutputDirectory(directory, inputs)
            names = output.check_staged_files(digests)
            for subdirectory in subdirectories - {''}:
                output.remove_stale_staging(Path(subdirectory))
            with output.update_manifest({name: digests[name] for name in names}):
                move_files(names, staging_directory, directory)


@contextmanager
def create_staging_directory(directory: Path, inputs: InputFiles | None = None) -> Iterator[Path]:
    """Yield a temporary subdirectory of `directory`, and delete those of killed runs.

    It stays locked while in use, which distinguishes it from a killed run's. If it cannot be
    created, the error is raised by the first write into it.
    """
    path = directory / f'.{uuid.uuid4().hex[:12]}.partial'
    with ExitStack() as stack:
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            with lock_path(directory):
                OutputDirectory(directory, inputs).remove_stale_staging()
                path.mkdir()
                stack.enter_context(lock_path(path))
        stack.callback(shutil.rmtree, path, ignore_errors=True)
        yield path


@contextmanager
def lock_path(path: Path, is_blocking: bool = True) -> Iterator[bool]:
    """Hold an exclusive lock on `path`, and yield whether the file system supports locks.

    Raises:
        BlockingIOError: `is_blocking` is false and another run holds the lock.
    """
    with ExitStack() as stack:
        is_locked = False
        if sys.platform != 'win32':
            import fcntl

            try:
                descriptor = os.open(path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if is_blocking else fcntl.LOCK_NB))
                # A forked data loader shares the descriptor, so closing it would not unlock.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                is_locked = True
            except BlockingIOError:
                raise
            except OSError:  # some network file systems have no locks
                pass
        yield is_locked


def move_files(names: Collection[str], source: Path, target: Path) -> None:
    """Move the files `names` from the directory `source` to `target`, in that order."""
    for subdirectory in {name.rpartition('/')[0] for name in names}:
        (target / subdirectory).mkdir(parents=True, exist_ok=True)
    for name in names:
        try:
            (source / name).replace(target / name)
        except OSError as error:
            if error.errno != errno.EXDEV:  # a subdirectory may be on another file system
                raise
            write_atomic(target / name, [(source / name).read_bytes()])
            (source / name).unlink()


def compute_digest(path: Path) -> str:
    """Return the SHA-256 digest of a file, or '' if `path` is not a readable regular file."""
    if path.is_file():
        with suppress(OSError), path.open('rb') as file:
            digest = hashlib.sha256()
            while chunk := file.read(2**20):
                digest.update(chunk)
            return digest.hexdigest()
    return ''


def _find_conflict(path: Path, inputs: InputFiles, is_owned: Callable[[Path], bool]) -> str | None:
    if not os.path.lexists(path):
        return None
    if path in inputs:
        return f'{path}: is an input, and cannot be overwritten'
    if not is_owned(path):
        return f'{path}: exists, and was not written by detcurves or was modified since'
    return None


def _raise_on_conflict(conflict: str | None) -> None:
    if conflict:
        raise InputError(f'{conflict}. Choose another output path, or move this file.')


def _get_identity(path: Path) -> FileIdentity | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return FileIdentity(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


def _is_stale(staging_path: Path) -> bool:
    if not staging_path.exists():
        return True
    try:
        with lock_path(staging_path, is_blocking=False) as is_locked:
            return is_locked or time.time() - staging_path.stat().st_mtime > _STALE_AGE_SECONDS
    except BlockingIOError:
        return False
