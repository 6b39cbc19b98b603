"""The reference page matches the code, and every public name has a docstring for it."""

from dataclasses import dataclass
from typing import NamedTuple

from docs.make_reference import PAGE, description, docstring, public_names, reference


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == reference(), "Run python docs/make_reference.py."


def test_every_public_name_has_a_docstring():
    assert [name for name, thing in public_names().items() if not description(name, thing)] == []


def test_a_docstring_that_python_made_up_does_not_count():
    @dataclass
    class Point:
        x: int

    class Pair(NamedTuple):
        x: int

    assert docstring(Point) == docstring(Pair) == ""
