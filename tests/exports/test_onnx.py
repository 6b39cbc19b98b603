import os

import gymnasium as gym
import numpy as np
import polars as pl
import pytest
from gymnasium import spaces

import qrover as qr
from control_tasks import Aim, Dials, Errand, Recall
from probes import fork
from qrover.envs.inspection import translate
from qrover.policies.linear import FunctionBasis, ObservationBasis, OfferedBasis, TileCoding
from qrover.policies.network import Image, Network
from qrover.policies.neural import ActorPolicy, FactoredPolicy, QNetworkPolicy

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
runtime.disable_telemetry_events()

RNG = np.random.default_rng(0)
MIXED = spaces.Dict(
    place=spaces.Box(-3, 3, (2, 2)),
    kind=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 4], start=[5, 0])]),
)
OBSERVATIONS = [
    spaces.Box(-100, 100, (5,)),
    spaces.Discrete(7, start=3),
    spaces.MultiBinary(4),
    MIXED,
    spaces.Box(0, 255, (22, 24, 3), np.uint8),
    spaces.Box(0, 1, (2, 9, 9, 2), bool),
]
ACTIONS = [
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([2, 3], start=[1, 10]),
    spaces.Dict(a=spaces.Discrete(2), b=spaces.MultiBinary(2)),
]


@pytest.fixture
def exported(tmp_path):
    def session(policy):
        onnx.checker.check_model(
            path := qr.export(policy, tmp_path / "policy.onnx", overwrite=True), full_check=True
        )
        return runtime.InferenceSession(path)

    return session


def columns(name, values):
    if isinstance(values[0], dict | tuple):
        keys = values[0] if isinstance(values[0], dict) else range(len(values[0]))
        return {k: x for key in keys for k, x in columns(f"{name}.{key}", [v[key] for v in values]).items()}
    return {name: np.array(values)}


def answers(session, inputs):
    kinds = {each.name: each.type[7:-1] for each in session.get_inputs()} | {"mask": "bool"}
    types = {"float": np.float32, "string": object}
    fed = {
        name: np.asarray(x, types.get(kinds[name], kinds[name]))
        for name, x in inputs.items()
        if name in kinds
    }
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, fed), strict=True))


def samples(space, count=200):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def masks(count, actions):
    return (RNG.random((count, actions)) < 0.4) | (
        np.arange(actions) == RNG.integers(actions, size=(count, 1))
    )


def network_policy(kind, observations, actions, **own):
    observations, actions = translate(observations, "observation"), translate(actions, "action")
    outputs, fancy = actions.count or actions.width, kind is QNetworkPolicy
    network = Network(observations.width, (16, 8), outputs, fancy, fancy, 2 * fancy, Image.of(observations))
    scaling = RNG.uniform(0.1, 1, (2, observations.width)).astype(np.float32)
    return kind(observations, actions, network, network.unflatten(4 * network.initial(RNG)), scaling, **own)


def assert_same_actions(session, policy, states):
    for mask in (None, masks(len(states), policy.actions.count)):
        found = answers(session, columns("observation", states) | ({} if mask is None else {"mask": mask}))
        expected = columns("action", list(policy.batch(states, mask)))
        assert all(np.array_equal(found[name], expected[name]) for name in expected)
    assert any(len(np.unique(each)) > 1 for each in expected.values())
    return found, mask


