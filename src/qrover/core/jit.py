"""How every Numba kernel is compiled: without the GIL, without fastmath, and cached on disk."""

import functools
import hashlib
import inspect
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast, overload

import numba
from numba import types
from numba.extending import intrinsic, is_jitted, register_jitable

from qrover.core.arrays import Array

P = ParamSpec("P")
T = TypeVar("T")

# Python runs so many steps of a loop in less time than Numba takes to start, let alone to compile it.
INTERPRETED_UP_TO = 40_000
_PACKAGE = Path(__file__).parents[1]
_steps_asked: Counter[object] = Counter()  # of each kernel that may be interpreted


@overload
def kernel(function: Callable[P, T], /) -> Callable[P, T]: ...
@overload
def kernel(*, inline: bool) -> Callable[[Callable[P, T]], Callable[P, T]]: ...
def kernel(function: Callable[..., object] | None = None, /, *, inline: bool = False) -> object:
    """Compile a function on its first call. Division follows NumPy: by zero it gives inf or NaN.

    An `inline` kernel is merged into the kernels that call it.
    """
    if function is None:
        return functools.partial(kernel, inline=inline)
    # Numba's cache watches only a kernel's own file, although kernels and constants from other files are
    # compiled into it. It names its files after the function, so the name carries a digest of those too.
    function.__qualname__ += "_" + _source_digest(Path(inspect.getfile(function)))
    compile = functools.partial(numba.njit, function, nogil=True, error_model="numpy", forceinline=inline)
    try:
        return compile(cache=True)
    except RuntimeError:  # no folder is writable, so each process compiles for itself
        return compile()


def inner_kernel(function: Callable[P, T]) -> Callable[P, T]:
    """A function that is merged into the kernels that call it, and that Python runs as it is.

    It gets no compiled entry from Python, which would take longer to compile than the function itself.
    """
    return cast("Callable[P, T]", register_jitable(forceinline=True, error_model="numpy")(function))


def compiled_if_large(function: Callable[P, T], steps: int) -> Callable[P, T]:
    """The kernel for a call of so many steps, or its plain Python until it is worth starting Numba for.

    This is tiered compilation: a kernel is compiled once its calls add up to enough, or another has been,
    since Numba has then started. Both forms round alike, so the choice never changes a result.
    """
    _steps_asked[function] += steps
    hot = max([*_steps_asked.values()]) > INTERPRETED_UP_TO
    return function if hot else getattr(function, "py_func", function)


def specialised(function: Callable[P, T], *like: object) -> Callable[P, T]:
    """The kernel for arguments of exactly these types, without the check of them that costs a microsecond."""
    if not is_jitted(function):  # as under NUMBA_DISABLE_JIT
        return function
    return cast("numba.core.dispatcher.Dispatcher", function).compile(tuple(map(numba.typeof, like)))


@intrinsic
def _as_pointer(_: object, address: types.Integer) -> tuple[object, Callable[..., object]]:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> object:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate


@register_jitable(forceinline=True)
def borrowed(array: Array) -> Array:
    """A view of a contiguous array for use inside one call of a kernel, which must not return it.

    Numba counts the references to an array each time that a kernel passes it on, which can take longer than
    a step of Q-learning. This view does not own its memory, so it has no count.
    """
    return numba.carray(_as_pointer(array.ctypes.data), array.shape, array.dtype)  # type: ignore[call-arg]


@functools.cache
def _source_digest(file: Path) -> str:
    """A digest of a file, and of the package's modules that it imports at its top, however indirectly."""
    source = file.read_bytes() if file.is_file() else b""
    digest = hashlib.sha256(source)
    for module, first_name in re.findall(r"^from qrover\.(\S+) import (\w*)", source.decode(), re.MULTILINE):
        path = _PACKAGE.joinpath(*module.split("."))
        digest.update(
            _source_digest((path / first_name if path.is_dir() else path).with_suffix(".py")).encode()
        )
    return digest.hexdigest()[:12]
