import numpy as np
import polars as pl
import pytest

import qrover as qr

EPISODES, STEPS = 200, 8
rng = np.random.default_rng(0)
HEAT, ACTION = rng.uniform(0, 100, EPISODES * STEPS), rng.choice(["vent", "wait"], EPISODES * STEPS)
WORTH = ((ACTION == "vent") * (HEAT - 50)).reshape(EPISODES, STEPS).sum(axis=1)
NAMES = np.array([f"shift {number}" for number in rng.permutation(EPISODES)])
FIRST, SECOND = rng.permuted(np.tile(np.arange(EPISODES), (400, 1)), axis=1)[:, :2].T
BETTER = (WORTH[SECOND] > WORTH[FIRST]).astype(int)
A, B = NAMES[FIRST], NAMES[SECOND]


@pytest.fixture(scope="module")
def log():
    table = {"episode": NAMES.repeat(STEPS), "heat": HEAT, "action": ACTION}
    return qr.Log.read(table, state="heat", reward=False, complete=True)


@pytest.fixture(scope="module")
def fitted(log):
    return qr.fit_reward(log, {"first": A, "second": B, "preferred": BETTER})


def test_the_learned_reward_gives_a_log_that_fit_improves(log, fitted, tmp_path):
    assert fitted.agreement.low > 0.8
    assert fitted.agreement.count in range(70, 81)
    advice = qr.fit(fitted.log, discount=0.9)
    assert (advice.policy(15.0), advice.policy(85.0)) == ("wait", "vent")
    assert any("learned from preferences" in note for note in advice.notes)
    loaded = qr.load(fitted.save(tmp_path / "reward"))
    assert loaded(90, "vent", 40) == fitted(90, "vent", 40) > fitted(90, "wait", 40)
    assert loaded.relabel(log).reward == pytest.approx(fitted.log.reward)
    with pytest.raises(qr.InputError, match="has no rewards.*fit_reward"):
        qr.fit(log, discount=0.9)


@pytest.mark.parametrize(
    "choices",
    [
        {"A": A, "B": B, "Choice": np.array(["a", "B"])[BETTER]},
        {"one": A, "other": B, "winner": np.where(BETTER, B, A)},
        {"left": A, "right": B, "preferred": BETTER + 1, "judge": BETTER * 0},
        {"winner": np.where(BETTER, B, A), "loser": np.where(BETTER, A, B)},
    ],
)
def test_choices_may_be_written_as_people_write_them(log, fitted, choices, tmp_path):
    (tmp_path / "choices.csv").write_text("Our choices\n\n" + pl.DataFrame(choices).write_csv(separator=";"))
    assert qr.fit_reward(log, tmp_path / "choices.csv").log.reward == pytest.approx(
        fitted.log.reward, abs=0.05
    )


def test_a_recorded_log_is_numbered_and_its_own_rewards_play_no_part():
    rover = qr.Log.record(
        lambda state: {"left": 0.5, "right": 0.5}, qr.problems.mars_rover(), EPISODES, max_episode_steps=9
    )
    visits = np.add.reduceat(
        np.array(rover.states)[rover.next_state] == 3, rover.episode_start[:-1], dtype=int
    )
    preferred = np.select(
        [visits[FIRST] > visits[SECOND], visits[FIRST] < visits[SECOND]], ["first", "second"], ""
    )
    policy = qr.fit(
        qr.fit_reward(rover, {"first": FIRST, "second": SECOND, "preferred": preferred}).log, 0.5
    ).policy
    assert (policy(2), policy(4)) == ("right", "left")


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"first": np.append(A[:-1], "shift x")}, "row 399: first is 'shift x', which is no episode"),
        ({"preferred": np.append(BETTER[:-1], 7)}, "row 399: preferred is 7"),
        ({"preferred": [1] * 400}, "from 0 or from 1"),
        ({"preferred": ["tie"] * 400}, "at least 10 choices"),
    ],
)
def test_bad_choices_are_explained(log, changed, message):
    with pytest.raises(qr.InputError, match=message):
        qr.fit_reward(log, {"first": A, "second": B, "preferred": BETTER} | changed)
