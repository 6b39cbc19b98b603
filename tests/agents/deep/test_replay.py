import numpy as np
import pytest

from qrover.agents.deep.collector import Trajectories
from qrover.agents.deep.replay import (
    NStep,
    ReplayBatch,
    ReplayBuffer,
    n_step_transitions,
    one_step_transitions,
)
from qrover.agents.deep.scaling import Moments


def naive_n_step(rollout, discount, n, explored):
    rounds = len(rollout.valid)
    for start, env in zip(*np.nonzero(rollout.valid), strict=True):
        total = 0.0
        for now in range(start, start + n):
            total += discount ** (now - start) * rollout.reward[now, env]
            if now + 1 == rounds or rollout.done[now, env] or explored[now + 1, env]:
                break
            if not rollout.valid[now + 1, env]:
                break
        carried = 0 if rollout.terminated[now, env] else discount ** (now - start + 1)
        yield total, carried, rollout.next_observation[now, env, 0]


@pytest.mark.parametrize("n", [1, 2, 6])
@pytest.mark.parametrize("seed", range(5))
def test_n_step_transitions_match_a_plain_loop(n, seed):
    rng = np.random.default_rng(seed)
    here, there = rng.random((2, 20, 3, 1))
    terminated, truncated, idle, explored = rng.random((4, 20, 3)) < 0.1
    flags = terminated, terminated | truncated, ~idle
    rollout = Trajectories(here, np.zeros((20, 3), int), rng.normal(size=(20, 3)), there, *flags, None)
    found = NStep(*(x[~idle] for x in n_step_transitions(rollout, 0.9, n, explored)))
    reached = one_step_transitions(rollout, 0.9).next_observation[
        np.arange(len(found.n_step_offset)) + found.n_step_offset
    ]
    expected = list(naive_n_step(rollout, 0.9, n, explored))
    np.testing.assert_allclose(
        np.c_[found.n_step_reward, found.n_step_discount, reached], expected, atol=1e-6
    )


def test_replay_keeps_the_latest_also_across_a_checkpoint():
    def add(replay, numbers):
        x = np.array(numbers, float)
        replay.add(ReplayBatch(x[:, None], x, x, x, x[:, None], None), None)

    first, second = ReplayBuffer(4, 1, np.float32, 2, False), ReplayBuffer(4, 1, np.float32, 2, False)
    add(first, [1, 2, 3])
    second.restore(first.state())
    add(second, [4, 5, 6])
    batch = second.sample(np.random.default_rng(0), (100,))
    assert set(batch.reward) == {3, 4, 5, 6}
    assert np.array_equal(batch.observation[:, 0], batch.reward)


def test_the_oldest_quarter_is_replayed_one_step_at_a_time():
    x, replay = np.arange(8.0), ReplayBuffer(7, 1, np.float32, 2, True)
    replay.add(ReplayBatch(x[:, None], x, x, x, x[:, None], None), NStep(10 + x, x, x < 7))
    batch = replay.sample(np.random.default_rng(0), (200,))
    found = set(zip(batch.action, batch.reward, batch.next_observation[:, 0], strict=True))
    assert found == {(1, 1, 1), (2, 12, 3), (3, 13, 4), (4, 14, 5), (5, 15, 6), (6, 16, 7), (7, 17, 7)}


def test_moments_in_chunks_equal_those_of_the_whole():
    rows, moments = np.random.default_rng(0).normal(1e6, 2, (100, 3)), Moments(3)
    for chunk in np.split(rows, [1, 1, 40]):
        moments.add(chunk)
    np.testing.assert_allclose([moments.mean, moments.variance], [rows.mean(0), rows.var(0)])
