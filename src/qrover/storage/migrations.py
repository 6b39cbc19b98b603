"""From the run folders of earlier releases to the present format. No other module knows how they differ."""

import numpy as np

from qrover.core.arrays import Arrays, nest, unnest
from qrover.core.serialization import JsonObject
from qrover.storage import migrate_tables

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
        return nest("arrays", migrate_tables.agent_from_1(unnest("arrays", arrays), manifest["settings"]))
    return arrays


def migrate_checkpoint(checkpoint: Arrays, settings: JsonObject) -> Arrays:
    """A training run's checkpoint as the present format has it. One of format 1 has no `version`."""
    if "version" in checkpoint:
        return {name: array for name, array in checkpoint.items() if name != "version"}
    learner = unnest("learner", checkpoint)
    if settings["method"] in ("dqn", "ppo", "reinforce"):
        learner = _network_learner_from_1(learner, settings)
    else:
        learner = migrate_tables.learner_from_1(learner, settings)
    return nest("learner", learner) | nest("selection", _selection_from_1(unnest("selection", checkpoint)))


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
            **_picked(details, reading="reading", repeatable="file", departs="departs", actions="actions"),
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
