"""A record as the files of a run folder, and back. The files hold only JSON and arrays."""

import json
import pkgutil
import platform
import sys
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy

from qrover.core.arrays import Arrays, nest, unnest
from qrover.core.documents import jsonable
from qrover.policy.base import Policy, Stored
from qrover.record import Record
from qrover.runs.commit import MANIFEST

FORMAT = 1
POLICY, DATA, CHECKPOINT = "policy.safetensors", "data.safetensors", "checkpoint.safetensors"
LIBRARIES = ("qrover", "numpy", "scipy", "numba", "jax", "optax", "gymnasium", "polars")

# A folder names only a key of this table, so it cannot choose what is imported.
POLICIES = {
    "compound_table": "qrover.tabular.spaces:CompoundActionPolicy",
    "fitted_table": "qrover.policy.fitted:FittedTable",
    "binned": "qrover.policy.binned:BinnedPolicy",
    "boosted": "qrover.policy.boosted:BoostedPolicy",
    "supported": "qrover.policy.supported:SupportedPolicy",
    "table": "qrover.policy.table:TablePolicy",
    "q_network": "qrover.policy.q_network:QNetworkPolicy",
    "actor": "qrover.policy.actor:ActorPolicy",
    "continuous": "qrover.policy.actor:ContinuousPolicy",
    "linear": "qrover.policy.linear:LinearPolicy",
}


class Newer(Exception):
    """Written by a later release."""


def pack_policy(policy: Policy) -> Arrays:
    spec, arrays = policy.to_stored()
    return arrays | {"spec.json": pack_json({"kind": policy.kind, "spec": spec})}


def unpack_policy(arrays: Arrays) -> Policy:
    described = unpack_json(arrays["spec.json"])
    if described["kind"] not in POLICIES:
        raise Newer
    own = {name: array for name, array in arrays.items() if name != "spec.json"}
    return pkgutil.resolve_name(POLICIES[described["kind"]]).from_stored(Stored(described["spec"], own))


def pack_json(document: Any) -> Any:
    return np.frombuffer(json.dumps(document).encode(), np.uint8)


def unpack_json(array: Any) -> Any:
    return json.loads(array.tobytes())


def encode(record: Record, checkpoint: Arrays | None, views: list[str]) -> dict[str, bytes]:
    """`views` names the files for people that go with these. They are never read back, so never checked."""
    sets = {DATA: _data(record), CHECKPOINT: checkpoint}
    sets[POLICY] = None if record.policy is None else pack_policy(record.policy)
    files = {name: _tensors(arrays) for name, arrays in sets.items() if arrays is not None}
    fields = ("kind", "problem", "answer", "result", "settings", "details")
    manifest = jsonable(
        {
            "format": FORMAT,
            **{field: getattr(record, field) for field in fields},
            "history": list(record.history),
            "versions": _versions(),
            "files": {name: _fingerprint(content) for name, content in files.items()},
            "views": views,
        }
    )
    return files | {MANIFEST: _sealed(manifest)}


def amend(manifest: dict[str, Any], record: Record) -> dict[str, bytes]:
    """The files that change when a saved record gains details and arrays."""
    data = _tensors(_data(record))
    files = manifest["files"] | {DATA: _fingerprint(data)}
    return {DATA: data, MANIFEST: _sealed(manifest | {"details": jsonable(record.details), "files": files})}


def decode_manifest(content: bytes) -> dict[str, Any]:
    manifest = json.loads(content)
    if manifest["format"] > FORMAT:
        raise Newer
    if manifest.pop("crc32") != _checksum(manifest):
        raise ValueError("its checksum does not match")
    return manifest


def decode_arrays(manifest: dict[str, Any], name: str, read: Callable[[str, int], bytes]) -> Arrays:
    expected = manifest["files"][name]
    content = read(name, expected["bytes"] + 1)
    if _fingerprint(content) != expected:
        raise ValueError("its checksum does not match")
    return safetensors.numpy.load(content)


def to_record(manifest: dict[str, Any], data: Arrays, policy: Policy | None) -> Record:
    fields = {name: manifest[name] for name in ("kind", "problem", "settings", "result", "answer", "details")}
    history = {name: data[f"history/{name}"] for name in manifest["history"]}
    return Record(**fields, policy=policy, history=history, arrays=unnest("arrays", data))


def _data(record: Record) -> Arrays:
    return nest("history", record.history) | nest("arrays", record.arrays)


def _tensors(arrays: Arrays) -> bytes:
    """safetensors writes an array's memory as it lies, whatever its strides."""
    return safetensors.numpy.save({key: np.require(x, requirements="C") for key, x in arrays.items()})


def _sealed(manifest: dict[str, Any]) -> bytes:
    return json.dumps(manifest | {"crc32": _checksum(manifest)}, indent=2).encode()


def _fingerprint(content: bytes) -> dict[str, int]:
    return {"bytes": len(content), "crc32": zlib.crc32(content)}


def _checksum(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _versions() -> dict[str, str]:
    """Of the libraries that this process has used."""
    used = {name: getattr(sys.modules.get(name), "__version__", None) for name in LIBRARIES}
    return {"python": platform.python_version()} | {
        name: version for name, version in used.items() if version
    }
