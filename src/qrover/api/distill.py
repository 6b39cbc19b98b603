"""`distill`: from any policy to a rule that a person can read."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from qrover.api.evaluate_run import CRITERION, names_own_problem, problem_of_run, recorded_episode_limit
from qrover.api.load import load
from qrover.api.problem import Problem, name_of, resolve
from qrover.api.results.rule import Rule
from qrover.api.results.solution import Solution
from qrover.core.arrays import Floats
from qrover.core.errors import InputError
from qrover.core.estimate import Estimate
from qrover.core.objective import criterion_text, signed
from qrover.core.progress import Callback, progress_reporter, step_counter
from qrover.core.seeds import derive_seed
from qrover.core.serialization import jsonable
from qrover.distillation.settings import USUAL_LEAVES, DistillSettings
from qrover.envs.settings import EvaluationSettings, ranges_as_text
from qrover.logs.log import Log
from qrover.mdp.model import MDP
from qrover.planning.settings import SolveSettings
from qrover.policies.adapter import policy_of
from qrover.policies.rules import RulePolicy
from qrover.problems.loader import open_model
from qrover.storage.record import Invocation

if TYPE_CHECKING:
    from qrover.api.results.solution import PolicyValues

LIMIT_ROUNDING = 1e-7  # of a constraint's limit


def distill(
    policy: object,
    problem: Problem,
    max_leaves: int = USUAL_LEAVES,
    *,
    names: Sequence[str] | None = None,
    env_kwargs: Mapping[str, object] | None = None,
    vary: Mapping[str, object] | None = None,
    callback: Callback | None = None,
    progress: bool = False,
    **settings: object,
) -> Rule:
    """The decision tree of at most `max_leaves` leaves that is worth the most, with the policy as a guide.

    `policy` has any form that `evaluate` takes, and the other keywords are those of `evaluate` too. On a
    model the rule's `loss` is exact; a `Solution` brings its own criterion and constraints. In a simulator
    the rule is scored on fresh episodes. `names` are for the entries of a state, where those have none.
    """
    if isinstance(problem, Log):
        raise InputError(
            "a rule for a log must be valued on rows that did not choose it. Use fit, with max_leaves=8."
        )
    DistillSettings(max_leaves=max_leaves)
    given: dict[str, Any] = {name: value for name, value in settings.items() if value is not None}
    opened, keywords = resolve(problem, env_kwargs)
    with progress_reporter(callback, progress) as notify:
        tick = step_counter(notify, "distilling")
        if isinstance(opened, MDP):
            if vary or "episodes" in given:
                raise InputError("a rule for a model is valued exactly. Leave out episodes and vary.")
            rule = _for_model(policy, opened, max_leaves, names, given, tick)
        else:
            if (checked := EvaluationSettings.of(given, "distill")).watch:
                raise InputError("distill shows no episodes. To watch the rule, save it and use evaluate.")
            rule = _for_simulator(policy, opened, keywords, vary, max_leaves, names, checked, tick)
    recorded = {
        "max_leaves": max_leaves,
        "names": names,
        "env_kwargs": keywords,
        "vary": ranges_as_text(vary),
    }
    return replace(
        rule,
        settings=jsonable({name: x for name, x in recorded.items() if x} | rule.settings),
        invocation=replace(rule.invocation, named=name_of(problem)),
    )


def distill_run(
    folder: str, problem: str | None, *, env_kwargs: Mapping[str, object], **settings: Any
) -> Rule:
    """For the policy of a run folder, with the run's own problem and criterion as the defaults."""
    record = (result := load(folder)).to_record()
    if record.policy is None:
        raise InputError(f"{folder} holds no policy. Give the folder of a solve, fit or train run.")
    if record.kind == "fit" and problem is None:
        raise InputError(
            f"{folder} is of a log. Fit that again with --max-leaves, or name a model or simulator."
        )
    name, keywords = problem_of_run(record, folder, problem, env_kwargs)
    solved_again = record.kind == "solve" and not problem  # a simulator's name then stands for its table
    opened, remaining = (open_model(name, **keywords), None) if solved_again else resolve(name, keywords)
    if isinstance(opened, MDP) and not settings.keys() & CRITERION:
        settings |= {x: y for x in CRITERION if (y := record.settings.get(x)) is not None and y is not False}
    if names_own_problem(record, problem) and not isinstance(opened, MDP):
        settings = recorded_episode_limit(record) | settings
    rule = distill(result, opened, env_kwargs=remaining, **settings)
    recorded = {x: y for x, y in rule.settings.items() if x != "env_kwargs"}
    if env_kwargs or remaining:
        recorded["env_kwargs"] = jsonable(keywords)
    named = problem or (None if isinstance(opened, MDP) else name)
    return replace(rule, settings=recorded, invocation=replace(rule.invocation, named=named, folder=folder))


