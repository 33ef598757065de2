"""Compares two saved results, opperf's or another tool's: it matches their rows, has them judged, and adds notes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from benchmark.base.errors import UsageError
from benchmark.base.files import StrPath
from benchmark.base.garbage import without_collection
from benchmark.base.publishing import public_path
from benchmark.base.settings import PASSES, setting_name
from benchmark.base.units import plural
from benchmark.commands.compare import traces
from benchmark.commands.compare.rows import NAMES, Comparer
from benchmark.commands.shared import differences, judging, release_0_1
from benchmark.commands.shared.gate import Gate
from benchmark.commands.shared.saved_runs import as_runs, matched_rows, read_results
from benchmark.results.public import Results
from benchmark.results.rows.common import KEY_SETTINGS
from benchmark.results.rows.comparison import ComparisonResult, ComparisonRow
from benchmark.results.rows.records import as_json
from benchmark.results.rows.run import RunResult
from benchmark.results.views.common import varying_settings


@without_collection()
def compare(
    base: StrPath | Results,
    new: StrPath | Results,
    threshold: float,
    metric: str | None = None,
    ignore: Sequence[str] = (),
    directions: Sequence[str] = PASSES,
    gate: Gate | None = None,
) -> ComparisonResult:
    """Return a verdict for each pass of each case. Two traces also get one for their step, and an account of it."""
    ignored = [name if name in KEY_SETTINGS else setting_name(name) for name in ignore]
    labels = [
        name if isinstance(given, Results) else public_path(str(given))
        for name, given in zip(NAMES, (base, new), strict=True)
    ]
    results = read_results((base, new), labels)
    steps = traces.StepComparison.of(*results)
    a, b = as_runs(results)
    del results
    is_one_run = gate is not None and a.created == b.created and a.rows == b.rows
    varying = varying_settings(a.rows) + varying_settings(b.rows)
    keys = [name for name in KEY_SETTINGS if name in varying and name not in ignored]
    pairs = list(matched_rows(a, b, keys))
    if not steps and not any(x and y for x, y in pairs):
        shared = {row.case for row in a.rows} & {row.case for row in b.rows}
        hint = f" under equal settings; try --ignore {','.join(keys)}" if shared else ""
        raise UsageError(f"{labels[0]} and {labels[1]} have no case in common{hint}")
    comparer = Comparer(a, b, threshold, metric)
    spans_methods = release_0_1.lies_between(a, b)
    rows = [row for x, y in pairs for row in comparer.rows(x, y, directions)]
    comparer.allow_for_chance()
    unmatched = [name for name in KEY_SETTINGS if name not in keys]
    settings = differences.between(*([row.values(*unmatched) for row in run.rows] for run in (a, b)))
    a.rows, b.rows, pairs = [], [], []  # they would be half of the peak memory
    environments = a.environments | b.environments
    result = ComparisonResult(kind="compare", a=labels[:1], b=labels[1:], environments=environments, rows=rows)
    machines = differences.between_machines(*(as_json([*run.environments.values()]) for run in (a, b)))
    judging.summarise(result, threshold, settings + machines)
    if steps:
        result.account = steps.account()
        if metric is None:
            rows.insert(0, steps.row(threshold))
    notes = list(_notes(a, b, labels, rows))
    if spans_methods:
        notes.append(release_0_1.NOTE)
    result.notes = list(dict.fromkeys([*notes, *comparer.notes]))
    if gate:
        result.gate = gate.judge(rows, _gate_problems(a, b, labels, is_one_run), needs_comparison=True)
    return result.always_write("notes")


def _gate_problems(a: RunResult, b: RunResult, labels: Sequence[str], is_one_run: bool) -> list[str]:
    """Return the faults of the two results that fail a gate, whatever their rows say."""
    runs = list(zip((a, b), labels, strict=True))
    problems = [f"{label} is an unfinished run" for run, label in runs if not run.complete]
    problems += [f"{label} was read only in part" for run, label in runs if run.warnings]
    if is_one_run:
        problems.append("both sides hold the same run")
    return problems


def _notes(a: RunResult, b: RunResult, labels: Sequence[str], rows: Sequence[ComparisonRow]) -> Iterator[str]:
    """Yield what a reader must know about the two results in order to trust the verdicts."""
    if a.timer != b.timer:
        yield f"Warning: the results come from different timers ({a.timer}; {b.timer}), which alone can differ."
    for run, label in zip((a, b), labels, strict=True):
        if not run.complete:
            yield f"Warning: {label} is an unfinished run."
        if run.superseded:
            yield f"{label} holds several runs; each case is taken from the latest."
        yield from (f"Warning: {label}: {warning}" for warning in run.warnings)
        if run.source:
            yield from (f"{label}: {note}" for note in run.notes)
    if any(row.ratio and row.a_us and abs((row.b_us or 0) / row.a_us / row.ratio - 1) > 0.05 for row in rows):
        yield (
            "The machine's speed varied. Ratios compare equally fast moments, and the table scales the new times to"
            " match; CSV and JSON have each run's own."
        )
    if count := sum(bool(row.ratio) and not row.interval for row in rows):
        yield f"There are too few samples to give {plural(count, 'ratio')} a confidence interval or a verdict."
