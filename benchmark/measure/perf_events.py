"""The hardware's count of instructions, through Linux's perf events. Most virtual machines have none."""

from __future__ import annotations

import ctypes
import os
import platform
import struct
import sys

INSTRUCTIONS = (0, 1)  # the event's type and number
_SYSTEM_CALLS = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "ppc64le": 319, "s390x": 331}
_ATTRIBUTES = struct.Struct("IIQ24xQ16x")  # perf_event_attr in its first version: type, size, event and flags
_PINNED, _NO_KERNEL, _NO_HYPERVISOR = 1 << 2, 1 << 5, 1 << 6  # one that is not pinned may count only part of the time
_CLOSE_ON_EXEC = 8


def open_counter() -> int | None:
    """A file descriptor that counts for this thread, in user space."""
    if sys.platform != "linux" or (number := _SYSTEM_CALLS.get(platform.machine())) is None:
        return None
    kind, event = INSTRUCTIONS
    attributes = _ATTRIBUTES.pack(kind, _ATTRIBUTES.size, event, _PINNED | _NO_KERNEL | _NO_HYPERVISOR)
    descriptor = ctypes.CDLL(None).syscall(number, ctypes.create_string_buffer(attributes), 0, -1, -1, _CLOSE_ON_EXEC)
    return descriptor if descriptor >= 0 else None


def read(descriptor: int) -> int:
    return struct.unpack("Q", os.read(descriptor, 8))[0]


def is_available() -> bool:
    if (descriptor := open_counter()) is None:
        return False
    try:
        return read(descriptor) < read(descriptor)
    except struct.error:  # others hold all of the counters
        return False
    finally:
        os.close(descriptor)
