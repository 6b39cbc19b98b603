"""What `fit` returns. Opening a saved one loads no compiler."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from qrover.api.results.base import Result
from qrover.core.arrays import Arrays
from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.core.serialization import as_text, json_label
from qrover.offline.settings import CAVEAT
from qrover.policies.binned import BinnedPolicy
from qrover.policies.boosted import BoostedPolicy
from qrover.policies.fitted import FittedTable
from qrover.policies.supported import SupportedPolicy
from qrover.storage.record import FitInfo, Invocation, Record

if TYPE_CHECKING:
    import polars as pl

THIN_ROWS = 30  # a state with fewer tells little
FittedPolicy = FittedTable | BinnedPolicy | BoostedPolicy | SupportedPolicy


class SingleAction(NamedTuple):
    """The action that does best if it is taken in every state, and what that gains over past practice."""

    action: Any
    gain: Estimate


@dataclass(frozen=True, repr=False, eq=False)
class Fit(Result):
    """A policy from a log, and what rows that did not choose it say of it.

    `baseline` is the value of past practice and `value` that of the policy, from the states where the log's
    episodes start; with costs, both are costs. `gain` is how much better the policy is, so positive is good.
    """

    policy: FittedPolicy
    baseline: Estimate
    value: Estimate
    gain: Estimate
    problem: str
    settings: dict[str, Any]  # the keywords of `Log.read` and `fit` that repeat it
    rows: int
    episodes: int
    notes: tuple[str, ...] = ()
    claimed: float | None = None  # the value that a textbook method expects of its own policy
    single_action: SingleAction | None = None  # unless no action was taken in nearly every kind of state
    arrays: Arrays = field(default_factory=dict)  # for each state of a table
    info: FitInfo = field(default_factory=FitInfo)
    invocation: Invocation = field(default_factory=Invocation)

    @property
    def gain_shown(self) -> bool:
        """Whether the whole interval on the gain is above 0."""
        return self.gain.low > 0

    @property
    def table(self) -> FittedTable | None:
        """The policy's table, unless it is made of trees or a network."""
        policy = self.policy
        return (
            policy.table
            if isinstance(policy, BinnedPolicy)
            else policy
            if isinstance(policy, FittedTable)
            else None
        )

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
            shown = np.array([row.get("position", at) for at, row in enumerate(rows)])
            return pl.DataFrame(self.policy.actions.to_columns("action", shown, taken=[*figures]) | figures)
        seen = np.flatnonzero(self.arrays["visits"])
        own = {name: column[seen] for name, column in self.arrays.items()}
        changed = own["advised_action"] >= 0
        advised = np.where(changed, own["advised_action"], own["past_action"])
        evidence = ("advised_visits", "advantage", "advantage_low", "advantage_high", "gain_share")
        columns = {
            "visits": own["visits"],
            **table.actions.to_columns("past_action", own["past_action"], "past_"),
            "past_share": own["past_share"],
            **table.actions.to_columns("advised_action", advised, "advised_"),
            "changed": changed,
            **{name: pl.Series(own[name]).set(pl.Series(~changed), None) for name in evidence},
            "value": table.state_values()[seen],
        }
        return pl.DataFrame(table.states.to_columns("state", seen, taken=[*columns]) | columns)

    def tables(self) -> dict[str, "pl.DataFrame"]:
        return ({"policy": self.table.to_frame()} if self.table else {}) | {"advice": self.to_frame()}

    def to_record(self) -> Record:
        single = self.single_action
        result = {
            **{name: self.settings[name] for name in ("method", "discount")},
            "cost": self._cost,
            **{name: getattr(self, name).as_dict() for name in ("baseline", "value", "gain")},
            **{name: getattr(self, name) for name in ("gain_shown", "claimed", "rows", "episodes")},
            **self._counts(),
            "single_action": single
            and {
                "action": json_label(single.action),
                "position": self.policy.actions.index(single.action),
                "gain": single.gain.as_dict(),
            },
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
            arrays=self.arrays,
            invocation=self.invocation,
            fit=self.info,
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        if not isinstance(record.policy, FittedPolicy):
            raise InputError("the saved fit is damaged: it has no fitted policy.")
        result = record.result
        baseline, value, gain = (Estimate.from_dict(result[name]) for name in ("baseline", "value", "gain"))
        single = result.get("single_action")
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
            arrays=record.arrays,
            info=record.fit or FitInfo(),
            invocation=record.invocation,
            **{name: result[name] for name in ("rows", "episodes", "claimed")},
        )

    def __str__(self) -> str:
        return "\n".join([self._answer(), *self.notes, CAVEAT])

    def __repr__(self) -> str:
        return f"<Fit to {self.problem}: gain {self.gain}>"

    @property
    def _cost(self) -> bool:
        return bool(getattr(self.table or self.policy, "cost", False))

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
        counts, verb = self._counts(), "costs" if self._cost else "earns"
        past = f"Past practice {verb} {self.baseline}."
        if counts["changed_states"] == 0 or not self.info.departs:
            nearest = f" Its nearest copy {'saves' if self._cost else 'gains'} {self.gain}." * bool(
                self.gain.mean
            )
            lead = "The" if self.gain_shown else "No gain is shown: the"
            return f"{lead} log supports no change from past practice. {past}{nearest}"
        where = (
            f", which departs from it in {counts['changed_states']:,} of {counts['states']:,} states,"
            if self.arrays
            else ""
        )
        lead = "" if self.gain_shown else "No gain is shown. "
        claim = (
            "" if self.claimed is None else f" The method's own claim, {self.claimed:,.5g}, is no evidence."
        )
        gains, single = "saves" if self._cost else "gains", self.single_action
        beside = (
            f" The best single action, {as_text(single.action)}, {gains} {single.gain}." if single else ""
        )
        return f"{lead}{past} The fitted policy{where} {gains} {self.gain}.{claim}{beside}"
