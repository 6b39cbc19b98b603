"""The log: what was done, and what followed."""

import functools
import numbers
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from qrover.core.arrays import Array, Arrays, Flags, Floats, Indices
from qrover.core.errors import InputError, did_you_mean
from qrover.core.labels import Label, Labels, short_repr
from qrover.core.objective import signed
from qrover.core.serialization import JsonObject
from qrover.policies.features import Bins, Features, labelled_points

if TYPE_CHECKING:
    import polars as pl

    from qrover.logs.reading import Covariates

MOST_BINS = 10_000  # for one column

Names = str | Sequence[str] | None
ColumnBins = int | Sequence[float] | Array  # a count of equally full bins, or the edges between the bins
BinsWanted = ColumnBins | Mapping[str, ColumnBins]


class Binning(NamedTuple):
    """How a log's states were made out of measurements."""

    bins: Bins
    raw: "Log"
    point_state: Indices  # the binned state of each point of the raw log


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
    propensity: Floats | None = None  # for each row: β(a|s), the behaviour policy's probability
    inferred_starts: Indices | None = None  # the start states, where the rows do not link up into episodes
    features: Features | None = None
    points: Floats = field(default_factory=lambda: np.empty((0, 0)))
    observations: Sequence[Label] | None = None  # for each point, as a simulator gave it
    continuous_actions: bool = False  # those of a simulator, so each label is a tuple of its numbers
    episode_names: tuple[Labels, Indices] | None = None  # those in the table, and each episode's among them
    period: str = "step"  # the time from one row to the next, such as "month", where the log tells
    has_rewards: bool = True  # or else they are all 0, and wait for `fit_reward`
    binning: Binning | None = None
    covariates: "Covariates | None" = None
    paths: tuple[str, ...] = ()  # the files that it was read from
    notes: tuple[str, ...] = ()  # what was not used as it stood, and why
    layout: JsonObject = field(default_factory=dict)  # the keywords that read it

    @staticmethod
    def read(
        source: object,
        *,
        state: Names = None,
        action: Names = None,
        reward: str | Literal[False] | None = None,
        cost: str | None = None,
        next_state: Names = None,
        episode: Names = None,
        time: str | None = None,
        terminated: str | None = None,
        truncated: str | None = None,
        propensity: str | None = None,
        terminal: object = None,
        ignore: Names = None,
        **options: bool | str | None,
    ) -> "Log":
        """From a file, a Polars or pandas frame, a mapping of columns or a list of these.

        The table has a row for each decision, and each keyword names the column for a role. `terminal` lists
        the states that end an episode, or is "dead-ends" or "none". An episode that is not marked as ended
        was cut off. `ignore` lists the columns that are consequences of the action, and not causes of it. The
        `options` are the other flags for a log in `qrover fit --help`. `reward=False` reads a log that has
        none, for `fit_reward` or as demonstrations.
        """
        from qrover.logs.reading import parse_log

        roles = {"state": state, "action": action, "reward": reward, "cost": cost, "next_state": next_state}
        roles |= {"episode": episode, "time": time, "terminated": terminated, "truncated": truncated}
        parsed = parse_log(source, roles | {"propensity": propensity, "ignore": ignore} | options, terminal)
        linked, rows = parsed.linked, parsed.linked.rows
        return Log(
            name=parsed.name,
            states=rows.states.labels,
            actions=rows.actions,
            state=rows.states.state,
            action=rows.action,
            reward=rows.reward,
            next_state=linked.next_state,
            terminated=rows.terminated,
            episode_start=linked.episode_start,
            unit=linked.unit,
            cost=parsed.cost,
            propensity=rows.propensity,
            inferred_starts=linked.inferred_starts,
            features=rows.states.features,
            points=rows.states.points,
            covariates=parsed.covariates,
            paths=parsed.paths,
            notes=linked.notes,
            episode_names=linked.episode_names,
            period=linked.period,
            has_rewards=reward is not False,
            layout=parsed.layout,
        )

    @staticmethod
    def record(
        policy: object,
        simulator: object,
        episodes: int = 100,
        *,
        seed: int = 0,
        epsilon: float = 0.0,
        max_episode_steps: int | None = None,
        env_kwargs: Mapping[str, object] | None = None,
    ) -> "Log":
        """What a policy does in a simulator or an MDP, with a random action at the rate `epsilon`.

        The policy has any form that `evaluate` takes. Any probabilities that it gives are the propensities.
        """
        from qrover.logs.recording import RecordingSettings, record

        settings = RecordingSettings(
            episodes=episodes, seed=seed, epsilon=epsilon, max_episode_steps=max_episode_steps
        )
        return Log(**record(policy, simulator, env_kwargs, settings)._asdict())

    @staticmethod
    def from_minari(dataset: object) -> "Log":
        """From a Minari data set, or the id of one that is on this machine."""
        from qrover.logs.recording import from_minari

        return Log(**from_minari(dataset)._asdict())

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
        """How many episodes were truncated: they had not ended when their record did."""
        return self.episodes - int(np.count_nonzero(self.terminated))

    @property
    def transitions(self) -> int:
        """How many rows show what followed."""
        return int(np.count_nonzero(self.terminated | (self.next_state >= 0)))

    @property
    def starts(self) -> Indices:
        """The state in which each episode begins."""
        return self.state[self.episode_start[:-1]] if self.inferred_starts is None else self.inferred_starts

    @property
    def last_rows(self) -> Indices:
        """The last row of each episode."""
        return self.episode_start[1:] - 1

    @property
    def step(self) -> Indices:
        """Each row's place in its episode, from 0."""
        return np.arange(len(self)) - self.for_rows(self.episode_start[:-1])

    @functools.cached_property
    def fingerprint(self) -> int:
        """A checksum, which tells whether a policy was fitted to these very rows."""
        columns = self.episode_start, self.action, self.reward
        return functools.reduce(
            lambda crc, x: zlib.crc32(x[:100_000].astype(float).tobytes(), crc), columns, len(self)
        )

    @property
    def state_column(self) -> str:
        """The name of the state, if it is one column."""
        return next(iter(self.layout.get("state") or ()), "state")

    def for_rows(self, by_episode: Array) -> Array:
        """Each episode's figure, repeated for each of its rows."""
        return np.repeat(by_episode, np.diff(self.episode_start))

    def returns(self, discount: float = 1.0) -> Floats:
        """What each episode earned, or cost, as far as it is recorded."""
        return signed(self.reward_returns(discount), self.cost)

    def reward_returns(self, discount: float) -> Floats:
        """Σ γᵗ rₜ for each episode. It is to be maximised, as `reward` is."""
        return np.add.reduceat(self.reward * float(discount) ** self.step, self.episode_start[:-1])

    def binned(self, bins: BinsWanted) -> "Log":
        """The log with its numbers put in bins, so that its states are labels.

        `bins` is a count of equally full bins for every column of numbers, or a mapping from a column to a
        count or to the edges between its bins.
        """
        raw = as_measured(self)
        return _in_bins(raw, _choose_bins(raw, bins))

    def to_frame(self) -> "pl.DataFrame":
        """A row for each decision, in the columns that `read` knows."""
        import polars as pl

        episode = self.for_rows(np.arange(self.episodes))
        last = np.diff(episode, append=-1) != 0
        figures: Arrays = {"cost" if self.cost else "reward": signed(self.reward, self.cost)}
        figures |= {"terminated": self.terminated, "truncated": last & ~self.terminated}
        figures |= {} if self.propensity is None else {"propensity": self.propensity}
        taken = ["episode", "time", *figures]
        action = self.actions.to_columns("action", self.action, taken=taken)
        state, next_state = (self._columns(each, [*taken, *action]) for each in (self.state, self.next_state))
        following = {f"next_{name}": column for name, column in next_state.items()}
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


