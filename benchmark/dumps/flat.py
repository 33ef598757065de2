"""Turns a text table, which has no nesting, into a row for each operator and pass.

A table's total times overlap: that of `linear` holds that of `addmm`. Its self times do not, so a row is the sum of the
self times of all lines that the alias map gives to its operator. A *clock* is "cpu" or "device".
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from benchmark.base.errors import UsageError
from benchmark.base.units import format_time
from benchmark.dumps import records, roles, table_remarks
from benchmark.dumps.attribution import name_of, name_of_node
from benchmark.dumps.cut_names import CUT, completed
from benchmark.dumps.summary import UNATTRIBUTED, Summary, no_kernels_note, shape_label, waiting_note
from benchmark.dumps.text_table import Line, ProfilerTable
from benchmark.rules import aliases

_COLLECTIVE = re.compile(r"\w+ccl:\w")  # the label of one, such as nccl:all_reduce
_AMOUNTS = ("calls", "self_cpu", "cpu", "self_device", "device")
# A table prints three decimals of seconds at worst, so its sums can be off by this share.
_ROUNDING = 1e-3
# Rows that exceed their total by this share are not merely rounded.
_EXCESS = 0.02
# Backward passes run these too, so their being few enough to fit a forward operator proves nothing.
_ALSO_IN_BACKWARD = ("mm", "bmm", "t")


@dataclass
class _Group:
    """The lines that belong to one pass of one operator."""

    lines: list[Line] = field(default_factory=list)  # each may hold the others
    nodes: dict[str, list[Line]] = field(default_factory=dict)  # different nodes never hold each other

    def own(self, clock: str) -> float | None:
        """Return the sum of the lines' self times on a clock, or None if the table has none."""
        lines = [*self.lines, *(line for same in self.nodes.values() for line in same)]
        return _sum([getattr(line, f"self_{clock}") for line in lines])

    def inclusive(self, clock: str) -> float | None:
        """Return the group's time on a clock with all that ran inside it: that of its longest line, or of its nodes."""
        of_nodes = _sum([_most(same, clock) for same in self.nodes.values()])
        return max((time for time in (of_nodes, _most(self.lines, clock)) if time is not None), default=None)

    def calls(self, forward: _Group | None = None) -> float | None:
        """Return the number of calls, which is that of the outermost line.

        A library may run once for each layer or group, and leave a node each time. The calls of `forward`, the same
        operator's forward group, show that.
        """
        if not self.nodes:
            return max(self.lines, key=lambda line: (line.cpu or 0, line.calls or 0)).calls
        calls = _most([line for same in self.nodes.values() for line in same], "calls")
        outer = forward and forward.calls()
        if forward and outer and calls and calls % outer == 0 and calls == _most(forward.lines, "calls"):
            return outer
        return calls


def _sum(amounts: list[float | None]) -> float | None:
    """Return the sum of the amounts that are known, or None if none is."""
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


def _most(lines: list[Line], key: str) -> float | None:
    """Return the largest value of a field among the lines, or None if none has it."""
    return max((amount for line in lines if (amount := getattr(line, key)) is not None), default=None)


