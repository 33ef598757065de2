"""The result that the Python API returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from benchmark.base import files
from benchmark.base.errors import needs_extra
from benchmark.results import exports, text, views
from benchmark.results.result import Result

if TYPE_CHECKING:
    import pandas


class Results(Result):
    """`kind`, `environments` and `rows` are those of the JSON format."""

    @classmethod
    def _of(cls, result: Result) -> Self:
        return cls(result.kind, result.environments, result.rows, result.header)

    def to_frame(self) -> pandas.DataFrame:
        """The columns of the CSV export."""
        try:
            import pandas
        except ImportError:
            raise needs_extra("to_frame()", "pandas", "pandas") from None
        return pandas.DataFrame(views.records(views.typed(self)))

    def save(self, path: files.StrPath, format: str | None = None, *, force: bool = False) -> None:
        """In the format of the file's extension, unless one is named. An existing file needs `force`."""
        name = exports.format_of(self.kind, path, format)
        files.check_writable(path, overwrite=force)
        exports.write(self, path, name)

    def __repr__(self) -> str:
        return exports.render(self, "text").rstrip()

    def _repr_html_(self) -> str:
        return text.as_notebook_html(views.document(views.typed(self)))
