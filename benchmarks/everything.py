"""Every feature, through the command and the library, on a first run and a later one, at three sizes."""

import functools
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import print_table, run_parts, run_python

BARGE, COARSE = "benchmarks.barge:Barge-v0", "benchmarks.barge:CoarseBarge-v0"
THROTTLE, DEPOT = "benchmarks.barge:ThrottleBarge-v0", "benchmarks.everything_inputs:depot"
INPUTS, STATES = "import benchmarks.everything_inputs as inputs", (100, 10_000, 90_000)
ROWS, STEPS = (200, 100_000, 1_000_000), (1_000, 10_000, 100_000)
MODEL, LOG = "qr.MDP.from_table('{model}')", "qr.Log.read('{log}', state=['plan', '%s'])"


class Job(NamedTuple):
    """In `command` and `library`, {n} is the size, {out} a new path and any other field one of MAKERS.

    A job that only Python can do has no `command`.
    """

    name: str
    unit: str
    sizes: tuple[int, int, int]
    command: str | None
    library: str


def solving(name, flags, keywords):
    library = f"qr.solve({MODEL}, {keywords}).save('{{out}}')"
    return Job(f"`solve`, {name}", "rows", ROWS, f"solve {{model}} {flags} --out {{out}}", library)


def fitting(name, column, sizes):
    command = f"fit {{log}} --state plan --state {column} --discount 0.9 --out {{out}}"
    return Job(
        f"`fit`, {name}", "rows", sizes, command, f"qr.fit({LOG % column}, discount=0.9).save('{{out}}')"
    )


def training(method, simulator=BARGE, memory=False):
    command = f"train {simulator} --method {method} {'--memory' * memory} --steps {{n}} --out {{out}}"
    library = (
        f"qr.train('{simulator}', method='{method}', {'memory=True, ' * memory}steps={{n}}, out='{{out}}')"
    )
    return Job(f"`train`, {method}{' with memory' * memory}", "steps", STEPS, command, library)


def from_dynamics(name, flags="", keywords=""):
    command = f"solve {DEPOT} --set states={{n}} --discount 0.95 {flags} --out {{out}}"
    library = f"{INPUTS}; qr.solve(inputs.depot({{n}}), 0.95, {keywords}).save('{{out}}')"
    return Job(f"`solve`, {name}", "states", STATES, command, library)


def exporting(name, unit, sizes, run, suffix):
    library = f"qr.export(qr.load('{run}'), '{{out}}.{suffix}')"
    return Job(f"`export`, {name}", unit, sizes, f"export {run} {{out}}.{suffix}", library)


