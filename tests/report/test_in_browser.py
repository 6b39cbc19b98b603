import functools
from pathlib import Path

import polars as pl
import pytest

import qrover as qr
from qrover.mdp.description import Drawing

HISTORY = Path(__file__).parents[2] / "examples" / "history.csv"
LABELS = ["<b>x</b>", "[red]", "=1+1", "</script><img src=x onerror=alert(1)>", "{{7*7}} & \"'", "<!--"]


def awkward_model():
    rows = [(s, a, s, 1.0, i * j) for i, s in enumerate(LABELS) for j, a in enumerate(LABELS[: i + 1])]
    frame = pl.DataFrame(rows, ["state", "action", "next_state", "probability", "reward"], orient="row")
    mdp = qr.MDP.from_table(frame)
    mdp.name = LABELS[3]
    return mdp


@functools.cache
def result(name):
    columns = {"action": "decision", "cost": "cost", "episode": "machine", "time": "month"}
    return {
        "grid": lambda: qr.value_iteration(qr.problems.gridworld(), 0.9),
        "gambler": lambda: qr.solve(qr.problems.gambler(), 1),
        "horizon": lambda: qr.solve(qr.problems.car_rental(), 0.9, horizon=3),
        "crawler": lambda: qr.train("crawler", method="q_learning", discount=0.9, steps=100_000, episodes=2),
        "learner": lambda: qr.train("gridworld", method="q_learning", discount=0.9, steps=5_000),
        "film": lambda: qr.train("CartPole-v1", method="linear_q", steps=300, episodes=2),
        "fit": lambda: qr.fit(qr.Log.read(HISTORY, state=["age", "wear"], **columns), 0.95),
        "bandit": lambda: qr.bandits.simulate(dict(zip(LABELS, [0.2, 0.5], strict=False)), pulls=50, runs=1),
        "rule": lambda: qr.distill(result("gambler"), qr.problems.gambler()),
        "live": lambda: qr.bandits.Bandit(LABELS),
        "agent": lambda: qr.Agent(LABELS, discount=0.9),
        "comparison": lambda: qr.compare({LABELS[0]: result("grid"), LABELS[3]: result("learner")}),
    }[name]()


def cells(page):
    return [row.split("\t") for row in page.locator(".table tbody tr").all_inner_texts()]


@pytest.mark.parametrize(
    "name",
    ["grid", "horizon", "learner", "film", "fit", "bandit", "live", "agent", "comparison", "rule", "crawler"],
)
def test_every_page_opens_with_its_answer_and_fits_a_phone(visit, name):
    page = visit(result(name), width=360)
    assert page.inner_text("h1").endswith(".")
    assert page.inner_text("main > :last-child code").startswith(("qrover ", "qr."))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    for drawing in page.locator(".drawing").all():
        drawing.locator("svg").wait_for()
    assert not any(word in page.inner_text("main") for word in ("NaN", "nan%", "undefined", "None"))


def test_the_table_is_searched_sorted_and_paged(visit):
    page, solution = visit(result("gambler")), result("gambler")
    page.click("button[name=next]")
    assert [row[0] for row in cells(page)] == [str(state) for state in range(12, 24)]
    page.click("th:has-text('value')", click_count=2)
    assert cells(page)[0][:3] == ["99", "1", f"{solution.value(99):.5f}"]
    page.reload()
    page.fill("input[type=search]", "50")
    assert [row[:2] for row in cells(page)] == [["50", "50"]]
    page.fill("input[type=search]", "5")
    assert cells(page)[0][0] == "5"
    page.fill("input[type=search]", "nothing")
    assert page.inner_text(".table output") == "No match"


def test_the_slider_shows_each_sweeps_q_values_and_arrows(visit):
    page = visit(result("grid"))
    beside_the_exit = page.locator(".stage svg > g").nth(2)
    page.fill("input[type=range]", "1")
    assert page.inner_text(".player > output") == "Sweep 2"
    assert beside_the_exit.locator("g text").all_text_contents() == ["0.09", "0.72", "0.09", "0.00"]
    assert "rotate(90)" in beside_the_exit.locator("> path").get_attribute("transform")
    assert not page.locator(".stage svg > g").first.locator("> path").is_visible()
    page.click("button[name=play]")
    page.wait_for_selector(".player > output:text-is('Sweep 4')")
    page.click("button[name=values]")
    assert not beside_the_exit.locator("g").is_visible()


def test_a_learner_is_replayed_by_episode(visit):
    page = visit(result("learner"))
    assert page.inner_text(".player > output").endswith("episodes, 5,000 steps")
    page.fill("input[type=range]", "0")
    assert page.inner_text(".player > output") == "0 steps"


def test_the_crawler_moves_as_far_as_its_rewards_say(visit):
    run, state, earned = result("crawler"), (4, 6), 0.0
    env = (mdp := qr.problems.crawler()).to_env()
    env.reset(seed=0)
    for _ in range(100):
        position, reward, *_ = env.step(mdp.actions.index(run.policy(state)))
        state, earned = mdp.states[position], earned + reward
    texts = visit(run).locator(".stage text", has_text="distance").all_text_contents()
    early, midway, last = (int(text.split()[1]) for text in texts)
    assert 10 * early < last == pytest.approx(earned, rel=0.03)
    assert early < midway < last


