"""Problems from the textbooks."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from qrover.core.errors import InputError
from qrover.mdp.description import Drawing
from qrover.mdp.model import MDP
from qrover.problems.drawings import CrawlerDrawing
from qrover.problems.registry import about, builtin, builtin_simulator, chance

if TYPE_CHECKING:
    from qrover.problems.tetris_env import Tetris

Outcome = tuple[float, int, float]
BODY_WIDTH, BODY_HEIGHT, ARM_LENGTH, HAND_LENGTH = 80, 40, 60, 40  # of the crawler
ARM_ANGLES = [math.radians(-30 + 60 * notch / 8) for notch in range(9)]
HAND_ANGLES = [math.radians(-150 + 150 * notch / 12) for notch in range(13)]
CRAWLER_MOVES = {"arm-up": (1, 0), "arm-down": (-1, 0), "hand-up": (0, 1), "hand-down": (0, -1)}


@builtin
def mars_rover(
    misstep: Annotated[float, chance("the chance of moving the other way")] = 0.0,
    *,
    left_reward: Annotated[float, about("what the first state pays")] = 100.0,
    right_reward: Annotated[float, about("what the last state pays")] = 40.0,
    step_reward: Annotated[float, about("what each other state pays")] = 0.0,
    length: Annotated[int, about("the number of states", at_least=3, at_most=1_000_000)] = 6,
    start: Annotated[int, about("the state it lands in; 0 for just right of the middle", at_least=0)] = 0,
) -> MDP:
    """A rover in a row of states, with a large reward at one end and a small one at the other.

    Rewards are R(s), so an end is worth its reward.
    """
    ends = {1: left_reward, length: right_reward}
    if start > length:
        raise InputError(f"start must be at most {length}, not {start}.")

    def outcomes(state: int, action: str) -> list[Outcome]:
        step = -1 if action == "left" else 1
        return [(1 - misstep, state + step, step_reward), (misstep, state - step, step_reward)]

    return MDP.from_function(
        lambda state: () if state in ends else ("left", "right"),
        outcomes,
        start or length // 2 + 1,
        states=range(1, length + 1),
        terminal_value=ends.__getitem__,
    )


@builtin
def forest(
    ages: Annotated[int, about("the number of ages", at_least=2, at_most=1_000_000)] = 3,
    *,
    fire: Annotated[float, chance("the chance that a fire resets a waiting forest")] = 0.1,
    wait_reward: Annotated[float, about("what waiting pays at the oldest age")] = 4.0,
    cut_reward: Annotated[float, about("what cutting pays at the oldest age; 1 before, 0 at first")] = 2.0,
) -> MDP:
    """Cut a forest for its wood, or let it grow old and risk a fire."""
    oldest = ages - 1

    def outcomes(age: int, action: str) -> list[Outcome]:
        if action == "cut":
            return [(1.0, 0, cut_reward if age == oldest else min(age, 1))]
        reward = wait_reward if age == oldest else 0.0
        return [(1 - fire, min(age + 1, oldest), reward), (fire, 0, reward)]

    mdp = MDP.from_function(("wait", "cut"), outcomes, 0, states=range(ages))
    mdp.drawing = Drawing(state_columns=("age",))
    return mdp


@builtin
def gambler(
    goal: Annotated[int, about("the capital that wins", at_least=2, at_most=4_000)] = 100,
    win: Annotated[float, chance("the chance of winning a stake")] = 0.4,
    *,
    zero_stake: Annotated[bool, about("allow a stake of 0")] = False,
) -> MDP:
    """Stake capital on coin flips until the goal or ruin. A value is the chance of reaching the goal."""

    def stakes(capital: int) -> range:
        return (
            range(0 if zero_stake else 1, min(capital, goal - capital) + 1)
            if 0 < capital < goal
            else range(0)
        )

    def outcomes(capital: int, stake: int) -> list[Outcome]:
        return [(win, capital + stake, float(capital + stake == goal)), (1 - win, capital - stake, 0.0)]

    mdp = MDP.from_function(stakes, outcomes, goal // 2, states=range(goal + 1))
    mdp.drawing = Drawing(state_columns=("capital",), action_name="stake")
    return mdp


@builtin
def river_swim(
    length: Annotated[int, about("the number of states", at_least=2, at_most=1_000_000)] = 6,
    *,
    bank_reward: Annotated[float, about("what swimming left pays in the first state")] = 0.005,
    source_reward: Annotated[float, about("what holding on against the current pays in the last")] = 1.0,
) -> MDP:
    """A small sure reward downstream, and a large one up a current: a test of exploration."""
    last = length - 1

    def outcomes(state: int, action: str) -> list[Outcome]:
        if action == "left":
            return [(1.0, max(state - 1, 0), bank_reward if state == 0 else 0.0)]
        if state == 0:
            return [(0.4, 0, 0.0), (0.6, 1, 0.0)]
        if state == last:
            return [(0.6, last, source_reward), (0.4, last - 1, 0.0)]
        return [(0.05, state - 1, 0.0), (0.6, state, 0.0), (0.35, state + 1, 0.0)]

    return MDP.from_function(("left", "right"), outcomes, 0, states=range(length))


@builtin
def crawler() -> MDP:
    """A box that learns to drag itself forward with a two-joint arm. A state is the joints' notches."""
    notches = [(arm, hand) for arm in range(len(ARM_ANGLES)) for hand in range(len(HAND_ANGLES))]

    def moved(state: tuple[int, int], action: str) -> tuple[int, int]:
        return state[0] + CRAWLER_MOVES[action][0], state[1] + CRAWLER_MOVES[action][1]

    def outcomes(state: tuple[int, int], action: str) -> Iterator[tuple[float, tuple[int, int], float]]:
        yield 1.0, moved(state, action), distance_gained(state, moved(state, action))

    mdp = MDP.from_function(
        lambda state: [move for move in CRAWLER_MOVES if moved(state, move) in notches],
        outcomes,
        start := (4, 6),
        states=notches,
    )
    mdp.drawing = CrawlerDrawing(
        state_columns=("arm", "hand"),
        body=[BODY_WIDTH, BODY_HEIGHT],
        arm=ARM_LENGTH,
        hand=HAND_LENGTH,
        arm_angles=list(ARM_ANGLES),
        hand_angles=list(HAND_ANGLES),
        start=list(start),
        moves={name: list(change) for name, change in CRAWLER_MOVES.items()},
    )
    return mdp


