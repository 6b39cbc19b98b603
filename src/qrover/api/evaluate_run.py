"""Evaluating the policy of a run folder on a named problem, with the run's own settings as the defaults."""

import contextlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from qrover.api.evaluate import evaluate
from qrover.api.load import load
from qrover.api.problem import imports_module, resolve
from qrover.core.errors import InputError
from qrover.core.serialization import JsonObject
from qrover.logs.log import Log
from qrover.logs.settings import LogSettings
from qrover.mdp.model import MDP
from qrover.storage.folder import read_record
from qrover.storage.record import Record
from qrover.tables import TABLE_KEYWORDS

if TYPE_CHECKING:
    from qrover.api.results.solution import PolicyValues
    from qrover.envs.score import Score
    from qrover.offline.evaluation import LogScore

_LOG_KEYWORDS = frozenset([*LogSettings.names(), "terminal"])  # those of `Log.read`
CRITERION = ("discount", "horizon", "average")


class RunEvaluation(NamedTuple):
    problem: str  # its name
    value: "PolicyValues | Score | LogScore"  # on a model, in a simulator, or from a log
    log: Log | None = None


def evaluate_run(
    folder: str,
    problem: str | None = None,
    *,
    env_kwargs: Mapping[str, object] | None = None,
    vary: Mapping[str, object] | None = None,
    progress: bool = False,
    **settings: Any,
) -> RunEvaluation:
    """`problem` names a simulator, a built-in, a model's table or a log; by default, the run's own.

    `settings` are those of `evaluate`, and the keywords that read a log or a model's table.
    """
    record = read_record(folder)
    if record.policy is None:
        raise InputError(f"{folder} holds no policy. Give the folder of a solve, fit or train run.")
    # With a horizon the policy may change with the step, which only the whole solution holds.
    policy: Any = load(folder) if record.settings.get("horizon") else record.policy

    given = {name: x for name, x in settings.items() if name in _LOG_KEYWORDS}
    if _is_log(record, problem, given):
        name = problem or record.problem
        paths = problem or (record.fit and list(record.fit.paths)) or name
        log = Log.read(paths, **_recorded_log_keywords(record) | given)
        settings = {"discount": record.settings.get("discount")} | _without(settings, _LOG_KEYWORDS)
        return RunEvaluation(name, evaluate(policy, log, progress=progress, **settings), log)

    keywords = {**(env_kwargs or {}), **{x: settings[x] for x in TABLE_KEYWORDS & settings.keys()}}
    name, keywords = problem_of_run(record, folder, problem, keywords)
    opened, remaining = resolve(name, keywords)
    settings = _without(settings, TABLE_KEYWORDS)
    exact = isinstance(opened, MDP) and not (vary or settings.get("watch") or "episodes" in settings)
    finite = isinstance(opened, MDP) and record.settings.get("horizon")  # its episodes end there too
    if (exact or finite) and not settings.keys() & CRITERION:
        settings |= {x: record.settings[x] for x in CRITERION if record.settings.get(x) is not None}
    if names_own_problem(record, problem) and not exact:
        settings = recorded_episode_limit(record) | settings
    value = evaluate(policy, opened, env_kwargs=remaining, vary=vary, progress=progress, **settings)
    return RunEvaluation(name, value)


def problem_of_run(
    record: Record, folder: str, problem: str | None, keywords: Mapping[str, object]
) -> tuple[str, JsonObject]:
    """A problem's name and keywords. One that is like the run's own starts from the run's keywords."""
    name, source = problem or recorded_problem(record, folder), record.invocation.model
    alike = names_own_problem(record, problem) or (source and source.kind == "table" and Path(name).is_file())
    recorded = _recorded_env_kwargs(record)
    if not alike and name in _own_names(record) and (dropped := sorted(recorded.keys() - keywords.keys())):
        warnings.warn(
            f"This is {name} without the run's own {', '.join(dropped)}. For the run's, leave out the name.",
            stacklevel=2,
        )
    return name, (recorded if alike else {}) | dict(keywords)


def names_own_problem(record: Record, problem: str | None) -> bool:
    """Whether the problem is meant as the run had it. One that imports a module cannot be left unnamed."""
    return not problem or (problem in _own_names(record) and imports_module(problem))


def _own_names(record: Record) -> list[str | None]:
    source = record.invocation.model
    return [record.invocation.named, source.name if source else None]


def recorded_problem(record: Record, folder: str) -> str:
    """The problem that a run names, if that name alone opens it as it was, and imports nothing."""
    source = record.invocation.model
    if (name := record.invocation.named or (source.name if source else None)) is None:
        raise InputError(
            f"{folder} is of a problem that was made in Python ({record.problem}). "
            "Name one on the command line."
        )
    if imports_module(name):
        raise InputError(f"{folder} is of {name}, which imports a module. Name it on the command line.")
    return name


def recorded_episode_limit(record: Record) -> JsonObject:
    limit = record.settings.get("max_episode_steps")
    return {"max_episode_steps": limit} if limit else {}


def _is_log(record: Record, problem: str | None, given: JsonObject) -> bool:
    """The keywords and the kind of run decide where they can, and otherwise the file's columns."""
    only_for_logs = given.keys() - TABLE_KEYWORDS
    if only_for_logs or (record.kind == "fit" and (given or not problem)):
        return True
    probability = _recorded_env_kwargs(record).get("probability", "probability")
    kind = _table_kind(problem or record.problem, _recorded_log_keywords(record) | given, probability)
    return kind == "log" if kind else bool(given)


def _table_kind(name: str, keywords: JsonObject, probability: str) -> Literal["model", "log"] | None:
    """A file with actions is a model if it has probabilities and no episodes, and otherwise a log."""
    if not Path(name).is_file():
        return None
    from qrover.tables.sources import read_table

    actions = keywords.get("action") or ["action"]
    with contextlib.suppress(InputError):
        table = read_table(
            name, [*actions, probability], sheet=keywords.get("sheet"), encoding=keywords.get("encoding")
        )
        if table.find(actions[0]):
            return "model" if table.find(probability) and not table.find("episode") else "log"
    return None


def _recorded_log_keywords(record: Record) -> JsonObject:
    return {name: x for name, x in record.settings.items() if record.kind == "fit" and name in _LOG_KEYWORDS}


def _recorded_env_kwargs(record: Record) -> JsonObject:
    source = record.invocation.model
    return record.settings.get("env_kwargs", source.given if source else {})


def _without(settings: JsonObject, names: frozenset[str]) -> JsonObject:
    return {name: x for name, x in settings.items() if name not in names}