def summarise(table: ProfilerTable, by: str | None, alias: Mapping[str, str]) -> Summary:
    """Return a table's time by operator and pass. `by` may ask for shapes, and `alias` has the user's own names."""
    if table.is_mixed:
        raise UsageError(
            "the rows of several tables are mixed, and nothing says whose each is; print from one rank, or put the "
            "rank before each line"
        )
    if not table.lines:
        raise UsageError("no row of the table can be read; have its lines been wrapped or cut?")
    if by == "kernel":
        raise UsageError("a text table does not say what ran under an operator; --by kernel needs the trace")
    if by == "shape" and not table.has_shapes:
        raise UsageError("the table has no input shapes; print it from key_averages(group_by_input_shape=True)")
    summary = Summary("text table", by, warnings=table.warnings)
    on_host = [line for line in table.lines if not _is_on_device(line)]
    launches = sum(line.calls or 1 for line in on_host if records.launches_kernel(line.name))
    # The older profiler had neither kernels nor launches, and timed every label on the device too.
    shows_kernels = launches > 0 or len(on_host) < len(table.lines)
    lines = _merged(completed([_without_sizes(line) for line in on_host]), by)
    role = _roles(lines, alias, shows_kernels)
    has_device = bool(_most(table.lines, "device") or _most(table.lines, "self_device"))
    clocks = ("cpu", "device") if has_device else ("cpu",)
    summary.overlapping = {
        clock: table.totals.get(clock)
        for clock in clocks
        if _most(table.lines, f"self_{clock}") is None and _most(table.lines, clock) is not None
    }
    groups = _gather(lines, role, alias)
    for (op, shapes, backward), group in groups.items():
        amounts = {"calls": group.calls(groups.get((op, shapes, False)))}
        for clock in clocks:
            amounts[f"{clock}_us"] = group.inclusive(clock) if clock in summary.overlapping else group.own(clock)
            amounts[f"inclusive_{clock}_us"] = group.inclusive(clock)
        summary.add(op, shapes, backward, None, **amounts)

    _add_rest(summary, table, [clock for clock in clocks if clock not in summary.overlapping])
    if not groups:
        if not summary.cells:
            raise UsageError("the table lists no operators")
        summary.warnings.append("the table lists no operators; print more of it with row_limit=-1")
    if launches and not has_device:
        summary.notes.append(no_kernels_note(launches))
    table_remarks.add(summary, [line for line in lines if role[line.name] == roles.UNCLEAR])
    return summary


def _without_sizes(line: Line) -> Line:
    """Return the line without the sizes that some backends put in a name, as in `onednn_addmm(64, 32, 16)`."""
    return replace(line, name=re.sub(r"(?<=\w)\([\d, x]+\)$", "", line.name))


def _is_on_device(line: Line) -> bool:
    """Return whether a line is a kernel or the device's copy of an annotation, which have no CPU time.

    The lines of operators hold the same device time once more.
    """
    return (line.self_cpu if line.cpu is None else line.cpu) == 0 and bool(line.self_device or line.device)


def _add_rest(summary: Summary, table: ProfilerTable, clocks: list[str]) -> None:
    """Add a row for what the table's totals hold beyond the operators' rows, less the device's waits.

    Warn if the rows exceed the totals instead.
    """
    waits = [line for line in table.lines if _is_on_device(line) and roles.is_wait(line.name)]
    waited = {"cpu": 0.0, "device": sum(line.self_device or 0 for line in waits)}
    rest: dict[str, float | None] = {}
    for clock in clocks:
        listed = sum(getattr(line, f"self_{clock}") or 0 for line in table.lines if not _is_on_device(line))
        total, counted = table.totals.get(clock, listed + waited[clock]), summary.total(clock) or 0
        left = total - waited[clock] - counted
        rest[f"{clock}_us"] = left if left > _ROUNDING else None
        if -left > _EXCESS * total + len(table.lines) * _ROUNDING:
            cause = "hold time that the device spent waiting" if waited[clock] else "come from several tables"
            summary.warnings.append(
                f"the rows' {clock} times add up to {format_time(counted)}, more than the table's total of "
                f"{format_time(total - waited[clock])}; they may {cause}"
            )
        elif waited[clock]:
            summary.notes.append(waiting_note(waited[clock]))
    if any(rest.values()):
        summary.add(UNATTRIBUTED, None, False, None, **rest)


def _merged(lines: list[Line], by: str | None) -> list[Line]:
    """Return one line for each name, or with `by` for each name and shapes.

    A table repeats names when it is grouped by shape or stack, or lists single events.
    """
    merged: dict[tuple[str, str | None], Line] = {}
    for line in lines:
        shapes = _shapes(line.shapes) if by else None
        if earlier := merged.get((line.name, shapes)):
            for key in _AMOUNTS:
                setattr(earlier, key, _sum([getattr(earlier, key), getattr(line, key)]))
        else:
            merged[line.name, shapes] = replace(line, shapes=shapes)
    return list(merged.values())


def _shapes(text: str | None) -> str | None:
    """Return the label for a cell of input shapes, with dots after it if the cell was cut short."""
    try:
        return shape_label(json.loads(text or ""))
    except (ValueError, RecursionError):
        return text and text + CUT


