"""The parts that results of every kind have: rows with their settings, environments, and a gate's outcome."""

from operator import attrgetter
from typing import Any, TypeVar, get_type_hints

from msgspec import UNSET

from benchmark.base.settings import SETTING_NAMES, Settings
from benchmark.results.rows.records import Count, IfSet, Record, Sparse, with_fields

# With the case, these tell one measurement from another.
KEY_SETTINGS = (*SETTING_NAMES, "no_repeat", "preload")
SETTING_TYPES = get_type_hints(Settings) | {"no_repeat": bool, "preload": str}


class Gpu(Record):
    """The accelerator of an environment."""

    name: str | None = None
    driver: str | int | None = None


class Environment(Record):
    """The machine and the software on which rows were measured.

    Only the keys that the code reads have fields. `process/worker/environment.py` reports more, which are kept too.
    """

    torch: str | None = None
    torch_cpu_capability: str | None = None
    python: str | None = None
    system: str | None = None
    cpu: str | None = None
    cpu_model: str | None = None
    cores: Count | None = None
    gpu: Gpu | None = None
    variables: dict[str, str] = {}
    source: str | None = None  # the file name of a parsed dump
    dump_format: str | None = None

    @property
    def hardware(self) -> tuple[Any, ...]:
        """What tells one kind of machine from another. The times of different kinds are never pooled."""
        return self.cpu, self.cpu_model, self.cores, self.gpu and self.gpu.name


# Returns a row's values of KEY_SETTINGS. One that the row does not name is UNSET, which is false.
settings_of = attrgetter(*KEY_SETTINGS)


@with_fields(SETTING_TYPES)
class Row(Record, kw_only=True):
    """What was measured, where, and under which settings. Each of KEY_SETTINGS is a field."""

    case: IfSet[str] = ""
    environment: str | None = None  # a key of the result's `environments`
    machine: Sparse[str] = None  # its id on a cluster
    created: Sparse[str] = None  # when a merged row's run began; the texts sort in the order of time

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that the row names, by their names."""
        return {name: value for name in KEY_SETTINGS if (value := getattr(self, name)) is not UNSET}

    @property
    def key(self) -> tuple[Any, ...]:
        """The case and the settings. Rows with equal keys are measurements of the same thing."""
        return self.case, *[value or None for value in settings_of(self)]


R = TypeVar("R", bound=Row)


class GateOutcome(Record):
    """The outcome of the gate of `--fail-on`: whether a comparison passed, and a sentence that says why."""

    passed: bool
    summary: str
