"""A bandit for live use."""

import math
import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from qrover.agents.bandits.contexts import Cells, Decisions, cells_of
from qrover.agents.bandits.contextual import ContextModel, fit_context_model
from qrover.agents.bandits.rules import ARM, choose_arm, choose_by_posteriors, rule_of, update_arm
from qrover.agents.bandits.settings import LiveBanditSettings
from qrover.api.results.base import Result
from qrover.core.arrays import Arrays, Floats, nest, unnest
from qrover.core.errors import InputError, counted
from qrover.core.labels import Label, Labels, distinct_labels
from qrover.core.seeds import random_stream, restore_stream, stream_state
from qrover.core.serialization import JsonObject
from qrover.core.settings import finite_number
from qrover.storage.record import BanditInfo, Record

if TYPE_CHECKING:
    import polars as pl

    from qrover.logs.log import Log

LARGEST_REWARD = 1e100  # its square must stay finite
MOST_CONTEXTUAL_ARMS = 1_000
FIRST_DECISIONS = 6  # besides one for each arm, which are made at random
# In standard deviations of the posterior. Draws from all of it explore more than pays (Chapelle and Li,
# 2011), and a draw below the mean explores nothing (May and others, 2012).
POSTERIOR_SCALE, OPTIMISM = 0.2, 0.5
FLOOR = 0.05  # all arms share this × √(arms / decisions) of the choices
PULLS_PER_POINT, MOST_POINTS = 50, 40  # of the page's curve
_LEARNED = ("pulls", "mean", "squares", "pending")
_LOCK = threading.Lock()  # kernels release the GIL; one lock for all keeps a bandit free to be copied


class Choice(NamedTuple):
    """An arm, and the probability with which it was drawn. Log that as the propensity."""

    arm: Label
    probability: float


class ContextChoice(Choice):
    """It unpacks as a `Choice` does, and keeps its context for `update`."""

    cells: Cells | None = None


