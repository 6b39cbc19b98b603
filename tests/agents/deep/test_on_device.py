import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import qrover as qr
from jax_probes import Params, State, Stay
from qrover.envs.jax_env import JaxEnv, JaxFunctions
from qrover.storage.folder import read_checkpoint

STAY, SETTINGS = Stay(), {"discount": 0.75, "buffer_size": 5_120}


def test_a_time_limit_is_told_from_an_ending():
    env = JaxEnv(JaxFunctions.of(STAY), max_steps_in_episode=1)
    flags = [(env.reset(), env.step(action))[1][2:4] for action in (0, 1)]
    assert flags == [(False, True), (True, False)]


def test_the_compiled_loop_learns_the_known_values_and_resumes_exactly(tmp_path):
    problem = STAY, Params(max_steps_in_episode=1)
    policies = []
    qr.train(
        problem,
        steps=5_120,
        out=tmp_path / "whole",
        callback=lambda e: policies.append(e.current),
        **SETTINGS,
    )
    assert policies[0].policy().q_values([1]) == pytest.approx([4, 3], abs=0.1)
    qr.train(problem, steps=2_048, out=tmp_path / "parts", **SETTINGS)
    qr.train(problem, steps=5_120, out=tmp_path / "parts", resume=True)
    whole, parts = read_checkpoint(tmp_path / "whole"), read_checkpoint(tmp_path / "parts")
    assert all(np.array_equal(whole[name], parts[name]) for name in whole if name.startswith("learner"))


def test_a_sweeps_seeds_share_a_program_and_learn_as_they_do_alone(tmp_path):
    keywords = {"steps": 5_120, "env_kwargs": {"pay": 2.0}, **SETTINGS}
    qr.sweep(STAY, seeds=[4, 5], workers=1, out=tmp_path, **keywords)
    runs = {run.settings["seed"]: run for run in map(qr.load, tmp_path.glob("[!.]*/"))}
    alone = qr.train(STAY, seed=5, **keywords)
    assert (
        runs[5].score.mean == qr.evaluate(runs[5].policy, STAY, env_kwargs={"pay": 2.0}, episodes=2).mean == 6
    )
    assert runs[5].policy.q_values([1]) == pytest.approx(alone.policy.q_values([1]), rel=1e-4)
    assert runs[4].history["loss"][-1] != runs[5].history["loss"][-1]


def test_other_methods_step_it_from_python():
    assert qr.train(STAY, method="reinforce", steps=100, episodes=2).score.mean == 3


class Tenfold:
    """A wrapper as gymnax 0.0.9 has them: it passes `step_env` on, and its `step` resets at once."""

    factor = 10

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    @functools.partial(jax.jit, static_argnums=0)
    def reset(self, key, params):
        return jnp.zeros(1), self._env.reset_env(key, params)[1]

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, key, state, action, params):
        observation, state, reward, done, info = self._env.step_env(key, state, action, params)
        return observation * ~done, state, self.factor * reward, done, info


def test_a_wrapper_and_later_changes_to_it_are_honoured():
    env = Tenfold(STAY)
    assert qr.evaluate(lambda observation: 0, env, episodes=1).mean == 30
    env.factor = 2
    assert qr.evaluate(lambda observation: 0, env, episodes=1).mean == 6
    assert JaxFunctions.of(env) == JaxFunctions.of(env) != JaxFunctions.of(Tenfold(STAY))


def test_a_wrapper_that_resets_at_once_still_shows_where_a_time_limit_fell():
    functions = pickle.loads(pickle.dumps(JaxFunctions.of(Tenfold(STAY))))
    env = JaxEnv(functions, max_steps_in_episode=1)
    stays, leaves = [(env.reset(), env.step(action))[1] for action in (0, 1)]
    assert (stays[0].tolist(), *stays[1:4], *leaves[1:4]) == ([1], 10, False, True, 30, True, False)


class Offset(Stay):
    """Action 1 pays 1 more, and nothing ends."""

    def step_env(self, key, state, action, params):
        return jnp.ones(1), State(state.time + 1, False), 1e4 + action, False, {}


def test_the_compiled_loop_takes_a_constant_out_of_the_rewards():
    run = qr.train(Offset(), steps=3_072, episodes=2, **SETTINGS)
    assert run.policy.q_values([1]) - 4e4 == pytest.approx([3, 4], abs=0.1)
    assert run.score.repeated


def test_compiled_ppo_learns_to_stay_and_resumes(tmp_path, monkeypatch):
    monkeypatch.delattr(JaxEnv, "step")  # nothing may step it from Python
    problem = STAY, Params(max_steps_in_episode=4)
    run = qr.train(problem, method="ppo", discount=0.9, steps=12_288, out=tmp_path)
    assert run.policy([1]) == 0  # a time limit is no ending, so to stay is worth 10
    assert (run.score.mean, run.history["episodes"][-1] > 3_000) == (4, True)
    assert qr.train(problem, steps=13_312, out=tmp_path, resume=True).policy([1]) == 0


def test_compiled_ppo_finds_a_continuous_action_in_its_own_units():
    class Aim(Stay):
        def step_env(self, key, state, action, params):
            return jnp.ones(1), State(1, True), -((action[0] - 130) ** 2), True, {}

        def action_space(self, params):
            return spaces.Box(100, 200, (1,))

    assert qr.train(Aim(), method="ppo", steps=30_000).policy([1])[0] == pytest.approx(130, abs=4)
