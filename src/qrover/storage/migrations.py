"""From the run folders of earlier releases to the present format. No other module knows how they differ."""

from qrover.core.serialization import JsonObject


def migrate_manifest(manifest: JsonObject) -> JsonObject:
    """The content of `run.json` as the present format has it."""
    return _manifest_from_1(manifest) if manifest["format"] == 1 else manifest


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