def check_log(log: object, caller: str, *, labelled: bool = False) -> Log:
    """`labelled` is for the methods that count states."""
    if not isinstance(log, Log):
        raise InputError(f"{caller} needs a Log, not {short_repr(log)}. Read one with Log.read.")
    if not log.has_rewards:
        raise InputError(f"{log.name} has no rewards, which {caller} needs. Learn them with fit_reward.")
    if log.continuous_actions:
        raise InputError(
            f"the actions of {log.name} are continuous, and {caller} needs a list of actions to choose from. "
            "To learn from them as demonstrations, give the log to train as init=."
        )
    if labelled and log.features:
        raise InputError(
            f"{caller} counts states, but those of {log.name} are measurements. Put them in bins, with bins= "
            "in fit or with log.binned(5), or read them as labels with continuous=False."
        )
    return log


def as_measured(log: Log) -> Log:
    """The log with a point for each state, also where it was read as labels. Numbers are then ordered."""
    if log.binning:
        return log.binning.raw
    if log.features:
        return log
    features, points = labelled_points(log.states, names=log.states.columns or [log.state_column])
    return replace(log, features=features, points=points)


def _choose_bins(log: Log, bins: BinsWanted) -> Bins:
    features = log.features
    assert features is not None
    numeric = [name for name, labels in zip(features.names, features.labels, strict=True) if labels is None]
    if not numeric:
        raise InputError(f"the states of {log.name} have no column of numbers to put in bins.")
    wanted = bins if isinstance(bins, Mapping) else dict.fromkeys(numeric, bins)
    if unknown := [name for name in wanted if name not in numeric]:
        raise InputError(
            f"bins: {unknown[0]!r} is no state column of numbers. {did_you_mean(unknown[0], numeric)}"
        )
    edges = [
        _bin_edges(name, log.points[log.state, column], wanted.get(name)) if name in numeric else None
        for column, name in enumerate(features.names)
    ]
    return Bins(features, tuple(edges))


