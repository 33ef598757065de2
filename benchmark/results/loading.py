"""Opens saved results. Whatever is wrong with a file gets one line that names the file and the place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from msgspec import ValidationError

from benchmark.base import files
from benchmark.base.errors import UsageError, one_line
from benchmark.base.files import StrPath
from benchmark.base.garbage import without_collection


@without_collection()
def load_result(path: StrPath, any_format: bool = False, will_be_saved: bool = True) -> Any:
    """Read a file of our JSON, and return it as the `Result` subclass of its kind.

    With `any_format`, whatever `readers` knows is read too: as a `run`, whose `source` and `timer` name the format.
    A run that will not be saved again is read faster and in far less memory, since it can do without unknown keys.
    """
    from benchmark.results import old_labels, readers

    text = files.read_text(path)
    with blaming(path):
        result = readers.own_json.read_unchanged(text, keeps_unknown_keys=will_be_saved)
        if result is None:
            result = readers.read_any(text) if any_format else readers.read_ours(text)
        old_labels.upgrade(result)
        return result


@contextlib.contextmanager
def blaming(source: object) -> Iterator[None]:
    """Turn a failure to read or check a result into a UsageError that begins with where the result came from."""
    try:
        yield
    except UsageError as error:
        error.args = (f"{source}: {error}",)
        raise
    except (ValidationError, UnicodeEncodeError) as error:  # the second for a key with a lone surrogate
        raise UsageError(f"{source}: a damaged result: {one_line(error)}") from None
    except RecursionError:
        raise UsageError(f"{source}: a damaged result: it is nested too deeply") from None