def _for_model(
    policy: object,
    mdp: MDP,
    max_leaves: int,
    names: Sequence[str] | None,
    given: dict[str, Any],
    tick: Callable[[], object],
) -> Rule:
    from qrover.api.evaluate_policy import evaluate_policy
    from qrover.api.solve import check_model, table_policy
    from qrover.distillation.model import ModelDistiller, PolicyValue, best_by_leaves, shortest_of_the_best
    from qrover.planning.given import row_chances
    from qrover.planning.semi_markov import discrete_time_model

    check_model(mdp, "distill")
    given.pop("seed", None)  # no episode is played
    solution = policy if isinstance(policy, Solution) else None
    if solution:
        own = {
            name: getattr(solution.settings, name)
            for name in solution.settings.changed()
            if name in CRITERION
        }
        given = given if given.keys() & CRITERION else own | given
    settings = SolveSettings.of(given, "distill")
    limits = solution.constraints if solution and solution.constraints.keys() <= mdp.measures.keys() else {}
    prices = {
        name: (signed(solution.shadow_prices[name], mdp.cost), max(abs(x or 0) for x in pair) or 1.0)
        for name, pair in limits.items()
        if solution
    }
    acting, dynamics = ~mdp.dynamics.is_terminal(), mdp.dynamics
    if not acting.any():
        raise InputError(f"{mdp.name} has no state with an action, so there is no rule to find.")

    def evaluated(chances: Floats) -> "PolicyValues":
        table = table_policy(mdp, chances, dynamics.first_rows(), np.zeros(len(acting)), chances)
        return evaluate_policy(mdp, table, **given)

    def valued(exact: "PolicyValues") -> PolicyValue:
        with np.errstate(invalid="ignore"):
            mean = float(exact.values[acting].mean()) if exact.mean is None else exact.mean
        return PolicyValue(signed(mean, mdp.cost), exact.error_bound, sum(_excesses(exact, limits).values()))

    def estimate(found: PolicyValue) -> Estimate:
        mean = signed(found.value, mdp.cost)
        return Estimate(mean, mean - found.error_bound, mean + found.error_bound, count=0)

    original = valued(
        evaluate_policy(mdp, policy if solution and settings.horizon else policy_of(policy), **given)
    )
    teacher = row_chances(mdp, solution.policy if solution else policy)
    model = discrete_time_model(mdp, settings)
    distiller = ModelDistiller(mdp, model, names, lambda chances: valued(evaluated(chances)), prices)
    single = distiller.best_single_action(teacher)
    rules = distiller.rules(teacher, original, max_leaves, tick)
    best = shortest_of_the_best(rules)
    exact, bound = evaluated(best.chances), original.error_bound + best.valued.error_bound
    loss = 0.0 if original.value == best.valued.value else original.value - best.valued.value
    loss = 0.0 if abs(loss) <= bound else loss
    where = "from the start" if mdp.start is not None else "on average over the states"
    return Rule(
        policy=best.rule,
        score=estimate(best.valued),
        original=estimate(original),
        loss_interval=Estimate(loss, loss - bound, loss + bound, count=0),
        by_leaves={leaves: estimate(x) for leaves, x in best_by_leaves(rules, best).items()},
        single_action=(_always(single.rule), estimate(single.valued)),
        problem=mdp.name,
        settings=given,
        basis=f"{criterion_text(settings.as_dict(), mdp.duration is not None)}, {where}",
        measures=exact.measures,
        constraints=dict(limits),
        broken=tuple(name for name, excess in _excesses(exact, limits).items() if excess),
        invocation=Invocation(model=mdp.source),
    )


def _always(rule: RulePolicy) -> str:
    return rule.leaf_text(rule.tree) + " where it is allowed" * rule.substitutes


def _excesses(exact: "PolicyValues", limits: Mapping[str, Sequence[float | None]]) -> dict[str, float]:
    """By what share of its limit each constrained measure passes it."""

    def excess(name: str) -> float:
        level = exact.measures[name]
        level = float(exact.measure_values[name].mean()) if level is None else level
        sides = zip((-1, 1), limits[name], strict=True)
        worst = max((sign * (level - x) / (abs(x) or 1) for sign, x in sides if x is not None), default=0.0)
        return math.inf if math.isnan(worst) else worst if worst > LIMIT_ROUNDING else 0.0

    return {name: excess(name) for name in limits}


def _for_simulator(
    given: object,
    problem: Problem,
    env_kwargs: Mapping[str, object] | None,
    vary: Mapping[str, object] | None,
    max_leaves: int,
    names: Sequence[str] | None,
    settings: EvaluationSettings,
    tick: Callable[[], object],
) -> Rule:
    from qrover.distillation.simulator import SimulatorDistiller
    from qrover.envs.evaluation import play_episodes, policy_for
    from qrover.envs.score import score_episodes
    from qrover.envs.simulator import Simulator

    with Simulator(problem, env_kwargs, settings.max_episode_steps, settings.varying(vary)) as simulator:
        simulator.start_workers(settings)
        teacher, seed = policy_for(simulator, given), derive_seed(settings.seed, "evaluate")
        distiller = SimulatorDistiller(simulator, teacher, names, settings.seed, settings.discount)
        rules, best = distiller.rules(max_leaves, tick)

        @functools.cache
        def returns(policy: Any) -> Floats:
            """All are scored on the episodes of `evaluate`, and on as many as the chosen rule gets."""
            count = settings.episodes if policy is best else len(returns(best))
            *_, (episodes, _) = score_episodes(
                lambda skip, count: play_episodes(simulator, policy, seed + skip, count, settings.discount),
                count,
            )
            tick()
            return episodes.discounted

        def score(policy: object) -> Estimate:
            return Estimate.of(signed(returns(policy), simulator.cost), settings.confidence)

        best.cost = simulator.cost
        discounted = f", at discount {settings.discount:.12g}" * (settings.discount != 1)
        return Rule(
            policy=best,
            score=score(best),
            original=score(teacher),
            loss_interval=Estimate.of(returns(teacher) - returns(best), settings.confidence),
            by_leaves={rule.leaves: score(rule) for rule in rules},
            single_action=(_always(rules[0]), score(rules[0])),
            problem=simulator.name,
            settings={x: getattr(settings, x) for x in settings.changed() if x not in ("workers", "ray")},
            basis=f"on fresh episodes{discounted}",
        )
