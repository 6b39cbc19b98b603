"""Bandits with a context: python -m benchmarks.contextual [regret speed coverage]

The public data comes with scikit-learn and River. A peer plays in each of its configurations, and the best
one on each problem counts.
"""

import functools
import importlib.util
import io
import statistics
import time
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

import qrover as qr
from benchmarks.harness import print_table, run_parts

ROUNDS, SEEDS = 5_000, 3
VOWPAL_WABBIT = [
    f"{explore} {rate}"
    for explore in (
        "--epsilon 0",
        "--epsilon 0.03",
        "--squarecb --gamma_scale 100",
        "--squarecb --gamma_scale 1000",
        "--regcbopt --mellowness 0.001 --cb_min_cost -1 --cb_max_cost 0",
        "--bag 4",
        "--cover 4 --nounif",
    )
    for rate in ("-l 0.05 -q ca", "-l 0.5 -q ca", "-l 0.05 -q ca --cubic cca", "-l 0.5 -q ca --cubic cca")
]


class Problem(NamedTuple):
    contexts: pl.DataFrame
    means: np.ndarray  # of each arm's reward, which is 0 or 1, by round


def classification(frame, labels, rng):
    """The arm that is the row's class pays 1. No row comes twice."""
    rows = rng.permutation(len(frame))[:ROUNDS]
    classes = np.unique(labels, return_inverse=True)[1]
    return Problem(frame[rows], np.eye(classes.max() + 1)[classes[rows]])


def from_sklearn(name, rng):
    from sklearn import datasets

    table, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    return classification(pl.DataFrame(table), labels, rng)


def from_river(file, rng):
    import pandas as pd

    path = Path(importlib.util.find_spec("river").origin).with_name("datasets") / file
    if file.endswith(".zip"):
        archive = zipfile.ZipFile(path)
        path = io.BytesIO(archive.read(archive.namelist()[0]))
    if file == "banana.zip":
        table = pd.read_csv(path, sep=r"[ :]+", engine="python", header=None, usecols=[0, 2, 4])[[2, 4, 0]]
    else:
        table = pd.read_csv(path)
    return classification(
        pl.DataFrame(table.iloc[:, :-1].to_numpy(float)), table.iloc[:, -1].to_numpy(str), rng
    )


def coupons(rng, rounds=4 * ROUNDS):
    """Small effects on a conversion rate that differs far more from one customer to the next."""
    age, spent = rng.integers(18, 80, rounds), rng.lognormal(4, 1, rounds)
    channel, region = rng.choice(["app", "web", "shop"], rounds), rng.choice(list("ABCDEFGH"), rounds)
    base = -2.2 + 0.4 * np.log(spent / 55) + 0.3 * (channel == "shop")
    effects = [
        0 * base,
        0.7 * (age < 35) * (channel == "app") - 0.2,
        0.5 * np.exp(-(((age - 60) / 10) ** 2)) - 0.2,
    ]
    columns = {
        "age": age,
        "spent": np.where(rng.random(rounds) < 0.1, np.nan, spent),
        "channel": channel,
        "region": region,
    }
    return Problem(pl.DataFrame(columns, nan_to_null=True), 1 / (1 + np.exp(-(base + np.array(effects)).T)))


def doses(rng, rounds=ROUNDS):
    """The best of five doses follows weight and a gene, among columns that do not matter."""
    weight, gene, noise = (
        rng.normal(75, 15, rounds),
        rng.choice(["AA", "AG", "GG"], rounds),
        rng.normal(size=(rounds, 6)),
    )
    ideal = 2 + (weight - 75) / 15 * np.where(gene == "GG", -1, 1) + 0.7 * (gene == "AA")
    frame = pl.DataFrame(noise).with_columns(weight=weight, gene=gene)
    return Problem(frame, 0.2 + 0.6 * np.exp(-((np.arange(5) - ideal[:, None]) ** 2) / 2))


def linear(rng, rounds=ROUNDS):
    """The peers' own model is right here, but for the link."""
    contexts = rng.normal(size=(rounds, 10))
    return Problem(pl.DataFrame(contexts), 1 / (1 + np.exp(1 - contexts @ rng.normal(0, 0.3, (10, 6)))))


CHOSEN_ON = {
    "digits": functools.partial(from_sklearn, "digits"),
    "bananas": functools.partial(from_river, "banana.zip"),
    "coupons": coupons,
}
REPORTED = {
    "breast cancer": functools.partial(from_sklearn, "breast_cancer"),
    "image segments": functools.partial(from_river, "segment.csv.zip"),
    "phishing": functools.partial(from_river, "phishing.csv.gz"),
    "doses": doses,
    "linear": linear,
}


def encoded(frame):
    """For the peers: standardised numbers, and flags for labels and blanks."""
    table = frame.to_dummies(pl.selectors.string()).to_numpy().astype(float)
    blank = np.isnan(table)
    flag = np.isin(table, (0, 1)).all(axis=0)
    standard = np.nan_to_num((table - np.nanmean(table, axis=0)) / np.maximum(np.nanstd(table, axis=0), 1e-9))
    return np.hstack([np.where(flag, table, standard), blank[:, blank.any(axis=0)], np.ones((len(table), 1))])


def ours(problem, rewards, seed):
    bandit = qr.bandits.Bandit(rewards.shape[1], seed=seed)
    for context, paid in zip(problem.contexts.to_dicts(), rewards, strict=True):
        choice = bandit.choose(context)
        bandit.update(choice, paid[choice.arm])
        yield choice.arm


