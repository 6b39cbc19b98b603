"""`init=`, and a learning rate of the user's own."""

import numpy as np
import pytest

import qrover as qr
from control_tasks import Aim, Dials, Recall
from probes import fork, seen


def aim_well(observation):
    return observation


@pytest.mark.parametrize(("method", "steps"), [("sac", 5_000), ("ppo", 12_000)])
def test_a_run_goes_on_from_anothers_weights_in_a_changed_simulator(method, steps, tmp_path):
    earlier = qr.train(Aim, method=method, steps=steps, hidden=[32], episodes=20, out=tmp_path / "earlier")
    for init in (earlier, earlier.policy, tmp_path / "earlier"):
        same = qr.train(Aim, init=init, steps=1, episodes=20)
        assert (same.settings["method"], same.settings["hidden"]) == (method, [32])
        assert same.policy([0.4]) == pytest.approx(earlier.policy([0.4]), abs=1e-3)
    moved = qr.train(Aim, env_kwargs={"shift": 0.25}, init=earlier, steps=steps, episodes=20)
    assert moved.history["score"][0] < -0.03
    assert moved.score.mean > moved.history["score"][0] / 2


def test_a_q_network_keeps_its_values_and_a_good_one_needs_no_step():
    earlier = qr.train("Fork-v0", steps=4_000, episodes=4)
    run = qr.train("Fork-v0", init=earlier)
    assert (run.steps, run.stopped) == (0, "target")
    assert run.policy.q_values(seen(0, 2)) == pytest.approx(earlier.policy.q_values(seen(0, 2)), rel=1e-4)


@pytest.mark.parametrize("method", ["sac", "ppo"])
def test_continuous_demonstrations_are_imitated_before_any_step(method):
    log = qr.Log.record(aim_well, Aim, episodes=100)
    assert qr.train(Aim, method=method, init=log, steps=1, episodes=20).score.mean > -0.01


def test_demonstrations_come_from_a_table_too_and_the_run_resumes_without_them(tmp_path):
    shown = np.linspace(-0.7, 0.7, 60)
    rows = "\n".join(f"{n},{x:.4f},{x:.4f},0,true" for n, x in enumerate(shown))
    (tmp_path / "shown.csv").write_text(f"episode,state,action,reward,terminated\n{rows}")
    run = qr.train(Aim, init=tmp_path / "shown.csv", steps=100, episodes=20, out=tmp_path / "run")
    assert run.score.mean > -0.01
    (tmp_path / "shown.csv").unlink()
    assert qr.train(Aim, out=tmp_path / "run", resume=True, steps=2_300).score.mean > -0.01


def test_the_agent_comes_to_do_better_than_poor_demonstrations():
    log = qr.Log.record(lambda state: 0, fork, episodes=5)
    assert qr.train(fork, init=log, steps=1, episodes=4).score.mean == 1
    assert qr.train(fork, init=log, target=3.5, max_steps=80_000).score.mean == 4


def test_any_other_policy_demonstrates_and_its_steps_are_counted():
    env = Dials((4, 4, 4))
    run = qr.train(env, init=lambda x: np.full(3, int(x[0])), steps=60, episodes=20)
    assert (run.score.mean, run.steps, run.history["steps"][0]) == (1, 60, 30)


def test_demonstrations_pass_through_memory():
    class Remembers(qr.Policy):
        has_memory = True

        def reset(self):
            self.cue = None

        def batch(self, states, mask=None):
            self.cue = int(states[0][0] > 0) if self.cue is None else self.cue
            return [self.cue]

    assert qr.train(Recall, memory=True, init=Remembers(), steps=2_000, episodes=50).score.mean > 0.9


def test_what_cannot_start_a_run_says_why(tmp_path):
    with pytest.raises(qr.InputError, match="init takes a result, a policy, a run folder or a Log"):
        qr.train(Aim, init=3)
    with pytest.raises(qr.InputError, match="has the state .* but the simulator's are 1 numbers|do not fit"):
        qr.train(Aim, init=qr.Log.record(lambda state: 0, fork, episodes=2))
    with pytest.raises(qr.InputError, match="made for other observations or actions"):
        qr.train(Aim, init=qr.train(fork, steps=10, episodes=2))
    with pytest.raises(qr.InputError, match="q_learning takes no init.*would work: dqn"):
        qr.train("FrozenLake-v1", method="q_learning", init=lambda state: 0)


@pytest.mark.parametrize("method", ["sac", "ppo"])
def test_a_schedule_sets_the_rate_from_the_steps_so_far(method, tmp_path):
    def frozen_early(steps):
        return 0.0 if steps < 3_000 else 0.003

    keywords = {"method": method, "learning_rate": frozen_early, "episodes": 20, "out": tmp_path}
    assert qr.train(Aim, steps=2_900, **keywords).score.mean < -0.08
    with pytest.raises(qr.InputError, match=r"Give it again.*learning_rate="):
        qr.train(Aim, out=tmp_path, resume=True)
    assert qr.train(Aim, steps=10_000, resume=True, **keywords).score.mean > -0.02


def test_a_schedule_of_the_share_that_is_left_is_caught_at_once():
    with pytest.raises(qr.InputError, match="gave 60.*number of steps so far"):
        qr.train(Aim, learning_rate=lambda left: 3e-4 * left)


def test_a_list_of_actions_demonstrates_and_a_rate_that_starts_at_0_does_not_stop_imitation():
    keywords = {"steps": 20, "episodes": 4, "learning_rate": lambda steps: min(steps, 1_000) / 1e6}
    assert qr.train(fork(discrete=True), init=np.array([1, 1]), **keywords).score.mean == 4


def test_weights_are_not_copied_onto_other_features():
    earlier = qr.train(Aim, features=lambda x: x, steps=3_000, warmup_steps=500, episodes=2)
    assert qr.train(Aim, features=lambda x: -x, init=earlier, steps=100, episodes=20).score.mean > -0.02
