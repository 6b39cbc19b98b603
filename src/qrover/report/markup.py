"""HTML and SVG elements. Whatever is not `Markup` is escaped, so users' text stays text."""

import json
from collections.abc import Iterable
from typing import Any

from markupsafe import Markup, escape

LONGEST_LABEL = 200


def tag(name: str, /, *children: Any, **attributes: Any) -> Markup:
    """`class_` and `text_anchor` become `class` and `text-anchor`. What is None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(_attribute(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{'' if name == 'input' else f'{joined(children)}</{name}>'}")


def joined(children: Iterable[Any]) -> Markup:
    """Text, elements and lists of them, side by side."""
    return Markup("".join(_content(child) for child in children if child is not None))


def data_script(data: Any) -> Markup:
    """JSON for the page's scripts. Nothing in it can end the element."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return tag("script", Markup(text), type="application/json")


def visible(text: str) -> str:
    """Control characters spelled out: XML forbids some, and others reorder the text around them."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\xa0\u200c\u200d" else repr(c)[1:-1] for c in text)


def clipped(text: str, most: int = LONGEST_LABEL) -> str:
    return visible(text if len(text) <= most else text[: most - 1] + "…")


def _content(child: Any) -> str:
    if isinstance(child, Markup):
        return child
    return joined(child) if isinstance(child, list) else escape(visible(str(child)))


def _attribute(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else visible(str(value))
