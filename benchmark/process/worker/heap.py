"""Puts glibc's heap into the states that an ordinary program meets, whatever this process has run before.

glibc maps a block of 32 MB or more from the kernel, and unmaps it when it is freed, so each use takes page faults.
Smaller blocks come from the heap. When more than twice the largest block lies free at the heap's top, glibc returns
that memory to the kernel, unless some small object happens to lie above it. So a call that holds several blocks at once
has two steady states, and a program's history decides between them:

- *reused*: the heap keeps its pages, and the call takes no page faults in it;
- *returned*: the pages go back after each call, and the next call faults them in again.

A worker stays in the first state, and enters the second on request. Earlier cases leave free areas in its heap that a
fresh program would not have. Those that could serve a block of 32 MB are filled while a call that needs one is timed.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import platform
import time
from collections.abc import Iterator
from functools import cache

import torch

from benchmark.measure.worker import reference
from benchmark.process.worker import host

MAPPED_BYTES = 32 * 2**20  # the highest that glibc's own threshold for mapping a block rises to
# The parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1  # free memory at the heap's top beyond this goes back to the kernel
_M_TOP_PAD = -2  # the heap grows by this much more than is needed
_M_MMAP_THRESHOLD = -3  # a block of this size or more is mapped, unless a free area can serve it
_M_MMAP_MAX = -4  # the most blocks that may be mapped at once
_NEVER = -1  # as the threshold for trimming
_IS_MMAPPED = 2  # a bit of the size that glibc keeps in the word before a block
_WARM_STEP_BYTES = 16 * 2**20  # how much the heap grows at a time under --allocator warm
_TUNING_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_")
_TOUCHED_BYTES = 256  # written in each page, to fault it in
_FAULT_TRIES = 8  # measurements of a page fault's cost, of which the lowest counts
_PATIENCE_SECONDS = 0.05  # how long each of them waits for a core at full speed


@cache
def _libc() -> ctypes.CDLL:
    """Return the C library, with the types of `malloc` and `free` declared."""
    libc = ctypes.CDLL(None)
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    return libc


@cache
def is_glibc() -> bool:
    """Return whether glibc's own malloc is in use, and not one that is preloaded in its place."""
    if platform.libc_ver()[0] != "glibc":
        return False
    in_use, own = (ctypes.cast(ctypes.CDLL(name).malloc, ctypes.c_void_p).value for name in (None, "libc.so.6"))
    return in_use == own


def can_be_steered() -> bool:
    """Return whether the heap can be put into the two states. Not so if the user has tuned or replaced malloc."""
    is_tuned = any(name in os.environ for name in _TUNING_VARIABLES)
    return is_glibc() and not is_tuned and "glibc.malloc." not in os.environ.get("GLIBC_TUNABLES", "")


def keep_pages() -> None:
    """Keep all freed memory in the process, even large blocks, so that a steady loop takes no page faults."""
    _libc().mallopt(_M_MMAP_MAX, 0)
    _libc().mallopt(_M_TRIM_THRESHOLD, _NEVER)
    _libc().mallopt(_M_TOP_PAD, _WARM_STEP_BYTES)


def return_pages() -> None:
    """Return the heap's free pages to the kernel."""
    if is_glibc():
        _libc().malloc_trim(0)


def take_page_faults(count: int) -> float:
    """Fault so many pages in and give them back, and return the microseconds that this takes."""
    start = time.perf_counter_ns()
    with mmap.mmap(-1, count * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):  # the kernel has no huge pages
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        # Enough of each page that torch shares the work among its threads, as it does an operator's.
        torch.frombuffer(memory, dtype=torch.uint8).view(count, -1)[:, :_TOUCHED_BYTES].fill_(1)
    return (time.perf_counter_ns() - start) / 1000


def timed_return_ns() -> int:
    """Give the heap's free pages back to the kernel, and return the time of that, less that of an empty try."""
    start = time.perf_counter_ns()
    return_pages()
    middle = time.perf_counter_ns()
    return_pages()
    return max((middle - start) - (time.perf_counter_ns() - middle), 0)


class _Heap:
    """The state of this process's heap. `HEAP` is the one instance."""

    def __init__(self) -> None:
        self.is_steered = False
        self._maps_blocks = False
        self._fillers: list[int] = []  # the addresses of the blocks that occupy its free areas

    def steer(self) -> None:
        """Take control of the heap, and put it into the reused state."""
        self.is_steered = True
        _libc().mallopt(_M_MMAP_THRESHOLD, MAPPED_BYTES)
        _libc().mallopt(_M_TRIM_THRESHOLD, _NEVER)

    def prepare_for(self, maps_blocks: bool) -> None:
        """Get ready for a call that allocates blocks of 32 MB or more, or for one that does not."""
        if not self.is_steered or maps_blocks == self._maps_blocks:
            return
        self._maps_blocks = maps_blocks
        # A top that never shrank would come to serve the large blocks, so they get the most that glibc ever keeps.
        _libc().mallopt(_M_TRIM_THRESHOLD, 2 * MAPPED_BYTES if maps_blocks else _NEVER)
        if maps_blocks:
            self._fill_areas(MAPPED_BYTES)
        else:
            self._free_fillers()

    @contextlib.contextmanager
    def mapping_from(self, size: int) -> Iterator[None]:
        """Within this, the heap starts with no free pages, and each block of at least `size` bytes is mapped."""
        self.prepare_for(maps_blocks=False)
        return_pages()
        _libc().mallopt(_M_MMAP_THRESHOLD, size)
        self._fill_areas(size)
        try:
            yield
        finally:
            self._free_fillers()
            self.steer()

    def _fill_areas(self, size: int) -> None:
        """Occupy every free area that could serve a block of `size` bytes, so that the next such block is mapped.

        The fillers are never written to, so they take no memory.
        """
        while block := _libc().malloc(size):
            if ctypes.c_size_t.from_address(block - ctypes.sizeof(ctypes.c_size_t)).value & _IS_MMAPPED:
                _libc().free(block)
                return
            self._fillers.append(block)

    def _free_fillers(self) -> None:
        while self._fillers:
            _libc().free(self._fillers.pop())


HEAP = _Heap()


def page_fault_us(limit_us: float = math.inf) -> float:
    """Measure what one page fault adds to an operator, with the unmapping of its page.

    It waits a while for the reference loop to take less than `limit_us`.
    """
    return min(_measure_page_fault_us(limit_us) for _ in range(_FAULT_TRIES))


def _measure_page_fault_us(limit_us: float) -> float:
    """Fill fresh pages twice. Only the first fill faults, so the difference is the cost of the faults."""
    reference.wait_for_full_speed(limit_us, _PATIENCE_SECONDS)
    memory = mmap.mmap(-1, MAPPED_BYTES, flags=mmap.MAP_PRIVATE)
    if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" and host.huge_pages():  # as torch's allocator then does
        memory.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(memory, dtype=torch.int32)
    faults_before = host.page_faults()
    marks = [time.perf_counter_ns()]
    for _ in range(2):
        tensor.fill_(1)
        marks.append(time.perf_counter_ns())
    faults = host.page_faults() - faults_before
    del tensor
    memory.close()
    unmapping_ns = time.perf_counter_ns() - marks[2]
    first_ns = marks[1] - marks[0]
    second_ns = marks[2] - marks[1]
    return max(first_ns - second_ns + unmapping_ns, 0) / 1000 / max(faults, 1)
