"""Learning tables: speed beside a NumPy and Gymnasium loop, and how good the defaults are."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import scipy.sparse

import qrover as qr
from benchmarks.harness import best_time, print_table, run_parts, run_python
from qrover.core.estimate import Estimate

PLAIN = {"epsilon": 0.1, "learning_rate": 0.1}
SEEDS = range(10)


def numpy_loop(env: gym.Env[Any, Any], steps: int) -> None:
    """Q-learning as it is usually written."""
    q, rng = np.zeros((env.observation_space.n, env.action_space.n)), np.random.default_rng(0)
    state, _ = env.reset(seed=0)
    for _ in range(steps):
        action = int(rng.integers(q.shape[1]) if rng.random() < 0.1 else q[state].argmax())
        after, reward, terminated, truncated, _ = env.step(action)
        q[state, action] += 0.1 * (reward + (0 if terminated else 0.99 * q[after].max()) - q[state, action])
        state = env.reset()[0] if terminated or truncated else after


def random_model(states: int, actions: int = 4, outcomes: int = 3) -> qr.MDP:
    rng, rows = np.random.default_rng(0), states * actions
    layout = rng.integers(states, size=rows * outcomes), np.arange(rows + 1) * outcomes
    P = scipy.sparse.csr_array((np.full(rows * outcomes, 1 / outcomes), *layout), (rows, states))
    return qr.MDP.from_pairs(np.arange(rows) // actions, np.arange(rows) % actions, P, rng.random(rows))


def sampled() -> None:
    def row(name: str, problem: Any, env: gym.Env[Any, Any], steps: int, repeats: int) -> list[object]:
        def ours(steps: int, **settings: float) -> object:
            return qr.train(problem, method="q_learning", discount=0.99, steps=steps, **settings)

        ours(100_000)
        loop = 30_000 / best_time(lambda: numpy_loop(env, 30_000), max(repeats, 2))
        rates = [steps / best_time(lambda x=x: ours(steps, **x), repeats) for x in (PLAIN, {})]
        return [name, f"{steps:,}", loop / 1e6, *(f"{x / 1e6:.1f} ({x / loop:.0f}×)" for x in rates)]

    def rows() -> Iterator[list[object]]:
        for name in ("FrozenLake8x8-v1", "Taxi-v4"):
            yield row(name, name, gym.make(name), 2_000_000, 5)
            yield row(name, name, gym.make(name), 20_000_000, 2)
        model = random_model(1_000_000)
        yield row("A million states", model, model.to_env(10_000), 20_000_000, 1)

    print_table(["Problem", "Steps", "Loop, M steps/s", "The loop's settings", "Default settings"], rows())


def stepped() -> None:
    def bare(env: gym.Env[Any, Any], steps: int) -> None:
        env.reset(seed=0)
        for action in np.random.default_rng(0).integers(env.action_space.n, size=steps).tolist():
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    def row(name: str, steps: int, repeats: int) -> list[object]:
        env, methods = gym.Wrapper(gym.make(name, disable_env_checker=True)), ("q_learning", None)
        for method in methods:
            qr.train(env, method=method, steps=2_000, episodes=2)
        alone = best_time(lambda: bare(env, steps), repeats)
        ours = (best_time(lambda x=x: qr.train(env, method=x, steps=steps), repeats) for x in methods)
        return [name, f"{steps:,}", alone / steps * 1e6, *(f"{x / alone:.2f}×" for x in ours)]

    cases = [("FrozenLake8x8-v1", 100_000, 2), ("Taxi-v4", 100_000, 2), ("Blackjack-v1", 30_000, 1)]
    header = ["Wrapped environment", "Steps", "Bare, µs a step", "`q_learning`", "Default method"]
    print_table(header, (row(*case) for case in cases))


def command() -> None:
    def row(line: str) -> list[object]:
        with tempfile.TemporaryDirectory() as folder:
            cache = {"NUMBA_CACHE_DIR": f"{folder}/cache"}
            words = ["-m", "qrover", *line.split(), "--out", f"{folder}/run", "--overwrite", "--quiet"]
            return [f"`qrover {line}`", *(run_python(*words, env=cache).seconds for _ in range(2))]

    print_table(
        ["Command", "First run, s", "Later runs, s"], map(row, ["train Taxi-v4", "bandit 0.1 0.5 0.9"])
    )


def quality() -> None:
    problems: dict[str, tuple[Any, float]] = {
        "Mars rover, missteps 0.2": (qr.problems.mars_rover(0.2), 0.5),
        "Gridworld": (qr.problems.gridworld(), 0.9),
        "Gridworld, −0.04 a step": (qr.problems.gridworld(living_reward=-0.04), 1),
        "Gridworld with a cliff": (
            qr.problems.gridworld(". . . . ./. # . . ./. # 1 # 10/S . . . ./-10 -10 -10 -10 -10"),
            0.9,
        ),
        "Crawler": (qr.problems.crawler(), 0.9),
        **{name: (name, 0.99) for name in ("FrozenLake8x8-v1", "Taxi-v4", "CliffWalking-v1")},
    }

    def cell(problem: Any, discount: float, method: str) -> str:
        runs = [qr.train(problem, method=method, discount=discount, seed=seed) for seed in SEEDS]
        worst = max(abs(run.history["value"][-1] / run.history["optimal_value"][-1] - 1) for run in runs)
        return f"{worst:.2%}, {np.median([run.steps for run in runs]) / 1e6:.2g}M"

    methods = ["explore_and_plan", "q_learning"]
    rows = ([name, x[1], *(cell(*x, method) for method in methods)] for name, x in problems.items())
    print_table(["Problem", "Discount", *(f"`{method}`" for method in methods)], rows)


def winnings(policy: Any, hands: int) -> Estimate:
    """By Blackjack-v1's rules, all hands at once: stepping a million would take minutes."""
    rng, hits = np.random.default_rng(0), np.zeros((32, 11, 2), bool)
    hits[:22] = np.reshape(policy.batch(list(np.ndindex(22, 11, 2))), (22, 11, 2))

    def cards() -> Any:
        return np.minimum(rng.integers(1, 14, hands), 10)

    def played(first: Any, wants: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
        """The final totals, and which are naturals."""
        hard, ace, going, naturals = first, first == 1, np.ones(hands, bool), None
        while going.any():
            card = cards() * going
            hard, ace = hard + card, ace | (card == 1)
            usable = (ace & (hard <= 11)).astype(int)
            total = hard + 10 * usable
            going &= wants(total, usable)
            naturals = total == 21 if naturals is None else naturals & (card == 0)
        return total, naturals

    showing = cards()
    own, natural = played(cards(), lambda total, usable: hits[total, showing, usable])
    other, matched = played(showing, lambda total, usable: total < 17)
    wins = (other > 21) | (natural & ~matched)
    return Estimate.of(np.where(own > 21, -1.0, np.where(wins, 1, np.sign(own - other))))


def blackjack() -> None:
    runs = ((seed, qr.train("Blackjack-v1", seed=seed)) for seed in range(3))
    rows = ([seed, f"{run.steps:,}", winnings(run.policy, 4_000_000)] for seed, run in runs)
    print_table(["Seed", "Steps", "Mean of 4 million hands"], rows)


def exploration() -> None:
    def regret(length: int, steps: int, **settings: Any) -> str:
        river = qr.problems.river_swim(length)
        runs = (
            qr.train(river, discount=0.99, steps=steps, seed=seed, episodes=2, **settings) for seed in SEEDS
        )
        regrets = [run.history["regret"][-1] for run in runs]
        return f"{np.mean(regrets):,.0f} ({max(regrets):,.0f})"

    methods: list[dict[str, Any]] = [{"method": "model_based"}, {"method": "q_learning", "epsilon": 0.1}]
    rows = (
        [n, f"{steps:,}", *(regret(n, steps, **x) for x in methods)]
        for n, steps in [(6, 100_000), (20, 1_000_000)]
    )
    print_table(["RiverSwim's length", "Steps", "`model_based`", "`q_learning`, ε = 0.1"], rows)


def main() -> None:
    parts: list[Callable[[], None]] = [sampled, stepped, command, quality, exploration, blackjack]
    run_parts({part.__name__: part for part in parts})


if __name__ == "__main__":
    main()