JOBS = {
    "solve": [
        solving("discounted", "--discount 0.99", "discount=0.99"),
        solving("average", "--average", "average=True"),
        solving("52 stages", "--discount 1 --horizon 52", "discount=1, horizon=52"),
        from_dynamics("from a function"),
        from_dynamics("with a constraint", "--constraints late=:0.01", "constraints=dict(late=(None, 0.01))"),
    ],
    "fit": [fitting("table", "band", ROWS), fitting("measurements", "usage", (2_000, 20_000, 200_000))],
    "train": [
        Job(
            "`train`, on a model",
            "rows",
            (200, 10_000, 100_000),
            "train {model} --discount 0.95 --out {out}",
            f"qr.train({MODEL}, discount=0.95, out='{{out}}')",
        ),
        training("explore_and_plan", COARSE),
        *map(training, ("dqn", "ppo", "linear_q", "cross_entropy")),
        training("sac", THROTTLE),
        training("dqn", memory=True),
        Job(
            "`train`, from preferences",
            "comparisons",
            (10, 100, 300),
            None,
            f"{INPUTS}; qr.train('{BARGE}', preferences=inputs.nearer_the_mooring, comparisons={{n}}, "
            "out='{out}')",
        ),
    ],
    "distill": [
        Job(
            "`distill`, on a model",
            "rows",
            ROWS,
            "distill {solved} --out {out}",
            f"qr.distill(qr.load('{{solved}}'), {MODEL}).save('{{out}}')",
        ),
        Job(
            "`distill`, in a simulator",
            "leaves",
            (2, 8, 64),
            f"distill {{trained}} {BARGE} --max-leaves {{n}} --out {{out}}",
            f"qr.distill(qr.load('{{trained}}'), '{BARGE}', {{n}}).save('{{out}}')",
        ),
    ],
    "evaluate": [
        Job(
            "`evaluate`, on a model",
            "rows",
            ROWS,
            "evaluate {solved} {model} --discount 0.99",
            f"qr.evaluate(qr.load('{{solved}}').policy, {MODEL}, discount=0.99)",
        ),
        Job(
            "`evaluate`, on a log",
            "rows",
            ROWS,
            "evaluate {fitted} {log}",
            f"qr.evaluate(qr.load('{{fitted}}').policy, {LOG % 'band'}, discount=0.9)",
        ),
        Job(
            "`evaluate`, in a simulator",
            "episodes",
            (2, 100, 1_000),
            f"evaluate {{trained}} {BARGE} --episodes {{n}}",
            f"qr.evaluate(qr.load('{{trained}}').policy, '{BARGE}', episodes={{n}})",
        ),
    ],
    "bandit": [
        Job(
            "`bandit`",
            "pulls",
            (10, 1_000, 10_000),
            "bandit 0.02 0.03 0.05 0.04 --pulls {n} --out {out}",
            "qr.bandits.simulate([0.02, 0.03, 0.05, 0.04], pulls={n}).save('{out}')",
        ),
        Job(
            "`Bandit`, with a context",
            "decisions",
            (100, 10_000, 100_000),
            None,
            f"{INPUTS}; inputs.serve({{n}}).save('{{out}}')",
        ),
    ],
    "sweep": [
        Job(
            "`sweep`",
            "runs",
            (2, 5, 50),
            f"sweep {COARSE} --seeds {{n}} --steps 10000 --out {{out}}",
            f"qr.sweep('{COARSE}', seeds={{n}}, steps=10_000, out='{{out}}')",
        )
    ],
    "report": [
        Job(
            "`report`",
            "rows",
            ROWS,
            "report {solved} --out {out}.html",
            "qr.load('{solved}').report().save('{out}.html')",
        )
    ],
    "export": [
        exporting("Excel", "rows", ROWS, "{solved}", "xlsx"),
        exporting("ONNX", "units a layer", (8, 64, 640), "{sized}", "onnx"),
        exporting("Python", "units a layer", (8, 64, 640), "{sized}", "py"),
    ],
}


MAKERS = {
    "model": "inputs.reservoir({n}).write_csv(path)",
    "log": "inputs.subscriptions({n}).write_csv(path)",
    "solved": f"qr.solve({MODEL}, discount=0.99).save(path)",
    "fitted": f"qr.fit({LOG % 'band'}, discount=0.9).save(path)",
    "trained": f"qr.train('{BARGE}', steps=5_000, out=path)",
    "sized": f"qr.train('{BARGE}', steps=500, hidden=({{n}}, {{n}}), episodes=2, out=path)",
}


class Files(dict):
    """What a job reads. It is made in another process, as a child inherits its parent's peak memory."""

    def __init__(self, folder, n):
        super().__init__(n=n, out=folder / "out" / "result")
        self.folder = folder

    def __missing__(self, name):
        path = self.folder / f"{name}-{self['n'] * (name != 'trained')}{'.csv' * (name in ('model', 'log'))}"
        if not path.exists():
            preamble = f"import qrover as qr, benchmarks.everything_inputs as inputs; path = {str(path)!r}"
            run_python("-c", f"{preamble}; {MAKERS[name].format_map(self)}")
        return path


def first_and_later(folder, *arguments):
    """Two fresh processes. The first finds no compiled code."""
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            shutil.rmtree(folder / "out", ignore_errors=True)
            (folder / "out").mkdir()
            yield run_python(*arguments, env={"NUMBA_CACHE_DIR": cache, "XDG_CACHE_HOME": cache})


def rows(folder, jobs):
    for job in jobs:
        for n in job.sizes:
            files = Files(folder, n)
            command, library = (
                shlex.split((job.command or "").format_map(files)),
                job.library.format_map(files),
            )
            runs = [
                *(first_and_later(folder, "-m", "qrover", *command, "--quiet") if command else ()),
                *first_and_later(folder, "-c", f"import qrover as qr; {library}"),
            ]
            peak = max(run.megabytes for run in runs[1::2])
            name = job.name if n == job.sizes[0] else ""
            seconds = ["–"] * (4 - len(runs)) + [f"{run.seconds:.1f}" for run in runs]
            yield name, f"{n:,} {job.unit}", *seconds, f"{peak:.0f}"


def main():
    header = ["Job", "Size", "Command, first", "later", "Library, first", "later", "Peak, MB"]
    jobs = []
    run_parts({name: functools.partial(jobs.extend, each) for name, each in JOBS.items()})
    with tempfile.TemporaryDirectory() as folder:
        print_table(header, rows(Path(folder), jobs))


if __name__ == "__main__":
    main()
