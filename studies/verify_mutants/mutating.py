"""Single changes to a kernel's syntax tree, of the kinds that people make by mistake."""

import ast
import random
from collections.abc import Iterator

_OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.FloorDiv: ast.Mod}
_COMPARISONS = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq}
_FUNCTIONS = {"max": "min", "maximum": "minimum", "minimum": "maximum", "sum": "max", "exp": "exp2", "zeros": "empty"}
_MOST = 60


def _changed(node: ast.AST, names: list[str], draw: random.Random) -> Iterator[ast.AST]:
    def like(**fields: object) -> ast.AST:
        return type(node)(**{**dict(ast.iter_fields(node)), **fields})

    if isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in _OPERATORS:
        yield like(op=_OPERATORS[type(node.op)]())
    if isinstance(node, ast.BinOp):
        yield draw.choice([node.left, node.right])
    if isinstance(node, ast.AugAssign):
        yield ast.Assign([node.target], node.value, lineno=0)
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _COMPARISONS:
        yield like(ops=[_COMPARISONS[type(node.ops[0])](), *node.ops[1:]])
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        yield ast.Constant(node.value + 1 if type(node.value) is int or not node.value else node.value * 1.02)
    if isinstance(node, ast.UnaryOp):
        yield node.operand
    if isinstance(node, ast.Attribute) and node.attr in _FUNCTIONS:
        yield like(attr=_FUNCTIONS[node.attr])
    if isinstance(node, ast.Attribute) and node.attr == "float32":
        yield like(attr="float16")
    if isinstance(node, ast.Call):
        for dropped in ({"mask", "other"}, {"other"}):
            if any(keyword.arg in dropped for keyword in node.keywords):
                yield like(keywords=[keyword for keyword in node.keywords if keyword.arg not in dropped])
        if isinstance(node.func, ast.Attribute) and node.func.attr == "contiguous":
            yield node.func.value
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names:
        alike = [name for name in names if name != node.id and name[-3:] == node.id[-3:]]
        yield from [ast.Name(draw.choice(alike), ast.Load())] if alike else []


class _Replacing(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self.old, self.new = old, new

    def visit(self, node: ast.AST) -> ast.AST:
        return self.new if node is self.old else self.generic_visit(node)


def mutants(source: str, functions: tuple[str, ...], draw: random.Random) -> Iterator[tuple[str, str]]:
    """Yield, in a random order, what is changed and the whole new source. `functions` are definitions at its top."""

    def places(tree: ast.Module) -> list[tuple[ast.AST, list[str]]]:
        tops = [one for one in tree.body if getattr(one, "name", None) in functions]
        return [
            (node, sorted({one.id for one in ast.walk(top) if isinstance(one, ast.Name)}))
            for top in tops
            for statement in top.body
            for node in ast.walk(statement)
        ]

    found = [
        (place, number)
        for place, (node, names) in enumerate(places(ast.parse(source)))
        for number, _ in enumerate(_changed(node, names, draw))
    ]
    for place, number in draw.sample(found, min(len(found), _MOST)):
        node, names = places(tree := ast.parse(source))[place]
        new = [*_changed(node, names, draw)][number]
        change = f"line {node.lineno}: {ast.unparse(node)[:70]} -> {ast.unparse(new)[:70]}"
        yield change, ast.unparse(_Replacing(node, new).visit(tree))