def _roles(lines: list[Line], alias: Mapping[str, str], shows_kernels: bool) -> dict[str, int]:
    """Return the role of each name: operator, node, engine, unclear or ignored."""
    names = {line.name for line in lines}
    is_bare = roles.has_bare_names(names)
    launchers = {line.name for line in lines if shows_kernels and line.self_device}

    def role_of(name: str) -> int:
        if name.endswith(CUT) and name.startswith(("autograd::", "torch::")):
            return roles.NODE if name.startswith(aliases.CPP_NODE) else roles.IGNORED
        role = roles.role_of(name.removesuffix(CUT).rstrip(":"), is_bare)
        if role in (roles.NODE, roles.ENGINE):
            return role
        # Whatever launched kernels by itself did work that no other row has.
        if name in alias or (name in launchers and (role == roles.UNCLEAR or _COLLECTIVE.match(name))):
            return roles.OPERATOR
        has_node = not names.isdisjoint((f"{name}Backward", f"{aliases.ENGINE_PREFIX}{name}Backward"))
        is_gradient = is_bare and aliases.backward_of(name) in aliases.public_names()
        return roles.OPERATOR if role == roles.UNCLEAR and (has_node or is_gradient) else role

    return {name: role_of(name) for name in names}


def _gather(
    lines: list[Line], role: Mapping[str, int], alias: Mapping[str, str]
) -> dict[tuple[str, str | None, bool], _Group]:
    """Group the lines by their row's operator, their shapes, and whether they are of the backward pass."""
    operators = [line for line in lines if role[line.name] == roles.OPERATOR]
    in_backward = [line for line in operators if aliases.backward_of(line.name)]
    nodes = [line for line in lines if role[line.name] in (roles.NODE, roles.ENGINE)]

    forward: dict[str, list[Line]] = {}
    for line in operators:
        if not aliases.backward_of(line.name):
            op = line.name if line.name.endswith(CUT) else aliases.operator_of(line.name)
            forward.setdefault(op, []).append(line)
    owners = _owners(forward, has_backward=bool(nodes or in_backward))
    present = forward.keys() - owners.keys()

    groups: dict[tuple[str, str | None, bool], _Group] = {}
    for op, same in forward.items():
        owner = owners.get(op, op)
        for line in same:
            row = alias.get(line.name) or (op if op.endswith(CUT) else name_of(owner, alias))
            groups.setdefault((alias.get(f"aten::{owner}", row), line.shapes, False), _Group()).lines.append(line)
    for line in in_backward:
        op = aliases.backward_of(line.name, present) or line.name
        row = alias.get(line.name) or alias.get(op) or alias.get(f"aten::{op}") or op
        groups.setdefault((row, line.shapes, True), _Group()).lines.append(line)
    for line in nodes:
        group = groups.setdefault((name_of_node(line.name, present, alias), line.shapes, True), _Group())
        if role[line.name] == roles.ENGINE:  # The engine's own time is nobody's, but its span holds the node's.
            inside = None if line.cpu is None else max(line.cpu - (line.self_cpu or 0), 0)
            line = replace(line, cpu=inside, self_cpu=line.self_cpu and 0.0, self_device=line.self_device and 0.0)
        group.nodes.setdefault(line.name.removeprefix(aliases.ENGINE_PREFIX), []).append(line)
    return groups


def _owners(forward: dict[str, list[Line]], has_backward: bool) -> dict[str, str]:
    """Return the owner of each operator that ran only as a part of another, by the alias map, calls and times."""

    def most(op: str, key: str) -> float:
        by_name: dict[str, float] = {}
        for line in forward[op]:
            by_name[line.name] = by_name.get(line.name, 0) + (getattr(line, key) or 0)
        return max(by_name.values())

    owners = {}
    for op in forward:
        owner = aliases.owner_of(op, forward)
        if owner is None or (has_backward and op in _ALSO_IN_BACKWARD):
            continue
        if most(op, "calls") <= most(owner, "calls") and most(op, "cpu") <= most(owner, "cpu") * (1 + _ROUNDING):
            owners[op] = owner
    return owners
