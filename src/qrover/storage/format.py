"""A record as the files of a run folder, and back. The files hold only JSON and arrays."""

import dataclasses
import json
import platform
import sys
import zlib
from collections.abc import Callable

import numpy as np
import safetensors.numpy

from qrover.core.arrays import Arrays, nest, unnest
from qrover.core.serialization import JsonObject, jsonable
from qrover.mdp.description import ModelSource
from qrover.policies.base import Policy
from qrover.policies.packing import Newer, pack_policy
from qrover.problems.drawings import DRAWINGS
from qrover.storage.commit import MANIFEST
from qrover.storage.migrations import migrate_checkpoint, migrate_data, migrate_manifest
from qrover.storage.record import BanditInfo, FitInfo, Invocation, Record, SweepInfo
from qrover.training.result import TrainingInfo

FORMAT = 2
POLICY, DATA, CHECKPOINT = "policy.safetensors", "data.safetensors", "checkpoint.safetensors"
LIBRARIES = ("qrover", "numpy", "scipy", "numba", "jax", "optax", "gymnasium", "polars")

_INFOS = {"training": TrainingInfo, "fit": FitInfo, "sweep": SweepInfo, "bandit": BanditInfo}


def encode(record: Record, checkpoint: Arrays | None, views: list[str]) -> dict[str, bytes]:
    """`views` names the files for people that go with these. They are never read back, so never checked."""
    sets = {DATA: _data(record), CHECKPOINT: checkpoint and checkpoint | {"version": np.array(FORMAT)}}
    sets[POLICY] = None if record.policy is None else pack_policy(record.policy)
    files = {name: tensor_file(arrays) for name, arrays in sets.items() if arrays is not None}
    fields = ("kind", "problem", "answer", "result", "settings")
    manifest = jsonable(
        {
            "format": FORMAT,
            **{field: getattr(record, field) for field in fields},
            **_sections(record),
            "history": list(record.history),
            "versions": _versions(),
            "files": {name: _fingerprint(content) for name, content in files.items()},
            "views": views,
        }
    )
    return files | {MANIFEST: _with_checksum(manifest)}


def amend(manifest: JsonObject, record: Record) -> dict[str, bytes]:
    """The files that change when a saved record gains a drawing and its arrays."""
    data = tensor_file(_data(record))
    files = manifest["files"] | {DATA: _fingerprint(data)}
    return {
        DATA: data,
        MANIFEST: _with_checksum(manifest | jsonable(_sections(record)) | {"format": FORMAT, "files": files}),
    }


def decode_manifest(content: bytes) -> JsonObject:
    manifest = json.loads(content)
    if manifest["format"] > FORMAT:
        raise Newer
    if manifest.pop("crc32") != _checksum(manifest):
        raise ValueError("its checksum does not match")
    return migrate_manifest(manifest)


def decode_arrays(manifest: JsonObject, name: str, read: Callable[[str, int], bytes]) -> Arrays:
    expected = manifest["files"][name]
    content = read(name, expected["bytes"] + 1)
    if _fingerprint(content) != expected:
        raise ValueError("its checksum does not match")
    arrays = safetensors.numpy.load(content)
    if name == CHECKPOINT:
        return migrate_checkpoint(arrays, manifest["settings"])
    return migrate_data(arrays, manifest) if name == DATA else arrays


def to_record(manifest: JsonObject, data: Arrays, policy: Policy | None) -> Record:
    fields = {name: manifest[name] for name in ("kind", "problem", "settings", "result", "answer")}
    history = {name: data[f"history/{name}"] for name in manifest["history"]}
    return Record(
        **fields, policy=policy, history=history, **_read_sections(manifest), arrays=unnest("arrays", data)
    )


def _sections(record: Record) -> JsonObject:
    """The record's typed parts as JSON."""
    parts = {name: getattr(record, name) for name in ("invocation", "drawing", *_INFOS)}
    sections = {name: dataclasses.asdict(part) for name, part in parts.items() if part is not None}
    sections["drawing"]["kind"] = record.drawing.kind
    return sections


def _read_sections(manifest: JsonObject) -> JsonObject:
    def typed(kind: type, fields: JsonObject) -> object:
        tuples = {each.name for each in dataclasses.fields(kind) if "tuple" in str(each.type)}
        return kind(
            **{name: tuple(x) if name in tuples and x is not None else x for name, x in fields.items()}
        )

    invocation, drawing = dict(manifest["invocation"]), dict(manifest["drawing"])
    if (kind := DRAWINGS.get(drawing.pop("kind"))) is None:
        raise Newer
    invocation["model"] = invocation["model"] and ModelSource(**invocation["model"])
    infos = {name: typed(info, manifest[name]) for name, info in _INFOS.items() if name in manifest}
    return infos | {"invocation": typed(Invocation, invocation), "drawing": typed(kind, drawing)}


def _data(record: Record) -> Arrays:
    return nest("history", record.history) | nest("arrays", record.arrays)


def tensor_file(arrays: Arrays) -> bytes:
    """safetensors writes an array's memory as it lies, whatever its strides."""
    return safetensors.numpy.save({key: np.require(x, requirements="C") for key, x in arrays.items()})


def _with_checksum(manifest: JsonObject) -> bytes:
    return json.dumps(manifest | {"crc32": _checksum(manifest)}, indent=2).encode()


def _fingerprint(content: bytes) -> dict[str, int]:
    return {"bytes": len(content), "crc32": zlib.crc32(content)}


def _checksum(manifest: JsonObject) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def _versions() -> dict[str, str]:
    """Of the libraries that this process has used."""
    used = {name: getattr(sys.modules.get(name), "__version__", None) for name in LIBRARIES}
    return {"python": platform.python_version()} | {
        name: version for name, version in used.items() if version
    }
