"""How kernels are compiled: one signature each, on first use, cached on disk.

No kernel calls another. Python calls them in turn on batches of rows, so each compiles alone and
quickly, and they release the GIL, so batches run on plain threads. This is the only module
that relies on the internals of Numba or llvmlite.
"""

import contextlib
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from clmpy.errors import ClmError

Function = TypeVar("Function", bound=Callable[..., Any])

FLOAT, INT, BOOL = types.float64, types.int64, types.boolean
# Inputs are declared read-only, which admits writable arrays too.
VECTOR, MATRIX = (types.Array(FLOAT, ndim, "C", readonly=True) for ndim in (1, 2))
CODES, CODE_MATRIX = (types.Array(types.int32, ndim, "C", readonly=True) for ndim in (1, 2))
STRIDED_MATRIX = types.Array(FLOAT, 2, "A", readonly=True)
STRIDED_CODES = types.Array(types.int32, 2, "A", readonly=True)
OUT_CODES = types.int32[::1]
POSITIONS = types.Array(INT, 1, "C", readonly=True)
OUT_VECTOR, OUT_MATRIX, OUT_STRIDED_MATRIX = FLOAT[::1], FLOAT[:, ::1], FLOAT[:, :]

# Fused multiply-add is the only fast-math flag: full fastmath would assume away infinities.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}
# These are compiled into the kernels of other files.
_SHARED_SOURCES = Path(__file__), Path(__file__).with_name("elementary.py")


def kernel(*signature: types.Type, reorder_sums: bool = False) -> Callable[[Function], Function]:
    """Compile a function for exactly these argument types when it is first called.

    `POSITIONS` may be integers of any width, since NumPy's default depends on the platform.
    With `reorder_sums`, running totals may be split across vector lanes.
    """
    options = _OPTIONS | ({"fastmath": {"contract", "reassoc"}} if reorder_sums else {})
    jit = functools.partial(numba.njit, [signature], nogil=True, **options)
    positions = [k for k, kind in enumerate(signature) if kind == POSITIONS]

    def decorate(function: Function) -> Function:
        # Numba names the cache after the kernel. It checks only the kernel's own file, and only at
        # the first call, when an upgrade may have replaced it. So the name identifies the source
        # that was imported.
        checksum = _checksum(function.__code__.co_filename, *_SHARED_SOURCES)
        function.__qualname__ = f"{function.__name__}_{checksum}"
        compiled = functools.cache(lambda: _compile(function, jit, cache=bool(checksum)))

        def call(*args: Any) -> Any:
            for k in positions:
                args = (*args[:k], args[k].astype(np.int64, copy=False), *args[k + 1 :])
            return compiled()(*args)

        return cast(Function, functools.wraps(function)(call))

    return decorate


@functools.cache
def _checksum(*paths: str | Path) -> str:
    """Return a checksum of source files, or "" if they are not on disk."""
    try:
        return f"{zlib.crc32(b''.join(Path(path).read_bytes() for path in paths)):08x}"
    except OSError:
        return ""


def _compile(function: Callable[..., Any], jit: Callable[..., Any], cache: bool) -> Any:
    """Load a kernel from the cache, or compile it. A damaged cache entry is replaced."""
    if numba.config.DISABLE_JIT:
        raise ClmError("clmpy's kernels run only when compiled. Unset NUMBA_DISABLE_JIT.")
    if cache:
        with contextlib.suppress(Exception):  # unpickling a damaged file can raise anything
            return jit(cache=True)(function)
        with contextlib.suppress(OSError, RuntimeError):  # nowhere to write
            FunctionCache(function).flush()
            return jit(cache=True)(function)
    return jit()(function)


def inlined(function: Function) -> Function:
    """Mark a scalar function that kernels call inside vectorised loops."""
    jit = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
    return cast(Function, jit(function))


# An unsigned index spares Numba's check for negative ones.
unsigned: Callable[[Any], int] = numba.uint64


@intrinsic
def to_bits(_context: Any, x: Any) -> Any:
    """Reinterpret a float64 as an int64."""
    return types.int64(x), _bitcast(ir.IntType(64))


@intrinsic
def from_bits(_context: Any, bits: Any) -> Any:
    """Reinterpret an int64 as a float64."""
    return types.float64(bits), _bitcast(ir.DoubleType())


def _bitcast(target: ir.Type) -> Callable[..., Any]:
    return lambda _context, builder, _signature, args: builder.bitcast(args[0], target)


@intrinsic
def polynomial(_context: Any, x: Any, coefficients: Any) -> Any:
    """Return Σ coefficients[k] xᵏ by Estrin's scheme, whose products can run in parallel."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        power, array = args
        terms = [builder.extract_value(array, k) for k in range(len(coefficients))]
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            unpaired = terms[-1:] if len(terms) % 2 else []
            terms = [builder.fadd(low, builder.fmul(high, power)) for low, high in pairs] + unpaired
            power = builder.fmul(power, power)
        return terms[0]

    return types.float64(x, coefficients), emit
