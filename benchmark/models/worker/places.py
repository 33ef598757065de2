"""Tracks which submodule, and which line of the user's code, is running, and marks that in a profile.

Whenever the place changes, an empty annotation "opperf place N" goes into the profile. Each operator then belongs to
the place of the last mark before it.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.autograd import profiler

from benchmark.base.publishing import public_path
from benchmark.process.messages import Place

_NAMELESS = "<no file>"  # a cell's or a script's code, which goes by its function's name
_MARK = "opperf place "
_LIBRARIES = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}"


@cache
def file_name(path: str) -> str | None:
    """Return the name to show for a source file, or None for code of Python, torch or opperf."""
    _, packages, within_packages = path.rpartition(f"-packages{os.sep}")
    is_pythons = path.startswith(sysconfig.get_path("stdlib")) and not packages
    if is_pythons or path.startswith((*_LIBRARIES, "<opperf>", "<frozen", "<eval_with_key")):
        return None
    if packages:
        return within_packages
    if path.startswith("<") or "ipykernel_" in path:
        return _NAMELESS
    return public_path(path)


def is_library_frame(frame: FrameType) -> bool:
    """Return whether a frame runs code of torch or opperf, or code that they have generated."""
    return frame.f_code.co_filename.startswith((*_LIBRARIES, "<opperf>", "<eval_with_key"))


def users_frame() -> FrameType | None:
    """Return the innermost frame of the user's own code."""
    frame = inspect.currentframe()
    while frame and (
        file_name(frame.f_code.co_filename) is None or str(frame.f_globals.get("__name__")).startswith("triton.")
    ):
        frame = frame.f_back
    return frame


def source_line(frame: FrameType) -> str:
    """Return a frame's position as FILE:NUMBER, or as FUNCTION:NUMBER for code without a file."""
    file = file_name(frame.f_code.co_filename)
    return f"{frame.f_code.co_qualname if file == _NAMELESS else file}:{frame.f_lineno}"


class PlaceTracker:
    """Follows a running model, and knows its current `Place`.

    `names` are the paths of its submodules, by `id`. Without `leaves_marks`, nothing goes into the profile.
    """

    def __init__(self, names: Mapping[int, str], leaves_marks: bool = True) -> None:
        self._names = names
        self._leaves_marks = leaves_marks
        self._numbers: dict[Place, int] = {}
        self._stack = [Place()]
        self._marked = Place()

    @contextlib.contextmanager
    def marking(self, follows_callers: bool = False) -> Iterator[None]:
        """Follow the code within the block, by Python's tracing.

        Hooks or a mode of torch's would turn off its fast paths, and so change what is profiled.
        With `follows_callers`, the user's functions that are already running are followed too.
        """
        if follows_callers:
            for frame, _ in reversed(list(traceback.walk_stack(inspect.currentframe()))):
                if file_name(frame.f_code.co_filename):
                    self._stack.append(Place(line=source_line(frame)))
                    frame.f_trace = self._trace_line
        earlier = sys.gettrace()
        sys.settrace(self._trace_call)
        try:
            yield
        finally:
            sys.settrace(earlier)

    @property
    def current(self) -> Place:
        return self._stack[-1]

    def marked_by(self, annotation: str) -> Place | None:
        """Return the place that an annotation in the profile stands for, or None if it is not a mark."""
        return list(self._numbers)[int(annotation.removeprefix(_MARK))] if annotation.startswith(_MARK) else None

    def _trace_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Handle the start of a function: follow it if it is the user's or a `forward`, and note its module."""
        code = frame.f_code
        if code.co_name != "forward" and file_name(code.co_filename) is None:
            return None
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        module = self._names.get(id(first), self._stack[-1].module)
        self._stack.append(self._stack[-1]._replace(module=module))
        return self._trace_line

    def _trace_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Handle a line or a return in a followed function: update the place, and mark it if it has changed."""
        if event == "return":
            self._stack.pop()
        elif file_name(frame.f_code.co_filename):
            self._stack[-1] = self._stack[-1]._replace(line=source_line(frame))
        if self._leaves_marks and self._stack[-1] != self._marked:
            self._marked = self._stack[-1]
            with profiler.record_function(f"{_MARK}{self._numbers.setdefault(self._marked, len(self._numbers))}"):
                pass
        return self._trace_line
