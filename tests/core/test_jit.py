import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numba
import numpy as np

from qrover.core import jit

CALLEE = """
from qrover.constants import STEP
from qrover.core.jit import kernel
@kernel
def inner(x):
    return x + STEP + {}
"""
CALLER = """
from qrover.callee import inner
from qrover.core.jit import kernel
@kernel
def outer(x):
    return 10 * inner(x)
print(outer(1), len(outer.stats.cache_hits))
"""


def test_the_cache_follows_the_modules_that_a_kernel_imports_and_no_others(tmp_path):
    package = tmp_path / "qrover"
    shutil.copytree(Path(jit.__file__).parent, package / "core", ignore=shutil.ignore_patterns("__pycache__"))

    def run(**files):
        for name, text in files.items():
            (package / f"{name}.py").write_text(text)
        command = [sys.executable, "-B", "-m", "qrover.caller"]
        env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True).split()

    assert run(__init__="", callee=CALLEE.format(1), caller=CALLER, constants="STEP = 0") == ["20", "0"]
    assert run(unrelated="STEP = 5") == ["20", "1"]
    assert run(callee=CALLEE.format(2)) == ["30", "0"]
    assert run(constants="STEP = 100") == ["1030", "0"]


def test_a_kernel_runs_where_no_cache_can_be_written(monkeypatch):
    def read_only(self):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", read_only)
    ratio = jit.kernel(lambda a, b: a / b)
    assert ratio.stats.cache_path is None
    assert ratio(-1.0, 0.0) == -np.inf


def test_a_kernel_is_compiled_only_once_its_calls_add_up(monkeypatch):
    monkeypatch.setattr(jit, "_steps_asked", Counter())
    double = jit.kernel(lambda x: 2 * x)
    assert jit.compiled_if_large(double, 10)(4) == 8
    assert not double.signatures
    asked = [jit.compiled_if_large(double, jit.INTERPRETED_UP_TO // 2) for _ in range(2)]
    assert asked == [double.py_func, double]


def test_a_borrowed_array_is_the_same_memory():
    def fill(array):
        jit.borrowed(array)[1, 0] = 7

    array = np.zeros((2, 3), np.int32)
    numba.njit(fill)(array)
    assert array.tolist() == [[0, 0, 0], [7, 0, 0]]
