"""`benchmark.Results`: a result as plain JSON, which the Python API returns and takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from benchmark.base import files
from benchmark.base.errors import needs_extra
from benchmark.base.publishing import environment_id
from benchmark.base.version import FORMAT
from benchmark.results import exports, json_format, text, views
from benchmark.results.result import Result

if TYPE_CHECKING:
    import pandas


@dataclass
class Results:
    """What a command has found, as the dictionaries and lists of its JSON file.

    `header` holds the file's other top-level keys, such as `notes`. You may change any part: saving, printing and
    comparing use what it holds at that moment.
    """

    kind: str
    environments: dict[str, dict[str, Any]] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    header: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.header = Result(kind=self.kind).values(*json_format.VERSION_KEYS) | self.header

    def add_environment(self, environment: Mapping[str, Any]) -> str:
        """Add an environment, and return the id by which rows name it. Equal ones have equal ids in every file."""
        name = environment_id(environment)
        self.environments[name] = dict(environment)
        return name

    def to_frame(self) -> pandas.DataFrame:
        """Return the rows as a data frame with the columns of the CSV export."""
        try:
            import pandas
        except ImportError:
            raise needs_extra("to_frame()", "pandas", "pandas") from None
        return pandas.DataFrame(views.records(self._to_result()))

    def save(self, path: files.StrPath, format: str | None = None, *, force: bool = False) -> None:
        """Write a file in the format of its extension, unless `format` names one. Overwriting needs `force`."""
        name = exports.format_of(self.kind, path, format)
        files.check_writable(path, overwrite=force)
        if name == "json":
            files.write_text(path, json_format.encode_for_publishing(self._document()))
        else:
            exports.write(self._to_result(), path, name)

    def __repr__(self) -> str:
        return exports.render_for_screen(self._to_result(), "text").rstrip()

    def _repr_html_(self) -> str:
        return text.as_notebook_html(views.document(self._to_result()))

    @classmethod
    def _from_result(cls, result: Result) -> Self:
        """Convert the package's typed form."""
        header = json_format.to_document(result)
        del header["format"]
        return cls(header.pop("kind"), header.pop("environments"), header.pop("rows"), header)

    def _to_result(self) -> Any:
        """Check what it holds now, and return that as the `Result` subclass of its kind."""
        return json_format.from_document(self._document())

    def _document(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "kind": self.kind,
            **self.header,
            "environments": self.environments,
            "rows": self.rows,
        }
