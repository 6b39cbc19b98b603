import itertools

import numpy as np
from scipy.sparse import csgraph

import naive_planning as naive
from qrover.planning.end_components import maximal_end_components
from qrover.planning.graph import always_ascends, cannot_terminate, distances, strong_components


def arrows(mdp, rows):
    matrix = np.zeros((len(mdp.states),) * 2)
    np.add.at(matrix, mdp.dynamics.row_states()[rows], naive.dense(mdp).P[rows])
    return matrix > 0


def test_strong_components_and_distances_match_scipys():
    for seed in range(30):
        mdp = naive.random_model(seed, states=12, ends=False)
        dynamics, graph = mdp.dynamics, arrows(mdp, slice(None))
        edges = dynamics.row_start[dynamics.state_start]
        ours, order = strong_components(edges[:-1], edges[1:], dynamics.next_state)
        theirs = csgraph.connected_components(graph, connection="strong")[1]
        assert np.array_equal(ours[:, None] == ours, theirs[:, None] == theirs)
        assert sorted(order) == list(range(12))
        steps = csgraph.shortest_path(graph, unweighted=True)[:, 0]
        assert np.array_equal(distances(dynamics, np.arange(12) == 0)[0], np.nan_to_num(steps, posinf=-1))


def test_an_end_component_has_the_rows_that_some_policy_takes_for_ever():
    for seed in range(60):
        mdp = naive.random_model(seed)
        model, lasting = naive.dense(mdp), set()
        for rows in itertools.product(*model.rows):
            lasting |= set(np.array(rows)[naive.limit(naive.chain(model, rows)[0]).diagonal() > 1e-9])
        assert set(maximal_end_components(mdp.dynamics).rows) == lasting


def test_a_policy_that_always_ascends_is_proper():
    proven = 0
    for seed in range(100):
        mdp, rng = naive.random_model(seed), np.random.default_rng(seed)
        rows = np.array([rng.choice(own) for own in naive.dense(mdp).rows])
        if always_ascends(mdp.dynamics, rows, rng.integers(4, size=len(rows)).astype(float)):
            assert not cannot_terminate(mdp.dynamics, rows).any()
            proven += 1
    assert proven > 5
