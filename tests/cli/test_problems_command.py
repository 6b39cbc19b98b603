import json

import numpy as np

from qrover import problems
from qrover.cli.main import main
from qrover.cli.solve import draw_grid
from qrover.policies.table import TablePolicy


def test_problems_are_listed_with_their_parameters(capsys):
    assert main(["problems"]) == 0
    listing = capsys.readouterr().out
    assert all(name in listing for name in problems.PROBLEMS)
    assert main(["problems", "gridworld", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"]["noise"]["default"] == 0.2
    assert main(["problems", "gambler"]) == 0
    assert "zero_stake" in capsys.readouterr().out
    assert main(["problems", "forrest"]) == 2
    assert "Did you mean 'forest'" in capsys.readouterr().err


def test_a_grid_shows_as_much_as_fits():
    mdp = problems.gridworld("S 1 / . #")
    q = np.array([0, 0.9, 0, 0, 1, 0.81, 0, 0, 0])
    policy = TablePolicy(mdp.states, mdp.actions, mdp.dynamics.state_start, mdp.dynamics.action, q)
    cells = mdp.drawing.cells
    assert draw_grid(cells, policy, 80) == "S 0.9000 →   [1]\n  0.8100 ↑  ####"
    assert draw_grid(cells, policy, 10, unicode=False) == "> +\n^ #"
    assert draw_grid(cells, policy, 2) == ""
