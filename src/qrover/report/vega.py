"""The script of Vega, Vega-Lite and Vega-Embed, which makes a page with charts work offline."""

import contextlib
import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import vl_convert

from qrover.core.errors import QroverError
from qrover.storage.commit import save_file

NOTICE = (
    "/* Vega, Vega-Lite, Vega-Embed and D3: (c) their authors, under the BSD 3-Clause and ISC licences. */\n"
)
_PROGRAM = "import sys, vl_convert; sys.stdout.buffer.write(vl_convert.javascript_bundle().encode())"
_bundlers: list[subprocess.Popen[bytes]] = []  # the process that is making the script, if there is one


def _cache_file() -> Path:
    return platformdirs.user_cache_path("qrover") / f"vega-{vl_convert.__version__}.js"  # type: ignore[attr-defined]


@functools.cache
def vega_script() -> str:
    """It takes a second to make, so it is kept in the user's cache folder, if that can be written."""
    with contextlib.suppress(OSError):
        return _cache_file().read_text(encoding="utf-8")
    outputs = [(each.communicate()[0], each.returncode) for each in _bundlers]
    made = next((output.decode() for output, failed in outputs if not failed), None)
    script = NOTICE + (made or vl_convert.javascript_bundle())  # type: ignore[call-arg]
    with contextlib.suppress(QroverError, OSError):
        save_file(_cache_file(), script.encode(), overwrite=True)
    return script


@contextlib.contextmanager
def bundling_meanwhile() -> Iterator[None]:
    """Make the script on another core, if it is not yet kept. A thread would not do, as it holds the GIL."""
    if os.path.exists(_cache_file()):  # noqa: PTH110  unlike Path.exists, it never raises
        yield
        return
    command = [sys.executable, "-P", "-c", _PROGRAM]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as bundler:
        _bundlers.append(bundler)
        try:
            yield
        finally:
            _bundlers.remove(bundler)
            bundler.kill()
