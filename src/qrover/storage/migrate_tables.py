"""The states of tabular and linear learners, from format 1, which held tables as the bytes of C structs."""

import math

import numpy as np

from qrover.core.arrays import Array, Arrays, nest, unnest
from qrover.core.serialization import JsonObject

NO_OFFSET = np.array([0, 0, 0, 0, math.inf, math.inf])


def _struct(**fields: str) -> np.dtype[np.void]:
    """From the names of the fields of each type, in order."""
    return np.dtype([(name, kind) for kind, names in fields.items() for name in names.split()], align=True)


_ENTRY_1 = _struct(f8="q mean age visits", f4="novelty", b1="barred offered moves")
_TRANSITION_1 = _struct(i8="row next_state", f8="reward")
_WALK_1 = _struct(u8="random", f8="total returns", i8="state length idle episodes")
_CONTROL_1 = _struct(
    u8="random",
    i8="rule exploration planning_steps steps endings promised spell way",
    f8="discount first_rate power delay horizon temperature bonus known_from "
    "epsilon epsilon_end epsilon_factor epsilon_slope",
    b1="averaged leaking",
)


def learner_from_1(old: Arrays, settings: JsonObject) -> Arrays:
    """Format 1 learned from the rewards as they are, with no offset."""
    if settings["method"] == "cross_entropy":
        generation, episodes = old["counts"]
        return old | {"generation": np.array(generation), "episodes": np.array(episodes)}
    if settings["method"] == "linear_q":
        unused = {name: np.zeros(0) for name in ("weights", "largest", "uses")} | {"typical": np.zeros(1)}
        return old | {"offset": NO_OFFSET} | nest("steps_left", unused)
    walk, settling = old["walk"].view(_WALK_1), unnest("settling", old)
    experience = _fields(
        walk, "random", "state", "length", "episodes", self_loops="idle", return_sum="returns"
    )
    experience |= {
        "return": walk["total"],
        "offset": NO_OFFSET,
        "visits": np.zeros(0),
        "steps_left_sum": np.zeros(0),
    }
    checks = dict(zip(("due", "passes", "tried"), map(np.array, settling.pop("looks")), strict=True))
    return (
        nest("agent", agent_from_1(unnest("student", old), settings))
        | nest("experience", experience)
        | nest("convergence", settling | checks)
        | nest("film", unnest("film", old))
        | {"agent_start": np.array(0)}
    )


def agent_from_1(old: Arrays, settings: JsonObject) -> Arrays:
    state_start, control = old["state_start"].view(np.int64), old["control"].view(_CONTROL_1)
    renamed = {"terminations": "endings", "next_row": "promised", "mode": "way", "mode_steps": "spell"}
    variables = _fields(control, "random", "steps", "leaking", rate_delay="delay", **renamed)
    entries = _entries_from_1(old["entries"])
    new = {"state_start": state_start} | nest("entries", entries) | nest("variables", variables)
    if settings["method"] not in ("explore_and_plan", "model_based"):
        memory = _fields(old["memory"].view(_TRANSITION_1), "row", "next_state", "reward")
        new |= nest("second", _entries_from_1(old["twins"])) | nest("memory", memory)
        return new | {"epsilon_steps": np.array(_epsilon_steps_from_1(control[0]), float)}
    next_plan, known_rows = old["schedule"]
    if settings["method"] == "model_based":  # the plan was held in fields that other methods used otherwise
        planned = old["planned"].view(float) if "planned" in old else np.zeros(len(state_start) - 1)
        next_plan = next_plan if "planned" in old else 0
        plan = {"q": entries["average"], "min_visits": entries["updates"]}
        new |= nest("plan", plan | {"state_value": planned.repeat(np.diff(state_start))})
    new |= {"next_plan": np.array(next_plan), "known_rows": np.array(known_rows), "values": old["values"]}
    return new | nest("counts", _counts_from_1(unnest("counts", old)))


def live_bandit_from_1(old: Arrays) -> Arrays:
    return {"pending": np.zeros(len(old["pulls"]))} | old


def _fields(records: Array, *kept: str, **old_names: str) -> Arrays:
    return {name: records[old_names.get(name, name)] for name in (*kept, *old_names)}


def _entries_from_1(raw: Array) -> Arrays:
    entries = raw.view(_ENTRY_1)
    renamed = {"average": "mean", "updates": "age", "ever_allowed": "offered", "has_effect": "moves"}
    return _fields(entries, "q", "visits", "novelty", **renamed) | {"allowed": ~entries["barred"]}


def _epsilon_steps_from_1(control: np.void) -> float:
    """Format 1 held how ε changes in one step. An exponential decay had 1% left after these steps."""
    if control["epsilon_factor"] < 1:
        return math.log(0.01) / math.log(control["epsilon_factor"])
    if not control["epsilon_slope"]:
        return 1.0
    return float(control["steps"] + (control["epsilon"] - control["epsilon_end"]) / control["epsilon_slope"])


def _counts_from_1(old: Arrays) -> Arrays:
    visits, reward_sum, reward_squares = old["sums"]
    return {
        "visits": visits,
        "reward_sum": reward_sum,
        "reward_squares": reward_squares,
        "row": old["pairs"] >> 32,
        "next_state": old["pairs"] & (2**32 - 1),
        "count": old["times"],
        "max_reward": old.get("richest", np.zeros(1)),
    }
