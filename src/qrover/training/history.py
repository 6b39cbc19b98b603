"""The figures of a run, by step."""

import math

import numpy as np

from qrover.core.arrays import Arrays

FEWEST_STEPS_A_ROW = 500


class History:
    """Rows grow further apart, so a run of any length has a few hundred."""

    def __init__(self, columns: Arrays | None = None) -> None:
        names, lists = list(columns or {}), [column.tolist() for column in (columns or {}).values()]
        self.rows = [dict(zip(names, row, strict=True)) for row in zip(*lists, strict=True)]
        self.latest: dict[str, float] = {}

    @property
    def last(self) -> int:
        return int(self.rows[-1]["steps"]) if self.rows else 0

    @property
    def due(self) -> int:
        return self.last + max(FEWEST_STEPS_A_ROW, self.last // 50)

    def add(self, steps: int, figures: dict[str, float]) -> None:
        if steps != self.last or not self.rows:
            self.rows.append({"steps": steps})
        self.rows[-1] |= figures
        self.latest |= {name: figure for name, figure in figures.items() if not math.isnan(figure)}

    def trial_sizes(self) -> dict[int, int]:
        return {
            int(row["steps"]): int(size) for row in self.rows if (size := row.get("trial_episodes", 0)) > 0
        }

    def columns(self) -> Arrays:
        names = dict.fromkeys(["steps", *(name for row in self.rows for name in row)])
        return {name: np.array([row.get(name, math.nan) for row in self.rows]) for name in names}
