"""Splits each call of transformers' `generate` into prefill and decode, for the profiler and by the clock.

Prefill lasts from the call's start until the first new token is chosen, and decode from there to its end. `generate`
checks its stopping criteria after each token, which is how that moment is seen without adding an operator.
"""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from torch.autograd import profiler

from benchmark.process.messages import GenerationTime


class GenerationWatch:
    """Labels the phases of the calls of `generate`, and adds their times to `times`. `wait` waits for the device."""

    def __init__(self, wait: Callable[[], None] | None) -> None:
        self.times: list[GenerationTime] = []
        self._wait = wait or (lambda: None)
        self._label = contextlib.ExitStack()
        self._depth = 0  # of calls of `generate`; an assistant model's lie inside the main one's
        self._first_token_ns = 0
        self._lengths: list[int] = []  # of the sequences after each step

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the calls within the block, if the program has loaded that part of transformers."""
        utils = sys.modules.get("transformers.generation.utils")
        with contextlib.ExitStack() as stack:
            if utils is not None:
                criteria = utils.StoppingCriteriaList
                stack.enter_context(patch.object(criteria, "__call__", self._noting_tokens(criteria.__call__)))
                # Replacing the function inside its decorator also reaches a `model.generate` that was bound earlier.
                decorated = utils.GenerationMixin.generate
                for cell in decorated.__closure__ or ():
                    if (generate := cell.cell_contents) is decorated.__wrapped__:
                        stack.callback(setattr, cell, "cell_contents", generate)
                        cell.cell_contents = self._in_phases(generate)
            yield

    def _in_phases(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        """Return `generate` with its phases labelled and timed."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            try:
                with self._outermost_call() if self._depth == 1 else contextlib.nullcontext():
                    return generate(*args, **kwargs)
            finally:
                self._depth -= 1

        return watched

    @contextlib.contextmanager
    def _outermost_call(self) -> Iterator[None]:
        self._lengths = []
        start_ns = self._now_ns()
        with self._label:
            self._label.enter_context(profiler.record_function("prefill"))
            yield
        if self._lengths:
            first_us = (self._first_token_ns - start_ns) / 1000
            decode_us = (self._now_ns() - self._first_token_ns) / 1000
            self.times.append(GenerationTime(first_us, decode_us, self._lengths[-1] - self._lengths[0]))

    def _noting_tokens(self, check: Callable[..., Any]) -> Callable[..., Any]:
        """Return the check of the stopping criteria, which now also notes that a step has ended."""

        def noting(criteria: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
            if self._depth == 1:
                if not self._lengths:
                    self._first_token_ns = self._now_ns()
                    self._label.close()
                    self._label.enter_context(profiler.record_function("decode"))
                self._lengths.append(input_ids.shape[-1])
            return check(criteria, input_ids, *args, **kwargs)

        return noting

    def _now_ns(self) -> int:
        self._wait()
        return time.perf_counter_ns()
