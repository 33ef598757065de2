"""Results that hold several runs, or rows from several machines."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import TypeVar

from msgspec.structs import replace

from benchmark.results.result import Result

AnyResult = TypeVar("AnyResult", bound=Result)


def seconds_of(created: str | None) -> float | None:
    try:
        moment = datetime.fromisoformat(created or "")
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def is_mixed(result: Result) -> bool:
    """Whether one of its devices stands for unlike machines, as after a run on a cluster."""
    kinds = {(row.value("device"), result.environment_of(row).hardware) for row in result.rows}
    return len(kinds) > len({device for device, _ in kinds})


def latest(result: AnyResult) -> AnyResult:
    """Of merged runs, only the latest rows of each case on each kind of machine."""
    if result.kind not in ("run", "overhead") or not any(row.created for row in result.rows):
        return result
    keyed = [((row.key, result.environment_of(row).hardware), row) for row in result.rows]
    newest = dict(sorted(keyed, key=lambda pair: pair[1].created or ""))
    rows = [row for key, row in keyed if newest[key] is row]
    used = {row.environment for row in rows}
    environments = {name: one for name, one in result.environments.items() if name in used}
    return replace(result, rows=rows, environments=environments, superseded=len(result.rows) - len(rows))
