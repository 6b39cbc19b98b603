"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple


def best_time(job: Callable[[], object], repeats: int = 3) -> float:
    """The shortest of several runs, in seconds: noise only ever adds time."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


class Finished(NamedTuple):
    seconds: float
    megabytes: float  # peak resident memory
    output: str

    def json(self) -> Any:
        """The last line of standard output."""
        return json.loads(self.output.splitlines()[-1])


def run_python(*arguments: object, env: Mapping[str, str] | None = None) -> Finished:
    """Run a fresh interpreter to its end. It can read the moment of its launch from BENCHMARK_START."""
    started = time.time()
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, **(env or {}), "BENCHMARK_START": repr(started)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Finished(
        time.time() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), output
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, each row as soon as it is ready."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(f'{x:.3g}' if isinstance(x, float) else str(x) for x in row)} |", flush=True)


def run_parts(parts: Mapping[str, Callable[[], object]]) -> None:
    """Run the parts that are named on the command line, or all."""
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"There is no part {unknown.pop()!r}. Choose from {', '.join(parts)}.")
    for name in sys.argv[1:] or parts:
        parts[name]()