def _tip(state: tuple[int, int]) -> tuple[float, float]:
    """Where the arm ends, seen from the body's rear bottom corner."""
    arm, hand = ARM_ANGLES[state[0]], HAND_ANGLES[state[1]]
    x = BODY_WIDTH + ARM_LENGTH * math.cos(arm) + HAND_LENGTH * math.cos(hand)
    return x, BODY_HEIGHT + ARM_LENGTH * math.sin(arm) + HAND_LENGTH * math.sin(hand)


def distance_gained(old: tuple[int, int], new: tuple[int, int]) -> float:
    """How far a move drags the body. The tip grips only while it is below the ground, where y < 0."""
    (x0, y0), (x1, y1) = _tip(old), _tip(new)
    if y0 >= 0 and y1 >= 0:
        return 0.0
    if y0 < 0 and y1 < 0:
        return math.hypot(x0, y0) - math.hypot(x1, y1)
    crossing = x0 - y0 * (x1 - x0) / (y1 - y0)
    return crossing - math.hypot(x1, y1) if y1 < 0 else math.hypot(x0, y0) - crossing


@builtin_simulator
def tetris(
    height: Annotated[int, about("rows of the board", at_least=4, at_most=20)] = 10,
) -> "Tetris":
    """Clear as many lines as you can; a simulator, far too large for a table."""
    from qrover.problems.tetris_env import Tetris

    return Tetris(height)
