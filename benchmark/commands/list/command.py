from __future__ import annotations

from benchmark.base.errors import UsageError
from benchmark.base.options import choice, option
from benchmark.base.units import plural
from benchmark.commands.list.format import ListResult, ListRow
from benchmark.commands.shared.selecting import CatalogueOptions
from benchmark.process.messages import Selection
from benchmark.process.pool import Pool
from benchmark.process.requests import ListRules, ListUncovered

_LEVELS = ("operators", "categories", "cases")
_COVERAGE = (
    "Rules cover {covered} of the {public} public operators of torch {torch}, "
    "with backward for {backward} of the {differentiable} differentiable ones."
)


class List(CatalogueOptions):
    """Shows the catalogue's operators, categories or cases, or the operators of torch that it lacks."""

    level: str | None = option(
        None,
        "default: operators; with --op, cases",
        "|".join(_LEVELS),
        lambda _, level: choice("thing to list", level, _LEVELS),
        positional="?",
    )
    uncovered: bool = option(False, "name the installed torch's operators that have no rule")

    def __post_init__(self) -> None:
        if self.uncovered and (self.level or self.selection != Selection()):
            raise UsageError("--uncovered is about the whole catalogue; give it without a selection")

    def execute(self) -> ListResult:
        with Pool(self.user_objects()) as pool:
            if self.uncovered:
                gaps, counts = pool.query(self.launch, ListUncovered())
                rows = [ListRow(op=gap["op"], status=gap["status"], reason=gap["reason"]) for gap in gaps]
                return ListResult(rows=rows, coverage=counts, notes=[_COVERAGE.format_map(counts)])
            rules = pool.query(self.launch, ListRules(self.selection))
        categories = {rule["category"]: [r for r in rules if r["category"] == rule["category"]] for rule in rules}
        cases = [ListRow(case=case, op=r["op"], category=r["category"]) for r in rules for case in r["cases"]]
        by_category = [
            ListRow(category=name, operators=len(members), cases=sum(len(rule["cases"]) for rule in members))
            for name, members in categories.items()
        ]
        preset = self.selection.preset
        note = f"{plural(len(rules), 'operator')}, with {plural(len(cases), 'case')} in the {preset} preset."
        level = self.level or ("cases" if self.op else "operators")
        rows = {"operators": [ListRow(**rule) for rule in rules], "categories": by_category, "cases": cases}[level]
        return ListResult(rows=rows, notes=[note])
