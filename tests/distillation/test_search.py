import contextlib
import itertools
import sqlite3

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qrover as qr
from qrover.distillation.search import best_rules, sample_states
from qrover.exports.sql import sql_expression
from qrover.policies.features import Features
from qrover.policies.packing import pack_policy, unpack_policy
from qrover.policies.rules import Split, UpTo

MAKERS = qr.Labels(["Cato", "O'Neil", None, "x'); DROP TABLE t; --"])
FEATURES = Features(("load", 'the "maker"', "stock"), (None, MAKERS, None))


def best_by_trying_all(points, earned, leaves):
    best = earned.sum(axis=0).max()
    for column in range(points.shape[1] * (leaves > 1)):
        for threshold, share in itertools.product(np.unique(points[:, column])[:-1], range(1, leaves)):
            right = points[:, column] > threshold
            sides = (~right, share), (right, leaves - share)
            best = max(best, sum(best_by_trying_all(points[x], earned[x], n) for x, n in sides))
    return best


def test_the_search_comes_near_the_best_of_all_trees():
    template, shares = (
        qr.RulePolicy(features=Features(("a", "b"), (None, None)), actions=qr.Labels("xyz")),
        [],
    )
    points = np.indices((5, 5)).reshape(2, -1).T.astype(float)
    for seed in range(12):
        q = np.random.default_rng(seed).normal(size=(25, 3))
        found = best_rules(template, points, np.ones(25), q, 4, exact=True)
        for leaves, (rule, value) in enumerate(found, 1):
            assert rule.leaves <= leaves
            assert value == pytest.approx(q[np.arange(25), rule.choose(points)].mean())
        assert found[1][1] == pytest.approx(best_by_trying_all(points, q / 25, 2))
        shares.append((found[3][1] - found[0][1]) / (best_by_trying_all(points, q / 25, 4) - found[0][1]))
    assert 0.95 < np.mean(shares) <= 1 + 1e-9


def test_it_finds_splits_that_pay_only_together_and_rounds_them():
    rng = np.random.default_rng(0)
    points = np.column_stack([rng.uniform(0, 4, 5000), rng.integers(4, size=5000), rng.normal(size=5000)])
    points[::10, 0] = np.nan
    wanted = ~(points[:, 0] <= 1.8) & (points[:, 1] == 0)
    template = qr.RulePolicy(features=FEATURES, actions=qr.Labels(["keep", "replace"]))
    q = np.column_stack([np.zeros(5000), np.where(wanted, 1.0, -5.0)])
    rule, _ = best_rules(template, points, np.ones(5000), q, 8)[-1]
    assert rule.leaves == 3
    assert set(rule.sentences()[0].removeprefix("replace if ").split(" and ")) == {
        "(load > 1.8 or blank)",
        'the "maker" is Cato',
    }


def test_a_costly_mistake_outweighs_many_cheap_ones():
    template = qr.RulePolicy(features=Features(("x",), (None,)), actions=qr.Labels("ab"))
    q = np.column_stack([np.zeros(10), [9, -1, -1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1]])
    q[1:3, 1] = -0.5
    assert (
        str(best_rules(template, np.arange(10.0)[:, None], np.ones(10), q, 2)[1][0])
        == "b if x <= 0\notherwise a"
    )


def test_a_sample_of_states_keeps_their_weighted_sums():
    weight = np.random.default_rng(0).pareto(1.5, 200_000)
    kept, weights = sample_states(weight, 2, np.random.default_rng(1))
    assert len(kept) == 20_000
    assert weights @ (kept < 50_000) == pytest.approx(weight[:50_000].sum(), rel=0.03)


def splits(sides):
    numbers = st.builds(
        Split,
        st.sampled_from([0, 2]),
        st.sampled_from([-1.5, 0.0, 2.0, np.inf]),
        st.just(()),
        st.booleans(),
        sides,
        sides,
    )
    labels = st.lists(st.integers(0, 3), min_size=1, max_size=2, unique=True).map(tuple)
    return numbers | st.builds(Split, st.just(1), st.just(0.0), labels, st.just(False), sides, sides)


def is_possible(tree, points):
    """Whether every leaf is reached, as in any tree that is grown from data."""
    if not isinstance(tree, Split):
        return len(points) > 0
    right = tree.goes_right(points[:, tree.column])
    return is_possible(tree.left, points[~right]) and is_possible(tree.right, points[right])


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.recursive(st.integers(0, 4), splits, max_leaves=5), st.sampled_from([range(4), [0, 2.5, 10, 4]]))
def test_sql_and_a_saved_rule_take_the_actions_of_the_rule(tree, actions):
    states = list(itertools.product([None, -2, 0, 0.5, 3], [*MAKERS, "unseen"], [None, -1.5, 1, 2.5, 7]))
    if not is_possible(tree, FEATURES.points([x for x in states if x[1] != "unseen"])):
        return
    exceptions = np.array([[np.nan, 2, 1.0, 3], [0.5, 1, 7.0, 1]])
    rule = qr.RulePolicy(
        features=FEATURES,
        actions=qr.Labels(actions),
        tree=tree,
        up_to=(UpTo((0, 2), 3.0),),
        exceptions=exceptions,
    )
    database = sqlite3.connect(":memory:")
    database.execute('CREATE TABLE t (load, "the ""maker""", stock)')
    database.executemany("INSERT INTO t VALUES (?, ?, ?)", states)
    found = [x for (x,) in database.execute(f"SELECT {sql_expression(rule)} FROM t")]
    database.close()
    assert found == list(rule.batch(states)) == list(unpack_policy(pack_policy(rule)).batch(states))


def test_each_part_of_an_action_is_a_column_in_sql():
    actions = qr.Labels.of_columns(
        {"channel": qr.Labels(["call"]), "off": qr.Labels([5, 10])}, np.array([[0, 0], [0, 1]])
    )
    rule = qr.RulePolicy(features=FEATURES, actions=actions, tree=Split(0, 2.0, left=0, right=1))
    assert rule.sentences()[0] == "channel call with off 10 if load > 2"
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        assert database.execute(f"SELECT {sql_expression(rule)} FROM (SELECT 3 AS load)").fetchall() == [
            ("call", 10)
        ]


def test_a_label_that_databases_quote_differently_is_refused():
    with pytest.raises(qr.InputError, match="quoted safely"):
        sql_expression(qr.RulePolicy(features=FEATURES, actions=qr.Labels(["a\\"])))