def vowpal_wabbit(flags, problem, rewards, seed):
    import vowpalwabbit

    table, rng = encoded(problem.contexts), np.random.default_rng(seed)
    if "cca" in flags and table.shape[1] > 40:  # tens of thousands of weights, for a few thousand rounds
        return
    model = vowpalwabbit.Workspace(f"--cb_explore_adf --cb_type mtr --quiet {flags}")
    arms = [f"|a arm{arm}" for arm in range(rewards.shape[1])]
    for row, paid in zip(table, rewards, strict=True):
        shared = "shared |c " + " ".join(f"x{i}:{x:.4f}" for i, x in enumerate(row) if x)
        chances = np.array(model.predict([shared, *arms]))
        arm = int(chances.cumsum().searchsorted(rng.random() * chances.sum()))
        model.learn([shared, *arms[:arm], f"0:{-paid[arm]}:{chances[arm]} {arms[arm]}", *arms[arm + 1 :]])
        yield arm


def mabwiser(method, setting, problem, rewards, seed):
    from mabwiser.mab import MAB, LearningPolicy, NeighborhoodPolicy

    table, count = encoded(problem.contexts), rewards.shape[1]
    if method == "KNearest":
        policies = LearningPolicy.ThompsonSampling(), NeighborhoodPolicy.KNearest(setting)
    else:
        policies = (getattr(LearningPolicy, method)(setting),)
    bandit, first = MAB(list(range(count)), *policies, seed=seed), np.arange(max(count, int(setting))) % count
    bandit.fit(first, rewards[np.arange(len(first)), first], table[: len(first)])
    yield from first
    for row, paid in zip(table[len(first) :, None], rewards[len(first) :], strict=True):
        arm = bandit.predict(row)
        bandit.partial_fit([arm], [paid[arm]], row)
        yield arm


MABWISER = [
    ("LinUCB", 0.1),
    ("LinUCB", 0.5),
    ("LinUCB", 1.5),
    ("LinTS", 0.1),
    ("LinGreedy", 0.02),
    ("KNearest", 30),
]
PEERS = {
    "Vowpal Wabbit": {flags: functools.partial(vowpal_wabbit, flags) for flags in VOWPAL_WABBIT},
    "MABWiser": {f"{method} {x}": functools.partial(mabwiser, method, x) for method, x in MABWISER},
}


def play(player, make, seed):
    """The regret, and the microseconds for a round."""
    problem = make(rng := np.random.default_rng(seed))
    rewards = (rng.random(problem.means.shape) < problem.means).astype(float)
    started, arms = time.perf_counter(), list(player(problem, rewards, seed))
    if not arms:
        return np.inf, np.inf
    regret = (problem.means.max(axis=1) - problem.means[np.arange(len(arms)), arms]).sum()
    return float(regret), 1e6 * (time.perf_counter() - started) / len(arms)


def mean_regret(player, make):
    return statistics.mean(play(player, make, seed)[0] for seed in range(1, 1 + SEEDS))


def best_regret(players, make):
    """The best two on one seed go on to the seeds that count."""
    leaders = sorted(players, key=lambda name: play(players[name], make, 0)[0])[:2]
    return min((mean_regret(players[name], make), name) for name in leaders)


def regret():
    def row(name, make):
        own, peers = mean_regret(ours, make), [best_regret(players, make) for players in PEERS.values()]
        ratios[name] = own / min(peers)[0]
        return name, f"{own:.0f}", *(f"{x:.0f} (`{best}`)" for x, best in peers), f"{ratios[name]:.2f}"

    ratios = {}
    print_table(["Problem", "qrover", *PEERS, "Ratio"], (row(*x) for x in (CHOSEN_ON | REPORTED).items()))
    for title, names in (("all", ratios), ("those that chose no constant", REPORTED)):
        print(f"Geometric mean of {title}: {statistics.geometric_mean(ratios[name] for name in names):.2f}")


def speed():
    def row(name, make):
        play(ours, REPORTED["breast cancer"], 0)  # loads the kernels
        own, peer = (
            play(ours, make, 0)[1],
            min(play(PEERS["MABWiser"][x], make, 0)[1] for x in ("LinUCB 0.5", "LinGreedy 0.02")),
        )
        return name, f"{own:.0f}", f"{peer:.0f}", f"{own / peer:.2f}"

    print_table(
        ["Problem", "qrover, µs", "MABWiser, µs", "Ratio"], (row(*x) for x in (CHOSEN_ON | REPORTED).items())
    )


def coverage(runs=60, rounds=3_000):
    """How often the intervals on a bandit's own log hold the truth, for single arms and a fitted policy."""

    def row(name, make):
        future, hits = make(np.random.default_rng(10**6), 20_000), []
        for seed in range(runs):
            problem = make(rng := np.random.default_rng(seed), rounds)
            bandit = qr.bandits.Bandit(problem.means.shape[1], seed=seed)
            for context, means in zip(problem.contexts.to_dicts(), problem.means, strict=True):
                choice = bandit.choose(context)
                bandit.update(choice, rng.random() < means[choice.arm])
            log = bandit.to_log()
            fitted = qr.fit(log, discount=0)
            scores = [qr.evaluate(lambda state, arm=arm: arm, log, discount=0) for arm in (0, 1)] + [
                fitted.value
            ]
            advised = future.means[np.arange(len(future.means)), fitted.policy.batch(future.contexts)]
            truths = *future.means.mean(axis=0)[:2], advised.mean()
            hits.append([x.low <= truth <= x.high for x, truth in zip(scores, truths, strict=True)])
        return name, *(f"{count} of {runs}" for count in np.sum(hits, axis=0))

    print_table(
        ["Problem", "Always the first arm", "Always the second", "The fitted policy"],
        (row(*x) for x in (("coupons", coupons), ("doses", doses))),
    )


if __name__ == "__main__":
    run_parts({"regret": regret, "speed": speed, "coverage": coverage})
