"""The command that repeats a run or, where the problem was made in Python, the call."""

import shlex
from collections.abc import Mapping, Sequence

from qrover.core.serialization import JsonObject
from qrover.core.settings import flag
from qrover.storage.record import BanditInfo, FitInfo, Record, repeating_stop

LONGEST_VALUE = 10_000
MOST_TYPED_ARMS = 1_000


def repeat_command(record: Record) -> str:
    settings = _given_settings(record)
    match record.kind:
        case "solve":
            return _solve_command(record, settings)
        case "fit":
            return _fit_command(record, settings)
        case "train":
            return _train_command(record, settings)
        case "sweep":
            return _sweep_command(record, settings)
        case "bandit":
            return _bandit_command(record, settings)
        case "distill" if record.invocation.folder and typable(settings):
            return command(
                "distill", [record.invocation.folder, *filter(None, [record.invocation.named])], settings
            )
        case "distill":  # only a solution brings its constraints
            given = "solution" if record.result["constraints"] else "policy"
            return call("distill", f"{given}, problem", settings)
        case "agent":
            return call("Agent", "actions", settings)
        case "reward":
            return call("fit_reward", "log, choices", settings)
        case "live_bandit":
            return call("bandits.Bandit", "arms", settings)
    return f"qrover {record.kind}"


def _given_settings(record: Record) -> JsonObject:
    """The settings that need typing."""
    names = record.settings if record.invocation.given is None else record.invocation.given
    given = {name: x for name, x in record.settings.items() if name in names and x not in (None, {})}
    if given.get("preferences") in ("judge", "answers"):
        del given["preferences"]
    keywords = {"schedule": "learning_rate", "judge": "preferences"}
    return {keywords.get(name, name): x for name, x in given.items()}


def _solve_command(record: Record, settings: JsonObject) -> str:
    if any(record.arrays.get("final_values", ())):
        return call("solve", "mdp", settings | {"initial_values": "<values>"})
    source = record.invocation.model
    if source is None or not typable(source.parameters):
        return call("solve", "mdp", settings)
    if source.kind == "table":
        more = [word for name, value in source.given.items() for word in _repeated(name, value)]
    else:
        more = _repeated("set", _assignments(source.given))
    return command("solve", [source.name], settings, more)


def _fit_command(record: Record, settings: JsonObject) -> str:
    info = record.fit or FitInfo()
    if not (info.repeatable and typable(settings)):
        return call("fit", "log", {name: x for name, x in settings.items() if name not in info.reading})
    terminal = settings.pop("terminal", [])
    if isinstance(settings.get("bins"), list):  # edges are one word, as several would be read as columns
        settings["bins"] = repr(settings["bins"])
    return command("fit", info.paths, settings, _repeated("terminal", terminal))


def _train_command(record: Record, settings: JsonObject) -> str:
    name, source = record.invocation.named, record.invocation.model
    if not name and source and source.kind == "builtin":
        name, settings = source.name, {"env_kwargs": source.given} | settings
    stops = [*record.invocation.earlier, repeating_stop(record)]
    settings = {
        x: y
        for x, y in settings.items()
        if x not in ("steps", "target", "max_steps", "stop_at", "time_limit")
    }
    if "stop_at" in stops[-1]:  # the clock may have decided these too
        chosen = {"keep_step": record.result["policy_steps"]}
        if record.training and record.training.fewer_episodes:
            settings["episodes"] = max(record.result["score"]["count"], 2)
        stops = [stop | chosen for stop in stops if stop.get("stop_at") != 0]
    folder = {"out": f"runs/again-{record.result['steps']}"} if stops[1:] else {}
    commands = [settings | stop | folder | ({"resume": True} if k else {}) for k, stop in enumerate(stops)]
    if name and typable(settings):
        return " &&\n".join(command("train", [name], each) for each in commands)
    return "\n".join(call("train", repr(name) if name else "simulator", each) for each in commands)


def _sweep_command(record: Record, settings: JsonObject) -> str:
    name = record.invocation.named
    if not (name and typable(settings)):
        return call("sweep", repr(name) if name else "env", settings)
    if isinstance(seeds := settings.get("seeds"), list):  # without a comma, one seed would be read as a count
        settings["seeds"] = _with_commas(seeds) + "," * (len(seeds) == 1)
    more = []
    for key in ("grid", "search"):
        if swept := settings.pop(key, None):
            more += [flag(key), *(f"{each}={_with_commas(values)}" for each, values in swept.items())]
    return command("sweep", [name], settings, more)


def _with_commas(values: object) -> str:
    return ",".join(str(x).replace(" ", "") for x in values) if isinstance(values, list) else str(values)


def _bandit_command(record: Record, settings: JsonObject) -> str:
    arms = (record.bandit or BanditInfo()).means
    if len(arms) > MOST_TYPED_ARMS or any(name.startswith("-") or not name for name in arms):
        return call("bandits.simulate", "arms", settings)
    return command("bandit", [f"{name}={mean!r}" for name, mean in arms.items()], settings)


def command(
    verb: str, operands: Sequence[str], settings: Mapping[str, object], more: Sequence[str] = ()
) -> str:
    """A line for the shell, with a flag for each setting, and then the words in `more`."""
    paths = [f"./{name}" if name.startswith("-") else name for name in operands]
    words = [word for name, value in settings.items() for word in _flag_words(name, value)]
    return shlex.join(["qrover", verb, *paths, *words, *more])


def _repeated(name: str, values: object) -> list[str]:
    """A flag that is typed once for each of its values."""
    items = values if isinstance(values, list | tuple) else [values]
    return [word for item in items for word in _flag_words(name, item)]


def _assignments(keywords: Mapping[str, object]) -> list[str]:
    """`NAME=VALUE` words. Text that could be read as something else is quoted."""
    return [f"{name}={x if _is_word(x) else repr(x)}" for name, x in keywords.items()]


def call(function: str, operand: str, settings: Mapping[str, object]) -> str:
    """A line of Python."""
    keywords = [f"{name}={_python_text(value)}" for name, value in settings.items()]
    return f"qr.{function}({', '.join([operand, *keywords])})"


def typable(value: object) -> bool:
    """Whether a recorded value fits a command line. What is not data is recorded as `<its type>`."""
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return len(items) <= LONGEST_VALUE and all(map(typable, items))
    return not isinstance(value, str) or (len(value) <= LONGEST_VALUE and not _is_object(value))


def _flag_words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if isinstance(value, Mapping):
        return [flag(name), *_assignments(value)] if value else []
    if isinstance(value, list | tuple):
        return [flag(name), *map(str, value)] if value else []
    return [f"{flag(name)}={value}"] if str(value).startswith("-") else [flag(name), str(value)]


def _python_text(value: object) -> str:
    if _is_object(value):
        return str(value)[1:-1]
    return text if len(text := repr(value)) <= LONGEST_VALUE else "..."


def _is_object(value: object) -> bool:
    return isinstance(value, str) and value[:1] + value[-1:] == "<>" and value.strip("<>").isidentifier()


def _is_word(value: object) -> bool:
    return isinstance(value, str) and value.isidentifier() and value.lower() not in ("true", "false", "none")
