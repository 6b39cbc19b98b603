"""`export`: from a result to a file for another system."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qrover.api.results.base import Result
from qrover.core.errors import InputError, require
from qrover.policies.base import Policy
from qrover.policies.binned import BinnedPolicy
from qrover.policies.table import TablePolicy
from qrover.report.saving import refuse_to_replace, save_file
from qrover.storage.record import Record

if TYPE_CHECKING:
    import polars as pl

TABLES, NETWORK = (".csv", ".xlsx", ".parquet"), ".onnx"


def export(
    source: Any,
    path: str | os.PathLike[str],
    *,
    q_values: bool = False,
    mask: bool | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a table as .csv, .xlsx or .parquet, or trees, a network or a linear policy as .onnx.

    `source` is a result, a policy or a run folder. With `q_values`, a table has a row for each allowed
    action in each state. An ONNX model takes a `mask` if its simulator gave masks, unless you say otherwise.
    A file that exists is replaced only with `overwrite=True`.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (*TABLES, NETWORK):
        raise InputError(f"The ending of {path} must give the format: {', '.join(TABLES)} or {NETWORK}.")
    refuse_to_replace(path, overwrite)
    source = _opened(source)
    record = source.to_record() if isinstance(source, Result) else None
    policy = record.policy if record else source
    policy = policy.table if isinstance(policy, BinnedPolicy) else policy
    if suffix != NETWORK:
        from qrover.exports.tables import table_file

        return save_file(path, table_file(_table(source, record, policy, q_values), suffix), overwrite)
    if policy is None or isinstance(policy, TablePolicy):
        raise InputError(
            f"Only trees, a network or a linear policy goes to ONNX. Export a table as {', '.join(TABLES)}."
        )
    require("onnx", "onnx", "Export to ONNX")
    from qrover.exports.policies import onnx_model

    if mask is None and record:
        mask = False if record.kind == "fit" else record.training.needs_mask if record.training else None
    return save_file(path, onnx_model(policy, mask).SerializeToString(), overwrite)


def _opened(source: Any) -> Result | Policy:
    if isinstance(source, str | os.PathLike):
        from qrover.api.load import load

        source = load(source)
    if not isinstance(source, Result | Policy):
        raise InputError(f"export takes a result, a policy or a run folder, not a {type(source).__name__}.")
    return source


def _table(result: Any, record: Record | None, policy: Policy | None, q_values: bool) -> "pl.DataFrame":
    from qrover.exports.tables import q_frame

    kind = record and record.kind
    if policy is None and (q_values or kind != "live_bandit"):
        raise InputError("This result has no policy to export. Give one of solve, fit, train or sweep.")
    if not isinstance(policy, TablePolicy | None):
        raise InputError(f"This policy is not a table, so it has no rows. Export it as {NETWORK}.")
    if policy is not None and q_values:
        return q_frame(policy)
    # A fit's policy is more than its commonest action, and a horizon's is more than its first step.
    if policy is None or kind == "fit" or (record and "stage_choices" in record.arrays):
        return result.to_frame()
    return policy.to_frame()
