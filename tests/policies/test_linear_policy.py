import itertools
import subprocess
import sys

import numpy as np
import pytest

import qrover as qr
from probes import one_choice
from qrover.policies.linear import HASHED_TILES, FunctionBasis, ObservationBasis, OfferedBasis, TileCoding
from qrover.policies.packing import pack_policy, unpack_policy
from qrover.policies.spaces import Box, Composite, Discrete

TWO, THREE = Discrete((2,), (0,)), Discrete((3,), (5,))
PLANE = Box((2,), (-1.0,), (1.0,))
OFFER = Composite(
    (Box((3, 2), (-9.0,), (9.0,)), Discrete((2,) * 3, (0,) * 3, (3,))), ("action_features", "action_mask")
)


def tiles_at(basis, *states):
    return basis.active(list(states), None).indices[:, 0]


def test_two_points_share_the_tilings_in_which_they_lie_in_one_cell():
    basis = TileCoding(PLANE, TWO, 8, 4, [-1, -1], [1, 1])
    points = np.random.default_rng(0).uniform(-1, 1, (40, 2)).astype(np.float32)

    def cells(point):
        return {(t, *np.floor(2 * (point + 1.0) + np.array([t, 3 * t % 8]) / 8)) for t in range(8)}

    shared = set()
    for (a, of_a), (b, of_b) in itertools.combinations(zip(points, tiles_at(basis, *points), strict=True), 2):
        assert len({*of_a} & {*of_b}) == len(cells(a) & cells(b))
        shared.add(len({*of_a} & {*of_b}))
    assert len(shared) > 4


def test_a_point_out_of_range_counts_as_at_the_edge():
    basis = TileCoding(PLANE, TWO, 8, 4, [-1, -1], [1, 1])
    far, edge = tiles_at(basis, [50, -50], [1, -1])
    assert far.tolist() == edge.tolist()


def test_actions_and_discrete_values_share_no_tiles():
    basis = TileCoding(Composite((THREE, PLANE, TWO)), TWO, 4, 2, [-1, -1], [1, 1])
    index = basis.active([(a, [1, 1], b) for a in (5, 6, 7) for b in (0, 1)], None).indices
    assert len(np.unique(index)) == 6 * 2 * 4
    assert index.max() < basis.size


def test_many_measurements_are_hashed_and_seldom_collide():
    basis = TileCoding(Box((30,), (0.0,), (1.0,)), TWO, 16, 3, [0] * 30, [1] * 30)
    index = tiles_at(basis, *np.random.default_rng(0).random((100, 30)))
    assert basis.size == 2 * HASHED_TILES
    assert len(np.unique(index)) > 0.97 * index.size


def test_plain_features_give_each_action_its_own_weights_and_constant():
    policy = qr.LinearPolicy(ObservationBasis(PLANE, THREE), [1, 0, 0, 0, 1, 0, 0, 0, 0.25])
    assert policy.q_values([0.5, -1]).tolist() == [0.5, -1, 0.25]
    assert policy.batch([[0.5, -1], [0, 1], [0, 0]]).tolist() == [5, 6, 7]
    assert policy.probabilities([0.5, -1], mask=[0, 1, 1]) == {5: 0, 6: 0, 7: 1}


def test_the_observations_own_mask_holds_without_being_passed():
    policy = qr.LinearPolicy(OfferedBasis(OFFER, THREE, []), [1, -1])
    state = {"action_features": [[9, 0], [2, 1], [3, 0]], "action_mask": [0, 1, 1]}
    assert (policy(state), policy(state, mask=[1, 1, 0])) == (7, 6)
    with pytest.raises(qr.InputError, match="allows no action"):
        policy(state, mask=[1, 0, 0])
    with pytest.raises(qr.InputError, match="action_features"):
        policy([1, 2])


@pytest.mark.parametrize(
    ("basis", "state"),
    [
        (ObservationBasis(PLANE, THREE), [0.1, 0.2]),
        (TileCoding(PLANE, THREE, 4, 3, [-1, -1], [1, 1]), [0.1, 0.2]),
        (OfferedBasis(OFFER, THREE, ["a", "b"]), {"action_features": np.arange(6).reshape(3, 2)}),
    ],
)
def test_a_stored_policy_acts_the_same(basis, state):
    policy = qr.LinearPolicy(basis, np.random.default_rng(0).normal(size=basis.size))
    assert unpack_policy(pack_policy(policy)).q_values(state).tolist() == policy.q_values(state).tolist()


def test_a_stored_policy_asks_for_its_feature_function():
    def margin(state, action):
        return [state[0] * action, 1]

    basis = FunctionBasis(PLANE, THREE, "margin", [2], True, margin)
    loaded = unpack_policy(pack_policy(qr.LinearPolicy(basis, [2, 1])))
    with pytest.raises(qr.InputError, match=r"policy\.with_features\(margin\)"):
        loaded([1, 0])
    with pytest.raises(qr.InputError, match=r"margin\(state, action\)"):
        loaded.with_features(lambda state: [1, 1])
    with pytest.raises(qr.InputError, match=r"shape \(3,\)"):
        loaded.with_features(lambda state, action: [1, 1, 1])([1, 0])
    assert loaded.with_features(margin).q_values([1, 0]).tolist() == [11, 13, 15]


def test_a_saved_tile_policy_acts_with_numpy_alone(tmp_path):
    qr.train(one_choice(0.0, 1.0), method="linear_q", steps=200, out=tmp_path / "run")
    code = f"import qrover, sys; print(qrover.load({str(tmp_path / 'run')!r}).policy([1.0]), *sys.modules)"
    action, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert action == "1"
    assert not {"numba", "jax", "gymnasium"} & set(modules)
