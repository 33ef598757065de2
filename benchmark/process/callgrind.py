"""Starts valgrind's callgrind, and reads its dumps. It counts instructions where the hardware's counters cannot.

A dump is text. `ob=` names a library and `fn=` a function, and each line that starts with a position gives a cost. The
cost line after `calls=` belongs to the function that is called, and not to the caller.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from functools import cache
from pathlib import Path

FOLDER_VARIABLE = "OPPERF_CALLGRIND"  # tells a worker where its dumps appear
_LONGEST_NAME = 110  # characters of a function's name, so that it fits a table
# The parts of a C++ name that are left out: its argument lists, and the namespaces that most functions share.
_ARGUMENTS = re.compile(r"\([^()]*\)( const)?|::\{lambda#\d+\}")
_NOISE = re.compile(r"^void |\b(?:at|native|c10|impl|detail|std|torch|AVX2|DEFAULT)::|(?<![\w>])::|::operator(?!\W*\w)")
# What these do depends on all that the process has allocated before, and not on the call.
_ALLOCATOR = re.compile(
    r"_int_\w+|_mid_memalign\S*|unlink_chunk\S*|sysmalloc\S*|systrim\S*|malloc_consolidate|alloc_perturb|tcache_\w+"
    r"|(__libc_)?(malloc|calloc|realloc|c?free|memalign)|posix_memalign|aligned_alloc"
)


def command(folder: str) -> list[str]:
    """Return the words that go before an interpreter's command, to run it under callgrind with dumps in `folder`.

    Instrumentation starts switched off, which makes the import of torch ten times as fast.
    """
    return [
        *("valgrind", "--tool=callgrind", "--quiet", "--instr-atstart=no", "--collect-atstart=no"),
        *("--compress-strings=no", "--separate-recs=1", "--read-inline-info=no", "--run-libc-freeres=no"),
        *("--trace-children=yes", "--trace-children-skip=*"),  # forks listen to vgdb, and other programs run freely
        f"--callgrind-out-file={folder.replace('%', '%%')}/%p",
        f"--vgdb-prefix={folder}/vgdb",
    ]


def switching_on(folder: str, pid: int) -> list[str]:
    """Return the command that switches instrumentation on in a process that runs under callgrind.

    The process has to keep running until this command ends, since it looks for such commands as it goes.
    """
    return ["vgdb", f"--vgdb-prefix={folder}/vgdb", f"--pid={pid}", "--max-invoke-ms=0", "instrumentation", "on"]


def take_dump(folder: str, pid: int) -> bytes:
    """Read and delete the one dump that a process has written."""
    (path,) = Path(folder).glob(f"{pid}.*")
    dump = path.read_bytes()
    path.unlink()
    return dump


def total_instructions(dump: bytes) -> int:
    """Return the count on a dump's `totals:` line."""
    return int(dump[dump.rindex(b"totals:") :].split()[1])


def own_counts(dump: bytes) -> Counter[str]:
    """Return the instructions that each function executes itself, without those of the C allocator.

    Call it in the parent: it is too slow to run under callgrind.
    """
    counts: Counter[str] = Counter()
    library = ""
    name = None
    is_call = False
    for line in filter(None, dump.decode(errors="replace").split("\n")):
        if line[0] in "0123456789+-*":
            if name and not is_call:
                counts[name] += int((line.split()[1:] or ["0"])[0])
            is_call = False
        elif line.startswith("calls="):
            is_call = True
        elif line.startswith("ob="):
            library = os.path.basename(line[3:].rstrip())
        elif line.startswith("fn="):
            name = _short_name(library, line[3:].rstrip())
    return counts


@cache
def _short_name(library: str, function: str) -> str | None:
    """Return a short name for a function, which is the same in two builds, or None for the C allocator's."""
    if library.startswith("libc.") and _ALLOCATOR.fullmatch(function):
        return None
    if function.startswith("0x"):
        return f"unnamed code in {library.partition('.')[0].strip('?') or 'memory'}"
    while (shorter := _ARGUMENTS.sub("", function)) != function:
        function = shorter
    function = _NOISE.sub("", function).replace("function_ref<void >::callback_fn", "loop")
    return function if len(function) <= _LONGEST_NAME else f"{function[: _LONGEST_NAME - 3]}..."
