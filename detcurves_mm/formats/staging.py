"""Staged replacement of a set of files, so that a directory never mixes two evaluations."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .ownership import (
    InputFiles,
    OutputDirectory,
    compute_digest,
    create_staging_directory,
    lock_path,
    move_files,
)


@contextmanager
def stage_files(
    directory: Path,
    stale_names: Sequence[str],
    archive_directory: Path | None = None,
    should_commit: Callable[[], bool] = lambda: True,
    *,
    inputs: InputFiles | None = None,
    on_conflict: Callable[[Path, str], None] | None = None,
) -> Iterator[Path]:
    """Yield a staging directory, and move its files to `directory` if the block succeeds.

    Args:
        directory: The output directory.
        stale_names: Owned files to remove even if there is no new version. The first is removed
            first and added last, so its presence marks a complete set.
        archive_directory: If set, replaced files are moved to a new subdirectory of it.
        should_commit: Called under the directory's lock. If it returns False, no file is moved.
        inputs: Files that must not be modified.
        on_conflict: Called with each staged file that cannot be moved, and the reason. Without
            it, a conflict raises InputError and no file is moved.
    """
    with create_staging_directory(directory, inputs) as staging_directory:
        yield staging_directory
        digests = {path.name: compute_digest(path) for path in staging_directory.glob('*')}
        if not digests:
            return
        with lock_path(directory):
            if not should_commit():
                return
            output = OutputDirectory(directory, inputs)
            if on_conflict:
                for name in list(digests):
                    if conflict := output.find_conflict(name):
                        on_conflict(staging_directory / name, conflict)
                        del digests[name]
            else:
                output.check_names(digests)
            names = list(dict.fromkeys([*stale_names, *digests]))
            old_names = [name for name in names if output.is_replaceable(name)]
            new_names = [name for name in reversed(names) if name in digests]
            backup_directory = staging_directory.with_suffix('.replaced')
            with output.update_manifest(digests, old_names):
                move_files(old_names, directory, backup_directory)
                move_files(new_names, staging_directory, directory)
                if archive_directory and old_names:
                    archive_directory.mkdir(exist_ok=True)
                    archive_name = f'{directory.name}_{backup_directory.stem[1:]}'
                    shutil.move(backup_directory, archive_directory / archive_name)
                shutil.rmtree(backup_directory, ignore_errors=True)
