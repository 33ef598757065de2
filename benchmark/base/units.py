"""Times, sizes, counts and ratios as people read them: with a unit, and never in scientific notation."""

from __future__ import annotations

import math

_STEP = 1000  # from one unit to the next
_MOST_DECIMALS = 9


def format_number(value: float, digits: int = 3) -> str:
    """Round to significant digits, without an exponent: 1456.7 is "1,460", and 0.0025 is "0.0025"."""
    if not value or not math.isfinite(value):
        return f"{value:g}"
    decimals = min(digits - 1 - math.floor(math.log10(abs(value))), _MOST_DECIMALS)
    if decimals <= 0:
        return f"{round(value, decimals):,.0f}"
    return f"{value:,.{decimals}f}".rstrip("0").removesuffix(".")


def _in_fitting_unit(value: float, units: tuple[str, ...]) -> str:
    """Show a value that is given in the first of `units`, with three digits, in the unit that keeps it below 1,000."""
    for unit in units:
        if abs(value) < _STEP - 0.5 or unit == units[-1]:
            break
        value /= _STEP
    if unit == "ns" and abs(value) < 10:
        return f"{format_number(value)} {unit}"
    if unit == units[0] or abs(value) >= 99.95:
        return f"{value:.0f} {unit}"
    return f"{value:.{1 if abs(value) >= 9.995 else 2}f} {unit}"


def format_time(us: float | None) -> str:
    """Show microseconds in a fitting unit, such as "1.50 ms". None gives an empty string."""
    return "" if us is None else _in_fitting_unit(us * 1000, ("ns", "µs", "ms", "s"))


def format_bytes(count: float | None) -> str:
    """Show bytes in a fitting decimal unit, such as "4.19 MB". None gives an empty string."""
    return "" if count is None else _in_fitting_unit(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def format_count(count: float | None) -> str:
    """Show a whole number with commas between its thousands. None gives an empty string."""
    return "" if count is None else f"{count:,.0f}"


def format_share(share: float) -> str:
    """Show a fraction as a percentage, with decimals only below 10%: "45%", "3.3%", "0.02%"."""
    if 0 < abs(share) < 0.0005:
        return f"{format_number(share * 100, 1)}%"
    return f"{share:.{0 if abs(share) >= 0.0995 else 1}%}"


def format_ratio(ratio: float) -> str:
    """Show a ratio with three decimals near 1, where small changes matter, and with three digits elsewhere."""
    return f"{ratio:.3f}" if 0.1 <= ratio < 10 else format_number(ratio)


def format_change(ratio: float) -> str:
    """Put a ratio of times into words: 400 is "400 times slower", and 0.25 is "4 times faster"."""
    if not ratio:
        return "too fast to time"
    factor = format_number(max(ratio, 1 / ratio))
    if factor == "1":
        return "equally fast"
    return f"{factor} times {'slower' if ratio > 1 else 'faster'}"


def plural(count: int, noun: str) -> str:
    """Return a count with its noun in the right number: "1 operator", "2 passes"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}{'es' if noun.endswith(('s', 'ch')) else 's'}"
