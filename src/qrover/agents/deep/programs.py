"""How the rules of the network learners are compiled, and kept for later processes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from qrover.core.concurrency import refuse_if_forked
from qrover.core.jax_cache import program_cache


def compiled(method: Callable[..., Any], **keywords: Any) -> Callable[..., Any]:
    """A rule's method, compiled once for each rule."""
    # Sharing one small loop among CPU threads made the updates of wide layers 30 times slower.
    options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    return jax.jit(method, static_argnums=0, compiler_options=options, **keywords)


def cached(method: Callable[..., Any]) -> Callable[..., Any]:
    """The same, with each rule's first program kept on disk. It must hold none of the user's code or data."""
    program, known = compiled(method), set()

    def call(rule: Any, *arguments: Any) -> Any:
        if rule in known:
            return program(rule, *arguments)
        known.add(rule)
        with caching():
            return program(rule, *arguments)

    return call


@contextlib.contextmanager
def caching() -> Iterator[None]:
    """JAX's cache is the whole process's, so it is on only meanwhile, and one that is on is left alone."""
    refuse_if_forked("jax")
    ours = {} if jax.config.values["jax_compilation_cache_dir"] else program_cache()
    before = {name: jax.config.values[name] for name in ours}
    try:
        _configure(ours)
        yield
    finally:
        _configure(before)


def _configure(options: dict[str, Any]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    if options:
        reset_cache()
