"""What results of every kind hold."""

from operator import attrgetter
from typing import Annotated, Any, Generic, TypeVar, get_type_hints

from msgspec import UNSET

from benchmark.base.settings import Settings
from benchmark.results.result import KEY_SETTINGS
from benchmark.results.rows.records import SPARSE, Amount, Count, Positive, Record, Sparse, with_fields

SETTING_TYPES = get_type_hints(Settings) | {"no_repeat": bool, "preload": str}


class Gpu(Record):
    name: str | None = None
    driver: str | int | None = None


class Environment(Record):
    """As far as we read it. `process/worker/environment.py` writes more."""

    torch: str | None = None
    torch_cpu_capability: str | None = None
    python: str | None = None
    system: str | None = None
    cpu: str | None = None
    cpu_model: str | None = None
    cores: Count | None = None
    gpu: Gpu | None = None
    variables: dict[str, str] = {}
    source: str | None = None  # of a parsed dump
    dump_format: str | None = None

    @property
    def hardware(self) -> tuple[Any, ...]:
        """Machines that differ in this are unlike: their times are never pooled."""
        return self.cpu, self.cpu_model, self.cores, self.gpu and self.gpu.name


settings_of = attrgetter(*KEY_SETTINGS)  # of a row; what it does not name is false


@with_fields(SETTING_TYPES)
class Row(Record, kw_only=True):
    """What was measured, where, and under which settings, each of which is a field."""

    case: Annotated[str, SPARSE] = ""
    environment: str | None = None
    machine: Sparse[str] = None  # on a cluster
    created: Sparse[str] = None  # when a merged row's run began; the texts sort in the order of time

    @property
    def settings(self) -> dict[str, Any]:
        """Those that it names."""
        return {name: value for name in KEY_SETTINGS if (value := getattr(self, name)) is not UNSET}

    @property
    def key(self) -> tuple[Any, ...]:
        return self.case, *[value or None for value in settings_of(self)]


class GateOutcome(Record):
    passed: bool
    summary: str


R = TypeVar("R", bound=Row)


class TypedResult(Record, Generic[R], kw_only=True):
    """A `Result`, checked. The keys of its header are fields."""

    kind: str
    tool_version: str
    reference_version: int
    confidence: Amount
    environments: dict[str, Environment]
    rows: list[R]
    created: str | None = None
    complete: bool = True
    shards: list[tuple[Positive, Positive]] = []
    notes: list[str] = []
    warnings: list[str] = []
    gate: GateOutcome | None = None  # with --fail-on
    superseded: int = 0  # rows of earlier runs that `history.latest` has left out
    plain: Any = None  # the `Result` itself, which has the unknown keys too

    def environment_of(self, row: Row) -> Environment:
        return self.environments.get(row.environment or "") or Environment()

    def keys_among(self, *keys: str) -> list[str]:
        """Those that a row has in the JSON, be it as null."""
        return [key for key in keys if any(key in row for row in self.plain.rows)]
