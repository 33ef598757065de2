"""A worker's side of the exchange with its parent, in which each request gets one reply.

A handler normally returns its reply. But pytest calls opperf, where all other code is called by opperf. So a handler
can also reply early and go on serving from deep inside its own call, on the thread and under the modes of the test that
is under way.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from benchmark.process import affinity
from benchmark.process.channel import Channel
from benchmark.process.requests import Request

Function = TypeVar("Function", bound=Callable[..., Any])


def with_room_for_frames(function: Function) -> Function:
    """Give a function so large a frame that it starts a new chunk of CPython's stack, with 1 MB to spare.

    CPython keeps frames in chunks of 16 kB, and maps and unmaps a chunk for each call that crosses the end of one. That
    adds over 10 µs to every call made from an unlucky depth.
    """
    function.__code__ = function.__code__.replace(co_stacksize=2**17)
    return function


class Conversation:
    """The loop that receives requests, passes each to `answer`, and sends back what that returns."""

    def __init__(self, channel: Channel, answer: Callable[[Request[Any]], Any]) -> None:
        self._channel = channel
        self._answer = answer
        self._request, self._stays_on_core = channel.receive()

    @with_room_for_frames
    def serve(self, until: tuple[type, ...] = ()) -> None:
        """Answer requests until one of these kinds comes, which is left for an outer loop."""
        while not isinstance(request := self._request, until):
            reply = self._answer(request)
            if request is self._request:  # else its handler has answered early
                self._reply(reply)

    def reply_and_serve(self, until: tuple[type, ...]) -> None:
        """Answer the request under way with None, and serve the next ones without leaving its handler."""
        self._reply(None)
        self.serve(until)

    def reply_and_exit(self, reply: Any) -> NoReturn:
        """Answer the request under way, and end the process without unwinding the code that is running."""
        try:
            self._channel.send((reply, None))
        finally:
            os._exit(0)

    def _reply(self, reply: Any) -> None:
        """Send a reply, and wait for the next request. If the parent wants that, both wait on this core."""
        core = affinity.current_core() if self._stays_on_core else None
        with affinity.pinned(core):
            self._channel.send((reply, core))
            self._request, self._stays_on_core = self._channel.receive()