def _bin_edges(name: str, cells: Floats, wanted: ColumnBins | None) -> Floats:
    if not len(cells := cells[~np.isnan(cells)]):
        return np.empty(0)
    if wanted is None:  # each value is a bin of its own
        if len(values := np.unique(cells)) > min(MOST_BINS, max(len(cells) / 10, 20)):
            raise InputError(f"bins: {name} has {len(values):,} different values, so it needs bins too.")
        return values[1:]
    if (
        isinstance(wanted, numbers.Integral)
        and not isinstance(wanted, bool)
        and 1 <= int(wanted) <= MOST_BINS
    ):
        cuts = np.quantile(cells, np.arange(1, int(wanted)) / int(wanted), method="higher")
        return np.unique(np.maximum(cuts, cells[cells > cells.min()].min(initial=cells.max())))
    edges = np.asarray(wanted) if isinstance(wanted, list | tuple | range | np.ndarray) else np.empty(())
    if edges.ndim != 1 or edges.dtype.kind not in "iuf" or not (np.diff(edges.astype(float)) > 0).all():
        raise InputError(
            f"the bins for {name} must be a count from 1 to {MOST_BINS:,} or a list of rising edges, not "
            f"{short_repr(wanted)}."
        )
    return edges[np.isfinite(edges)].astype(float)


def _in_bins(raw: Log, bins: Bins) -> Log:
    from qrover.tables.codes import combine, ranks

    columns = [(labels, [codes]) for labels, codes in zip(bins.labels, bins.codes(raw.points), strict=True)]
    if len(columns) > 1:
        states, (code,) = combine(bins.features.names, columns)
    else:
        ((labels, codes),) = columns
        used, (code,) = ranks(codes)
        states = Labels(labels.take(used))
    point_state = code.astype(np.int32)
    return replace(
        raw,
        states=states,
        state=point_state[raw.state],
        next_state=np.append(point_state, np.int32(-1))[raw.next_state],
        inferred_starts=None if raw.inferred_starts is None else point_state[raw.inferred_starts],
        features=None,
        points=np.empty((0, 0)),
        observations=None,
        binning=Binning(bins, raw, point_state),
    )
