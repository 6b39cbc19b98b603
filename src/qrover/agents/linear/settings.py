"""The settings of the linear learners."""

from dataclasses import dataclass

from qrover.core.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class LinearQSettings(Settings):
    discount: float = setting(
        0.99, "what a reward is worth for each step that it is away", at_least=0, at_most=1
    )
    learning_rate: float = setting(
        0.3, "the share of each error that is corrected, at first", above=0, at_most=1
    )
    trace_decay: float = setting(0.9, "λ: how far back a reward reaches at once", at_least=0, at_most=1)
    epsilon: float = setting(1.0, "the chance of a random action, at first", at_least=0, at_most=1)
    epsilon_end: float = setting(0.05, "the chance of a random action, in the end", at_least=0, at_most=1)
    epsilon_steps: int = setting(5_000, "steps over which epsilon falls in a straight line", at_least=1)
    envs: int = setting(8, "copies of the simulator to step in turn", at_least=1, at_most=4096)
    tilings: int | None = setting(
        None, "shifted grids in tile coding (default: 16)", at_least=1, at_most=1024
    )
    tiles: int | None = setting(
        None,
        "tiles across each measurement (default: 8 for one or two measurements, fewer for more)",
        at_least=1,
        at_most=10_000,
    )


@dataclass(frozen=True, kw_only=True)
class CrossEntropySettings(Settings):
    discount: float = setting(
        1.0, "what a reward is worth for each step that it is away", at_least=0, at_most=1
    )
    population: int = setting(64, "policies tried in the first generation", at_least=4, at_most=4096)
    growth: float = setting(
        0.1, "the share by which each generation is larger than the last", at_least=0, at_most=1
    )
    elite: float = setting(0.125, "the share of a generation that the next is drawn around", above=0, below=1)
