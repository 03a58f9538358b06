"""Loading of `torch.save` archives without importing or calling anything that they reference."""

import pickle
import pickletools
import re
import zipfile
import zlib
from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

import torch

from ..utils.errors import InputError

MAX_UNCOMPRESSED_BYTES = 16 * 2**30
MAX_PICKLE_BYTES = 2**27  # tensor data is stored in separate archive members
# The exceptions that code raises when it processes a malformed checkpoint.
MALFORMED_DATA_ERRORS = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)
_STORAGE_DTYPES = {
    'BFloat16': torch.bfloat16,
    'Bool': torch.bool,
    'Byte': torch.uint8,
    'Double': torch.float64,
    'Float': torch.float32,
    'Half': torch.float16,
    'Int': torch.int32,
    'Long': torch.int64,
}
# The globals that load as stubs: module classes, and the types of training metadata.
_STUBBED_GLOBALS = re.compile(
    r"""(models|utils|ultralytics|torch\.nn\.modules)\.[\w.]+
    | (builtins|__builtin__)\.(set|frozenset|getattr|slice|range|bytes|complex|object|list|dict)
    | numpy\.(dtype|ndarray|_?core\.multiarray\.(_reconstruct|scalar))
    | pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path
    | torch\.(Size|device) | argparse\.Namespace | types\.SimpleNamespace
    | datetime\.datetime | _codecs\.encode""",
    re.VERBOSE,
)


class ObjectStub:
    """An inert replacement for a pickled object, with its `class_path` and its `state`."""

    class_path = ''

    def __init__(self, *_arguments: Any) -> None:
        pass

    def __call__(self, *_arguments: Any) -> NoReturn:
        raise pickle.UnpicklingError('it calls a method, which could run code; nothing was run')

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load_checkpoint(path: Path) -> Any:
    """Load a checkpoint in PyTorch's zip format.

    Args:
        path: The file that `torch.save` wrote.

    Returns:
        The saved object, composed of tensors, containers, scalars and `ObjectStub`s.

    Raises:
        InputError: If the file is malformed, is too large, or references a disallowed global.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            [pickle_name] = [name for name in archive.namelist() if name.endswith('/data.pkl')]
            total_size = sum(member.file_size for member in archive.infolist())
            pickle_size = archive.getinfo(pickle_name).file_size
            if total_size > MAX_UNCOMPRESSED_BYTES or pickle_size > MAX_PICKLE_BYTES:
                raise InputError(
                    f'{path}: an uncompressed checkpoint can have at most '
                    f'{MAX_UNCOMPRESSED_BYTES:,} bytes and its pickle {MAX_PICKLE_BYTES:,}, got '
                    f'{total_size:,} and {pickle_size:,}'
                )
            _check_memo_indices(archive.read(pickle_name))
            with archive.open(pickle_name) as file:
                return _StubUnpickler(file, archive, pickle_name.removesuffix('.pkl'), path).load()
    except InputError:
        raise
    except OSError as error:
        raise InputError(f'{path}: cannot be read: {error.strerror or error}') from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        pickle.UnpicklingError,
        *MALFORMED_DATA_ERRORS,
    ) as error:
        raise InputError(
            f'{path}: not a YOLOv5 detector: not a complete checkpoint of PyTorch 1.6 or later '
            f'({error})'
        ) from None


class _StubUnpickler(pickle.Unpickler):
    def __init__(
        self, file: IO[bytes], archive: zipfile.ZipFile, storage_directory: str, path: Path
    ) -> None:
        super().__init__(file)
        self._archive, self._storage_directory, self._path = archive, storage_directory, path
        self._storages: dict[str, torch.Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        class_path = f'{module}.{name}'
        if class_path == 'collections.OrderedDict':
            return OrderedDict
        if class_path == 'torch._utils._rebuild_tensor_v2':
            return partial(_rebuild_tensor)  # a new wrapper, because a pickle can set attributes
        if class_path == 'torch._utils._rebuild_parameter':
            return lambda tensor, *_: tensor
        if module == 'torch' and name.removesuffix('Storage') in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name.removesuffix('Storage')]
        if _STUBBED_GLOBALS.fullmatch(class_path):
            return type('ObjectStub', (ObjectStub,), {'class_path': class_path})
        raise InputError(
            f'{self._path}: the pickle references {class_path!r}, which could run code and is not '
            'part of a YOLOv5 detector. Nothing was run.'
        )

    def persistent_load(self, persistent_id: Any) -> torch.Tensor:
        _, dtype, key, *_ = persistent_id
        if key not in self._storages:
            content = bytearray(self._archive.read(f'{self._storage_directory}/{key}'))
            empty = torch.empty(0, dtype=dtype)
            self._storages[key] = torch.frombuffer(content, dtype=dtype) if content else empty
        return self._storages[key]


def _check_memo_indices(content: bytes) -> None:
    """Reject a corrupt memo index, for which the unpickler would allocate a table that large."""
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name in ('PUT', 'LONG_BINPUT') and int(argument or 0) > len(content):
            raise pickle.UnpicklingError(
                f'the memo index {argument} exceeds the size of the pickle'
            )


def _rebuild_tensor(
    storage: torch.Tensor, offset: int, shape: Any, strides: Any, *_: Any
) -> torch.Tensor:
    return torch.as_strided(storage, shape, strides, offset)  # checks the storage bounds
