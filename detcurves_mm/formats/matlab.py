"""A validating reader of MATLAB v6 and v7 files. scipy does not check their sizes and type tags."""

import io
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..utils.errors import InputError
from ..utils.fileio import read_buffer

MAX_DECOMPRESSED_BYTES = 128 * 2**20
_MAX_CELL_DEPTH = 8
_HEADER_BYTES = 128
_MATRIX_TAG_BYTES = 48  # covers all tags of an unnamed 2-D matrix
_MATRIX_TYPE, _COMPRESSED_TYPE = 14, 15
_PRIMITIVE_TYPES = {1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18}
_CELL_CLASS = 1
_PRIMITIVE_CLASSES = {4, *range(6, 16)}
_CLASS_MASK, _COMPLEX_FLAG = 0xFF, 0x800


def load_variables(path: Path, names: Sequence[str]) -> dict[str, Any]:
    """Load numeric arrays, strings, or cell arrays of those.

    Args:
        path: A .mat file.
        names: The required variables. Other variables are skipped.

    Returns:
        The values by name, as `scipy.io.loadmat` returns them.
    """
    from scipy.io import loadmat  # slow to import

    content = read_buffer(path)
    try:
        if bytes(content[_HEADER_BYTES - 4 : _HEADER_BYTES]) != b'\0\1IM':
            raise ValueError("unsupported version; write it with MATLAB's save -v7")
        chunks = [content[:_HEADER_BYTES].tobytes()]
        for matrix in _iterate_variables(content[_HEADER_BYTES:]):
            elements = _iterate_elements(matrix)
            _, _, (_, name) = next(elements), next(elements), next(elements)
            if name.tobytes().decode() in names:
                _validate_matrix(matrix, _MAX_CELL_DEPTH, set())
                chunks += [struct.pack('<2I', _MATRIX_TYPE, len(matrix)), matrix.tobytes()]
        variables = loadmat(io.BytesIO(b''.join(chunks)))
    except Exception as error:  # scipy raises many exception types for corrupt files
        cause = str(error) or 'the file is corrupt'
        raise InputError(f'{path}: cannot be read as a .mat file: {cause}') from None
    if missing_names := [name for name in names if name not in variables]:
        raise InputError(f'{path}: has no variable {missing_names[0]}')
    return variables


def _iterate_variables(content: memoryview) -> Iterator[memoryview]:
    """Yield the decompressed matrix of each top-level variable."""
    remaining_bytes = MAX_DECOMPRESSED_BYTES
    for data_type, data in _iterate_elements(content):
        if data_type == _COMPRESSED_TYPE:
            stream = zlib.decompressobj()
            data = memoryview(stream.decompress(data, remaining_bytes + 1))
            if len(data) <= remaining_bytes and not stream.eof:
                raise ValueError('the file is truncated')
        remaining_bytes -= len(data)
        if remaining_bytes < 0:
            raise ValueError(f'the decompressed size exceeds {MAX_DECOMPRESSED_BYTES >> 20} MiB')
        yield next(_iterate_elements(data))[1] if data_type == _COMPRESSED_TYPE else data


def _iterate_elements(content: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the type and the data of each element, as plain tuples because this loop is hot."""
    offset = 0
    while offset < len(content):
        data_type, size = struct.unpack_from('<2I', content, offset)
        padding = 0 if data_type == _COMPRESSED_TYPE else -size % 8
        start, end = offset + 8, offset + 8 + size + padding
        if data_type >> 16:  # the small element format stores up to 4 bytes inside the tag
            data_type, size = data_type & 0xFFFF, data_type >> 16
            start, end = offset + 4, offset + 8
        if start + size > min(end, len(content)):
            raise ValueError('the file is truncated or corrupt')
        yield data_type, content[start : start + size]
        offset = end


def _validate_matrix(matrix: memoryview, max_depth: int, validated: set[tuple[int, bytes]]) -> None:
    """Raise ValueError for an invalid `matrix`. `validated` caches lengths and tags that passed."""
    if not matrix or (key := (len(matrix), matrix[:_MATRIX_TAG_BYTES].tobytes())) in validated:
        return
    (_, flag_bytes), (_, dimensions), (_, name), *elements = _iterate_elements(matrix)
    shape = struct.unpack(f'<{len(dimensions) // 4}I', dimensions[:32])
    item_count, (flags, _) = math.prod(shape), struct.unpack('<2I', flag_bytes)
    if flags & _CLASS_MASK == _CELL_CLASS:
        is_valid = max_depth > 0 and len(elements) == item_count
        is_valid = is_valid and all(data_type == _MATRIX_TYPE for data_type, _ in elements)
        if is_valid:
            for _, cell in elements:
                _validate_matrix(cell, max_depth - 1, validated)
    else:
        is_valid = (
            flags & (_CLASS_MASK | _COMPLEX_FLAG) in _PRIMITIVE_CLASSES and len(elements) == 1
        )
        if is_valid:
            data_type, data = elements[0]
            is_valid = data_type in _PRIMITIVE_TYPES and item_count <= len(data)
        if len(shape) == 2 and not name:
            validated.add(key)
    if not is_valid or len(shape) < 2 or max(shape) > len(matrix):
        raise ValueError('the file is corrupt, or has types other than numbers, strings and cells')
