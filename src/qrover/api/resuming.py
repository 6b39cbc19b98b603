"""Going on from a folder, for `train` and `sweep` alike."""

import contextlib
import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from qrover.core.errors import InputError
from qrover.core.serialization import jsonable
from qrover.policies.base import Policy
from qrover.policies.linear import LinearPolicy
from qrover.storage.folder import RunFolder
from qrover.storage.reading import read_record, resumable
from qrover.storage.record import Record


def claim(
    stack: contextlib.ExitStack, kind: str, out: str | os.PathLike[str] | None, resume: bool, overwrite: bool
) -> tuple[RunFolder | None, Record | None]:
    """The folder, held until `stack` closes, and the run of this `kind` to go on from, if there is one."""
    if resume and (out is None or overwrite):
        raise InputError("To resume, give the run's folder as --out (out=), and leave out --overwrite.")
    if out is None:
        return None, None
    if resume and not Path(out).expanduser().is_dir():
        raise InputError(f"There is no folder {out} to resume. Check its name, or leave out --resume.")
    folder = stack.enter_context(RunFolder.claim(out, overwrite or resume))
    # Arrays without their run.json are a damaged run, which starting anew would replace.
    begun = folder.holds_run or any(folder.path.glob("*.safetensors"))
    latest = resumable(folder.path)
    earlier = read_record(latest) if resume and begun else None
    if earlier and earlier.kind != kind:
        raise _other_run(
            earlier, f"{out} holds the result of {earlier.kind}, not of {kind}. Choose another folder."
        )
    if earlier is None or latest != folder.path or earlier.result.get("score"):
        folder.keep_until_finished()
    return folder, earlier and _migrated(earlier)


def _other_run(earlier: Record, message: str) -> InputError:
    if draft := None:
        message += f" That is the unfinished run in {draft}. To resume the one before it, delete that folder."
    return InputError(message)


def _migrated(record: Record) -> Record:
    """A run that was saved before a setting existed goes on with the value that it had in effect."""
    if record.kind == "train" and "action_noise" in record.settings:
        return dataclasses.replace(record, settings={"noise_by_state": False, **record.settings})
    return record


def continued(earlier: Record, keywords: dict[str, Any], may_change: Collection[str]) -> dict[str, Any]:
    """The earlier run's keywords, with those that are given now."""
    if "features" in earlier.settings and "features" not in keywords:
        raise InputError(
            "The run has a feature function, and code is never saved. Give it again as features=."
        )
    if "features" in keywords and "features" not in earlier.settings:
        raise InputError("The run has no feature function, so it cannot resume with one. Leave that out.")
    for name in keywords.keys() - {*may_change, "features"}:
        was, now = earlier.settings.get(name), jsonable(keywords[name])
        if was not in (now, [now]):
            raise _other_run(
                earlier, f"The run has {name}={was!r}, so it cannot resume with {now!r}. Leave that out."
            )
    return earlier.settings | keywords


def check_problem(earlier: Record, name: str) -> None:
    if earlier.problem != name:
        raise _other_run(
            earlier, f"The run was trained on {earlier.problem}, not {name}. Choose another folder."
        )


def with_features(saved: Policy, features: Any) -> Policy:
    """A saved policy with the feature function that its folder could not hold."""
    return saved.with_features(features) if features and isinstance(saved, LinearPolicy) else saved