@pytest.mark.parametrize("observations", OBSERVATIONS, ids=lambda space: type(space).__name__)
def test_a_q_network_takes_raw_observations(exported, observations):
    policy, states = network_policy(QNetworkPolicy, observations, ACTIONS[0], unit=3.0), samples(observations)
    found, _ = assert_same_actions(exported(policy), policy, states)
    assert found["q_values"][7] == pytest.approx(policy.q_values(states[7]), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("actions", ACTIONS, ids=lambda space: type(space).__name__)
def test_an_actor_gives_the_simulators_own_actions(exported, actions):
    policy, states = network_policy(ActorPolicy, MIXED, actions), samples(MIXED)
    found, mask = assert_same_actions(exported(policy), policy, states)
    expected = list(policy.probabilities(states[3], mask[3]).values())
    assert found["probabilities"][3] == pytest.approx(expected, abs=1e-5)


def test_continuous_actions_are_scaled_and_clipped(exported):
    actions = spaces.Box(np.float32([[0, -5, -np.inf]]), np.float32([[1, 20, np.inf]]))
    policy, states = network_policy(FactoredPolicy, MIXED, actions), samples(MIXED)
    found, expected = (
        answers(exported(policy), columns("observation", states))["action"],
        policy.batch(states),
    )
    assert np.isin(expected[..., 0], [0, 1]).any()
    np.testing.assert_allclose(found, expected, atol=1e-3)


OFFER = spaces.Dict(
    action_features=spaces.Box(-1, 1, (4, 3)), action_mask=spaces.Box(1, 1, (4,), np.int8), other=MIXED
)


@pytest.mark.parametrize(
    ("kind", "observations", "own"),
    [
        (ObservationBasis, MIXED, ()),
        (TileCoding, MIXED, (4, 5, [-2.0] * 4, [2.0] * 4)),
        (TileCoding, OBSERVATIONS[0], (8, 30, [-90.0] * 5, [90.0] * 5)),
        (TileCoding, MIXED["kind"], (1, 1, [], [])),
        (OfferedBasis, OFFER, (["a", "b", "c"],)),
    ],
)
def test_linear_policies_act_alike(exported, kind, observations, own):
    basis = kind(translate(observations, "observation"), translate(ACTIONS[0], "action"), *own)
    policy = qr.LinearPolicy(basis, RNG.normal(size=basis.size))
    assert_same_actions(exported(policy), policy, samples(observations))


def test_a_feature_function_is_refused(tmp_path):
    basis = FunctionBasis(translate(MIXED, "observation"), translate(ACTIONS[0], "action"), "mine", [2], True)
    with pytest.raises(qr.InputError, match="your function mine"):
        qr.export(qr.LinearPolicy(basis, [1, 2]), tmp_path / "policy.onnx")


@pytest.mark.parametrize("labelled", [False, True])
def test_a_network_fitted_to_a_log_acts_alike(exported, labelled):
    x, region, offer = (
        RNG.normal(size=(2, 600)),
        RNG.choice(["N", "=S"], 600),
        RNG.choice(["a", "b", "é"], 600),
    )
    reward = np.where(offer == "a", x[0], np.where(offer == "b", x[1], region == "N"))
    frame = pl.DataFrame({"x": x[0], "y": region if labelled else x[1], "action": offer, "reward": reward})
    policy = qr.fit(qr.Log.read(frame, state=["x", "y"], one_step=True), updates=100).policy
    inputs = {"observation.x": x[0], "observation.y": region, "observation": x.T, "mask": masks(600, 3)}
    expected = policy.batch(frame.select("x", "y").rows(), inputs["mask"])
    assert answers(exported(policy), inputs)["action"].tolist() == expected


@pytest.mark.parametrize("effect", [0, 1])
@pytest.mark.parametrize("labelled", [False, True])
def test_trees_fitted_to_a_log_act_alike_on_blanks_and_unseen_labels(exported, labelled, effect):
    rng = np.random.default_rng(0)
    second, y, offer = rng.uniform(0, 60, 3000), rng.normal(size=3000), rng.choice(["a", "b", "é"], 3000)
    y[::5], region = np.nan, rng.choice(["N", "=S", ""], 3000)
    offer[(second > 40) & (offer == "a")] = "b"
    reward = np.where(offer == "a", second / 30 - 1, np.where(offer == "b", np.isnan(y), region == "N"))
    frame = pl.DataFrame({"x": 1.7e9 + second, "y": y, "z": region if labelled else y.round()})
    table = frame.with_columns(action=offer, reward=effect * reward + rng.normal(0, 0.1, 3000))
    policy = qr.fit(qr.Log.read(table, state=frame.columns, one_step=True)).policy
    assert bool(policy.advantage) == effect
    frame = frame.with_columns(pl.col("z").replace("N", "W") if labelled else pl.col("x").fill_nan(0))
    inputs = {f"observation.{name}": frame[name].to_numpy() for name in frame.columns}
    inputs |= {"observation": frame.to_numpy(), "mask": masks(3000, 3)}
    assert answers(exported(policy), inputs)["action"].tolist() == policy.batch(frame, inputs["mask"])


def test_a_mask_is_required_only_where_the_simulator_gave_one(exported, tmp_path):
    for mask, inputs in ((None, ["observation"]), (lambda state: [1, 1], ["observation", "mask"])):
        run = qr.train(lambda: fork(mask=mask), method="linear_q", steps=200, episodes=2)  # noqa: B023
        assert [each.name for each in exported(run).get_inputs()] == inputs


def test_a_trained_agent_acts_alike_on_ten_thousand_real_observations(exported, tmp_path):
    qr.train("CartPole-v1", steps=3_000, episodes=2, film=False, out=tmp_path / "run")
    policy, env, states = qr.load(tmp_path / "run").policy, gym.make("CartPole-v1"), []
    state, _ = env.reset(seed=0)
    while len(states) < 10_000:
        states.append(state)
        state, _, *endings, _ = env.step(policy(state))
        state = env.reset()[0] if any(endings) else state
    found = answers(exported(tmp_path / "run"), {"observation": states})
    clear = np.abs(np.diff(found["q_values"])[:, 0]) > 1e-6 * np.abs(found["q_values"]).max()  # of rounding
    assert clear.mean() > 0.99
    assert np.array_equal(found["action"][clear], policy.batch(states)[clear])


def test_a_simulator_that_plays_its_own_episodes_still_asks_for_its_mask(tmp_path):
    run = qr.train("tetris", steps=500, episodes=2, max_episode_steps=20)
    session = runtime.InferenceSession(qr.export(run, tmp_path / "p.onnx"))
    assert "mask" in [each.name for each in session.get_inputs()]


class Observed(gym.Env):
    action_space = spaces.MultiDiscrete([2, 2])
    observation_space = spaces.Dict(
        action_mask=spaces.MultiBinary(4), kind=spaces.Discrete(2, start=1), size=spaces.Box(0, 1, (1,))
    )
    shown = {"action_mask": np.ones(4, np.int8), "kind": 1, "size": np.zeros(1, np.float32)}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        return self.shown, {}

    def step(self, action):
        return self.shown, 0.0, True, False, {}


@pytest.mark.parametrize("method", ["dqn", "linear_q"])
def test_a_model_keeps_to_an_observed_mask_and_fails_on_what_the_policy_refuses(method, tmp_path):
    qr.export(qr.train(Observed, method=method, steps=10, episodes=2), tmp_path / "policy.onnx")
    session = runtime.InferenceSession(tmp_path / "policy.onnx")

    def act(action_mask=(1, 0, 0, 1), kind=2, size=0.5):
        parts = {"action_mask": [(0, 1, 1, 0), action_mask], "kind": [1, kind]}
        parts = {name: np.array(x) for name, x in parts.items()} | {"size": np.float32([[0], [size]])}
        return session.run(["action"], {f"observation.{name}": x for name, x in parts.items()})[0].tolist()

    assert act() == [[1, 0], [0, 1]]
    for bad, message in [
        ({"size": np.nan}, "observation.size is not a finite number"),
        ({"kind": 0}, "observation.kind is outside its space"),
        ({"action_mask": (0, 0, 1, 1)}, "mask allows no action"),
    ]:
        with pytest.raises(Exception, match=message):
            act(**bad)


@pytest.mark.parametrize(
    ("make", "keywords"),
    [
        (lambda: Aim(-3, 8), {}),
        (Errand, {}),
        (lambda: Errand(12), {"memory": True}),
        (Recall, {"memory": True}),
        (lambda: Recall(continuous=True), {"memory": True}),
        (lambda: Dials(forbid="options"), {}),
        (lambda: Dials((3, 5, 4), "parts", mixed=True), {"memory": True}),
        (lambda: Dials((3, 5, 4), "joint"), {}),
    ],
)
def test_a_model_follows_its_policy_step_by_step(make, keywords, tmp_path):
    run, env = qr.train(make, steps=2_100, episodes=2, **keywords), make()
    onnx.checker.check_model(path := qr.export(run, tmp_path / "policy.onnx"), full_check=True)
    session, policy = runtime.InferenceSession(path), run.policy
    carried = {x.name: np.zeros((2, x.shape[1])) for x in session.get_inputs() if x.name == "memory"}
    for step in range(10):
        seen, infos = zip(*(env.reset(seed=2 * step + row) for row in range(2)), strict=True)
        masks = [policy.actions.flags(x["action_mask"]) for x in infos] if infos[0] else None
        found = answers(session, columns("observation", seen) | carried | ({"mask": masks} if masks else {}))
        for name, expected in columns("action", policy.batch(seen, masks)).items():
            assert found[name] == pytest.approx(expected, abs=1e-4)
        carried = {"memory": found["next_memory"]} if carried else {}
