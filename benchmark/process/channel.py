"""Messages between opperf's own processes, over a socket pair that only they hold."""

from __future__ import annotations

import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("<Q")
_PROTOCOL = 5  # fixed, because the two ends may be different Pythons


class Channel:
    """One end of a connection that carries Python objects, each as its length and then its pickle."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, _PROTOCOL)
        self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        """Wait for the next message and return it.

        Raises EOFError when the other end is gone, and TimeoutError after the socket's time-out.
        """
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, count: int) -> bytearray:
        """Read exactly `count` bytes."""
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            received = self.socket.recv_into(rest)
            if not received:
                raise EOFError
            rest = rest[received:]
        return data

    def close(self) -> None:
        self.socket.close()
