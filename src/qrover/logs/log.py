"""The log: what was done, and what followed."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from qrover.core.arrays import Flags, Floats, Indices
from qrover.core.errors import InputError
from qrover.core.labels import Labels, short_repr
from qrover.policies.features import Features

if TYPE_CHECKING:
    import polars as pl

    from qrover.policies.binned import Bins

Names = str | Sequence[str] | None


class Covariates(NamedTuple):
    """The table's columns that have no role in the log, at some of the log's rows."""

    rows: Indices
    levels: Mapping[str, Indices]  # for each column and each of the rows: a bin or label, from 0


class Binning(NamedTuple):
    """How a log's states were made out of measurements."""

    bins: "Bins"
    raw: "Log"
    cell: Indices  # the binned state of each point of the raw log


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Decisions, episode by episode and in order of time. Make one with `read`, `record` or `from_minari`.

    `state` and `next_state` are positions in `states` or, for measured states, rows of `points`.
    """

    name: str
    states: Labels
    actions: Labels
    state: Indices  # for each row
    action: Indices
    reward: Floats  # to be maximised: a log of costs holds them negated
    next_state: Indices  # -1 where the log does not show it
    terminated: Flags
    episode_start: Indices  # episodes + 1: the rows of each
    unit: Indices  # for each episode, from 0: those of one machine or customer are not independent
    cost: bool = False
    propensity: Floats | None = None
    loose_starts: Indices | None = (
        None  # where the rows do not link up into episodes: the states they begin in
    )
    features: Features | None = None
    points: Floats = field(default_factory=lambda: np.empty((0, 0)))
    observations: Sequence[Any] | None = None  # for each point, as a simulator gave it
    binning: Binning | None = None
    covariates: Covariates | None = None
    paths: tuple[str, ...] = ()  # the files that it was read from
    notes: tuple[str, ...] = ()  # what was not used as it stood, and why
    layout: Mapping[str, Any] = field(default_factory=dict)  # the keywords that read it

    @staticmethod
    def read(
        source: Any,
        *,
        state: Names = None,
        action: Names = None,
        reward: str | None = None,
        cost: str | None = None,
        next_state: Names = None,
        episode: Names = None,
        time: str | None = None,
        terminated: str | None = None,
        truncated: str | None = None,
        propensity: str | None = None,
        terminal: Any = None,
        ignore: Names = None,
        **options: Any,
    ) -> "Log":
        """From a file, a Polars or pandas frame, a mapping of columns or a list of these.

        The table has a row for each decision, and each keyword names the column for a role. `terminal` lists
        the states that end an episode, or is "dead-ends" or "none". An episode that is not marked as ended
        was cut off. `ignore` lists the columns that are consequences of the action, and not causes of it. The
        `options` are the other fields of `Layout`.
        """
        from qrover.logs.reading import read_log

        roles = {"state": state, "action": action, "reward": reward, "cost": cost, "next_state": next_state}
        roles |= {"episode": episode, "time": time, "terminated": terminated, "truncated": truncated}
        return read_log(source, roles | {"propensity": propensity, "ignore": ignore} | options, terminal)

    @staticmethod
    def record(
        policy: Any,
        simulator: Any,
        episodes: int = 100,
        *,
        seed: int = 0,
        epsilon: float = 0.0,
        max_episode_steps: int | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
    ) -> "Log":
        """What a policy does in a simulator or an MDP, with a random action at the rate `epsilon`.

        The policy has any form that `evaluate` takes. If it gives chances, they become the propensities.
        """
        from qrover.logs.recording import Recording, record

        settings = Recording(
            episodes=episodes, seed=seed, epsilon=epsilon, max_episode_steps=max_episode_steps
        )
        return record(policy, simulator, env_kwargs, settings)

    @staticmethod
    def from_minari(dataset: Any) -> "Log":
        """From a Minari data set with discrete actions, or the id of one that is on this machine."""
        from qrover.logs.recording import from_minari

        return from_minari(dataset)

    def __len__(self) -> int:
        return len(self.state)

    def __repr__(self) -> str:
        states = (
            f"states of {len(self.features.names)} columns"
            if self.features
            else f"{len(self.states):,} states"
        )
        return (
            f"<Log {self.name}: {len(self):,} rows, {self.transitions:,} transitions, {self.episodes:,} "
            f"episodes ({self.cut_off:,} cut off), {states}, {len(self.actions):,} actions>"
        )

    @property
    def episodes(self) -> int:
        return len(self.unit)

    @property
    def cut_off(self) -> int:
        """How many episodes had not ended when their record did."""
        return self.episodes - int(np.count_nonzero(self.terminated))

    @property
    def transitions(self) -> int:
        """How many rows show what followed."""
        return int(np.count_nonzero(self.terminated | (self.next_state >= 0)))

    @property
    def starts(self) -> Indices:
        """The state in which each episode begins."""
        return self.state[self.episode_start[:-1]] if self.loose_starts is None else self.loose_starts

    @property
    def step(self) -> Indices:
        """Each row's place in its episode, from 0."""
        return np.arange(len(self)) - self.for_rows(self.episode_start[:-1])

    @functools.cached_property
    def fingerprint(self) -> int:
        """Tells whether a policy was fitted to these very rows."""
        columns = self.episode_start, self.action, self.reward
        return functools.reduce(
            lambda crc, x: zlib.crc32(x[:100_000].astype(float).tobytes(), crc), columns, len(self)
        )

    def for_rows(self, by_episode: Any) -> Any:
        return np.repeat(by_episode, np.diff(self.episode_start))

    def signed(self, values: Any) -> Any:
        """Costs as rewards, and back."""
        return 0.0 - values if self.cost else values

    def returns(self, discount: float = 1.0) -> Floats:
        """What each episode earned, or cost, as far as it is recorded."""
        return self.signed(
            np.add.reduceat(self.reward * float(discount) ** self.step, self.episode_start[:-1])
        )

    def binned(self, bins: Any) -> "Log":
        """The log with its numbers put in bins, so that its states are labels.

        `bins` is a count of equally full bins for every column of numbers, or a mapping from a column to a
        count or to the edges between its bins.
        """
        from qrover.logs.binning import binned

        return binned(self, bins)

    def to_frame(self) -> "pl.DataFrame":
        """A row for each decision, in the columns that `read` knows."""
        import polars as pl

        episode = self.for_rows(np.arange(self.episodes))
        last = np.diff(episode, append=-1) != 0
        figures = {"cost" if self.cost else "reward": self.signed(self.reward)}
        figures |= {"terminated": self.terminated, "truncated": last & ~self.terminated}
        figures |= {} if self.propensity is None else {"propensity": self.propensity}
        taken = ["episode", "time", *figures]
        action = self.actions.to_columns("action", self.action, taken=taken)
        state, reached = (self._columns(each, [*taken, *action]) for each in (self.state, self.next_state))
        following = {f"next_{name}": column for name, column in reached.items()}
        return pl.DataFrame({"episode": episode, "time": self.step} | state | action | following | figures)

    def _columns(self, states: Indices, taken: Sequence[str]) -> dict[str, "pl.Series"]:
        import polars as pl

        if self.features is None:
            return self.states.to_columns("state", states, taken=taken)
        columns: dict[str, pl.Series] = {}
        for name, labels, cells in zip(self.features.names, self.features.labels, self.points.T, strict=True):
            name = f"state_{name}" if name in taken else name
            if labels:
                columns |= labels.to_columns(name, np.where(states < 0, -1, cells[states].astype(int)))
            else:
                columns[name] = pl.Series(np.where(states < 0, np.nan, cells[states]), nan_to_null=True)
        return columns


def check_log(log: Any, caller: str, *, labelled: bool = False) -> Log:
    """`labelled` is for the methods that count states."""
    if not isinstance(log, Log):
        raise InputError(f"{caller} needs a Log, not {short_repr(log)}. Read one with Log.read.")
    if labelled and log.features:
        raise InputError(
            f"{caller} counts states, but those of {log.name} are measurements. Put them in bins, with bins= "
            "in fit or with log.binned(5), or read them as labels with continuous=False."
        )
    return log
