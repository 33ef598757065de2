"""The result of a command, in the one form that the package builds, merges and shows.

Each kind of result is a subclass, in `rows/` or in its command's `format.py`. JSON exists only at the edges:
`json_format.py` reads and writes it, and `public.py` hands it to the user.
"""

from collections.abc import Mapping
from typing import Any, Generic

from benchmark.analysis.stats import CONFIDENCE
from benchmark.base.publishing import environment_id
from benchmark.base.version import REFERENCE_VERSION, VERSION
from benchmark.results.rows.common import Environment, GateOutcome, R, Row
from benchmark.results.rows.records import Amount, IfSet, Positive, Record, Sparse, from_json


class Result(Record, Generic[R], kw_only=True):
    """Rows, the environments that they were measured in, and a header: the other fields."""

    kind: str
    tool_version: str = VERSION
    reference_version: int = REFERENCE_VERSION  # of the workload that tells the machine's speed
    confidence: Amount = CONFIDENCE  # of the intervals
    created: Sparse[str] = None  # when the command began
    complete: IfSet[bool] = True
    shards: IfSet[list[tuple[Positive, Positive]]] = []  # each I/N of --shard that it holds
    notes: IfSet[list[str]] = []  # sentences to show with the table
    warnings: IfSet[list[str]] = []  # what was lost in reading a profiler's dump
    gate: Sparse[GateOutcome] = None  # with --fail-on
    superseded: IfSet[int] = 0  # how many rows of earlier runs `merged_runs.latest` has left out
    environments: dict[str, Environment] = {}
    rows: list[R] = []

    def add_environment(self, description: Mapping[str, Any]) -> str:
        """Add an environment as a worker describes it, and return the id by which rows name it.

        Equal environments have equal ids in every file.
        """
        name = environment_id(description)
        if name not in self.environments:
            self.environments[name] = from_json(dict(description), Environment)
        return name

    def environment_of(self, row: Row) -> Environment:
        """Return the environment that a row was measured in, or an empty one if the result does not say."""
        return self.environments.get(row.environment or "") or Environment()

    def keys_among(self, *keys: str) -> list[str]:
        """Return those of the keys that any row has in its JSON, be it as null."""
        saved = {key for row in self.rows for key in row.saved_keys()}
        return [key for key in keys if key in saved]
