"""The script of Vega, Vega-Lite and Vega-Embed, which makes a page with charts work offline."""

import contextlib
import functools

import platformdirs
import vl_convert

from qrover.core.errors import QroverError
from qrover.storage.commit import save_file

NOTICE = (
    "/* Vega, Vega-Lite, Vega-Embed and D3: (c) their authors, under the BSD 3-Clause and ISC licences. */\n"
)


@functools.cache
def vega_script() -> str:
    """It takes a second to make, so it is kept in the user's cache folder, if that can be written."""
    file = platformdirs.user_cache_path("qrover") / f"vega-{vl_convert.__version__}.js"  # type: ignore[attr-defined]
    with contextlib.suppress(OSError):
        return file.read_text(encoding="utf-8")
    script = NOTICE + vl_convert.javascript_bundle()  # type: ignore[call-arg]
    with contextlib.suppress(QroverError, OSError):
        save_file(file, script.encode(), overwrite=True)
    return script
