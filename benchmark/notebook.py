"""The IPython magics `%opperf` and `%%opperf`.

Each line that they time is compiled into a function of the notebook's tensors and modules, and measured like any other
function of the user's. So it is ordinary Python, and not the call language of the command line.
"""

from __future__ import annotations

import ast
import builtins
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from IPython.core.error import UsageError as MagicError
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand

from benchmark import api
from benchmark.base.errors import UsageError, one_line
from benchmark.calls.tree import tensors_of, value_text
from benchmark.cli.parser import Parser
from benchmark.commands.shared.objects import Label, Objects, is_of_torch
from benchmark.process import kept_servers
from benchmark.results.public import Results

# Splits "--threads 1 -- x.sum()" into the options and the code.
_OPTIONS = re.compile(r"(--[a-z].*?|-[wrpo] .*?)\s+--\s+(.*)", re.DOTALL)


def load(shell: Any) -> None:
    """Register the magics, and start importing torch in the background so that their first use is quick."""
    shell.register_magics(OpperfMagics)
    kept_servers.start()


@magics_class
class OpperfMagics(Magics):
    """What `%load_ext benchmark` adds to IPython."""

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def opperf(self, line: str, cell: str | None = None, local_ns: Mapping[str, Any] | None = None) -> Results:
        """Time a line of Python that uses the notebook's variables, forward and backward.

        %opperf (x * y).sum(-1)
        %opperf --threads 1 --pass forward -- model(x)

        %%opperf [options of opperf ab]
        x.max(1).values
        x.amax(1)

        A cell compares each of its other lines with its first.
        """
        assert self.shell is not None
        try:
            flags, lines = _split_options(line, cell)
            return _measure(flags, lines, {**self.shell.user_ns, **(local_ns or {})})
        except UsageError as error:
            raise MagicError(one_line(error, 1000)) from None


def _split_options(line: str, cell: str | None) -> tuple[str, list[str]]:
    """Return a magic's options, and the lines of code that it is to time."""
    if cell is not None:
        lines = [text.strip() for text in cell.splitlines()]
        return line, [text for text in lines if text and not text.startswith("#")]
    line = line.strip()
    if match := _OPTIONS.fullmatch(line):
        return match[1], [match[2]]
    if line.startswith("--"):
        raise UsageError("end the options with --, as in %opperf --threads 1 -- x.sum()")
    if not line:
        return "", []
    return "", [line]


def _measure(flags: str, lines: Sequence[str], names: dict[str, Any]) -> Results:
    """Time the lines: by `opperf ab` if there are several or --a or --b is given, and else by `opperf run`."""
    if not lines or lines[0].startswith("#"):
        raise UsageError("give something to time, as in %opperf x.sum()")
    try:
        words = shlex.split(flags, comments=True)
    except ValueError as error:
        raise UsageError(f"cannot read the options: {error}") from None
    is_ab = len(lines) > 1 or any(word.partition("=")[0] in ("--a", "--b") for word in words)
    parser = Parser("ab" if is_ab else "run")
    objects = api._new_objects()
    given = parser.read(words)
    if extra := given.pop("calls"):
        raise UsageError(f"{extra[0]!r} is not an option; below %%opperf, write one expression a line")
    if given.get("sweep") or given.get("rotate") or given.get("let"):
        instead = "benchmark.run('T([n]).sum()', sweep={'n': [8, 64]})"
        raise UsageError(f"a line uses the notebook's variables; to sweep, rotate or let, write {instead}")
    calls = tuple(_line_as_call(line, names, objects) for line in lines)
    known = {} if is_ab else {"in_haste": True}
    return Results._from_result(
        parser.kind.read(objects.on_their_device(given), calls=calls, objects=objects, **known).perform()
    )


def _line_as_call(line: str, names: dict[str, Any], objects: Objects) -> str:
    """Add a line of code to `objects` as a function, and return the text of the call that runs it.

    The tensors and modules that the line uses become the function's arguments, so that they can be restored and moved.
    """
    try:
        statements = ast.parse(line).body
    except SyntaxError as error:
        raise UsageError(f"cannot read {one_line(line, 80)}: {error.msg}; write one expression a line") from None
    if statements:  # drop a comment at the end
        line = line.encode()[: statements[-1].end_col_offset].decode()
    parameters = _parameters(statements, names)
    call = objects.call(_compile_line(statements, parameters, names), [names[name] for name in parameters])
    shapes = [
        f"{name}={value_text(spec._with(values=None, grad=None))}"
        for name, argument in zip(parameters, call.args, strict=True)
        for spec in tensors_of(argument)
        if is_of_torch(names[name], "Tensor")
    ]
    objects.labels[call.op] = Label(one_line(line), ", ".join(shapes))
    return str(call)


def _parameters(statements: list[ast.stmt], names: dict[str, Any]) -> list[str]:
    """Return the notebook's variables that a line reads, and that hold tensors or are assigned to by the line.

    Raises `UsageError` if it reads a name that is not defined.
    """
    used = [node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)]
    read = {node.id for node in used if isinstance(node.ctx, ast.Load)}
    updated = {
        node.target.id for node in statements if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)
    }
    stored = {node.id for node in used if isinstance(node.ctx, ast.Store)}
    if missing := (read - stored | updated) - {*names, *vars(builtins)}:
        raise UsageError(f"the notebook has no {min(missing)!r}; each line stands alone, so define it earlier")
    return sorted(name for name in (read | updated) & {*names} if name in stored or _holds_tensors(names[name]))


def _holds_tensors(value: Any) -> bool:
    """Return whether a value is a tensor or a module, or a list or tuple with one in it."""
    if type(value) in (list, tuple):
        return any(map(_holds_tensors, value))
    return is_of_torch(value, "Tensor") or is_of_torch(value, "nn.Module")


def _compile_line(statements: list[ast.stmt], parameters: Sequence[str], names: dict[str, Any]) -> Any:
    """Compile statements into a function whose globals are the notebook's.

    It returns the value of the last statement, from which backward starts. For `loss.backward()` that is `loss`.
    """
    match statements[-1]:
        case ast.Expr(ast.Call(func=ast.Attribute(value=value, attr="backward"))):
            statements[-1] = ast.Return(value)
        case ast.Expr(value) | ast.Assign([ast.Name() | ast.Tuple()], value):
            statements[-1] = ast.Return(value)
    module: Any = ast.parse(f"def line({', '.join(parameters)}): pass")
    module.body[0].body = statements
    made: dict[str, Any] = {}
    try:
        exec(compile(ast.fix_missing_locations(module), "<opperf line>", "exec"), names, made)
    except SyntaxError as error:
        raise UsageError(f"cannot time this: {error.msg}") from None
    return made["line"]
