"""The library's errors name keywords. On the command line they name flags."""

import ast
import contextlib
import re
import shlex
from collections.abc import Container

from qrover.cli.flags import TABLE_KEYWORDS, flag

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_VALUE = rf"True|False|{_QUOTED}|\[(?:{_QUOTED}|[^\]'\"])*\]|\d+(?:\.\d+)?"
_KEYWORD = re.compile(
    rf"(?<!\w){_QUOTED}|--[\w-]+ \w+="  # the user's own text, and what is a flag already
    rf"|(?P<twice> \(\w+=(?:{_VALUE})?\))"  # as in "--overwrite (overwrite=True)"
    rf"|(?<!\S)(?P<name>[a-z_]+)=(?P<value>{_VALUE})?(?=[,.;:]?(?:\s|$))"
)


def as_flags(message: str, flags: Container[str]) -> str:
    """`terminal=['sold']` becomes `--terminal sold`, if the command has that flag."""

    def respelled(match: re.Match[str]) -> str:
        if match["twice"] and flag(match["twice"][2:].partition("=")[0]) in message:
            return ""
        if not (name := match["name"]):
            return match[0]
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(match["value"] or "None")
            if flag(name) in flags:
                return _typed(name, value)
            if name in TABLE_KEYWORDS and "--env-kwargs" in flags:
                return f"--env-kwargs {name}={shlex.quote(match['value']) if match['value'] else ''}"
        return match[0]

    return _KEYWORD.sub(respelled, message)


def _typed(name: str, value: object) -> str:
    if value is None or isinstance(value, bool):
        return flag(f"no_{name}" if value is False else name)
    words = [str(each) for each in (value if isinstance(value, list) else [value])]
    return " ".join(f"{flag(name)} {repr(x) if x in '.,' else shlex.quote(x)}" for x in words)
