"""Numbers and labels as people read them, and the HTML elements that hold them.

Whatever is not `Markup` is escaped, so a user's text stays text.
"""

import json
import math
from collections.abc import Iterable, Mapping

import numpy as np
from markupsafe import Markup, escape
from numpy.typing import ArrayLike

from qrover.core.arrays import Floats, Indices
from qrover.core.errors import printable
from qrover.core.estimate import Estimate
from qrover.core.serialization import JsonObject

LABEL_DIGITS = 12

LONGEST_LABEL = 200


def number(value: float | None, digits: int = 4) -> str:
    """So many significant digits, but a large number is written out in full."""
    if value is None or math.isnan(value):
        return "–"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    if 10 ** (digits - 1) <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:z,.{digits}g}".replace("e-0", "e-")


def as_typed(value: float) -> str:
    """A number that names a state or an action: a price of 199.99 is not 200, nor is a year 2,024."""
    return f"{value:z.{LABEL_DIGITS}g}"


def in_words(setting: object) -> str:
    """A setting's value. One that is not set has no text."""
    if isinstance(setting, Mapping):
        return ", ".join(f"{name}: {in_words(value) or 'none'}" for name, value in setting.items())
    if isinstance(setting, list | tuple):
        return ", ".join(in_words(each) or "none" for each in setting)
    if isinstance(setting, bool):
        return "yes" if setting else "no"
    if isinstance(setting, int) and abs(setting) >= 10_000:
        return f"{setting:,}"
    return "" if setting is None else f"{setting:.10g}" if isinstance(setting, float) else str(setting)


def percent(share: float) -> str:
    return f"{number(100 * share, 3)}%"


def mean_and_interval(estimate: Estimate) -> tuple[str, str]:
    """With the digits that the interval warrants. An exact figure has no count, and no interval."""
    return estimate.text_parts() if estimate.count else (number(estimate.mean, 6), "")


def aligned(values: ArrayLike, digits: int = 5) -> list[str]:
    """A column with the same decimals throughout, except where those would show 0. NaN is left blank."""
    column = np.asarray(values, float)
    finite = column[np.isfinite(column)]
    decimals = decimals_for(finite, digits)
    while decimals and np.allclose(finite.round(decimals - 1), finite, rtol=1e-12, atol=0):
        decimals -= 1
    least, style = 10.0**-decimals, f"z,.{decimals}f"
    return [
        format(x, style) if x == 0 or least <= abs(x) < 1e15 else "" if x != x else number(x, 2)
        for x in column.tolist()
    ]


def decimals_for(values: Floats, digits: int) -> int:
    """The decimal places at which the largest value shows so many significant digits."""
    largest = float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0
    return min(8, max(0, digits - 1 - math.floor(math.log10(largest))))


def evenly_spaced(count: int, most: int) -> Indices:
    """Up to `most` evenly spaced positions, the first and the last among them."""
    return np.arange(count) if count <= most else np.linspace(0, count - 1, most).round().astype(int)


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """An element. `class_` and `text_anchor` become `class` and `text-anchor`; None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(_attribute(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{'' if name == 'input' else f'{joined(children)}</{name}>'}")


def joined(children: Iterable[object]) -> Markup:
    """Text, elements and lists of them, side by side."""
    return Markup("".join(_content(child) for child in children if child is not None))


def data_script(data: JsonObject) -> Markup:
    """JSON for the page's scripts. Nothing in it can end the element."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return tag("script", Markup(text), type="application/json")


def clipped(text: str, most: int = LONGEST_LABEL) -> str:
    return printable(text if len(text) <= most else text[: most - 1] + "…")


def _content(child: object) -> str:
    if isinstance(child, Markup):
        return child
    return joined(child) if isinstance(child, list) else escape(printable(str(child)))


def _attribute(value: object) -> str:
    if isinstance(value, Markup):
        return value
    return f"{value:.5g}" if isinstance(value, float) else printable(str(value))
