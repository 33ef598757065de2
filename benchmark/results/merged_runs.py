"""Helps with results that hold several runs, or rows from several machines."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import TypeVar

from msgspec.structs import replace

from benchmark.results.result import Result

AnyResult = TypeVar("AnyResult", bound=Result)


def seconds_of(created: str | None) -> float | None:
    """Return a `created` as a Unix time, or None if it is no date. One without a zone is taken as UTC."""
    try:
        moment = datetime.fromisoformat(created or "")
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def is_mixed(result: Result) -> bool:
    """Return whether rows of one device come from unlike machines, as after a run on a cluster."""
    kinds = {(row.value("device"), result.environment_of(row).hardware) for row in result.rows}
    return len(kinds) > len({device for device, _ in kinds})


def latest(result: AnyResult) -> AnyResult:
    """Return merged runs with only the latest row of each case on each kind of machine.

    Any other result is returned as it is.
    """
    if result.kind not in ("run", "overhead") or not any(row.created for row in result.rows):
        return result
    keyed = [((row.key, result.environment_of(row).hardware), row) for row in result.rows]
    newest = dict(sorted(keyed, key=lambda pair: pair[1].created or ""))
    rows = [row for key, row in keyed if newest[key] is row]
    used = {row.environment for row in rows}
    environments = {name: environment for name, environment in result.environments.items() if name in used}
    return replace(result, rows=rows, environments=environments, superseded=len(result.rows) - len(rows))
