import collections
import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import naive_tetris
import qrover as qr
from qrover.cli.main import main
from qrover.problems.tetris_engine import MAX_HEIGHT
from qrover.problems.tetris_env import Tetris

DECENT = np.array([-2.0, 1.2, -1.6, -2.8, 2.1, -1.9, -0.5, -8.6, 1.0])


def best(observation, weights):
    return np.where(observation["action_mask"], observation["action_features"] @ weights, -np.inf).argmax()


def test_it_passes_gymnasiums_checks():
    check_env(gym.make("qrover/Tetris-v0", height=6).unwrapped)


@pytest.mark.parametrize("height", [4, 10, 20])
def test_every_placement_matches_the_cell_by_cell_twin(height):
    env, rng = Tetris(height), np.random.default_rng(height)
    (observation, info), cleared, endings = env.reset(seed=0), collections.Counter(), 0
    for turn in range(240):
        board = observation["board"][::-1].tolist()
        moves = dict(naive_tetris.placements(observation["piece"]))
        outcomes = {action: naive_tetris.outcome(board, cells) for action, cells in moves.items()}
        fitting = {action: each[2] for action, each in outcomes.items() if each}
        assert np.flatnonzero(info["action_mask"]).tolist() == (list(fitting) or list(range(40)))
        assert observation["action_features"].tolist() == [fitting.get(a, [0] * 9) for a in range(40)]
        careless = turn % 120 > 70 or not fitting  # good play clears lines, and bad play reaches the top
        action = rng.choice(list(moves)) if careless else best(observation, DECENT)
        assert sorted(env.landing(action)) == sorted(naive_tetris.fall(board, moves[action]))
        observation, lines, terminated, truncated, info = env.step(action)
        after, expected, _ = outcomes[action] or (board, 0, None)
        assert (observation["board"][::-1].tolist(), lines) == (after, expected)
        assert (terminated, truncated) == (outcomes[action] is None, False)
        cleared[lines] += 1
        if terminated:
            (observation, info), endings = env.reset(), endings + 1
    assert endings
    assert cleared[1]


def with_board(*rows, piece):
    """A board of height 4, drawn from the top row down, and the piece to place."""
    env = Tetris(4)
    env.reset(seed=0)
    env._board.columns[2:12] = (1 << np.arange(4)) @ (np.array([list(row) for row in rows[::-1]]) == "#")
    env._pieces[-1] = "IOTSZJL".index(piece)
    return env, env._next_piece()[0]


def test_lines_that_are_apart_clear_together():
    env, seen = with_board(".#########", ".######.##", ".#########", ".#.#######", piece="I")
    assert seen["action_features"][10, :2].tolist() == [1.5, 4]
    observation, lines, terminated, *_ = env.step(10)
    assert (lines, terminated) == (2, False)
    env.render_mode = "ansi"
    assert env.render().split() == [10 * ".", 10 * ".", "#######.##", "##.#######"]
    assert seen["action_features"][10, 2:].tolist() == naive_tetris.board_features(
        observation["board"][::-1].tolist()
    )


def test_a_piece_over_the_top_ends_the_game_before_its_line_clears():
    env, seen = with_board("..########", "#.########", "##.#######", "###.######", piece="O")
    assert seen["action_mask"].all()
    assert env.step(0)[1:3] == (0, True)


def test_an_action_that_is_no_placement_takes_the_nearest_one():
    env, _ = with_board(*[10 * "."] * 4, piece="O")
    assert env.landing(39) == env.landing(8)
    with pytest.raises(qr.InputError, match="from 0 to 39"):
        env.step(40)


def test_pieces_are_uniform_and_independent():
    env, pieces = Tetris(4), []
    env.reset(seed=0)
    while len(pieces) < 4_900:
        pieces.append(env.step(0)[0]["piece"])
    pairs = np.bincount(7 * np.array(pieces[1:]) + pieces[:-1], minlength=49)
    assert ((pairs - 100) ** 2 / 100).sum() < 85  # chi-squared with 48 degrees, at 99.9%


@pytest.mark.parametrize(("height", "most"), [(6, 10_000), (20, 2_500)])
def test_the_compiled_game_is_the_stepped_one(height, most):
    env, rewards, ended = Tetris(height), [], False
    observation, _ = env.reset(seed=5)
    weights = DECENT + np.random.default_rng(0).normal(0, 0.01, 9)  # no two sums tie
    while not ended and len(rewards) < most:
        observation, reward, ended, *_ = env.step(best(observation, weights))
        rewards.append(reward)
    compiled, compiled_ended = env.play_linear(weights, 5, most)
    assert (compiled.tolist(), compiled_ended, ended) == (rewards, ended, height == 6)


def test_games_run_past_the_usual_cap_but_a_users_cap_is_reported():
    policy = qr.LinearPolicy(qr.train("tetris", steps=1, episodes=2).policy.basis, DECENT)
    score = qr.evaluate(policy, "tetris", env_kwargs={"height": 11}, episodes=8)
    assert score.capped == 0
    assert score.mean > 0.4 * 10_000  # a piece fills 0.4 of a line
    score = qr.evaluate(policy, qr.problems.tetris(height=20), episodes=2, max_episode_steps=30_000)
    assert score.capped == 2
    assert score.mean == pytest.approx(12_000, abs=10)


def test_the_commands_learn_it_from_zero_and_replay_a_game(tmp_path, capsys):
    out = str(tmp_path / "run")
    assert main(["train", "tetris", "--env-kwargs", "height=6", "--steps", "200000", "--out", out]) == 0
    run = qr.load(out)
    assert (run.settings["method"], run.steps) == ("cross_entropy", 200_000)
    assert run.score.low > 20  # random play clears less than one line
    page = (tmp_path / "run" / "report.html").read_text()
    assert "scenes.tetris" in page
    assert "rows with holes" in page
    capsys.readouterr()
    assert main(["evaluate", out, "--json"]) == 0
    low = json.loads(capsys.readouterr().out)["mean"]
    assert main(["evaluate", out, "tetris", "--episodes", "20", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean"] > 5 * low  # the same weights, on the 10-row board


@pytest.mark.parametrize("height", [3, 21, 7.5, "tall"])
def test_a_bad_height_is_refused(height):
    with pytest.raises(qr.InputError, match="height must be"):
        qr.train("tetris", env_kwargs={"height": height})


def test_it_is_listed_and_solve_points_to_train(capsys):
    assert main(["problems", "tetris"]) == 0
    assert "qrover train tetris --env-kwargs height=10" in capsys.readouterr().out
    assert main(["solve", "tetris", "--discount", "0.9"]) == 2
    assert "qrover train tetris" in capsys.readouterr().err


def test_weights_carry_over_to_another_height_under_a_wrapper_too():
    policy = qr.train("tetris", steps=500, episodes=2, max_episode_steps=20).policy
    plain, wrapped = (
        qr.evaluate(policy, env, episodes=3, max_episode_steps=30)
        for env in (qr.problems.tetris(6), gym.Wrapper(qr.problems.tetris(6)))
    )
    assert wrapped == plain


def test_the_listed_problem_allows_every_height_that_the_engine_does():
    (height,) = qr.problems.SIMULATORS["tetris"].parameters
    assert height.bounds["at_most"] == MAX_HEIGHT
