"""What several views show in the same way: machines, settings, runs, flags and ratios."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from benchmark.base.settings import PASSES, SETTINGS
from benchmark.base.units import format_ratio, format_time, plural
from benchmark.base.vocabulary import Flag, Term, Verdict
from benchmark.results.charts import TONES
from benchmark.results.document import Column, Figure, number_column
from benchmark.results.result import Result
from benchmark.results.rows.common import KEY_SETTINGS, Environment, R, Row, settings_of

_SET_BY_OPPERF = "TORCHINDUCTOR_COMPILE_THREADS"  # a variable that says nothing about the user's machine
_MOST_ROTATED = 3  # calls of a rotation that are spelt out
_PHRASES: dict[str, Callable[[Any], str]] = {
    **{name: setting.phrase for name, setting in SETTINGS.items()},
    "no_repeat": "no shape repeated".format,
    "preload": "{} preloaded".format,
}
_FLAGS = {flag.value: flag for flag in Flag}

COUNTS_MISS = "A count does not see caches, threads or slow instructions, so confirm a change that matters by its time"


def joined(parts: Iterable[object], separator: str = ", ") -> str:
    """Join the parts that are neither None nor empty."""
    return separator.join(str(part) for part in parts if part)


def some(names: Sequence[str], most: int = 6) -> str:
    """List the first names, and say how many more there are."""
    listed = ", ".join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed


# Machines and settings


def machine(environment: Environment) -> str:
    """Describe a machine and its software in one line."""
    cpu = environment.cpu
    if cpu and environment.cores:
        cpu += f" ({plural(environment.cores, 'core')})"
    gpu = environment.gpu.name if environment.gpu else None
    if gpu and environment.gpu and environment.gpu.driver:
        gpu += f" (driver {environment.gpu.driver})"
    torch = environment.torch and f"torch {environment.torch}"
    variables = [f"{name}={value}" for name, value in environment.variables.items() if name != _SET_BY_OPPERF]
    return joined([torch, environment.python, cpu, environment.torch_cpu_capability, gpu, *variables])


def machines(environments: Mapping[str, Environment]) -> dict[str | None, str]:
    """Describe each environment, by its id. Virtual machines give unlike CPUs one name; then the model is added."""
    texts = {name: machine(environment) for name, environment in environments.items()}
    models = {text: {environments[name].cpu_model for name in texts if texts[name] == text} for text in texts.values()}
    return {
        name: f"{text}, CPU model {environments[name].cpu_model}" if len(models[text]) > 1 else text
        for name, text in texts.items()
    }


def conditions_paragraphs(result: Result, rows: Sequence[Row]) -> list[str]:
    """Return a paragraph with the result's machines and the settings that these rows share, if either is known."""
    text = joined([*dict.fromkeys(machines(result.environments).values()), shared_settings(rows)], "; ")
    return [text] if text else []


def varying_settings(rows: Sequence[Row]) -> list[str]:
    """Return the names of the settings in which the rows differ."""
    columns = zip(KEY_SETTINGS, zip(*set(map(settings_of, rows)), strict=True), strict=False)
    return [name for name, values in columns if len({value or None for value in values}) > 1]


def setting_column(name: str) -> Column[Any]:
    """Return the column of a setting."""
    return Column(name.replace("_", " "), lambda row: row.value(name), "choice")


def settings_text(row: Row, names: Sequence[str] = KEY_SETTINGS) -> str:
    """Describe these settings of a row, as in "cpu, float32, 2 threads"."""
    return ", ".join(_PHRASES[name](value) for name in names if (value := row.value(name)))


def shared_settings(rows: Sequence[Row], are_steps: bool = False) -> str:
    """Describe the settings that all rows have alike. `are_steps` marks whole steps whose rows have no flags."""
    left_out = set(varying_settings(rows))
    if are_steps or all(Flag.WHOLE_STEP in getattr(row, "flags", ()) for row in rows):
        left_out.add("grad_mode")  # a training step records gradients, whatever the setting says
    return settings_text(rows[0], [name for name in KEY_SETTINGS if name not in left_out]) if rows else ""


def conditions_namer(result: Result, rows: Sequence[Row]) -> Callable[[Row], str]:
    """Return a function that tells a row from the others in a chart: by its settings and hardware, where those vary."""
    varying = varying_settings(rows)
    kinds = {environment.hardware for environment in result.environments.values()}
    names = {(cpu, model, cores, gpu): gpu or cpu for cpu, model, cores, gpu in kinds}
    if len(set(names.values())) < len(kinds):
        names = {
            (cpu, model, cores, gpu): joined([cpu, model and f"model {model}", cores and plural(cores, "core"), gpu])
            for cpu, model, cores, gpu in kinds
        }

    def name(row: Row) -> str:
        hardware = names.get(result.environment_of(row).hardware) if len(kinds) > 1 else None
        return joined([settings_text(row, varying), hardware])

    return name


