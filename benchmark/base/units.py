"""Quantities as people read them."""

from __future__ import annotations


def _scaled(value: float, units: tuple[str, ...], step: int) -> str:
    for unit in units:
        if abs(value) < 999.5 or unit == units[-1]:
            break
        value /= step
    digits = 0 if abs(value) >= 99.95 or unit in ("ns", "B") else 1 if abs(value) >= 9.995 else 2
    return f"{value:.{digits}f} {unit}"


def format_time(us: float | None) -> str:
    return "" if us is None else _scaled(us * 1000, ("ns", "µs", "ms", "s"), 1000)


def format_bytes(count: float | None) -> str:
    return "" if count is None else _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"), 1000)


def format_count(count: float | None) -> str:
    return "" if count is None else f"{count:,.0f}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('s', 'ch')) else 's'}"
