import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import qrover as qr
from qrover.agents.tabular.settings import TABLE_METHODS


@dataclass(frozen=True)
class Place:
    number: int


def walk(agent, steps, name=int):
    """A corridor of 40 places, with a prize at the right end."""
    place, actions = 0, []
    for _ in range(steps):
        actions.append(action := agent.act(name(place)))
        after = max(0, place + (1 if action == "right" else -1))
        agent.observe(name(place), action, float(after == 40), name(after), after == 40)
        place = after % 40
    return actions


@pytest.mark.parametrize("method", [None, "q_learning"])
def test_it_finds_a_distant_prize(method):
    agent = qr.Agent(["left", "right"], method=method, discount=0.95)
    walk(agent, 20_000)
    assert {agent.act(place, explore=False) for place in range(40)} == {"right"}
    assert agent.policy.q_values(30)[1] == pytest.approx(0.95**9, rel=0.02)


def test_it_follows_the_textbooks_rule():
    agent = qr.Agent(2, discount=0.5, learning_rate=0.5)
    agent.observe("b", 1, 8, "end", True)
    earlier = agent.policy
    agent.observe(np.array([1, 2]), 0, 1, "b", False)
    assert agent.policy.q_values((1, 2)).tolist() == [1.5, 0]
    assert list(earlier.states) == ["b"]


@pytest.mark.parametrize("name", [int, Place])
@pytest.mark.parametrize("method", TABLE_METHODS)
def test_a_loaded_agent_goes_on_as_the_saved_one(method, name, tmp_path):
    agent = qr.Agent(["left", "right"], method=method, seed=1)
    walk(agent, 700, name)
    loaded = qr.load(agent.save(tmp_path))
    assert walk(loaded, 300, name) == walk(agent, 300, name)
    assert (loaded.steps, len(loaded.policy.states)) == (1_000, len(agent.policy.states))


def test_a_pickled_agent_goes_on_too():
    agent = qr.Agent(["left", "right"])
    walk(agent, 100)
    assert walk(pickle.loads(pickle.dumps(agent)), 300) == walk(agent, 300)


def test_masks_bind_choices_and_targets():
    agent = qr.Agent(["a", "b"], discount=1, learning_rate=1, epsilon=1)
    agent.observe("next", "a", 9, None, True)
    agent.observe("next", "b", 1, None, True)
    agent.observe("here", "a", 0, "next", False, next_mask=[0, 1])
    assert agent.policy.q_values("here")[0] == 1
    assert {agent.act("next", [0, 1], explore=explore) for explore in [True] * 20 + [False]} == {"b"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda agent: agent.observe(0, "jump", 1, 0, False), "no action 'jump'"),
        (lambda agent: agent.observe(0, "a", float("nan"), 0, False), "finite number"),
        (lambda agent: agent.observe(0, "a", "1", 0, False), "finite number"),
        (lambda agent: agent.act({1, 2}), "hashable"),
        (lambda agent: agent.act(0, [0, 0]), "at least one"),
        (lambda agent: qr.Agent(["a", "a"]), "different names"),
        (lambda agent: qr.Agent(2, method="q-learning"), "Did you mean 'q_learning'"),
    ],
)
def test_bad_input_is_refused_and_teaches_nothing(call, message):
    agent = qr.Agent(["a", "b"])
    with pytest.raises(qr.InputError, match=message):
        call(agent)
    assert agent.steps == 0
