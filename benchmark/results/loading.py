"""Opens saved results. What is wrong with a file gets one line that names the file and the place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from benchmark.base import files
from benchmark.base.errors import UsageError, one_line
from benchmark.base.files import StrPath
from benchmark.base.garbage import without_collection
from benchmark.results import views
from benchmark.results.result import Result


def load_result(path: StrPath, any_format: bool = False) -> Result:
    return load_typed(path, any_format).plain


@without_collection()
def load_typed(path: StrPath, any_format: bool = False, needs_plain_rows: bool = True) -> Any:
    """Our JSON. With `any_format`, also what `readers` knows: as a `run`, with `source` and `timer` in its header."""
    from benchmark.results import readers

    text = files.read_text(path)
    with _blaming(path):
        if not needs_plain_rows and (run := readers.own_json.read_run(text)):
            return run
        result = readers.read_any(text) if any_format else readers.read_ours(text)
        del text  # it may be a hundred megabytes
        return views.typed(result)


def checked(result: Result, source: object) -> Any:
    """`views.typed` for a result that the user may have changed."""
    with _blaming(source):
        return views.typed(result)


@contextlib.contextmanager
def _blaming(source: object) -> Iterator[None]:
    from msgspec import ValidationError

    try:
        yield
    except UsageError as error:
        error.args = (f"{source}: {error}",)
        raise
    except (ValidationError, UnicodeEncodeError) as error:  # the second for a key with a lone surrogate
        raise UsageError(f"{source}: a damaged result: {one_line(error)}") from None
    except RecursionError:
        raise UsageError(f"{source}: a damaged result: it is nested too deeply") from None
