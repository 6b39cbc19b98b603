"""Going on from a folder, or from what `init` names, for `train` and `sweep` alike."""

import contextlib
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from qrover.api.problem import imports_module
from qrover.core.errors import InputError
from qrover.core.serialization import jsonable
from qrover.envs.evaluation import policy_for
from qrover.envs.simulator import Simulator
from qrover.logs.log import Log
from qrover.policies.base import Policy
from qrover.policies.encodings import Computed
from qrover.policies.linear import FunctionBasis, LinearPolicy
from qrover.policies.neural import NetworkPolicy
from qrover.storage.folder import RunFolder, read_record, resumable
from qrover.storage.record import Record


class CodeKeyword(NamedTuple):
    """A keyword whose value is the user's code. A folder records only its `placeholder`."""

    noun: str
    placeholder: str
    keyword: str  # as the user gives it


CODE = {
    "features": CodeKeyword("feature function", "<function>", "features"),
    "schedule": CodeKeyword("learning-rate schedule", "<function>", "learning_rate"),
    "judge": CodeKeyword("judge", "<function>", "preferences"),
    "agent": CodeKeyword("custom agent", "<agent>", "agent"),
}


def as_recorded(value: object) -> object:
    """A keyword as `run.json` has it."""
    return jsonable(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _opens_safely(recorded: str) -> bool:
    """Whether it names a problem, and imports no module. An object is recorded as `<its type>`."""
    return not recorded.startswith("<") and not imports_module(recorded)


class SavedRun(NamedTuple):
    """The run to go on from. It lies in `draft` if it was to replace another, and is unfinished."""

    record: Record
    draft: Path | None

    def continued(self, keywords: Mapping[str, object], may_change: Collection[str]) -> dict[str, object]:
        """Its keywords, with those that are given now."""
        earlier = self.record.settings
        for name, (noun, _, keyword) in CODE.items():
            if name in earlier and name not in keywords:
                raise InputError(
                    f"The run has a {noun}, and code is never saved. Give it again in Python, as "
                    f"train({keyword}=...)."
                )
            if name in keywords and name not in earlier:
                raise InputError(f"The run has no {noun}, so it cannot resume with one. Leave that out.")
        if "eval_env" in earlier and "eval_env" not in keywords and not _opens_safely(earlier["eval_env"]):
            raise InputError("The run has an eval_env that its name alone does not open. Give it again.")
        for name in keywords.keys() - {*may_change, *CODE}:
            was, now = earlier.get(name), as_recorded(keywords[name])
            if was not in (now, [now]):
                raise self.refusal(
                    f"The run has {name}={was!r}, so it cannot resume with {now!r}. Leave that out."
                )
        return {**earlier, **keywords}

    def check_problem(self, name: str) -> None:
        if self.record.problem != name:
            raise self.refusal(
                f"The run was trained on {self.record.problem}, not {name}. Choose another folder."
            )

    def refusal(self, message: str) -> InputError:
        if self.draft:
            message += f" That is the unfinished run in {self.draft}."
            message += " To resume the one before it, delete that folder."
        return InputError(message)


def claim_folder(
    stack: contextlib.ExitStack, kind: str, out: str | os.PathLike[str] | None, resume: bool, overwrite: bool
) -> tuple[RunFolder | None, SavedRun | None]:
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
    saved = (
        SavedRun(read_record(latest), None if latest == folder.path else latest) if resume and begun else None
    )
    if saved and (held := saved.record.kind) != kind:
        raise saved.refusal(f"{out} holds the result of {held}, not of {kind}. Choose another folder.")
    if saved is None or saved.draft or saved.record.result.get("score"):
        folder.keep_until_finished()
    return folder, saved


def with_features(saved: Policy, features: Callable[..., object] | None) -> Policy:
    """A saved policy with the feature function that its folder could not hold."""
    if features and isinstance(saved, NetworkPolicy | LinearPolicy):
        inputs = saved.basis if isinstance(saved, LinearPolicy) else saved.observations
        if isinstance(inputs, Computed | FunctionBasis) and inputs.function is None:
            return saved.with_features(features)
    return saved


def initial_source(
    init: object, simulator: Simulator, features: Callable[..., object] | None
) -> Policy | Log | None:
    """What `init` stands for."""
    if init is None or isinstance(init, Log):
        return init
    if isinstance(init, str | os.PathLike):
        if Path(init).expanduser().is_file():
            try:
                return Log.read(init)
            except InputError as error:
                cause = str(error).partition(" Name the ")[0]  # train has no keywords for the columns
                raise InputError(
                    f"{cause} For other columns, give init a Log from Log.read, in Python."
                ) from None
        init, folder = read_record(init).policy, init
        if init is None:
            raise InputError(f"{folder} holds no policy to start from. Give the folder of a trained agent.")
    try:
        return with_features(policy_for(simulator, init), features)
    except InputError as error:
        raise InputError(f"init takes a result, a policy, a run folder or a Log, and {error}") from None
