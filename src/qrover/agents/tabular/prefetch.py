"""A hint to the processor, which Numba lacks."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from qrover.core.arrays import Array


def prefetch(array: Array, index: int) -> None:
    """Start loading an item into the cache. It changes no result, and any index is safe."""


@overload(prefetch)
def _compiled(array: Array, index: int) -> Any:
    def hint(array: Array, index: int) -> None:
        _prefetch_address(array.ctypes.data + index * array.itemsize)  # type: ignore[call-arg]

    return hint


@intrinsic
def _prefetch_address(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer, flag = builder.inttoptr(arguments[0], cgutils.voidptr_t), cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, flag(0), flag(3), flag(1)])  # to read, keep near, as data
        return context.get_dummy_value()

    return types.void(types.int64), emit
