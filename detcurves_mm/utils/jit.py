"""JIT compilation with numba, and a disk cache whose failures are never fatal.

numba compiles loops much faster than allocations or whole-array operations. The kernels that every
evaluation needs therefore use `jit_noalloc`, and their callers allocate the arrays.
"""

import hashlib
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import overload, register_jitable

Function = TypeVar('Function', bound=Callable[..., Any])
_TOOLCHAIN = (sys.version, numba.__version__, np.__version__, numba.config.BOUNDSCHECK)
# Kernels in any package may call the kernels, and read the constants, of these packages.
_SHARED_KERNEL_PACKAGES = ('utils', 'ops', 'evaluation')

count_trailing_zeros = trailing_zeros  # an intrinsic: only kernels can call it


def jit_kernel(function: Function) -> Function:
    """Compile `function` on its first call."""
    return _create_dispatcher(function, _nrt=True)


def jit_noalloc(function: Function) -> Function:
    """Compile `function` without reference counting. It must not allocate or return arrays."""
    return _create_dispatcher(function, _nrt=False)


def jit_inline(function: Function) -> Function:
    """Inline `function` into the kernels that call it. Python callers run it uncompiled."""
    return register_jitable(error_model='numpy', forceinline=True, _nrt=False)(function)


def cast_like(values: Any, scalar: Any) -> Any:
    """Cast `values` (an array, a tensor, or a number in a kernel) to the dtype of `scalar`."""
    if isinstance(values, np.ndarray):
        return values.astype(scalar.dtype, copy=False)
    return values.to(getattr(sys.modules['torch'], scalar.dtype.name))


@overload(cast_like)
def _overload_cast_like(values, scalar):  # type: ignore[no-untyped-def]  # must match the lambda
    scalar_type = getattr(np, scalar.name)
    return lambda values, scalar: scalar_type(values)


def _create_dispatcher(function: Function, **options: bool) -> Function:
    compiler = numba.njit(nogil=True, error_model='numpy', no_cfunc_wrapper=True, **options)
    dispatcher = compiler(function)
    with suppress(RuntimeError):  # no cache directory is writable
        dispatcher._cache = _KernelCache(function)
    return dispatcher


class _KernelCache(FunctionCache):
    """Stores each compiled signature in a file named after a hash of all its dependencies.

    numba's own cache numbers its files through a shared index, so concurrent processes can pair a
    signature with the wrong code. It also ignores changes to the modules that a kernel calls.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        source_path = Path(function.__code__.co_filename)
        self._stem = f'{source_path.stem}.{function.__name__}'
        # Hash at import time: the files may be upgraded while a long run executes the old code.
        directories = [Path(__file__).parents[1] / name for name in _SHARED_KERNEL_PACKAGES]
        source_hashes = map(_hash_sources, [*directories, source_path.parent])
        self._source_hash = _hash_bytes(''.join(source_hashes).encode())

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base class would first import every numba extension and scipy's BLAS.
        rtsys.initialize(context)
        try:
            payload = pickle.loads(self._get_path(signature, context.codegen()).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):  # missing or truncated
            return None
        return self._impl.rebuild(context, payload)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not self._impl.check_cachable(compiled):
            return
        path = self._get_path(signature, compiled.codegen)
        temporary_path = path.with_suffix(f'.{uuid.uuid4().hex}')
        with suppress(OSError):  # a full disk must not abort a training run
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                temporary_path.write_bytes(dumps(self._impl.reduce(compiled)))
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
            for cached_path in path.parent.glob(f'{self._stem}-*'):
                if self._source_hash not in cached_path.name:
                    cached_path.unlink()

    def _get_path(self, signature: Any, codegen: Any) -> Path:
        types = tuple(map(str, getattr(signature, 'args', signature)))
        target_hash = _hash_bytes(repr((types, codegen.magic_tuple(), _TOOLCHAIN)).encode())
        return Path(self._cache_path, f'{self._stem}-{self._source_hash}-{target_hash}.nbc')


@cache
def _hash_sources(directory: Path) -> str:
    return _hash_bytes(b''.join(path.read_bytes() for path in sorted(directory.glob('*.py'))))


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
