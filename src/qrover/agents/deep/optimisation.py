"""How updates are made with JAX: the optimiser, compilation, and the cache of compiled programs.

JAX takes half a second to load, so these modules import it where it is first used. That lets each algorithm
keep its settings beside its code, where `--help` can read them.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import NamedTuple, Self, TypeVar

import numpy as np

from qrover.core.arrays import Array, Arrays
from qrover.core.concurrency import refuse_if_forked, uninterrupted
from qrover.core.errors import InputError
from qrover.core.jax_cache import program_cache
from qrover.rl import Tensor

T = TypeVar("T")


class AdamState(NamedTuple):
    count: Tensor
    first_moment: Tensor
    second_moment: Tensor

    @classmethod
    def initial(cls, weights: Array) -> Self:
        """Optax's own `init` would compile a program."""
        return cls(np.zeros((), np.int32), np.zeros_like(weights), np.zeros_like(weights))


def adamw_step(
    weights: Tensor, gradient: Tensor, state: AdamState, learning_rate: Tensor, weight_decay: Tensor = 0.0
) -> tuple[Tensor, AdamState]:
    """One step of AdamW (Loshchilov and Hutter, 2019) on a flat vector of weights."""
    import optax

    optimiser = optax.adamw(learning_rate, weight_decay=weight_decay)
    whole_state = optax.ScaleByAdamState(*state), *optimiser.init(weights)[1:]
    change, (adam, *_) = optimiser.update(gradient, whole_state, weights)
    return optax.apply_updates(weights, change), AdamState(*adam)


def load_jax() -> None:
    refuse_if_forked("jax")
    with uninterrupted():  # JAX aborts the process if it is interrupted while it loads
        import jax  # noqa: F401
        import optax  # noqa: F401


@functools.cache
def jitted(method: Callable[..., T], donated: tuple[int, ...] = ()) -> Callable[..., T]:
    """A method, compiled once for each value of its hashable `self`."""
    import jax

    # Sharing one small loop among CPU threads made the updates of wide layers 30 times slower.
    options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return jax.jit(method, static_argnums=0, donate_argnums=donated, compiler_options=options)


def cached_on_disk(method: Callable[..., T]) -> Callable[..., T]:
    """As `jitted`, with each first program kept on disk. It must hold none of the user's code or data."""
    known: set[Hashable] = set()

    @functools.wraps(method)
    def call(rule: Hashable, *arguments: object) -> T:
        if rule in known:
            return jitted(method)(rule, *arguments)
        known.add(rule)
        with compilation_cache():
            return jitted(method)(rule, *arguments)

    return call


@contextlib.contextmanager
def compilation_cache() -> Iterator[None]:
    """JAX's cache is the whole process's, so it is on only meanwhile, and one that is on is left alone."""
    load_jax()
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    def configure(options: Mapping[str, object]) -> None:
        for name, value in options.items():
            jax.config.update(name, value)
        if options:
            reset_cache()

    ours = {} if getattr(jax.config, "jax_compilation_cache_dir", None) else program_cache()
    before = {name: getattr(jax.config, name) for name in ours}
    try:
        configure(ours)
        yield
    finally:
        configure(before)


def named_arrays(tree: object) -> Arrays:
    """The leaves of nested named tuples, each under its path, such as "optimiser/count"."""
    import jax

    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(x) for path, x in leaves}


def from_named_arrays(like: T, arrays: Arrays) -> T:
    import jax

    expected = named_arrays(like)
    if {name: x.shape for name, x in expected.items()} != {name: x.shape for name, x in arrays.items()}:
        raise InputError("the simulator's observations or actions have changed since the run began")
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in expected])
