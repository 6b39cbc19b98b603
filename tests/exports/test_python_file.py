import ast
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qrover as qr
from qrover.exports.python import python_file
from qrover.policies.features import Features
from qrover.policies.packing import POLICIES

SAVED = Path(__file__).parents[1] / "saved"
ALONE = """
import importlib.util, pickle, sys
sys.modules.update(dict.fromkeys(["qrover", "scipy", "numba", "jax", "polars", "gymnasium"]))
for name, (states, expected) in pickle.load(open("cases.pickle", "rb")).items():
    spec = importlib.util.spec_from_file_location(name, f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert [repr(module.policy(state)) for state in states] == expected, name
    module.policy.reset()
    assert repr(module.policy(states[0])) == expected[0], name
"""


def states_for(policy):
    if hasattr(policy, "features"):
        rng, labels = np.random.default_rng(0), policy.features.labels
        points = np.column_stack([rng.integers(len(x), size=9) if x else rng.normal(size=9) for x in labels])
        return list(policy.features.states(points))
    if isinstance(policy, qr.TablePolicy):
        return [
            tuple(x) if isinstance(x, tuple) else x
            for x in policy.states.take(np.flatnonzero(policy.chosen >= 0)[:9])
        ]
    space, rng = policy.observations.declared, np.random.default_rng(0)

    def leaves():
        for leaf in space.leaves:
            is_box = hasattr(leaf, "low")
            yield (
                rng.uniform(0, 1, leaf.shape).round(2) if is_box else leaf.from_digits([0] * len(leaf.sizes))
            )

    return [space.from_leaves(leaves()) for _ in range(9)]


def test_every_kind_of_policy_acts_the_same_with_numpy_alone(tmp_path):
    folders = [
        x for x in SAVED.iterdir() if (x / "policy.safetensors").exists() and x.name != "linear_computed"
    ]
    policies = {x.name: qr.load(x).policy for x in folders if x.name != "linear_offered"}
    mdp = qr.problems.gridworld()
    policies["rule"] = qr.distill(qr.solve(mdp, 0.9), mdp).policy
    policies["memory"] = qr.train("Pendulum-v1", memory=True, steps=64, episodes=2).policy
    grid = qr.MDP.from_dynamics(
        lambda s, a, _: ((s.x * a / 2,), s.x - a), states={"x": [0.0, 0.5, 1.0]}, actions=[0, 1], noise={0: 1}
    )
    policies["grid"] = qr.solve(grid, 0.9).policy
    cases = {}
    for name, policy in policies.items():
        policy.reset()
        cases[name] = (states := states_for(policy)), [repr(policy(state)) for state in states]
        tree = ast.parse(qr.export(policy, tmp_path / f"{name}.py").read_text())
        imports = [x for x in ast.walk(tree) if isinstance(x, ast.Import | ast.ImportFrom)]
        imported = {getattr(x, "module", x.names[0].name).partition(".")[0] for x in imports}
        assert imported - sys.stdlib_module_names == {"numpy"}, name
    assert POLICIES.keys() - {policy.kind for policy in policies.values()} <= {"function", "continuous"}
    (tmp_path / "cases.pickle").write_bytes(pickle.dumps(cases))
    subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, check=True, timeout=120)


def test_a_label_cannot_become_code():
    label = 'x\nraise SystemExit\r"""'
    names = {}
    exec(python_file(qr.RulePolicy(features=Features(("a",), (None,)), actions=qr.Labels([label]))), names)
    assert names["policy"](1) == label


def test_a_policy_that_needs_the_users_code_or_a_step_is_refused(tmp_path):
    with pytest.raises(qr.InputError, match="your function"):
        qr.export(SAVED / "linear_computed", tmp_path / "a.py")
    with pytest.raises(qr.InputError, match="change with the step"):
        qr.export(qr.solve(qr.problems.inventory(), 0.9, horizon=9), tmp_path / "a.py")
