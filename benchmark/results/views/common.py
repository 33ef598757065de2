"""What several views show in the same way."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from benchmark.base.settings import PASSES, SETTINGS
from benchmark.base.units import format_time, plural
from benchmark.results.document import Column
from benchmark.results.result import Result
from benchmark.results.rows.common import KEY_SETTINGS, Environment, R, Row, settings_of

_OUR_OWN = "TORCHINDUCTOR_COMPILE_THREADS"
_MOST_ROTATED = 3
_PHRASES: dict[str, Callable[[Any], str]] = {
    **{name: setting.phrase for name, setting in SETTINGS.items()},
    "no_repeat": "no shape repeated".format,
    "preload": "{} preloaded".format,
}

COUNTS_MISS = "A count does not see caches, threads or slow instructions, so confirm a change that matters by its time."
ERROR = Column[Any]("max error", lambda row: None if row.max_error is None else f"{row.max_error:.2g}")


def machine(environment: Environment) -> str:
    gpu, cores = environment.gpu, environment.cores
    parts = [
        environment.torch and f"torch {environment.torch}",
        environment.python,
        environment.cpu and environment.cpu + (f" ({plural(cores, 'core')})" if cores else ""),
        environment.torch_cpu_capability,
        gpu and gpu.name and gpu.name + (f" (driver {gpu.driver})" if gpu.driver else ""),
        *(f"{name}={value}" for name, value in environment.variables.items() if name != _OUR_OWN),
    ]
    return ", ".join(str(part) for part in parts if part)


def machines(environments: Mapping[str, Environment]) -> dict[str | None, str]:
    """By id. Virtual machines give unlike CPUs one name, so then their numbers are added."""
    texts = {name: machine(one) for name, one in environments.items()}
    models = {text: {environments[name].cpu_model for name in texts if texts[name] == text} for text in texts.values()}
    return {
        name: f"{text}, CPU model {environments[name].cpu_model}" if len(models[text]) > 1 else text
        for name, text in texts.items()
    }


def run_columns(rows: Sequence[R], key: Callable[[R], Hashable]) -> list[Column[R]]:
    """When each row was measured, if merged runs have a case in common."""
    if len({(key(row), row.created) for row in rows}) == len(set(map(key, rows))):
        return []
    return [Column("run", lambda row: (row.created or "")[:19].replace("T", " "), "text")]


def varying_settings(rows: Sequence[Row]) -> list[str]:
    columns = zip(KEY_SETTINGS, zip(*set(map(settings_of, rows)), strict=True), strict=False)
    return [name for name, values in columns if len({value or None for value in values}) > 1]


def setting_column(name: str, heading: str) -> Column[Any]:
    return Column(heading, lambda row: row.value(name), "text")


def settings_text(row: Row, names: Sequence[str] = KEY_SETTINGS) -> str:
    return ", ".join(_PHRASES[name](value) for name in names if (value := row.value(name)))


def shared_settings(rows: Sequence[Row]) -> str:
    varying = varying_settings(rows)
    return settings_text(rows[0], [name for name in KEY_SETTINGS if name not in varying]) if rows else ""


def short_case(case: str) -> str:
    """Of a long rotation, its ends."""
    sign = " || "
    calls = case.split(sign)
    is_long = len(calls) > _MOST_ROTATED and len({re.sub(r"\d+", "", call) for call in calls}) == 1
    return sign.join([calls[0], f"{len(calls) - 2} more", calls[-1]]) if is_long else case


def notes_text(problem: str | None, flags: Sequence[str]) -> str:
    return "; ".join(filter(None, [problem, ", ".join(flags)]))


def ratio_text(value: float) -> str:
    return f"{value:.3f}" if 0.1 <= value < 10 else f"{value:.3g}"


def interval_text(interval: Sequence[float] | None) -> str:
    return " to ".join(map(ratio_text, interval or ()))


RATIO = (
    Column[Any]("ratio", lambda row: row.ratio and ratio_text(row.ratio)),
    Column[Any]("interval", lambda row: interval_text(row.interval)),
)


def some(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def signed_time(us: float) -> str:
    return f"{'-' if us < 0 else '+'}{format_time(abs(us))}"


def ends(interval: Sequence[float] | None, low: str = "ratio_low", high: str = "ratio_high") -> dict[str, Any]:
    """As two columns."""
    return dict(zip((low, high), interval or (None, None), strict=True))


def pass_keys(result: Result) -> set[str]:
    """Those that a pass has in the JSON, be it as null."""
    passes = [getattr(row, name) for row in result.rows for name in PASSES]
    return {key for one in passes if one for key in one.saved_keys()}
