import json

import pytest

from benchmark.results.loading import load_result
from benchmark.results.public import Results


@pytest.fixture
def read(tmp_path):
    """Saves text, or anything else as JSON, under a name that says nothing of its format, and reads it."""

    def saved(content, encoding="utf-8"):
        path = tmp_path / "result"
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode(encoding))
        return Results._from_result(load_result(path, any_format=True))

    return saved


@pytest.fixture
def times(read):
    """Reads likewise, and gives each case's forward and backward time, or what it has in their place."""

    def of_row(row):
        found = tuple(row[name] and row[name]["wall_us"] for name in ("forward", "backward"))
        return (row["status"], row["reason"]) if not any(found) else found if found[1] else found[0]

    return lambda content: {row["case"]: of_row(row) for row in read(content).rows}
