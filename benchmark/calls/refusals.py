"""What to write in the place of Python that the call language does not have."""

from __future__ import annotations

import ast

IN_A_FILE = "put it in a function in mine.py, and time mine.f(...) with --load mine.py"
_LOOP = f"a call cannot hold a loop, and is repeated for you; write the body alone, or {IN_A_FILE}"
_FIXES: dict[type[ast.AST], str] = {
    ast.BoolOp: "for tensors, write & and | in the place of `and` and `or`",
    ast.UnaryOp: "for tensors, write ~ in the place of `not`",
    ast.Compare: "compare two at a time with ==, <, >=..., as in (0 < x) & (x < 1); for `in`, write isin(x, y)",
    ast.IfExp: "write where(condition, a, b) in the place of `a if condition else b`",
    ast.Starred: "* unpacks only a list that is written out; write each argument, as in f(xs[0], xs[1])",
    ast.Dict: "write keywords one by one, as in f(x, dim=1)",
    ast.For: _LOOP,
    ast.While: _LOOP,
    ast.ListComp: f"write [... for i in range(N)], with one plain name and no `if`; or {IN_A_FILE}",
    ast.With: "leave out the `with`, and set its mode with --grad-mode, --autocast, --torch or --ctx",
    **dict.fromkeys(
        (ast.Import, ast.ImportFrom),
        "leave out the import: torch, F and nn are always available, and --load adds your own file",
    ),
}
_FIXES[ast.GeneratorExp] = _FIXES[ast.ListComp]


def fix_for(node: ast.AST) -> str:
    """Return the message that refuses this piece of syntax and says what to write in its place."""
    return _FIXES.get(type(node), f"a call cannot hold this kind of Python; {IN_A_FILE}")
