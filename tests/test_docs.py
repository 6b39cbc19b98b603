"""The Python in the manual runs, page by page, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from qrover.cli.main import parse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_the_python_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    if blocks:
        monkeypatch.chdir(shutil.copytree(ROOT / "examples", tmp_path / "examples").parent)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        exec(compile(block, str(page), "exec"), namespace)


@each_page
def test_the_commands_parse_and_the_links_exist(page):
    text = page.read_text().replace("\\\n", "")
    for command in re.findall(
        r"^(?:.*&& )?qrover ((?:[a-z]+) .*)$", "\n".join(text.split("```")[1::2]), re.MULTILINE
    ):
        assert parse(shlex.split(command, comments=True)).run
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target
