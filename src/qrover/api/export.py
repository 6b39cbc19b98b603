"""`export`: from a result to a file for another system."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from qrover.api.load import load
from qrover.api.results.base import Result
from qrover.api.results.fit import Fit
from qrover.api.results.solution import Solution
from qrover.core.errors import InputError, require
from qrover.policies.base import Policy
from qrover.policies.fitted import BinnedPolicy
from qrover.policies.rules import RulePolicy
from qrover.policies.table import TablePolicy
from qrover.storage.commit import refuse_to_replace, save_file
from qrover.storage.record import Record

if TYPE_CHECKING:
    import polars as pl

TABLE_SUFFIXES = (".csv", ".xlsx", ".parquet")


def export(
    source: Result | Policy | str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    q_values: bool = False,
    mask: bool | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a policy for another system. The ending of `path` gives the format.

    Any policy goes to .py, a file that needs only NumPy. A rule also goes to .sql, a table to .csv, .xlsx or
    .parquet, and trees, a network or a linear policy to .onnx.

    `source` is a result, a policy or a run folder. With `q_values`, a table has a row for each allowed
    action in each state. An ONNX model takes a `mask` if its simulator gave masks, unless you say otherwise.
    A file that exists is replaced only with `overwrite=True`.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (*TABLE_SUFFIXES, ".onnx", ".sql", ".py"):
        raise InputError(
            f"The ending of {path} must give the format: {', '.join(TABLE_SUFFIXES)}, .onnx, .sql or .py."
        )
    refuse_to_replace(path, overwrite)
    opened = load(source) if isinstance(source, str | os.PathLike) else source
    if not isinstance(opened, Result | Policy):
        raise InputError(f"export takes a result, a policy or a run folder, not a {type(opened).__name__}.")
    record = opened.to_record() if isinstance(opened, Result) else None
    policy = opened if isinstance(opened, Policy) else record.policy if record else None
    if suffix in (".py", ".sql"):
        if isinstance(opened, Solution) and opened.changes_with_step:
            raise InputError(
                "This solution's actions change with the step. Export it as a table, which has "
                "every step, or "
                "export solution.policy_at(step)."
            )
        return save_file(path, _code_file(policy, suffix).encode(), overwrite)
    if isinstance(policy, BinnedPolicy):
        policy = policy.table
    if suffix == ".onnx":
        return save_file(path, _onnx_file(policy, _needs_mask(record) if mask is None else mask), overwrite)

    from qrover.exports.tables import table_file

    return save_file(path, table_file(_table(opened, policy, q_values), suffix), overwrite)


def _table(source: Result | Policy, policy: Policy | None, q_values: bool) -> "pl.DataFrame":
    from qrover.exports.tables import q_frame

    if policy is None:
        from qrover.api.live_bandit import Bandit  # it loads Numba

        if isinstance(source, Bandit) and not q_values:
            return source.to_frame()
        raise InputError("This result has no policy to export. Give one of solve, fit, train or sweep.")
    if not isinstance(policy, TablePolicy):
        other = ".sql" if isinstance(policy, RulePolicy) else ".onnx"
        raise InputError(f"This policy is not a table, so it has no rows. Export it as .py or {other}.")
    if q_values:
        return q_frame(policy)
    # A fit's table has the evidence for its advice, and a solution's every step, chance and measure.
    if isinstance(source, Fit) or (
        isinstance(source, Solution) and (source.settings.horizon or source.measures)
    ):
        return source.to_frame()
    return policy.to_frame()


def _code_file(policy: Policy | None, suffix: str) -> str:
    from qrover.exports.python import python_file
    from qrover.exports.sql import sql_expression

    if policy is None:
        raise InputError("This result has no policy to export. Give one of solve, fit, train or sweep.")
    if suffix == ".py":
        return python_file(policy)
    if not isinstance(policy, RulePolicy):
        raise InputError("Only a rule goes to SQL. Make one with distill, or with fit and --max-leaves.")
    return sql_expression(policy)


def _onnx_file(policy: Policy | None, masked: bool | None) -> bytes:
    if policy is None or isinstance(policy, TablePolicy):
        raise InputError(
            "Only trees, a network or a linear policy goes to ONNX. "
            f"Export a table as {', '.join(TABLE_SUFFIXES)}."
        )
    if isinstance(policy, RulePolicy):
        raise InputError("A rule goes to .sql or .py, and not to ONNX.")
    require("onnx", "onnx", "Export to ONNX")
    from qrover.exports.policies import onnx_model

    return onnx_model(policy, masked).SerializeToString()


def _needs_mask(record: Record | None) -> bool | None:
    """Whether the run's simulator gave action masks, or None if that is not known."""
    if record and record.kind == "fit":
        return False
    return record.training.needs_mask if record and record.training else None
