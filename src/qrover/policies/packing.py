"""A policy as named arrays, and back. A run folder names only a `kind`, so it cannot choose what is run."""

import json

import numpy as np

from qrover.core.arrays import Array, Arrays
from qrover.core.serialization import JsonObject
from qrover.policies.base import Policy, StoredPolicy, UnsavedPolicy
from qrover.policies.fitted import BinnedPolicy, FittedTable
from qrover.policies.grid import GridPolicy
from qrover.policies.linear import LinearPolicy
from qrover.policies.measured import BoostedPolicy, SupportedPolicy
from qrover.policies.neural import ActorPolicy, FactoredPolicy, QNetworkPolicy
from qrover.policies.rules import RulePolicy
from qrover.policies.table import CompoundActionPolicy, TablePolicy

POLICIES: dict[str, type[Policy]] = {
    each.kind: each
    for each in (
        TablePolicy,
        CompoundActionPolicy,
        GridPolicy,
        FittedTable,
        BinnedPolicy,
        BoostedPolicy,
        SupportedPolicy,
        QNetworkPolicy,
        ActorPolicy,
        FactoredPolicy,
        LinearPolicy,
        RulePolicy,
        UnsavedPolicy,
    )
} | {"continuous": FactoredPolicy}  # its name in format 1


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
    return POLICIES[described["kind"]].from_stored(StoredPolicy(described["spec"], own))


def pack_json(document: JsonObject) -> Array:
    return np.frombuffer(json.dumps(document).encode(), np.uint8)


def unpack_json(array: Array) -> JsonObject:
    return json.loads(array.tobytes())
