"""How every Numba kernel is compiled: without the GIL, without fastmath, and cached where that is safe."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeVar, cast, overload

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import is_jitted

F = TypeVar("F", bound=Callable[..., Any])

# Python runs a loop of this length in less time than Numba takes to load it, let alone compile it.
INTERPRETED_UP_TO = 20_000


@overload
def kernel(function: F, /) -> F: ...
@overload
def kernel(*, allocates: bool = True, inner: bool = False) -> Callable[[F], F]: ...
def kernel(function: Any = None, /, *, allocates: bool = True, inner: bool = False) -> Any:
    """Compile a function on its first call. Division follows NumPy: by zero it gives inf or NaN.

    The cached code is dropped when a kernel, constant or named tuple that it uses changes, in any file.
    A kernel that `allocates` no array counts no references, and is merged into the kernels that call it.
    An `inner` kernel compiles sooner, as only other kernels may call it.
    """
    if function is None:
        return functools.partial(kernel, allocates=allocates, inner=inner)
    options: dict[str, Any] = {
        "nogil": True,
        "error_model": "numpy",
        "no_cfunc_wrapper": True,
        "no_cpython_wrapper": inner,
    }
    if not allocates:
        options |= {"_nrt": False, "forceinline": True}
    compiled = numba.njit(function, **options)
    if is_jitted(compiled):  # it is not under NUMBA_DISABLE_JIT
        with contextlib.suppress(RuntimeError, OSError):  # no folder is writable: compile in each process
            cast(Any, compiled)._cache = _Cache(function)
    return compiled


def sized(function: F, steps: int) -> F:
    """The kernel, or its plain Python where a job of so few steps is not worth compiling."""
    return cast(F, getattr(function, "py_func", function)) if steps <= INTERPRETED_UP_TO else function


def direct(function: F, *like: Any) -> F:
    """The kernel for arguments of exactly these types, without the check of them that costs a microsecond."""
    compiled: Any = function
    return cast(F, compiled.compile(tuple(map(numba.typeof, like)))) if is_jitted(function) else function


class _LabelledFiles:
    """Numba's cache files, with each piece of code labelled by what it was compiled from.

    Numba writes its index before the code, under a name that older code may hold. After a failed write, a
    kill, or a race of two processes, the index alone would vouch for the wrong code.
    """

    def __init__(self, files: Any) -> None:
        self.files, self.stamp, self.flush = files, "", files.flush

    def save(self, key: Any, code: Any) -> None:
        self.files.save(key, ((numba.__version__, self.stamp, key), code))

    def load(self, key: Any) -> Any:
        label, code = self.files.load(key) or (None, None)
        return code if label == (numba.__version__, self.stamp, key) else None


class _Cache(FunctionCache):
    """Numba's own cache watches only the kernel's file, although callees are compiled into it."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file: Any = _LabelledFiles(self._cache_file)
        _file_digest(inspect.getfile(function))  # as it was imported, whatever is edited later

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Stamped now and not at import, since a callee may be defined further down.
        self._cache_file.stamp = self._cache_file.files._source_stamp = _stamp(self._py_func)
        # Numba would first import all that it can compile, SciPy's BLAS included: a third of a second.
        rtsys.initialize(target_context)
        with contextlib.suppress(Exception):  # a damaged or outdated cache costs only a compilation
            return self._load_overload(sig, target_context)
        with contextlib.suppress(OSError):
            self.flush()
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk must not fail the job
            super().save_overload(sig, data)


@functools.cache
def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if Path(path).is_file() else path


def _stamp(function: Any) -> str:
    """A digest of all that is compiled into a kernel."""
    parts, seen, waiting = {_file_digest(__file__)}, {function}, [function]
    while waiting:
        caller = waiting.pop()
        parts.add(_file_digest(inspect.getfile(caller)))
        for name, value in _globals_used(caller):
            callee = value.py_func if is_jitted(value) else value
            # A plain function of this package is compiled into its callers, by `register_jitable`.
            if is_jitted(value) or (inspect.isfunction(value) and value.__module__.startswith("qrover.")):
                waiting += [callee] * (callee not in seen)
                seen.add(callee)
            elif isinstance(value, np.ndarray):
                parts.add(f"{name}={value.tobytes().hex()}")
            elif isinstance(value, int | float | str | tuple | np.generic):
                parts.add(f"{name}={value!r}")
            elif isinstance(value, type) and issubclass(value, tuple):
                parts.add(f"{name}={getattr(value, '_fields', '')}")
    return hashlib.sha256("\n".join(sorted(parts)).encode()).hexdigest()


def _globals_used(function: Any) -> Iterator[tuple[str, Any]]:
    """Each global that a function names or is annotated with, also as `module.name`."""
    names = set(_names(function.__code__))
    yield from function.__annotations__.items()
    for name in names & function.__globals__.keys():
        value = function.__globals__[name]
        if isinstance(value, ModuleType):
            yield from ((f"{name}.{each}", vars(value)[each]) for each in names & vars(value).keys())
        else:
            yield name, value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
