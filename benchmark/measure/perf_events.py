"""The hardware's count of instructions, through Linux's perf events. Most virtual machines have none."""

from __future__ import annotations

import ctypes
import os
import platform
import struct
import sys

INSTRUCTIONS = (0, 1)  # the event's type and number: PERF_TYPE_HARDWARE and PERF_COUNT_HW_INSTRUCTIONS
# The number of the system call perf_event_open, which the C library has no function for.
_SYSTEM_CALLS = {"x86_64": 298, "aarch64": 241, "riscv64": 241, "ppc64le": 319, "s390x": 331}
_ATTRIBUTES = struct.Struct("IIQ24xQ16x")  # perf_event_attr in its first version: type, size, event and flags
_PINNED = 1 << 2  # a counter that is not pinned may count only part of the time
_NO_KERNEL = 1 << 5  # exclude_kernel
_NO_HYPERVISOR = 1 << 6  # exclude_hv
_CLOSE_ON_EXEC = 8  # PERF_FLAG_FD_CLOEXEC


def open_counter() -> int | None:
    """Return a file descriptor that counts this thread's instructions in user space, or None if there is none."""
    if sys.platform != "linux" or (number := _SYSTEM_CALLS.get(platform.machine())) is None:
        return None
    kind, event = INSTRUCTIONS
    attributes = _ATTRIBUTES.pack(kind, _ATTRIBUTES.size, event, _PINNED | _NO_KERNEL | _NO_HYPERVISOR)
    descriptor = ctypes.CDLL(None).syscall(number, ctypes.create_string_buffer(attributes), 0, -1, -1, _CLOSE_ON_EXEC)
    return descriptor if descriptor >= 0 else None


def read(descriptor: int) -> int:
    """Return the instructions that an open counter has counted so far."""
    return struct.unpack("Q", os.read(descriptor, 8))[0]


def is_available() -> bool:
    """Return whether this machine has a counter that opens and really counts."""
    if (descriptor := open_counter()) is None:
        return False
    try:
        return read(descriptor) < read(descriptor)
    except struct.error:  # others hold all of the counters
        return False
    finally:
        os.close(descriptor)
