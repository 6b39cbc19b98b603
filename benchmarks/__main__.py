"""`python -m benchmarks` prints the tables of docs/benchmarks/, the GPU's only where there is one."""

import shutil
import subprocess
import sys
import time

ON_CPU = (
    "everything",
    "training",
    "control",
    "robustness",
    "solving",
    "modelling",
    "reading",
    "tabular",
    "bandits",
    "contextual",
    "preferences",
    "fitting",
    "fitting_mixed",
    "calibration",
    "rules",
    "features",
    "reporting",
    "scaling",
    "compiled cpu ppo",
)
ON_GPU = ("compiled gpu", "gpu_solving")


def main():
    failed = []
    for name in ON_CPU + ON_GPU * bool(shutil.which("nvidia-smi")):
        print(f"\n# {name}", flush=True)
        started = time.monotonic()
        if subprocess.run([sys.executable, "-m", *f"benchmarks.{name}".split()], check=False).returncode:
            failed.append(name)
        print(f"\nThat took {(time.monotonic() - started) / 60:.1f} minutes.", flush=True)
    sys.exit(f"These did not finish: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
