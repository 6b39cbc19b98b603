import dataclasses
import html
import json
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qrover as qr
from qrover.cli.main import main
from qrover.mdp.description import Drawing
from qrover.report.blocks import Column, TableBlock
from qrover.report.charts import Chart, Series
from qrover.report.formatting import aligned
from qrover.report.pages import page_of
from qrover.report.policies import policy_maps, runners_up
from qrover.storage.folder import RunFolder
from qrover.storage.record import Record

EXAMPLES = Path(__file__).parents[2] / "examples"
LOG = "--state age --state wear --action decision --cost cost --episode machine --time month"


def run(command):
    assert main([*shlex.split(command), "--quiet"]) == 0


def repeating(folder):
    return html.unescape(re.search("<code>(.*?)</code>", (folder / "report.html").read_text(), re.S)[1])


def solved(states, q):
    policy = qr.TablePolicy.from_dense(states, q.shape[1], q)
    history = {name: np.ones(1) for name in ("sweep", "error_bound", "change", "changed_actions")}
    result = {"criterion": "discounted", "start_value": None, "error_bound": 0.0, "sweeps": 1}
    result |= {"states": len(q), "actions": q.shape[1]}
    return Record(
        kind="solve",
        problem="model",
        settings={"method": "auto"},
        result=result,
        answer="Solved.",
        policy=policy,
        history=history,
    )


@pytest.mark.parametrize(
    "command",
    [
        "solve mars-rover --discount 0.5 --set misstep=0.1 --set right_reward=-4 --method q_iteration",
        "solve gridworld --discount 0.9 --horizon 3 --set 'map=S . -1 / . # 1'",
        "solve FrozenLake-v1 --discount 0.9 --set map_name=8x8 --set is_slippery=false",
        "solve 'a b.csv' --discount 1 --state from --cost price --terminal end --terminal 007 --start=-a",
        "train forest --env-kwargs ages=5 --method sarsa --discount 0.9 --steps 2000 --episodes 2 --seed 3",
        f"fit {EXAMPLES / 'history.csv'} {LOG} --discount 0.9 --min-visits 30 --seed 2",
        "bandit 'a b=-0.5' 0.1 --noise 2 --pulls 50 --runs 3 --method greedy ucb1",
    ],
)
def test_the_last_line_of_a_report_repeats_its_run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a b.csv").write_text("from,action,next_state,probability,price\n-a,go,end,1,2\n-a,no,007,1,1\n")
    run(f"{command} --out first")
    run(f"{repeating(Path('first')).removeprefix('qrover ')} --out again")
    first, again = (json.loads(Path(name, "run.json").read_text()) for name in ("first", "again"))
    assert first["settings"] == again["settings"]
    assert first["files"] == again["files"]


def test_a_model_from_python_is_repeated_in_python(tmp_path):
    qr.solve(qr.MDP.from_arrays(np.ones((1, 2, 1)), np.ones((1, 2)), layout="SAS"), 0.5).save(tmp_path)
    assert repeating(tmp_path) == "qr.solve(mdp, discount=0.5)"


def test_rebuilding_gives_the_same_page(tmp_path):
    qr.solve(qr.problems.gridworld(), 0.9).save(tmp_path)
    first = (tmp_path / "report.html").read_bytes()
    (tmp_path / "report.html").unlink()
    run(f"report {tmp_path}")
    assert (tmp_path / "report.html").read_bytes() == first
    with RunFolder.claim(tmp_path, overwrite=True):
        assert main(["report", str(tmp_path)]) == 2
    assert main(["report", str(tmp_path / "none")]) == 2
    assert not (tmp_path / "none").exists()


def test_a_report_that_fails_costs_neither_the_run_nor_leaves_an_old_one(tmp_path, monkeypatch, caplog):
    qr.solve(qr.problems.forest(), 0.9).save(tmp_path)
    monkeypatch.setattr("qrover.report.page.Page.html", lambda self: 1 / 0)
    qr.solve(qr.problems.forest(), 0.5).save(tmp_path, overwrite=True)
    assert qr.load(tmp_path).settings.discount == 0.5
    assert not (tmp_path / "report.html").exists()
    assert "without its report" in caplog.text