def test_a_film_is_the_same_whichever_way_it_is_wound(visit):
    page = visit(result("film"))
    page.wait_for_selector(".player > output:has-text('Step')")
    pictures = []
    last = int(page.get_attribute("input[type=range]", "max"))  # in the first frames, nothing may have moved
    for frame in (last, 0, last // 2, last):
        page.fill("input[type=range]", str(frame))
        pictures.append(page.evaluate("document.querySelector('canvas').toDataURL()"))
    assert pictures[0] == pictures[3] != pictures[1]


def test_a_chart_has_tooltips_a_log_scale_zoom_and_a_legend_that_picks_lines(visit):
    from playwright.sync_api import expect

    page = visit(result("grid"))
    drawing = page.locator(".figure .drawing").first
    labels = drawing.locator("svg")

    def labels_change():
        before = labels.text_content()
        return lambda: expect(labels).not_to_have_text(before)

    drawing.locator(".mark-symbol.role-mark").last.locator("path").first.hover(force=True)
    page.wait_for_selector("#vg-tooltip-element:has-text('at sweep ')")
    drawing.locator(".role-legend-label", has_text="largest").click(force=True)
    drawing.locator(".mark-line path[opacity='0.08']").wait_for(state="attached")
    changed = labels_change()
    page.locator(".figure button[name=y]").first.click()
    changed()
    changed = labels_change()
    drawing.click(position={"x": 250, "y": 150})
    page.mouse.wheel(0, -600)
    changed()


def test_a_large_map_gives_the_value_under_the_pointer(visit):
    page = visit(qr.solve(qr.problems.inventory(), 0.95, horizon=52))
    page.locator(".figure", has_text="Action at each step").locator(".mark-rect path").first.hover()
    page.wait_for_selector("#vg-tooltip-element:has-text('stock 20, step 0: 0')")


def test_a_state_that_is_searched_for_comes_first_in_a_sorted_table(visit):
    page = visit(result("horizon"))
    page.click("th:has-text('value')", click_count=2)
    page.fill("input[type=search]", "1 1")
    assert cells(page)[0][:2] == ["1", "1"]


def test_the_arrow_keys_step_a_replay_after_any_click(visit):
    page = visit(result("grid"))
    page.fill("input[type=range]", "1")
    page.click(".player button[name=next]")
    page.keyboard.press("ArrowRight")
    assert page.inner_text(".player > output") == "Sweep 4"
    page.click("button[name=enlarge]")
    page.keyboard.press("ArrowLeft")
    assert page.inner_text(".player > output") == "Sweep 3"


def test_on_a_phone_and_without_scripts_no_saving_is_cut_off(visit):
    page = visit(result("fit"), width=390, scripts=False)
    assert page.inner_text("h1").startswith("Saves")
    boxes = [
        cell.bounding_box() for cell in page.locator("td[data-name=saves], td[data-name=interval]").all()
    ]
    assert len(boxes) == 12
    assert max(box["x"] + box["width"] for box in boxes) < 390


def test_a_sweep_has_curves_and_links_to_its_runs(visit):
    sweep = qr.sweep("forest", method="sarsa", discount=0.9, steps=20_000, seeds=2, workers=0)
    page = visit(sweep)
    assert page.locator(".table a").first.get_attribute("href") == f"./{sweep.rows[0]['folder']}/report.html"
    page.wait_for_selector(".role-legend-label:has-text('seed 1')")


def test_labels_stay_text(visit, tmp_path):
    solution = qr.load(qr.solve(awkward_model(), 0.5).save(tmp_path / "run"))
    assert list(solution.states) == LABELS
    page = visit(solution)
    assert [row[:2] for row in cells(page)] == [[label, label] for label in LABELS]
    assert LABELS[3] in page.inner_text("h1")
    page.fill("input[type=search]", "[RED]")
    assert cells(page)[0][0] == "[red]"
    assert page.locator("b, img").count() == 0


def test_labels_stay_text_in_maps_and_notebooks(visit):
    states = [(i, j) for i in range(2) for j in range(3)]
    mdp = qr.MDP.from_function(lambda s: [LABELS[3 * s[0] + s[1]]], lambda s, a: [(1, s, 1)], states=states)
    mdp.drawing = Drawing(state_columns=tuple(LABELS[:2]))
    solution = qr.solve(mdp, 0.5)
    page = visit(solution)
    assert all(label in page.locator(".role-legend").nth(1).text_content() for label in LABELS)
    page.locator(".mark-rect path").first.hover(force=True)
    page.wait_for_selector("#vg-tooltip-element:has-text('<b>x</b> 1')")
    assert page.locator("b, img").count() == 0
    page.set_content(solution._repr_html_() + solution.report()._repr_html_())
    assert page.locator("b, img, script").count() == 0
    assert page.frame_locator("iframe").locator("th").first.inner_text() == LABELS[0]
