import gymnasium as gym
import numpy as np
import pytest

import qrover as qr
from probes import Probe, fork, seen, self_loop


class QLearner:
    def __init__(self, states=2, actions=2):
        self.q, self.rng, self.transitions = np.zeros((states, actions)), np.random.default_rng(0), []

    def act(self, observation, mask):
        return int(self.rng.choice(self.q.shape[1] if mask is None else np.flatnonzero(mask)))

    def learn(self, step):
        self.transitions.append(step)
        state, reached = np.argmax(step.observation), np.argmax(step.next_observation)
        target = step.reward + (0 if step.terminated else 0.75 * self.q[reached].max())
        self.q[state, step.action] += 0.5 * (target - self.q[state, step.action])

    def policy(self):
        best = self.q.argmax(1)
        return lambda observation: best[np.argmax(observation)]


class Resumable(QLearner):
    def state(self):
        return {"q": self.q}

    def restore(self, state):
        self.q = state["q"]


def test_it_is_trained_until_the_target_is_met_and_scored():
    run = qr.train("Fork-v0", agent=QLearner())
    assert (run.stopped, run.score.mean, run.policy(seen(0, 2))) == ("target", 4, 1)
    assert "agent=agent" in run.report()._repr_html_()


def test_it_is_told_a_time_limit_from_an_ending_and_may_keep_what_it_sees():
    cut, ended = QLearner(1), QLearner()
    qr.train(self_loop, agent=cut, steps=300, episodes=2)
    qr.train(fork, agent=ended, steps=300, episodes=2)
    assert cut.q[0] == pytest.approx([4, 4], abs=0.01)
    assert {(x.terminated, x.truncated) for x in cut.transitions} == {(False, True)}
    assert ended.q == pytest.approx(np.array([[1, 3], [-4, 4]]), abs=0.01)
    assert {x.observation.argmax() for x in ended.transitions} == {0, 1}  # the probe reuses its buffer
    assert len(ended.transitions) == 300


def test_it_is_given_the_masks():
    agent = QLearner(actions=3)
    qr.train(
        lambda: Probe(fork().rule, 2, 3, mask=lambda state: [1, 1, 0]), agent=agent, steps=200, episodes=2
    )
    assert agent.transitions[0].next_mask.tolist() == [True, True, False]


def test_a_policy_with_memory_is_reset_for_each_episode():
    class SecondStep(qr.Policy):
        has_memory = True

        def reset(self):
            self.steps = 0

        def batch(self, states, mask=None):
            self.steps += 1
            return [int(self.steps == 2)]

    def paid_for_ones():
        return Probe(lambda state, action, rng: (0, float(action), False), time_limit=3)

    assert qr.evaluate(SecondStep(), paid_for_ones, episodes=40).low == 1


def test_its_folder_opens_without_its_code_and_resumes_with_it(tmp_path):
    qr.train(fork, agent=Resumable(), steps=300, episodes=2, out=tmp_path)
    saved = qr.load(tmp_path)
    assert saved.score.mean == 4
    with pytest.raises(qr.InputError, match="code is never saved"):
        saved.policy(seen(0, 2))
    with pytest.raises(qr.InputError, match=r"as train\(agent="):
        qr.train(fork, out=tmp_path, resume=True, steps=301)
    with pytest.raises(qr.InputError, match=r"restore\(state\)"):
        qr.train(fork, agent=QLearner(), out=tmp_path, resume=True, steps=301)
    agent = Resumable()
    run = qr.train(fork, agent=agent, out=tmp_path, resume=True, steps=301)
    assert (len(agent.transitions), run.steps, run.score.mean) == (1, 301, 4)


def test_a_table_that_it_gives_is_saved(tmp_path):
    class Tabled(QLearner):
        def policy(self):
            return qr.TablePolicy.from_dense(2, 2, np.array([[0.0, 1.0], [0.0, 1.0]]))

    qr.train(fork(discrete=True), agent=Tabled(), steps=10, episodes=2, out=tmp_path)
    assert qr.load(tmp_path).policy(0) == 1


@pytest.mark.parametrize(
    ("problem", "keywords", "message"),
    [
        (fork, {"agent": QLearner}, "an object with the methods"),
        (fork, {"agent": "dqn"}, "an object with the methods"),
        (fork, {"agent": QLearner(), "method": "dqn"}, "takes the place of method"),
        (fork, {"agent": QLearner(), "epsilon": 0.1}, "no setting 'epsilon'"),
        ("mars-rover", {"agent": QLearner()}, "to_env"),
        (gym.vector.SyncVectorEnv([fork] * 2), {"agent": QLearner()}, "not a vector"),
    ],
)
def test_what_cannot_work_is_refused(problem, keywords, message):
    with pytest.raises(qr.InputError, match=message):
        qr.train(problem, **keywords)
