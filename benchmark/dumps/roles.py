"""Decides which events are operators, which are autograd's, and which only label or keep books."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping

import numpy as np

from benchmark.dumps import records
from benchmark.dumps.events import Column, Events
from benchmark.rules import aliases

# UNCLEAR is a bare word, which may be a label, an autograd Function or an extension's operator.
# WAIT is an event on a device that does no work, and EARLIER a kernel that was launched before the profile began.
IGNORED, ENGINE, NODE, OPERATOR, UNCLEAR, LAUNCH, KERNEL, WAIT, EARLIER = range(9)

ACCUMULATE_GRAD = "torch::autograd::AccumulateGrad"

_REGION = re.compile(r"Torch-Compiled Region|CompiledFunction$|## Call CompiledFxGraph")
_COMPILED = re.compile(rf"{_REGION.pattern}|triton_\w+$")
# The operators of torch.distributed. Its labels (`nccl:all_reduce`) are none: they can stay open until the work ends.
_COMMUNICATION = re.compile(r"(?:_?c10d\w*|symm_mem)::\w|record_param_comms$")
_COLLECTIVE_KERNEL = re.compile(r"(?:void )?(?:nccl|rccl|msccl)\w*Kernel")
# Vendors spell a wait as they like (`Stream Sync`, `event_wait`, `NOTIFY_WAIT`), but all from these words.
_WAITING = frozenset({"wait", "sync", "synchronize", "barrier", "fence", "marker", "record", "idle"})
_WAITED_FOR = frozenset(
    "and append command context cuda device event events for hip list notify on queue stream value ze".split()  # noqa: SIM905
)
_LONGEST_WAIT = 100  # kernels' names run to thousands of characters
_NAMESPACED = re.compile(r"\w+(?:::\w+)+(?:\.\w+)?$")


def is_region(name: str) -> bool:
    """Return whether an event is the forward call of code that torch.compile made."""
    return _REGION.match(name) is not None


def is_communication(name: str) -> bool:
    return _COMMUNICATION.match(name) is not None


def is_collective_kernel(name: str) -> bool:
    return _COLLECTIVE_KERNEL.match(name) is not None


def is_wait(name: str) -> bool:
    """Return whether an event on a device only waits, or marks a point to wait for."""
    if name in records.NOT_WORK:
        return True
    words = set(aliases.words_of(re.sub(r"[\W\d]+", "_", name[:_LONGEST_WAIT])))
    return bool(words & _WAITING) and words <= _WAITING | _WAITED_FOR


@functools.cache
def _never_operators() -> frozenset[str]:
    listed = aliases.entries("events")
    return frozenset(listed["bookkeeping"] + listed["wrappers"]) | records.NOT_WORK


def has_bare_names(names: Iterable[str]) -> bool:
    """Return whether a dump calls torch's operators `linear`, as before torch 1.6, and not `aten::linear`."""
    return not any(name.startswith("aten::") for name in names)


@functools.lru_cache(maxsize=8192)
def role_of(name: str, is_bare: bool) -> int:
    """Return the role that its name alone gives an event on the host. `is_bare` comes from `has_bare_names`."""
    if name.removeprefix(aliases.ENGINE_PREFIX) in _never_operators() or name.startswith("profiler::"):
        return IGNORED
    if name.startswith(aliases.ENGINE_PREFIX):
        return ENGINE
    if aliases.is_node(name):
        return NODE
    if _NAMESPACED.match(name) or _COMPILED.match(name) or is_communication(name):
        return OPERATOR
    if records.RUNTIME_CALL.match(name):
        return LAUNCH
    if name.isidentifier():
        return OPERATOR if is_bare and aliases.is_known(name) else UNCLEAR
    return IGNORED


def roles_of(events: Events, alias: Mapping[str, str]) -> Column:
    """Return the role of each event. A name that the user has given an alias is an operator, whatever it was."""
    names, source = events.names, events.source
    is_bare = has_bare_names(names)
    role = np.array([role_of(name, is_bare) for name in names], np.int8)[events.name]
    unclear = role == UNCLEAR
    if unclear.any():
        # An autograd Function has a sequence number or a node named after it; a label has neither.
        known = set(names)
        has_node = np.array([f"{name}Backward" in known for name in names])[events.name]
        role[unclear & ((events.sequence >= 0) | has_node)] = OPERATOR
        role[unclear & (events.sequence >= 0) & (events.forward_thread > 0)] = NODE
        # Dumps that show a label as an operator leave no way to tell the rest apart.
        steps = np.array([name.startswith(("ProfilerStep#", "Optimizer.")) for name in names])[events.name]
        mixed = (source == records.UNSORTED) | (steps & (source == records.OPERATOR)).any()
        role[(role == UNCLEAR) & mixed] = IGNORED
    labels = source == records.ANNOTATION
    if labels.any():
        role[labels & ~events.named(lambda name: bool(_COMPILED.match(name)) or is_communication(name))] = IGNORED
    if alias:
        named = np.array([name in alias for name in names], bool)[events.name]
        role[named & (role != NODE) & (role != ENGINE)] = OPERATOR
    role[source == records.LAUNCH] = LAUNCH
    on_device = np.flatnonzero(source == records.KERNEL)
    role[on_device] = np.where(events.named(is_wait, on_device), WAIT, KERNEL)
    role[_launched_earlier(events, role)] = EARLIER
    role[(source == records.DROPPED) | (source == records.FRAME) | (source == records.OVERHEAD)] = IGNORED
    return role


def _launched_earlier(events: Events, role: Column) -> Column:
    """Return the kernels that were still in the device's queue when the profile began.

    The runtime numbers its calls in order, so their ids are below that of the first call in the profile.
    """
    has_id = events.correlation != 0
    calls = np.flatnonzero((role == LAUNCH) & has_id)
    calls = calls[~events.is_copied(calls)]
    if not len(calls):
        return calls
    kernels = np.flatnonzero((role == KERNEL) & has_id)
    # Ids may wrap around, so they are counted from the first call's.
    first_id = events.correlation[calls[events.start[calls].argmin()]]
    kernels = kernels[events.correlation[kernels] - first_id < (events.correlation[calls] - first_id).min()]
    if not len(kernels):
        return kernels
    # A profiler may lose a launch and keep the operator around it.
    operator_ids = events.external[(role >= NODE) & (role <= UNCLEAR)]
    external = events.external[kernels]
    has_operator = np.isin(external, operator_ids) & (external != 0) & (external != events.correlation[kernels])
    return kernels[~has_operator]