class Bandit(Result):
    """`choose` an arm, and `update` it when its reward is known: at once, later or in any order.

    `arms` is a list of names, or their number. A context tells who is being served: it maps names to numbers,
    labels and blanks. Without one, rewards are from 0 to 1 unless `rewards="gaussian"`, whose `noise` is
    estimated if it is not given. `init` is a `Log` of past decisions to start from. `save` keeps all that it
    has learned.
    """

    def __init__(
        self,
        arms: Iterable[Label] | int,
        method: str = "thompson",
        *,
        init: "Log | None" = None,
        **settings: object,
    ) -> None:
        self.arms = distinct_labels(arms, "arms")
        self.settings = LiveBanditSettings.of({"method": method, **settings}, "Bandit")
        self._rule, self._arms = rule_of(self.settings.method, self.settings), np.zeros(len(self.arms), ARM)
        self._waiting: set[int] = set()  # the arms that have been chosen, and have had no reward yet
        self._decisions = Decisions()  # those with a context or a probability
        self._model: ContextModel | None = None
        self._contextual = False
        self._latest: tuple[ContextModel, Cells, Floats] | None = None
        # Not default_rng(seed), or rewards that the user draws with that seed would follow the choices.
        seed = self.settings.seed
        self._rng = np.random.default_rng() if seed is None else random_stream(seed, "bandit")
        if init is not None:
            self._start_from(init)

    def choose(self, context: object = None) -> Choice:
        """An arm, and the probability with which it was drawn."""
        cells = self._cells(context)
        with _LOCK:
            draw = self._rng.random()
            index, probability = self._choose(draw) if cells is None else self._choose_in_context(cells, draw)
            self._arms["pending"][index] += 1
            if not self._arms["pulls"][index]:
                self._waiting.add(index)
        if cells is None:
            return Choice(self.arms[index], probability)
        choice = ContextChoice(self.arms[index], probability)
        choice.cells = cells
        return choice

    def _cells(self, context: object) -> Cells | None:
        """None until the bandit has met a context. From then on, no context is one of blanks."""
        if context is None:
            return {} if self._contextual else None
        if self.settings.method.endswith(("ucb", "ucb1")) or len(self.arms) > MOST_CONTEXTUAL_ARMS:
            raise InputError(
                f"A context needs thompson or a greedy method, and at most {MOST_CONTEXTUAL_ARMS:,} arms."
            )
        cells, self._contextual = cells_of(context), True
        return cells

    def _choose_in_context(self, cells: Cells, draw: float) -> tuple[int, float]:
        """No arm's chance is ever 0, so that the log can evaluate any policy."""
        arms, model, thompson = self._arms, self._model, self.settings.method == "thompson"
        if model is None:
            arms["posterior_mean"], arms["posterior_sd"], floor = 0.0, 1.0, 1.0
        else:
            mean, spread = model.predict(self._features(model, cells))
            arms["posterior_mean"], arms["posterior_sd"] = (
                mean + OPTIMISM * thompson * spread,
                spread * (POSTERIOR_SCALE if thompson else 1e-6),
            )
            floor = (
                min(FLOOR * math.sqrt(len(arms) / self._decisions.count), 1.0)
                if thompson
                else self._rule.epsilon
            )
        return choose_by_posteriors(arms, floor, draw)

    def _features(self, model: ContextModel, cells: Cells) -> Floats:
        """The latest are kept, as a reward often comes before the next choice."""
        if self._latest is None or self._latest[0] is not model or self._latest[1] != cells:
            self._latest = model, cells, model.basis(*self._decisions.encode(cells))[0]
        return self._latest[2]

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

    def update(
        self, arm: Label, reward: float, context: object = None, probability: float | None = None
    ) -> None:
        """`arm` is its name, or the `Choice`, which brings its own context and probability."""
        # These are checked first, as a context changes the bandit for good.
        index = self.arms.index(arm.arm if isinstance(arm, Choice) else arm, "arm")
        if isinstance(arm, Choice) and probability is None:
            probability = arm.probability
        if probability is not None and not 0 < finite_number(probability, "probability") <= 1:
            raise InputError(f"probability must be above 0 and at most 1, not {probability!r}.")
        reward, cells = finite_number(reward, "reward"), self._cells(context)
        if isinstance(arm, ContextChoice) and arm.cells is not None and context is None:
            cells, self._contextual = arm.cells, True
        elif cells is not None and context is None:
            raise InputError(
                "This bandit chooses by context. Give update the context= too, or the Choice itself."
            )
        reward = self._checked(reward)
        with _LOCK:
            if cells is not None or probability is not None:
                self._decisions.add(cells or {}, index, reward, probability or math.nan)
            update_arm(self._arms, index, reward)
            self._waiting.discard(index)
            if cells is not None:
                self._learn(cells, index, reward)

    def _checked(self, reward: float) -> float:
        reward = finite_number(reward, "reward")
        if not (self._rule.gaussian or self._contextual or 0 <= reward <= 1):
            raise InputError(
                f'A reward of {reward:g} is not from 0 to 1. Make the bandit with rewards="gaussian".'
            )
        if abs(reward) > LARGEST_REWARD:
            raise InputError(
                f"A reward of {reward:g} is too large to average. Give rewards in a larger unit."
            )
        return reward

    def _learn(self, cells: Cells, index: int, reward: float) -> None:
        """From the latest decision."""
        decisions, model = self._decisions, self._model
        if model and not model.is_outdated(decisions.count, reward):
            model.update(self._features(model, cells), index, reward)
        elif decisions.count >= FIRST_DECISIONS + len(self.arms):
            self._model = fit_context_model(decisions, len(self.arms), model)

    def _start_from(self, log: "Log") -> None:
        from qrover.logs.log import check_log

        log = check_log(log, "init")
        log = log.binning.raw if log.binning else log
        arms = self.arms.indices(log.actions, "arm")[log.action].tolist()
        names = log.features.names if log.features else log.states.columns or (log.state_column,)
        states = log.features.states(log.points) if log.features else log.states
        contexts = (
            [self._cells(dict(zip(names, x if len(names) > 1 else [x], strict=True))) for x in states]
            if len(states) > 1
            else None
        )
        for state, arm, reward in zip(log.state.tolist(), arms, log.reward.tolist(), strict=True):
            update_arm(self._arms, arm, self._checked(reward))
            self._decisions.add((contexts and contexts[state]) or {}, arm, reward, math.nan, own=False)
        if contexts:
            self._learn({}, arm, reward)

    def probabilities(self, context: object = None) -> dict[Label, float]:
        """The chance that `choose` gives each arm now."""
        cells = cells_of(context) if context is not None else {} if self._contextual else None
        with _LOCK:
            _ = self._choose(0.0) if cells is None else self._choose_in_context(cells, 0.0)
            return dict(zip(self.arms, self._arms["probability"].tolist(), strict=True))

    def to_log(self) -> "Log":
        """Its decisions with their propensities, for `fit` and `evaluate`. Each is an episode of one step."""
        from qrover.logs.log import Log

        with _LOCK:
            rows = self._decisions.rows
            kept = np.flatnonzero(rows["probability"] > 0)
            missing = self.pulls - len(kept) - int(np.count_nonzero(~rows["own"]))
            if not len(kept):
                raise InputError(
                    "No update has had a probability. Give it the Choice itself, or probability=."
                )
            columns, rows = self._decisions.context_columns(kept), rows[kept]
        roles = {"action": rows["arm"], "reward": rows["reward"], "propensity": rows["probability"]}
        names: dict[str, Any] = {role: f"the bandit's {role}" for role in roles}
        table = columns | {names[role]: values.copy() for role, values in roles.items()}
        log = Log.read(table, state=list(columns) or None, one_step=True, terminal="none", **names)
        notes = [f"Left out: {counted(missing, 'update')} that had no probability."] * bool(missing)
        actions = Labels(self.arms.take(np.array(log.actions)))
        return replace(log, name="the bandit's log", actions=actions, notes=(*log.notes, *notes))

    @property
    def pulls(self) -> int:
        return int(self._arms["pulls"].sum())

    def to_frame(self) -> "pl.DataFrame":
        """A row for each arm: its `pulls`, its `mean` reward (null if untried) and its `probability` now.

        A bandit that chooses by context has no one probability, and so no such column.
        """
        import polars as pl

        pulls, probabilities = self._arms["pulls"].astype(int), list(self.probabilities().values())
        columns = {
            "pulls": pulls,
            "mean": np.where(pulls, self._arms["mean"], np.nan),
        } | ({} if self._contextual else {"probability": probabilities})
        return pl.DataFrame({**self.arms.to_columns("arm"), **columns}, nan_to_null=True)

    def _dependence(self) -> dict[str, float]:
        importance = self._model.importance if self._model else np.empty(0)
        names = list(self._decisions.columns)
        return {
            names[i]: importance[i] / importance.sum() for i in np.argsort(-importance) if importance[i] > 0
        }

    def _history(self) -> Arrays:
        rewards = self._decisions.rows["reward"][self._decisions.rows["own"]]
        if (count := min(len(rewards) // PULLS_PER_POINT, MOST_POINTS)) < 2:
            return {}
        parts = np.array_split(rewards, count)
        return {"pulls": np.cumsum([len(x) for x in parts]), "reward": np.array([x.mean() for x in parts])}

    def to_record(self) -> Record:
        with _LOCK:
            return self._record()

    def _record(self) -> Record:
        method, (spec, names) = self.settings.method, self.arms.to_stored()
        answer = f"A {method} bandit that has learned from {self.pulls:,} pulls of {len(self.arms):,} arms."
        arrays = {name: self._arms[name].copy() for name in _LEARNED}
        arrays |= {"rng": stream_state(self._rng)} | nest("arms", names)
        result: JsonObject = {"method": method, "pulls": self.pulls}
        if self._decisions.count:
            arrays |= nest("decisions", self._decisions.to_arrays())
        if self._contextual:
            result |= {"contextual": True, "depends_on": self._dependence()}
            arrays |= nest("model", self._model.to_arrays() if self._model else {})
            answer += f" It chooses by {counted(len(self._decisions.columns), 'column')} of context."
        return Record(
            kind="live_bandit",
            problem="your own loop",
            settings=self.settings.as_dict(),
            result=result,
            answer=answer,
            history=self._history(),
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
        if decisions := unnest("decisions", record.arrays):
            bandit._decisions = Decisions.from_arrays(decisions)
        if model := unnest("model", record.arrays):
            bandit._model = ContextModel.from_arrays(model)
        bandit._contextual = record.result.get("contextual", False)
        if bandit.settings.seed is not None:  # or each process that loads it would make the same choices
            restore_stream(bandit._rng, record.arrays["rng"])
        return bandit

    def tables(self) -> dict[str, "pl.DataFrame"]:
        return {"arms": self.to_frame()}

    def __repr__(self) -> str:
        return f"<Bandit: {self.settings.method}, {len(self.arms):,} arms, {self.pulls:,} pulls>"