def test_a_comparison_ranks_only_like_with_like(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, discount, misstep in (("slips", 0.5, 0.2), ("sure", 0.5, 0.0), ("patient", 0.9, 0.0)):
        qr.solve(qr.problems.mars_rover(misstep), discount).save(name)
    run("report slips sure")
    run("report sure patient")
    assert "sure has the best value at discount 0.5, ahead of slips by" in Path("comparison.html").read_text()
    assert "keywords differ" in Path("comparison.html").read_text()
    assert "none is ranked first" in (second := Path("comparison-2.html").read_text())
    assert "They differ in 1 of the 4 states" in second
    assert main(["report", "slips", "sure", "--out", "comparison.html"]) == 2
    assert "--overwrite" in capsys.readouterr().err


def test_the_headline_is_the_first_line_of_the_answer_whatever_the_names_hold():
    record = dataclasses.replace(solved(2, np.eye(2)), answer="St. Louis is best.\nIt is so. Truly.")
    assert '<h1>St. Louis is best.</h1><p class="more">It is so. Truly.</p>' in page_of(record).html()


def test_the_cheaper_run_wins_where_values_are_costs():
    path = EXAMPLES / "machine.csv"
    runs = {x: qr.solve(qr.MDP.from_table(path, start=x), 0.9) for x in qr.MDP.from_table(path).states}
    assert next(iter(runs.values())).policy.cost
    assert f"{min(runs, key=lambda x: runs[x].mean)} has the best cost" in qr.compare(runs).html


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.lists(st.integers(-3, 3), max_size=4), min_size=1, max_size=6), st.integers(0, 9))
def test_the_next_best_action_is_the_best_of_the_others(rows, shift):
    starts, q = np.cumsum([0, *map(len, rows)]), np.array([x for row in rows for x in row], float)
    chosen = np.array(
        [start + shift % len(row) if row else -1 for start, row in zip(starts, rows, strict=False)]
    )
    action = np.array([a for row in rows for a in range(len(row))], int)
    _, gaps = runners_up(qr.TablePolicy(len(rows), 4, starts, action, q, chosen), np.arange(len(rows)))
    for row, gap in zip(map(list, rows), gaps, strict=True):
        expected = row.pop(shift % len(row)) - max(row) if row[1:] else np.nan
        assert gap == pytest.approx(expected, nan_ok=True)


def test_a_map_puts_each_value_and_action_in_its_place():
    q = np.array([[1.0, 0], [0, 2], [3, 0]])
    values, actions = policy_maps(
        qr.TablePolicy.from_dense([(10, 0.5), (20, 0.5), (10, 2)], "ab", q), Drawing()
    )
    assert (values.down.labels, values.across.labels) == (["20", "10"], ["0.5", "2"])
    np.testing.assert_array_equal(values.cells, [[2, np.nan], [1, 3]])
    assert actions.words.tolist() == [["b", ""], ["a", "a"]]


def test_no_two_named_actions_share_a_colour():
    states = [(i, j) for i in range(4) for j in range(5)]
    q = np.eye(12)[[*range(12), *[11] * 8]]
    spec = policy_maps(qr.TablePolicy.from_dense(states, "abcdefghijkl", q), Drawing())[1].spec()
    scale = spec["layer"][0]["encoding"]["fill"]["scale"]
    assert scale["domain"] == [*"abcdefl", "5 others"]
    assert len(set(scale["range"])) == 8


@pytest.mark.parametrize("shape", [(1_000_000,), (1_000, 1_000)])
def test_a_million_states_are_summarised(shape):
    codes, states = np.indices(shape).reshape(len(shape), -1).T, 1_000_000
    labels = (
        qr.Labels.of_columns({"x": qr.Labels.of(1000), "y": qr.Labels.of(1000)}, codes)
        if shape[1:]
        else states
    )
    page = page_of(solved(labels, np.random.default_rng(0).random((states, 2)))).html()
    assert len(page) < 2_400_000
    assert "10,000 evenly spaced states of the 1,000,000" in page
    assert re.search(r"a random [\d,]+ of the 1,000,000 states", page)


def test_long_labels_cannot_swell_a_page():
    table = TableBlock("t", columns=[Column(name, ["😀<" * 500] * 3_000) for name in "abc"])
    assert len(table.html().encode()) < 4_100_000
    assert "of these 3,000 rows fit" in table.note


def test_a_long_curve_keeps_its_spikes():
    y = np.zeros(1_000_000)
    y[[123_457, 765_431]] = 9, -5
    chart = Chart("c", series=[Series("y", np.arange(len(y)), y)], x="steps")
    assert (chart.series[0].y.min(), chart.series[0].y.max()) == (-5, 9)
    assert len(chart.html()) < 30_000
    assert "Of 1,000,000 points" in chart.note


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.floats(width=32), min_size=1, max_size=5), st.text(max_size=5), st.booleans())
def test_any_numbers_and_names_make_a_valid_picture(values, name, log):
    q = np.array(values)[:, None]
    chart = Chart(name, series=[Series(name, q[::-1, 0], q[:, 0])], x=name, log_y=log)
    figures = [chart] * bool(chart) + page_of(solved(len(q), q)).figures
    for element in (x for figure in figures for x in ElementTree.fromstring(figure.svg()).iter()):
        assert not re.search("NaN|Infinity", " ".join(element.attrib.values()))


def test_a_column_never_shows_a_small_number_as_zero():
    assert aligned([1200.5, 3e-9, 0, np.nan, -np.inf]) == ["1,200.5", "3e-9", "0.0", "", "-∞"]


