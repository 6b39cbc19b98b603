import gymnasium as gym
import numpy as np
import pytest

import qrover as qr


def test_a_recording_of_a_model_has_its_labels_and_its_value():
    mdp = qr.MDP.from_table(
        {
            "state": ["a", "b"],
            "action": ["go", "stop"],
            "next_state": ["b", "z"],
            "probability": [1, 1],
            "cost": [2, 3],
        },
        terminal=["z"],
        start="a",
    )
    log = qr.Log.record({"a": "go", "b": "stop"}, mdp, episodes=40)
    assert log.returns().tolist() == [5] * 40
    assert log.to_frame().select("state", "action", "cost").rows()[:2] == [("a", "go", 2), ("b", "stop", 3)]


def test_a_time_limit_is_recorded_as_a_cut_off_and_a_seed_repeats():
    one, other = (
        qr.Log.record(lambda x: 0, "CartPole-v1", 6, epsilon=0.5, max_episode_steps=4) for _ in range(2)
    )
    assert (len(one), one.cut_off, one.transitions, one.actions) == (24, 6, 24, [0, 1])
    assert one.to_frame().equals(other.to_frame())
    assert len(np.unique(one.points, axis=0)) == 30


def test_continuous_actions_are_kept_for_demonstrations_but_not_fitted():
    log = qr.Log.record(lambda x: x[2:] / 8, "Pendulum-v1", 3)
    assert np.ravel(log.actions.take(log.action)) == pytest.approx(log.points[log.state, 2] / 8)
    with pytest.raises(qr.InputError, match="continuous.*init="):
        qr.fit(log, discount=0.9)
    with pytest.raises(qr.InputError, match="epsilon draws from a list of actions"):
        qr.Log.record(lambda x: np.zeros(1), "Pendulum-v1", 1, epsilon=0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1"])
def test_a_minari_data_set_keeps_its_episodes(name, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, returns = minari.DataCollector(gym.make(name)), [0.0] * 5
    for episode in range(5):
        env.reset(seed=episode)
        ended = False
        while not ended:
            _, reward, ended, _, _ = env.step(episode % 2)
            returns[episode] += reward
    env.create_dataset("made/here-v0")
    log = qr.Log.from_minari("made/here-v0")
    assert (log.returns().tolist(), log.cut_off) == (returns, 0)
    assert (log.features is None) == (name == "Blackjack-v1")
    with pytest.raises(qr.InputError, match="minari download"):
        qr.Log.from_minari("made/absent-v0")
