"""The options of `opperf list`, and the rows that it makes of the catalogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from benchmark.base.errors import UsageError
from benchmark.base.options import choice, option
from benchmark.base.units import plural
from benchmark.commands.list.format import ListResult, ListRow
from benchmark.commands.shared.selecting import CatalogueOptions
from benchmark.process.messages import Selection
from benchmark.process.pool import Pool
from benchmark.process.requests import ListRules, ListUncovered

_LEVELS = ("operators", "categories", "cases")


class List(CatalogueOptions):
    """Shows the catalogue's operators, categories or cases, or the operators of torch that it lacks."""

    level: str | None = option(
        None,
        "What to list (default: operators, or cases if --op is given).",
        "|".join(_LEVELS),
        lambda _, level: choice("thing to list", level, _LEVELS),
        positional="?",
    )
    uncovered: bool = option(
        False,
        "List the installed torch's operators that the catalogue lacks. The opinfo extra adds missing gradients.",
    )

    def __post_init__(self) -> None:
        if self.uncovered and (self.level or self.selection != Selection()):
            raise UsageError("--uncovered is about the whole catalogue; give it without a selection")

    def execute(self) -> ListResult:
        with Pool(self.user_objects()) as pool:
            if self.uncovered:
                gaps, counts = pool.query(self.launch, ListUncovered())
                rows = [ListRow(op=gap["op"], status=gap["status"], reason=gap["reason"]) for gap in gaps]
                return ListResult(rows=rows, coverage=counts, notes=[_coverage_note(counts)])
            rules = pool.query(self.launch, ListRules(self.selection))
        cases = [
            ListRow(case=case, op=rule["op"], category=rule["category"]) for rule in rules for case in rule["cases"]
        ]
        level = self.level or ("cases" if self.op else "operators")
        if level == "cases":
            rows = cases
        elif level == "categories":
            rows = _category_rows(rules)
        else:
            rows = [ListRow(**rule) for rule in rules]
        preset = self.selection.preset
        operators = {rule["op"] for rule in rules}
        note = f"{plural(len(operators), 'operator')}, with {plural(len(cases), 'case')} in the {preset} preset."
        return ListResult(rows=rows, notes=[note])


def _coverage_note(counts: dict[str, Any]) -> str:
    """Return the sentence that sums up `--uncovered`."""
    covered = "Rules cover {covered} of the {public} public operators of torch {torch}".format_map(counts)
    if counts["differentiable"] is None:
        return f"{covered}. To check their backward passes too, install opperf's opinfo extra."
    backward = "{backward} of the {differentiable} that OpInfo calls differentiable".format_map(counts)
    return f"{covered}, with backward for {backward}."


def _category_rows(rules: Sequence[dict[str, Any]]) -> list[ListRow]:
    """Return a row for each category of these rules, with its numbers of operators and cases."""
    categories: dict[str, list[dict[str, Any]]] = {}
    for rule in rules:
        categories.setdefault(rule["category"], []).append(rule)
    return [
        ListRow(category=name, operators=len(members), cases=sum(len(rule["cases"]) for rule in members))
        for name, members in categories.items()
    ]
