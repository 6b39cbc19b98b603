import os
import subprocess
import sys

import numpy as np

from qrover.core import jit

CALLEE = "from qrover.core.jit import kernel\n@kernel\ndef inner(x):\n    return x + {}\n"
CALLER = """
import callee
from constants import SCALE
from qrover.core.jit import kernel
@kernel
def outer(x):
    return SCALE * callee.inner(x)
print(outer(1), len(outer.stats.cache_hits))
"""
LOADER = """
import sys
import numpy as np
from qrover.core.jit import kernel
@kernel
def steps(n):
    return np.arange(n)
print(steps(4).sum(), "numba.np.arraymath" in sys.modules)
"""


def test_the_cache_follows_callees_and_constants_in_other_files_and_nothing_else(tmp_path):
    def run(**files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        command = [sys.executable, "-B", "caller.py"]
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout.split()

    assert run(callee=CALLEE.format(1), caller=CALLER, constants="SCALE = 10") == ["20", "0"]
    assert run(constants="SCALE = 10\nUNUSED = 1") == ["20", "1"]
    assert run(callee=CALLEE.format(2)) == ["30", "0"]
    assert run(constants="SCALE = 100") == ["300", "0"]

    # Only the index is written: the code that it names is still that of the run before.
    old = {file: file.read_bytes() for file in tmp_path.rglob("*.nbc")}
    assert run(callee=CALLEE.format(3)) == ["400", "0"]
    for file, content in old.items():
        file.write_bytes(content)
    assert (run(), run()) == (["400", "0"], ["400", "1"])


def test_a_kernel_runs_where_no_cache_can_be_written(monkeypatch):
    def read_only(self):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", read_only)
    ratio = jit.kernel(lambda a, b: a / b)
    assert ratio.stats.cache_path is None
    assert ratio(-1.0, 0.0) == -np.inf


def test_a_small_job_is_not_compiled():
    double = jit.kernel(lambda x: 2 * x)
    assert jit.compiled_if_large(double, 10)(4) == 8
    assert not double.signatures
    assert jit.compiled_if_large(double, 10**6) is double


def test_loading_a_cached_kernel_does_not_load_the_compiler(tmp_path):
    (tmp_path / "job.py").write_text(LOADER)
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first, later = (subprocess.check_output([sys.executable, "job.py"], cwd=tmp_path, env=env) for _ in "12")
    assert (first.split(), later.split()) == ([b"6", b"True"], [b"6", b"False"])
