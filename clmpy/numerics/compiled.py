"""How kernels are compiled: one signature each, on first use, cached on disk.

Kernels are leaves. Python calls them in turn on batches of rows, so each compiles alone and
quickly, and they release the GIL, so batches run on plain threads.
"""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types

from clmpy.errors import ClmError
from clmpy.numerics.collector import uncollected

Function = TypeVar("Function", bound=Callable[..., Any])

FLOAT, INT, BOOL = types.float64, types.int64, types.boolean
# Inputs are declared read-only, which admits writable arrays too.
VECTOR, MATRIX = (types.Array(FLOAT, ndim, "C", readonly=True) for ndim in (1, 2))
CODES, CODE_MATRIX = (types.Array(types.int32, ndim, "C", readonly=True) for ndim in (1, 2))
STRIDED_MATRIX = types.Array(FLOAT, 2, "A", readonly=True)
POSITIONS = types.Array(INT, 1, "C", readonly=True)
OUT_VECTOR, OUT_MATRIX, OUT_STRIDED_MATRIX = FLOAT[::1], FLOAT[:, ::1], FLOAT[:, :]

# Fused multiply-add is the only liberty taken: full fastmath would assume away infinities.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}


def kernel(*signature: types.Type, reorder_sums: bool = False) -> Callable[[Function], Function]:
    """Compile a function for exactly these argument types when it is first called.

    With `reorder_sums`, running totals may be split across vector lanes.
    """
    options = _OPTIONS | ({"fastmath": {"contract", "reassoc"}} if reorder_sums else {})

    def decorate(function: Function) -> Function:
        @functools.cache
        @uncollected()
        def compiled() -> Callable[..., Any]:
            if numba.config.DISABLE_JIT:
                raise ClmError("clmpy's kernels run only when compiled. Unset NUMBA_DISABLE_JIT.")
            jit = functools.partial(numba.njit, [signature], nogil=True, **options)
            try:
                function.__qualname__ = f"{function.__name__}_{_shared_checksum():08x}"
                return jit(cache=True)(function)
            except (OSError, RuntimeError):  # no source to read, or nowhere to write
                return jit()(function)

        return cast(Function, functools.wraps(function)(lambda *args: compiled()(*args)))

    return decorate


@functools.cache
def _shared_checksum() -> int:
    """Sum up the files that are compiled into kernels elsewhere.

    Numba watches only a kernel's own file, so after an upgrade it would load stale code. It names
    the cache after the kernel, and so this goes into every kernel's name.
    """
    shared = (Path(__file__).with_name(name) for name in ("compiled.py", "elementary.py"))
    return zlib.crc32(b"".join(path.read_bytes() for path in shared))


def inlined(function: Function) -> Function:
    """Mark a scalar function that kernels call inside vectorised loops."""
    jit = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    return cast(Function, jit(function))


# An unsigned index spares Numba's check for negative ones.
unsigned: Callable[[Any], int] = numba.uint64