# Merged runs


def run_namer(rows: Sequence[Row]) -> Callable[[Row], str]:
    """Return a function that names a row's run: by its label, and by when it began if that is needed too."""
    labels = Counter(label for label, _ in {(getattr(row, "label", None), row.created) for row in rows})

    def name(row: Row) -> str:
        label = getattr(row, "label", None)
        if label and labels[label] == 1:
            return label
        return joined([label, (row.created or "")[:19].replace("T", " ")])

    return name


def run_columns(rows: Sequence[R], key: Callable[[R], Hashable]) -> list[Column[R]]:
    """Return a column that names each row's run, if some case was measured in more than one."""
    if len({(key(row), row.created) for row in rows}) == len(set(map(key, rows))):
        return []
    return [Column("run", run_namer(rows), "choice")]


# Cells


def short_case(case: str) -> str:
    """Return a case's label. Of a long rotation of calls that differ only in their sizes, the first and the last."""
    sign = " || "
    calls = case.split(sign)
    is_long = len(calls) > _MOST_ROTATED and len({re.sub(r"\d+", "", call) for call in calls}) == 1
    return sign.join([calls[0], f"{len(calls) - 2} more", calls[-1]]) if is_long else case


def signed_time(us: float) -> str:
    """Show a difference of times, with its sign."""
    return f"{'-' if us < 0 else '+'}{format_time(abs(us))}"


def interval_text(interval: Sequence[float] | None, show: Callable[[float], str] = format_ratio) -> str:
    """Show the two ends of an interval, by default of a ratio."""
    return " to ".join(map(show, interval or ()))


def spread_of(value: float | None, interval: tuple[float, float] | None) -> float:
    """Return how far the further end of an interval lies from its value, as a share of that value."""
    return max(abs(end / value - 1) for end in interval) if value and interval else 0


def known_flags(flags: Iterable[str]) -> list[Term]:
    """Return the flags that have a meaning here. A later release may have saved others."""
    return [_FLAGS[flag] for flag in flags if flag in _FLAGS]


def notes_column(remark: Callable[[Any], str | None] = lambda row: None) -> Column[Any]:
    """Return the last column of a table: a remark on each row, and then its flags, which the legend explains."""
    return Column(
        "notes",
        lambda row: joined([remark(row), ", ".join(row.flags)], "; "),
        "text",
        terms=lambda row: known_flags(row.flags),
    )


def error_column(meaning: str) -> Column[Any]:
    """Return the column of a row's `max_error`. Errors span many powers of ten, so they keep their exponent."""
    return number_column("max error", lambda row: row.max_error, "{:.2g}".format, meaning=meaning)


def ratio_column(meaning: str = "") -> Column[Any]:
    """Return the column of a row's `ratio`."""
    return number_column("ratio", lambda row: row.ratio or None, format_ratio, meaning=meaning)


def interval_column(spare: int = 0) -> Column[Any]:
    """Return the column of the confidence interval of a row's `ratio`."""
    meaning = "the confidence interval of the ratio, in which its true value most likely lies"
    return Column("interval", lambda row: interval_text(row.interval), spare=spare, meaning=meaning)


def verdict_column() -> Column[Any]:
    """Return the column of a comparison's `verdict`. The legend explains those that occur."""
    return Column(
        "verdict",
        lambda row: row.verdict,
        "choice",
        terms=lambda row: [verdict for verdict in Verdict if verdict == row.verdict],
    )


def verdict_figures(rows: Iterable[Any]) -> list[Figure]:
    """Count the rows of each verdict, the gravest first."""
    counts = Counter(row.verdict for row in rows)
    return [Figure(f"{counts[name]:,}", str(name), TONES.get(name)) for name in Verdict if counts[name]]


def threshold_sentence(threshold: float) -> str:
    """Say what the threshold of a comparison is and does."""
    return f"A change counts only above the threshold of {threshold * 100:g}%."


# For the page alone.
FLAGS = Column[Any]("flags", lambda row: ", ".join(row.flags), "choice")


# Records


def ends(interval: Sequence[float] | None, low: str = "ratio_low", high: str = "ratio_high") -> dict[str, Any]:
    """Return the ends of an interval as two columns."""
    return dict(zip((low, high), interval or (None, None), strict=True))


def pass_keys(result: Result) -> set[str]:
    """Return the keys that any pass has in the JSON, be it as null."""
    passes = [getattr(row, name) for row in result.rows for name in PASSES]
    return {key for timing in passes if timing for key in timing.saved_keys()}
