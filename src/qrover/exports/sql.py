"""A rule as one `CASE` expression of standard SQL."""

import math
from collections.abc import Callable

import numpy as np

from qrover.core.errors import InputError
from qrover.core.labels import Label
from qrover.core.serialization import as_text
from qrover.policies.rules import Condition, RulePolicy

MOST_EXCEPTIONS = 2_000
QUOTE = '"'  # of a name


def sql_expression(rule: RulePolicy) -> str:
    """Each part of an action has a CASE. The states in which the rule's action is not allowed come first."""
    if len(rule.exceptions) > MOST_EXCEPTIONS:
        raise InputError(
            f"This rule's action is not allowed in {len(rule.exceptions):,} states, and SQL would "
            "list them all. Export it as .py."
        )
    note = "-- Where this action is not allowed, the rule takes another. See its sentences.\n" * rule.masked
    if not isinstance(first := rule.actions[0], tuple):
        return note + _case(rule, lambda leaf: _leaf(rule, leaf)) + "\n"
    names = rule.actions.columns or [f"action_{part}" for part in range(len(first))]
    cases = [_case(rule, lambda leaf: _literal(rule.actions[leaf][part])) for part in range(len(first))]  # noqa: B023
    named = (f"{case} AS {_quoted(name, QUOTE)}" for case, name in zip(cases, names, strict=True))
    return note + (",\n".join(named) if cases[1:] else cases[0]) + "\n"


def _case(rule: RulePolicy, result: Callable[[int], str]) -> str:
    clauses, usual = rule.clauses()
    lines = [
        f"WHEN {' AND '.join(_equality(rule, *cell) for cell in enumerate(point))} THEN {result(int(action))}"
        for *point, action in rule.exceptions.tolist()
    ]
    lines += [
        f"WHEN {' AND '.join(_condition(rule, *each) for each in asked.items())} THEN {result(leaf)}"
        for leaf, asked in clauses
    ]
    lines = lines or [f"WHEN 1 = 1 THEN {result(usual)}"]  # a CASE needs a WHEN
    return "\n  ".join(["CASE", *lines, f"ELSE {result(usual)}"]) + "\nEND"


def _quoted(text: str, quote: str) -> str:
    """MySQL takes a backslash for an escape and the standard does not, so no one spelling is safe in both."""
    if "\0" in text or f"\\{quote}" in text + quote:
        raise InputError(f"{text!r} cannot be quoted safely for every database. Export the rule as .py.")
    return quote + text.replace(quote, 2 * quote) + quote


def _literal(label: Label) -> str:
    if label is None:
        return "NULL"
    if isinstance(label, bool):
        return "TRUE" if label else "FALSE"
    if isinstance(label, int | float) and math.isfinite(label):
        return repr(label).removesuffix(".0")
    return _quoted(as_text(label), "'")


def _name(rule: RulePolicy, column: int) -> str:
    return _quoted(rule.features.names[column], QUOTE)


def _equality(rule: RulePolicy, column: int, cell: float) -> str:
    label = labels[int(cell)] if (labels := rule.features.labels[column]) else None if cell != cell else cell
    return f"{_name(rule, column)} {'IS' if label is None else '='} {_literal(label)}"


def _condition(rule: RulePolicy, column: int, condition: Condition) -> str:
    """A comparison with NULL is never true, so a blank that meets the condition is named."""
    name, blank = _name(rule, column), condition.blank
    if labels := rule.features.labels[column]:
        listed = labels.take(np.array(condition.among or condition.excluded, int))
        listed += [""] * (None in listed and any(isinstance(x, str) for x in labels))  # it is a blank too
        known = ", ".join(_literal(label) for label in listed if label is not None)
        blank = (None in listed) == bool(condition.among)
        tests = [f"{name} {'IN' if condition.among else 'NOT IN'} ({known})"] * bool(known)
    else:
        limits = {">": condition.above, "<=": condition.at_most}
        tests = [f"{name} {sign} {_literal(x)}" for sign, x in limits.items() if math.isfinite(x)]
        tests *= condition.above < condition.at_most
    if not tests:
        return f"{name} IS {'NULL' if blank else 'NOT NULL'}"
    return f"({' AND '.join(tests)} OR {name} IS NULL)" if blank else " AND ".join(tests)


def _leaf(rule: RulePolicy, leaf: int) -> str:
    if leaf < len(rule.actions):
        return _literal(rule.actions[leaf])
    assert rule.amounts is not None
    columns, level = rule.up_to[leaf - len(rule.actions)]
    wanted = " - ".join([_literal(level), *(f"COALESCE({_name(rule, column)}, 0)" for column in columns)])
    order = rule.amounts.argsort()
    amounts, actions = rule.amounts[order], list(map(_literal, rule.actions.take(order)))
    # SQL rounds a negative half down, and the rule rounds it up.
    if amounts[0] >= 0 and actions == list(map(str, range(int(amounts[0]), int(amounts[0]) + len(actions)))):
        low, high = actions[0], actions[-1]
        limits = f"WHEN {wanted} <= {low} THEN {low} WHEN {wanted} >= {high} THEN {high}"
        return f"CASE {limits} ELSE ROUND({wanted}, 0) END"
    midpoints = ((amounts[1:] + amounts[:-1]) / 2).tolist()
    steps = (
        f"WHEN {wanted} < {_literal(x)} THEN {action}" for x, action in zip(midpoints, actions, strict=False)
    )
    return f"CASE {' '.join(steps)} ELSE {actions[-1]} END"
