"""A bandit for live use."""

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from qrover.agents.bandits.rules import ARM, choose_arm, rule_of, update_arm
from qrover.agents.bandits.settings import LiveBanditSettings
from qrover.api.results.base import Result
from qrover.core.arrays import nest, unnest
from qrover.core.errors import InputError
from qrover.core.labels import Label, Labels, distinct_labels
from qrover.core.seeds import random_stream, restore_stream, stream_state
from qrover.core.settings import finite_number
from qrover.storage.record import BanditInfo, Record

if TYPE_CHECKING:
    import polars as pl

LARGEST_REWARD = 1e100  # its square must stay finite
_LEARNED = ("pulls", "mean", "squares", "pending")
_LOCK = threading.Lock()  # kernels release the GIL; one lock for all keeps a bandit free to be copied


class Choice(NamedTuple):
    """Log the `probability` as the propensity, and the log can later evaluate any other policy."""

    arm: Label
    probability: float


class Bandit(Result):
    """`choose()` an arm, and `update` it when its reward is known: at once, later or in any order.

    `arms` is a list of names, or their number. Rewards are from 0 to 1 unless `rewards="gaussian"`, whose
    `noise` is estimated if it is not given. Untried arms come first, and choices whose rewards have not come
    yet are allowed for. `save` keeps all that it has learned.
    """

    def __init__(self, arms: Iterable[Label] | int, method: str = "thompson", **settings: object) -> None:
        self.arms = distinct_labels(arms, "arms")
        self.settings = LiveBanditSettings.of({"method": method, **settings}, "Bandit")
        self._rule, self._arms = rule_of(self.settings.method, self.settings), np.zeros(len(self.arms), ARM)
        self._waiting: set[int] = set()  # the arms that have been chosen, and have had no reward yet
        # Not default_rng(seed), or rewards that the user draws with that seed would follow the choices.
        seed = self.settings.seed
        self._rng = np.random.default_rng() if seed is None else random_stream(seed, "bandit")

    def choose(self) -> Choice:
        with _LOCK:
            index, probability = self._choose(self._rng.random())
            self._arms["pending"][index] += 1
            if not self._arms["pulls"][index]:
                self._waiting.add(index)
        return Choice(self.arms[index], probability)

    def _choose(self, draw: float) -> tuple[int, float]:
        """Set every arm's probability, and choose one with a uniform `draw`.

        Nothing is known of an arm that waits for its first reward, so it gets an even share of the choices,
        unless another arm is as promising. The method shares the rest among the other arms.
        """
        arms, rule = self._arms, self._rule
        if not self._waiting:
            return choose_arm(arms, rule, draw)
        known = np.delete(np.arange(len(arms)), list(self._waiting))
        others = arms[known]
        behind = (np.where(others["pulls"], others["mean"], rule.untried) >= rule.untried).any()
        arms["probability"] = share = (rule.epsilon if behind else 1.0) / len(arms)
        if len(others):
            choose_arm(others, rule, draw)
            arms["probability"][known] = others["probability"] * (1 - share * len(self._waiting))
        totals = arms["probability"].cumsum()
        index = int(totals.searchsorted(draw * totals[-1], side="right"))
        return index, float(arms["probability"][index])

    def update(self, arm: Label, reward: float) -> None:
        """`arm` is its name, or the `Choice`."""
        index = self.arms.index(arm.arm if isinstance(arm, Choice) else arm, "arm")
        reward = finite_number(reward, "reward")
        if not (self._rule.gaussian or 0 <= reward <= 1):
            raise InputError(
                f'A reward of {reward:g} is not from 0 to 1. Make the bandit with rewards="gaussian".'
            )
        if abs(reward) > LARGEST_REWARD:
            raise InputError(
                f"A reward of {reward:g} is too large to average. Give rewards in a larger unit."
            )
        with _LOCK:
            update_arm(self._arms, index, reward)
            self._waiting.discard(index)

    def probabilities(self) -> dict[Label, float]:
        """The chance that `choose` gives each arm now."""
        with _LOCK:
            self._choose(0.0)
            return dict(zip(self.arms, self._arms["probability"].tolist(), strict=True))

    @property
    def pulls(self) -> int:
        return int(self._arms["pulls"].sum())

    def to_frame(self) -> "pl.DataFrame":
        """A row for each arm: its `pulls`, its `mean` reward (null if untried) and its `probability` now."""
        import polars as pl

        pulls, probabilities = self._arms["pulls"].astype(int), list(self.probabilities().values())
        columns = {
            "pulls": pulls,
            "mean": np.where(pulls, self._arms["mean"], np.nan),
            "probability": probabilities,
        }
        return pl.DataFrame({**self.arms.to_columns("arm"), **columns}, nan_to_null=True)

    def to_record(self) -> Record:
        method, (spec, names) = self.settings.method, self.arms.to_stored()
        answer = f"A {method} bandit that has learned from {self.pulls:,} pulls of {len(self.arms):,} arms."
        arrays = {name: self._arms[name].copy() for name in _LEARNED}
        arrays |= {"rng": stream_state(self._rng)} | nest("arms", names)
        result, settings = {"method": method, "pulls": self.pulls}, self.settings.as_dict()
        return Record(
            kind="live_bandit",
            problem="your own loop",
            settings=settings,
            result=result,
            answer=answer,
            arrays=arrays,
            bandit=BanditInfo(labels=spec),
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        bandit = cls(
            Labels.from_stored((record.bandit or BanditInfo()).labels, unnest("arms", record.arrays)),
            **record.settings,
        )
        for name in _LEARNED:
            bandit._arms[name] = record.arrays[name]
        waiting = (bandit._arms["pending"] > 0) & (bandit._arms["pulls"] == 0)
        bandit._waiting = set(np.flatnonzero(waiting).tolist())
        if bandit.settings.seed is not None:  # or each process that loads it would make the same choices
            restore_stream(bandit._rng, record.arrays["rng"])
        return bandit

    def tables(self) -> dict[str, "pl.DataFrame"]:
        return {"arms": self.to_frame()}

    def __repr__(self) -> str:
        return f"<Bandit: {self.settings.method}, {len(self.arms):,} arms, {self.pulls:,} pulls>"
