"""Make reference.md from the signatures and docstrings of the public names: `python docs/make_reference.py`.

Annotations are left out, since their text changes with the versions of Python and NumPy.
"""

import functools
import inspect
import textwrap
from pathlib import Path

import qrover as qr
from qrover.api.results.base import Result
from qrover.core.settings import setting_specs
from qrover.offline.settings import FitSettings
from qrover.planning.settings import SolveSettings

PAGE = Path(__file__).with_name("reference.md")
WIDTH = 100
MODULES = {"qr": qr, "qr.problems": qr.problems, "qr.bandits": qr.bandits}
INTRODUCTION = """# Reference

These are all the public names, after `import qrover as qr`. `python docs/make_reference.py` makes this page
from their docstrings, so edit those and not the page. Where a function takes `**settings`,
`qrover COMMAND --help` lists them with their defaults; write a flag's dashes as underscores."""

# A dictionary cannot have a docstring.
CONSTANTS = {
    "qr.problems.PROBLEMS": "The built-in models, by the names that the command takes.",
    "qr.problems.SIMULATORS": "The built-in problems that are too large for a model, by name.",
}
SETTINGS = {qr.solve: SolveSettings, qr.fit: FitSettings}
MADE_BY_USERS = qr.Agent, qr.bandits.Bandit  # other classes come from a function or a `from_` method
# The fields and methods that are meant for users. The others serve the library's own modules.
MEMBERS = {
    Result: "save report plot",
    qr.Agent: "policy act observe",
    qr.Clip: "first_observation observations actions infos rewards terminated",
    qr.Comparison: "policy score best failures runs to_frame",
    qr.Estimate: "mean low high count confidence",
    qr.Fit: "policy baseline value gain notes claimed single_action gain_shown rule to_frame",
    qr.Labels: "columns index indices",
    qr.LinearPolicy: "with_features",
    qr.Log: "states actions notes read record from_minari binned to_frame",
    qr.MDP: "states actions start cost from_table from_dynamics from_function from_arrays from_pairs "
    "from_env to_frame to_env",
    qr.Policy: "stochastic has_memory __call__ batch probabilities q_values sample reset",
    qr.PolicyValues: "states values mean error_bound measures measure_values value",
    qr.Progress: "task done total figures current row",
    qr.RewardFit: "reward_model preferences agreement log relabel",
    qr.Rule: "policy score original loss loss_interval leaves by_leaves measures broken to_frame",
    qr.RulePolicy: "leaves sentences",
    qr.Run: "policy score steps seconds stopped metrics settings history details preferences reward_model",
    qr.Score: "capped across repeated metrics measures returns quantiles quantile",
    qr.Solution: "policy states mean error_bound sweeps history measures shadow_prices values bias "
    "measure_values time_shares time_share value q optimal_actions policy_at to_frame",
    qr.StateValues: "states values visits trace value to_frame",
    qr.Sweep: "number values policy changed_actions error_bound",
    qr.TablePolicy: "from_dense to_frame",
    qr.TrainableAgent: "act learn policy",
    qr.Transition: "observation action reward next_observation terminated truncated next_mask",
    qr.bandits.Bandit: "pulls choose update probabilities to_log to_frame",
    qr.bandits.Choice: "arm probability",
    qr.bandits.Simulation: "regret best reward lai_robbins history",
}


def public_names():
    """Each object by its full name."""
    return {
        f"{prefix}.{name}": getattr(module, name)
        for prefix, module in MODULES.items()
        for name in sorted(module.__all__, key=lambda name: (name.lower(), name))
    }


def docstring(thing):
    """Its own. Python makes one up for a dataclass or a named tuple, and that does not count."""
    text = inspect.cleandoc(thing.__doc__ or "")
    return "" if inspect.isclass(thing) and text.startswith(f"{thing.__name__}(") else text


def description(name, thing):
    return CONSTANTS.get(name, "") if isinstance(thing, dict) else docstring(thing)


def signature(name, function):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    call = f"{name}{inspect.Signature(parameters)}"
    return "```\n" + textwrap.fill(call, WIDTH, subsequent_indent="    ", break_on_hyphens=False) + "\n```"


def settings_table(specs):
    def row(spec):
        default = "" if spec.default is None else f"`{spec.default!r}`"
        choices = f". One of {quoted(spec.choices)}" if spec.choices else ""
        return f"| `{spec.name}` | {default} | {spec.help}{choices} |"

    return "\n".join(["| Keyword | Default | Meaning |", "|---|---|---|", *map(row, specs)]) if specs else ""


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def members(kind):
    """The attributes of a class, and then each of its methods."""
    bare, described, methods = [], [], []
    for name in MEMBERS.get(kind, "").split():
        is_field = any(name in inspect.get_annotations(base) for base in kind.__mro__)
        member = None if is_field else getattr(kind, name)
        if callable(member):
            called = kind.__name__.lower() if name == "__call__" else f"{kind.__name__}.{name}"
            methods += [signature(called, member), docstring(member)]
        elif isinstance(member, property | functools.cached_property) and docstring(member):
            described.append(f"- `{name}`: {' '.join(docstring(member).split())}")
        else:
            bare.append(name)
    return [f"Attributes: {quoted(bare)}." if bare else "", "\n".join(described), *methods]


def entry(name, thing, names):
    yield f"### {name}"
    if inspect.isfunction(thing):
        yield signature(name, thing)
    elif thing in MADE_BY_USERS:
        yield signature(name, thing.__init__)
    yield description(name, thing)
    if inspect.isclass(thing):
        links = [link(x) for x, base in names.items() if inspect.isclass(base) and base in thing.__mro__[1:]]
        links += ["[`Result`](#result)"] * issubclass(thing, Result)
        yield f"See also {' and '.join(links)}, from which it inherits." if links else ""
        yield from members(thing)
    elif inspect.isfunction(thing) and thing in SETTINGS:
        yield settings_table(setting_specs(SETTINGS[thing]))
    for built_in in (qr.problems.PROBLEMS | qr.problems.SIMULATORS).values():
        if built_in.build is thing:
            yield settings_table(built_in.parameters)


def link(name):
    return f"[`{name.rpartition('.')[2]}`](#{anchor(name)})"


def anchor(name):
    """GitHub ignores letter case, and numbers the second of two headings that are then alike."""
    return name.replace(".", "").lower() + "-1" * (name == "qr.Sweep")


def section(name, thing):
    if (module := name.rpartition(".")[0]) != "qr":
        return module
    if inspect.isclass(thing):
        return "Exceptions" if issubclass(thing, BaseException) else "Classes"
    return "Functions"


def reference():
    names = {name: thing for name, thing in public_names().items() if name not in MODULES}
    sections = {title: [] for title in ("Functions", "Classes", "Exceptions", "qr.problems", "qr.bandits")}
    for name, thing in names.items():
        sections[section(name, thing)].append(name)
    index = [f"| {title} | {', '.join(map(link, listed))} |" for title, listed in sections.items()]
    parts = [INTRODUCTION, "\n".join(["| Part | Names |", "|---|---|", *index])]
    for title, listed in sections.items():
        parts += [f"## {title}", docstring(MODULES[title]) if title in MODULES else ""]
        parts += ["### Result", docstring(Result), *members(Result)] * (title == "Classes")
        parts += [part for name in listed for part in entry(name, names[name], names)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
