"""Loading a model from a table of 10 million rows, beside a bare Polars read of the same file."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

import qrover as qr
from benchmarks.harness import best_time, print_table, run_parts

ROWS, ACTIONS, OUTCOMES = 10_000_000, 4, 10


def random_model() -> pl.DataFrame:
    rng, row = np.random.default_rng(0), np.arange(ROWS)
    percent = 1 + rng.multinomial(100 - OUTCOMES, [1 / OUTCOMES] * OUTCOMES, ROWS // OUTCOMES)
    return pl.DataFrame(
        {
            "state": row // (ACTIONS * OUTCOMES),
            "action": row // OUTCOMES % ACTIONS,
            "next_state": rng.integers(0, ROWS // (ACTIONS * OUTCOMES), ROWS),
            "probability": percent.ravel() / 100,
            "reward": rng.normal(0, 10, ROWS).round(3),
        }
    )


def named(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(
        state=pl.format("s{}", "state"),
        action=pl.format("do{}", "action"),
        next_state=pl.format("s{}", "next_state"),
    )


def timings(shuffled: bool) -> Iterator[tuple[object, ...]]:
    numbers = random_model().sample(fraction=1, shuffle=shuffled, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.csv"
        for labels, frame in ("integers", numbers), ("text", named(numbers)):
            frame.write_csv(path)
            bare = best_time(lambda: pl.read_csv(path))
            ours = best_time(lambda: qr.MDP.from_table(path))
            yield labels, "shuffled" if shuffled else "by state", bare, ours, ours / bare


def table(shuffled: bool) -> None:
    print_table(["Labels", "Rows", "Polars, s", "qrover, s", "Ratio"], timings(shuffled))


def main() -> None:
    run_parts({"sorted": lambda: table(False), "shuffled": lambda: table(True)})


if __name__ == "__main__":
    main()
