"""What `fit` returns. Opening a saved one loads no compiler."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from qrover.api.results.base import Result
from qrover.core.arrays import Arrays
from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.core.labels import Label
from qrover.core.serialization import JsonObject, as_text, json_label
from qrover.offline.settings import CAVEAT
from qrover.offline.summary import FittedRule
from qrover.policies.fitted import BinnedPolicy, FittedPolicy, FittedTable
from qrover.policies.rules import RulePolicy
from qrover.storage.record import FitInfo, Invocation, Record

if TYPE_CHECKING:
    import polars as pl

THIN_ROWS = 30  # a state with fewer tells little


class SingleAction(NamedTuple):
    """The action that does best if it is taken in every state, and what that gains over past practice."""

    action: Label
    gain: Estimate


@dataclass
class RuleSource:
    """A fit's rule, or a way to `find` it that holds on to the log. A pickle takes the rule, and no log."""

    rule: FittedRule | None = None
    find: Callable[[], FittedRule | None] | None = None

    def get(self) -> FittedRule | None:
        self.rule, self.find = self.rule or (self.find() if self.find else None), None
        return self.rule

    def __getstate__(self) -> dict[str, object]:
        return {"rule": self.get(), "find": None}


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Result):
    """A policy from a log, and what rows that did not choose it say of it.

    `baseline` is the value of past practice (the behaviour policy) and `value` that of the policy, from the
    states where the log's episodes start; with costs, both are costs. `gain` is how much better the policy
    is, so positive is good.
    """

    policy: FittedPolicy
    baseline: Estimate
    value: Estimate
    gain: Estimate
    problem: str
    settings: JsonObject  # the keywords of `Log.read` and `fit` that repeat it
    rows: int
    episodes: int
    notes: tuple[str, ...] = ()
    claimed: float | None = None  # the value that a textbook method expects of its own policy
    single_action: SingleAction | None = None  # unless no action was taken in nearly every kind of state
    rule_source: RuleSource = field(default_factory=RuleSource)
    arrays: Arrays = field(default_factory=dict)  # for each state of a table
    info: FitInfo = field(default_factory=FitInfo)
    invocation: Invocation = field(default_factory=Invocation)

    @property
    def gain_shown(self) -> bool:
        """Whether the whole interval on the gain is above 0."""
        return self.gain.low > 0

    @property
    def rule(self) -> FittedRule | None:
        """A small decision tree with its own `gain`, unless the policy is past practice or a short table.

        With `max_leaves` it is always there. Otherwise it is found when it is first asked for.
        """
        return self.rule_source.get()

    def prepare_report(self) -> None:
        self.rule_source.get()

    @property
    def table(self) -> FittedTable | None:
        """The policy's table, unless it is made of trees or a network."""
        policy = self.policy.table if isinstance(self.policy, BinnedPolicy) else self.policy
        return policy if isinstance(policy, FittedTable) else None

    def to_frame(self) -> "pl.DataFrame":
        """A row for each state with a decision: past practice, the advice, and the evidence for it.

        For trees or a network, a row for each action instead: its share of the past decisions and of the
        advice, and its advantage over past practice where it is advised.
        """
        import polars as pl

        if (table := self.table) is None:
            rows = self.info.actions
            names = dict.fromkeys(name for row in rows for name in row if name not in ("action", "position"))
            figures = {name: pl.Series([row.get(name) for row in rows], dtype=pl.Float64) for name in names}
            position = np.array([row["position"] for row in rows])
            return pl.DataFrame(
                self.policy.actions.to_columns("action", position, taken=[*figures]) | figures
            )
        visited = np.flatnonzero(self.arrays["visits"])
        by_state = {name: column[visited] for name, column in self.arrays.items()}
        changed = by_state["advised_action"] >= 0
        advised = np.where(changed, by_state["advised_action"], by_state["past_action"])
        evidence = ("advised_visits", "advantage", "advantage_low", "advantage_high", "gain_share")
        columns = {
            "visits": by_state["visits"],
            **table.actions.to_columns("past_action", by_state["past_action"], "past_"),
            "past_share": by_state["past_share"],
            **table.actions.to_columns("advised_action", advised, "advised_"),
            "changed": changed,
            **{name: pl.Series(by_state[name]).set(pl.Series(~changed), None) for name in evidence},
            "value": table.state_values()[visited],
        }
        return pl.DataFrame(table.states.to_columns("state", visited, taken=[*columns]) | columns)

    def tables(self) -> dict[str, "pl.DataFrame"]:
        return ({"policy": self.table.to_frame()} if self.table else {}) | {"advice": self.to_frame()}

    def to_record(self) -> Record:
        single, rule = self.single_action, self.rule_source.rule
        rule_figures, rule_arrays = rule.to_stored() if rule else (None, {})
        result = {
            **{name: self.settings[name] for name in ("method", "discount")},
            "cost": self.policy.cost,
            **{name: getattr(self, name).as_dict() for name in ("baseline", "value", "gain")},
            **{name: getattr(self, name) for name in ("gain_shown", "claimed", "rows", "episodes")},
            **self._counts(),
            "single_action": single
            and {
                "action": json_label(single.action),
                "position": self.policy.actions.index(single.action),
                "gain": single.gain.as_dict(),
            },
            "rule": rule_figures,
            "notes": list(self.notes),
            "caveat": CAVEAT,
        }
        return Record(
            kind="fit",
            problem=self.problem,
            settings=self.settings,
            result=result,
            answer=self._answer(),
            policy=self.policy,
            arrays=self.arrays | rule_arrays,
            invocation=self.invocation,
            fit=self.info,
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        if not isinstance(record.policy, FittedPolicy):
            raise InputError("the saved fit is damaged: it has no fitted policy.")
        result = record.result
        baseline, value, gain = (Estimate.from_dict(result[name]) for name in ("baseline", "value", "gain"))
        single, rule = result.get("single_action"), result.get("rule")
        return cls(
            policy=record.policy,
            baseline=baseline,
            value=value,
            gain=gain,
            problem=record.problem,
            settings=record.settings,
            notes=tuple(result["notes"]),
            single_action=single
            and SingleAction(record.policy.actions[single["position"]], Estimate.from_dict(single["gain"])),
            rule_source=RuleSource(FittedRule.from_stored(rule, record.arrays) if rule else None),
            arrays={name: x for name, x in record.arrays.items() if not name.startswith("rule/")},
            info=record.fit or FitInfo(),
            invocation=record.invocation,
            **{name: result[name] for name in ("rows", "episodes", "claimed")},
        )

    def __str__(self) -> str:
        rule = [f"{self.policy}\n"] if isinstance(self.policy, RulePolicy) else []
        return "\n".join([*rule, self._answer(), *self.notes, CAVEAT])

    def __repr__(self) -> str:
        return f"<Fit to {self.problem}: gain {self.gain}>"

    def _counts(self) -> dict[str, int | None]:
        if not self.arrays:
            return dict.fromkeys(("states", "changed_states", "thin_states"))
        visits = self.arrays["visits"]
        return {
            "states": int((visits > 0).sum()),
            "changed_states": int((self.arrays["advised_action"] >= 0).sum()),
            "thin_states": int(((visits > 0) & (visits < THIN_ROWS)).sum()),
        }

    def _answer(self) -> str:
        counts, (earns, gains) = (
            self._counts(),
            ("costs", "saves") if self.policy.cost else ("earns", "gains"),
        )
        baseline = f"Past practice {earns} {self.baseline}."
        if counts["changed_states"] == 0 or not self.info.departs:
            lead = "The" if self.gain_shown else "No gain is shown: the"
            clone = f" Its nearest copy {gains} {self.gain}." if self.gain.mean else ""
            return f"{lead} log supports no change from past practice. {baseline}{clone}"
        where = ""
        if self.arrays:
            where = f", which departs from it in {counts['changed_states']:,} of {counts['states']:,} states,"
        sentences = [] if self.gain_shown else ["No gain is shown."]
        sentences += [baseline, f"The fitted policy{where} {gains} {self.gain}."]
        if self.claimed is not None:
            sentences.append(f"The method's own claim, {self.claimed:,.5g}, is no evidence.")
        if single := self.single_action:
            sentences.append(f"The best single action, {as_text(single.action)}, {gains} {single.gain}.")
        return " ".join(sentences)
