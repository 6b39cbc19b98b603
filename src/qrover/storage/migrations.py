"""From the run folders of earlier releases to the present format. No other module knows how they differ."""

import math

import numpy as np

from qrover.core.arrays import Array, Arrays, nest, unnest
from qrover.core.serialization import JsonObject

# The state of a `RewardOffset` that never applies: format 1 learned from the rewards as they are.
NO_OFFSET = np.array([0, 0, 0, 0, np.inf, np.inf])
_DQN_PARAMETERS = [
    f"parameters/{name}"
    for name in ("online", "target", "optimiser/count", "optimiser/first_moment", "optimiser/second_moment")
]


def migrate_manifest(manifest: JsonObject) -> JsonObject:
    """The content of `run.json` as the present format has it."""
    return _manifest_from_1(manifest) if manifest["format"] == 1 else manifest


def migrate_data(arrays: Arrays, manifest: JsonObject) -> Arrays:
    """The content of `data.safetensors` as the present format has it."""
    if manifest["format"] == 1 and manifest["kind"] == "agent":
        return nest("arrays", _agent_from_1(unnest("arrays", arrays), manifest["settings"]))
    if manifest["format"] == 1 and manifest["kind"] == "live_bandit":
        return nest("arrays", _live_bandit_from_1(unnest("arrays", arrays)))
    return arrays


def migrate_checkpoint(checkpoint: Arrays, settings: JsonObject) -> Arrays:
    """A training run's checkpoint as the present format has it. One of format 1 has no `version`."""
    if "version" in checkpoint:
        return {name: array for name, array in checkpoint.items() if name != "version"}
    learner = unnest("learner", checkpoint)
    if settings["method"] in ("dqn", "ppo", "reinforce"):
        learner = _network_learner_from_1(learner, settings)
    else:
        learner = _table_or_linear_learner_from_1(learner, settings)
    return nest("learner", learner) | nest("selection", _selection_from_1(unnest("selection", checkpoint)))


# Format 1: run.json


def _manifest_from_1(old: JsonObject) -> JsonObject:
    """Format 1 had one dictionary, `details`, where there are now typed sections."""
    details, kind = old["details"], old["kind"]
    new = {name: value for name, value in old.items() if name != "details"}
    new["invocation"] = _picked(details, given="given", named="named") | {"model": _model_source(old)}
    new["drawing"] = _drawing(details)
    if kind == "train":
        threshold = details.get("unused_threshold") or {}
        new["training"] = {
            **_picked(details, max_episode_steps="cap", on_model="model", needs_mask="masked"),
            **{x: details[x] for x in ("discount", "sampled", "repeated", "cut_by_time") if x in details},
            **_picked(threshold, unused_threshold="value", task_change="change"),
        }
    if kind == "fit":
        new["fit"] = {
            "paths": [old["problem"]] * bool(details.get("file")),
            **_picked(details, reading="reading", repeatable="file", departs="departs"),
            "actions": [{"position": x} | row for x, row in enumerate(details.get("actions") or ())],
        }
    if "sweep" in details:
        new["sweep"] = _picked(details, id="sweep", measure="measure")
    if "arms" in details:
        new["bandit"] = {"means" if kind == "bandit" else "labels": details["arms"]}
    return new


def _picked(old: JsonObject, **old_names: str) -> JsonObject:
    return {new: old[name] for new, name in old_names.items() if name in old}


def _model_source(old: JsonObject) -> JsonObject | None:
    details = old["details"]
    if (parameters := details.get("parameters")) is None:
        return None
    return {
        "kind": "builtin" if "builtin" in details else "table" if "table" in details else "env",
        "name": details.get("builtin", old["problem"]),
        "parameters": parameters,
        "given": {name: parameters[name] for name in details.get("changed", parameters)},
    }


def _drawing(details: JsonObject) -> JsonObject:
    plain = {"state_columns": details.get("state_columns", []), "numbered": bool(details.get("id"))}
    if "grid" in details:
        return plain | {"kind": "grid", "cells": details["grid"]}
    for key, kind in (("crawler", "crawler"), ("tetris", "tetris"), ("film", "video")):
        if key in details:
            return plain | details[key] | {"kind": kind}
    return plain | {"kind": "plain"}


# Format 1: the checkpoints of the trainer and of networks


def _selection_from_1(old: Arrays) -> Arrays:
    new = dict(old)
    (last, spent), shortlist = new.pop("schedule"), new.pop("shortlist").reshape(-1, 2)
    steps = shortlist[:, 1].astype(np.int64)
    return new | {
        "last_evaluation": last,
        "evaluation_steps": spent,
        "scores": shortlist[:, 0],
        "steps": steps,
    }


def _network_learner_from_1(old: Arrays, settings: JsonObject) -> Arrays:
    """Format 1 numbered the arrays of a tree."""
    if "0" in old:
        return _jax_learner_from_1(old)
    leaves = [old[f"weights/{place}"] for place in range(len(unnest("weights", old)))]
    new = {
        "average": old["average"],
        "observation_moments": old["inputs"],
        "output_moments": old["outputs"],
        "episodes": old["episodes"],
        "rng": old["rng"],
        "offset": NO_OFFSET,
        "origin": np.zeros((), np.float32),
    }
    if settings["method"] == "dqn":
        renamed = {"total": "n_step_reward", "carried": "n_step_discount", "last": "n_step_offset"}
        replay = {renamed.get(name, name): column for name, column in unnest("replay", old).items()}
        return new | dict(zip(_DQN_PARAMETERS, leaves, strict=True)) | nest("replay", replay)
    actor, critic, count, *moments = leaves
    parameters = {"actor": actor, "critic": critic}
    for network, (first, second) in {"actor": moments[0::2], "critic": moments[1::2]}.items():
        parameters |= nest(
            f"{network}_optimiser", {"count": count, "first_moment": first, "second_moment": second}
        )
    return new | nest("parameters", parameters) | {"any_unit": np.array(False), "baseline": np.empty(0)}


def _jax_learner_from_1(old: Arrays) -> Arrays:
    first = [*_DQN_PARAMETERS, "average", "envs/features"]
    last = ["envs/length", "envs/total", "replay", "observation_moments", "reward_moments", "key", "totals"]
    names = [*first, *(f"envs/state/{place}" for place in range(len(old) - len(first) - len(last))), *last]
    offset = zip(("first", "rewards", "total", "squares", "ending", "survival"), NO_OFFSET, strict=True)
    new = {name: old[str(place)] for place, name in enumerate(names)}
    return new | {f"offset/{name}": np.full(1, value, np.float32) for name, value in offset}


# Format 1: tables, which were held as the bytes of C structs, and linear learners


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


def _table_or_linear_learner_from_1(old: Arrays, settings: JsonObject) -> Arrays:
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
        nest("agent", _agent_from_1(unnest("student", old), settings))
        | nest("experience", experience)
        | nest("convergence", settling | checks)
        | nest("film", unnest("film", old))
        | {"agent_start": np.array(0)}
    )


def _agent_from_1(old: Arrays, settings: JsonObject) -> Arrays:
    state_start, control = old["state_start"].view(np.int64), old["control"].view(_CONTROL_1)
    renamed = {"terminations": "endings", "next_row": "promised", "mode": "way", "mode_steps": "spell"}
    variables = _fields(control, "random", "steps", free_self_loop="leaking", rate_delay="delay", **renamed)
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


def _live_bandit_from_1(old: Arrays) -> Arrays:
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
