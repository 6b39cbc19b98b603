"""Where compiled programs are kept."""

import contextlib
import os
from typing import Any


def program_cache() -> dict[str, Any]:
    """The options that have JAX keep its programs in the user's cache folder; none if that is read-only."""
    import platformdirs

    folder = platformdirs.user_cache_path("qrover") / "jax"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    options = {"jax_compilation_cache_dir": str(folder), "jax_persistent_cache_min_compile_time_secs": 0.1}
    return options if os.access(folder, os.W_OK) else {}