def test_figures_are_picked_by_title_and_saved(tmp_path):
    solution = qr.solve(qr.problems.gridworld(), 0.9)
    assert solution.plot().titles[:2] == ["Value of each state", "Action in each state"]
    assert ">0.491<" in solution.plot("value").save(tmp_path / "value.svg").read_text()
    with pytest.raises(qr.InputError, match="exists"):
        solution.plot().save(tmp_path / "value.svg")
    with pytest.raises(qr.InputError, match="no figure 'loss'"):
        solution.plot("loss")
    assert solution.plot(0).save(tmp_path / "value.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("columns", [1, 2])
def test_numbers_that_name_states_and_actions_are_not_rounded(columns):
    prices = [149.99, 199.99, 249.99, 12499.5, 12499.75]
    states = [(2020 + k, 1000.25)[:columns] for k in range(15)]
    page = policy_maps(qr.TablePolicy.from_dense(states, prices, np.eye(5)[[*range(5)] * 3]), Drawing())[
        1
    ].html()
    for price in prices:
        assert str(price) in page
    assert columns == 1 or "2034" in page


def test_a_method_without_values_shows_none_and_no_next_best():
    options = {"discount": 0.5, "steps": 500, "episodes": 2, "max_episode_steps": 5}
    page = page_of(qr.train("mars-rover", method="cross_entropy", **options).to_record())
    assert [column.name for column in page.blocks[-1].columns][1:] == ["action"]
    assert "Value of each state" not in [figure.title for figure in page.figures]
    assert "own estimates" not in page.html()


def test_a_figure_is_an_altair_chart_that_can_be_restyled(tmp_path):
    solution = qr.solve(qr.problems.car_rental(), 0.9)
    figure = solution.plot("bound").properties(title="Mine", width=300).configure_axis(titleColor="red")
    assert figure.to_dict()["width"] == 300  # which checks it against Vega-Lite's schema
    assert 'fill="red"' in figure.save(tmp_path / "a.svg").read_text()
    assert "cars at site 1" in solution.plot().svg()
    assert len(solution.plot().to_dict()["vconcat"]) == len(solution.plot().titles) > 2


def test_a_fit_opens_with_its_saving_in_the_users_units_and_then_the_advice(tmp_path):
    run(f"fit {EXAMPLES / 'history.csv'} {LOG} --discount 0.95 --out {tmp_path}")
    page = (tmp_path / "report.html").read_text()
    assert re.search(
        r"<h1>Saves 7\d\d \(4\d%\) in cost for each machine, discounted at 0.95 a month.</h1>", page
    )
    assert page.index("replace if age is old and wear is high") < page.index("<table>")
    assert not re.search(r"None|\(&#39;|\[&#39;", page[: page.index('<script type="module">')])


@pytest.mark.parametrize("method", ["q_learning", "cross_entropy"])
def test_runs_on_a_model_are_ranked_by_their_discounted_value(method):
    options = {"discount": 0.9, "episodes": 400}
    runs = {
        "long": qr.train("gridworld", method="q_learning", **options),
        "short": qr.train("gridworld", method=method, steps=300, **options),
    }
    heading = re.search("<h1>(.*)</h1>", qr.compare(runs).html)[1]
    assert "value at discount 0.9" in heading
    assert "short has the best" not in heading


def test_a_headline_gives_the_margin_or_says_that_there_is_none():
    def simulate(*methods, seed=0):
        return qr.bandits.simulate([0.1, 0.5, 0.55], method=methods, pulls=300, runs=200, seed=seed)

    clear = simulate("thompson", "ucb1")
    assert re.search(r"less than ucb1 by [\d.]+ \(95% interval", str(clear).splitlines()[0])
    assert "e-1" not in page_of(clear.to_record()).blocks[-1].html()
    assert "ahead of b by" in qr.compare({"a": clear, "b": simulate("ucb1")}).html
    assert "cannot be told apart" in qr.compare(simulate("ucb1"), simulate("ucb1", seed=1)).html


def test_the_lake_is_drawn_as_its_grid():
    values, actions = page_of(qr.solve(qr.MDP.from_env("FrozenLake-v1"), 0.99).to_record()).figures[:2]
    assert values.cells.shape == (4, 4)
    assert "".join(actions.words[3]) == "H→↓G"


@pytest.mark.parametrize(
    "commands",
    [
        ["FrozenLake-v1 --method q_learning --steps 90000000 --time-limit 0.5"],
        ["CartPole-v1 --target 900 --time-limit 3 --no-film"],
        ["forest --method sarsa --discount 0.9 --steps 900", "--resume --steps 2000"],
    ],
)
def test_a_resumed_or_time_limited_run_is_repeated_exactly(commands, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in commands:
        run(f"train {command} --out first")
    for command in repeating(Path("first")).split(" &&\n"):
        run(re.sub(r" --out \S+", "", command.removeprefix("qrover ")) + " --out again")
    first, again = (json.loads(Path(name, "run.json").read_text()) for name in ("first", "again"))
    assert first["files"]["policy.safetensors"] == again["files"]["policy.safetensors"]
    assert first["result"]["score"] == again["result"]["score"]
