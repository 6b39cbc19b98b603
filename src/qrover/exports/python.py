"""Any policy as one Python file that needs only NumPy.

The file holds the policy's arrays, and those of the library's own definitions that it needs in order to act.
So it acts exactly as the library does, and no policy's logic is written a second time.
"""

import ast
import base64
import copy
import functools
import importlib.util
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qrover import __version__
from qrover.core.errors import InputError
from qrover.policies.base import Policy, UnsavedPolicy
from qrover.policies.encodings import Computed
from qrover.policies.linear import FunctionBasis
from qrover.policies.packing import POLICIES
from qrover.policies.rules import RulePolicy

KEPT_METHODS = {"batch", "probabilities", "chances", "q_values", "sample", "reset", "covers", "from_stored"}
TEMPLATE = '''"""A policy from qrover {version}. This file needs Python 3.11 or later, and NumPy.

    policy(state)           the action
    policy.batch(states)    the action in each of many states
    policy.reset()          starts an episode, for a policy with memory

`mask=` flags the allowed actions.
"""
{sentences}
{code}


SAVED_SPEC = {spec!r}
SAVED_ARRAYS = """
{arrays}
"""
policy = {kind}.from_stored(
    StoredPolicy(json.loads(SAVED_SPEC), dict(np.load(io.BytesIO(base64.b64decode(SAVED_ARRAYS)))))
)
'''


def python_file(policy: Policy) -> str:
    inputs = getattr(policy, "basis", None), getattr(policy, "observations", None)
    for each in inputs:
        if isinstance(each, Computed | FunctionBasis):
            raise InputError(f"This policy calls your function {each.name}, and code is never saved.")
    if (kind := POLICIES[policy.kind]) is UnsavedPolicy:
        raise InputError("This policy is your own code, which is never saved. Export a rule from distill.")
    spec, arrays = policy.to_stored()
    np.savez_compressed(content := io.BytesIO(), allow_pickle=False, **arrays)
    sentences = policy.sentences() if isinstance(policy, RulePolicy) else []
    return TEMPLATE.format(
        version=__version__,
        sentences="".join(f"# {repr(line)[1:-1]}\n" for line in sentences),  # so no label can end a comment
        code=_code_for(kind),
        spec=json.dumps(spec),
        arrays=base64.encodebytes(content.getvalue()).decode().strip(),
        kind=kind.__name__,
    )


class _Name(NamedTuple):
    module: str
    name: str


@functools.cache
def _module(name: str) -> dict[str, ast.stmt | _Name]:
    """What each global name of a module is: a statement, or a name of another of the library's modules."""
    spec = importlib.util.find_spec(name)
    assert spec is not None
    tree, found = (
        ast.parse(Path(spec.origin or "").read_text(encoding="utf-8")),
        dict[str, ast.stmt | _Name](),
    )
    for node in _WithoutTypes().visit(tree).body:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("qrover"):
            found |= {each.asname or each.name: _Name(node.module or "", each.name) for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {x.asname or x.name: ast.ImportFrom(node.module, [x], 0) for x in node.names}
        elif isinstance(node, ast.Import):
            found |= {x.asname or x.name: ast.Import([x]) for x in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (x for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store))
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            own = {id(x) for target in targets for x in ast.walk(target)}
            found |= {x.id: node for x in stored if id(x) in own}
    return found


class _WithoutTypes(ast.NodeTransformer):
    """Annotations would bring in every class that they name."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if "ClassVar" not in ast.unparse(node.annotation):  # the fields of a class need some annotation
            node.annotation = ast.Name("object", ast.Load())
        return self.generic_visit(node)


def _with_methods(node: ast.stmt, used: set[str]) -> ast.stmt:
    if not isinstance(node, ast.ClassDef):
        return node
    body = [
        x for x in node.body if not isinstance(x, ast.FunctionDef) or x.name in used or x.name[:2] == "__"
    ]
    shorter = copy.copy(node)
    shorter.body = body or [ast.Pass()]
    return shorter


def _needed(wanted: _Name, used: set[str], seen: set[_Name]) -> Iterator[tuple[_Name, ast.stmt]]:
    """A definition, after those that it names. Classes keep only the methods whose names are `used`."""
    node = _module(wanted.module).get(wanted.name)
    if node is None or wanted in seen:
        return
    seen.add(wanted)
    if isinstance(node, _Name):
        yield from _needed(node, used, seen)
        return
    node = _with_methods(node, used)
    for name in dict.fromkeys(x.id for x in ast.walk(node) if isinstance(x, ast.Name)):
        yield from _needed(_Name(wanted.module, name), used, seen)
    yield wanted, node


@functools.cache
def _code_for(kind: type) -> str:
    used, earlier = set(KEPT_METHODS), set[str]()
    while used != earlier:
        earlier, seen = set(used), set[_Name]()
        roots = _Name(kind.__module__, kind.__name__), _Name(Policy.__module__, "StoredPolicy")
        found = [each for root in roots for each in _needed(root, used, seen)]
        used |= {x.attr for _, node in found for x in ast.walk(node) if isinstance(x, ast.Attribute)}
    imports = {"import base64", "import io", "import json", "import numpy as np"}
    imports |= {ast.unparse(node) for _, node in found if isinstance(node, ast.Import | ast.ImportFrom)}
    definitions = _in_order([x for x in found if not isinstance(x[1], ast.Import | ast.ImportFrom)])
    return "\n\n\n".join(["\n".join(sorted(imports)), *dict.fromkeys(map(ast.unparse, definitions))])


def _in_order(found: list[tuple[_Name, ast.stmt]]) -> list[ast.stmt]:
    """Modules come after those that they import, and each keeps its own order."""
    assert len({name.name for name, _ in found}) == len(found), "two modules define the same name"
    modules: dict[str, None] = {}

    def add(module: str) -> None:
        for other in _module(module).values():
            if isinstance(other, _Name) and other.module not in modules:
                add(other.module)
        modules[module] = None

    for name, _ in found:
        add(name.module)
    return [
        node for name, node in sorted(found, key=lambda x: (list(modules).index(x[0].module), x[1].lineno))
    ]
