"""What limits a call: its time against the least that overhead, memory and arithmetic would take."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

# A call this near a limit is bound by it, whatever it does.
_NEAR = 0.5
# Below these shares a limit no longer explains the time: of costly arithmetic, and of the simplest.
_FAR, _VERY_FAR = 0.33, 0.1
# Only libraries of products take longer than fifty trivial calls to set one call up.
_SET_UP = 0.02
# A peak is a best time too, and as uncertain. A call that beats it by more has found a better way, and has no share of
# it; one that beats it by far does not move the bytes that were counted.
_BEYOND, _FAR_BEYOND = 1.05, 1.5
_INNER_CALL = 0.5  # of a call from Python: a further operator may be called from C++
# A smaller stream would measure the overhead of its call, or on an accelerator of its launch.
_LEAST_BYTES, _LEAST_DEVICE_BYTES = 2**16, 2**25
_MOST_BYTES = 2**30
_BEYOND_CACHE = 4  # times the last-level cache, from where bandwidth no longer depends on the size
TINY_BYTES = 1024  # too little data to take time, whatever is done with it


class Work(NamedTuple):
    """Of one call."""

    bytes_moved: int
    flops: int | None  # None unless every operator's are known
    product_flops: int  # the part that is in products of this kind and dtype
    product_kind: str | None  # matmul or convolution
    product_dtype: str | None
    traffic_bytes: int  # what all its operators read and write, intermediate results included
    operators: int
    # What any of them does beyond simple element-wise arithmetic: costly element-wise "math", another "algorithm",
    # "moves" or sums data, "jumps" through memory, or is "opaque" to us.
    traits: tuple[str, ...]
    in_place: bool = False  # much of what it writes it has just read, which is cheaper than writing elsewhere
    crossing_bytes: int = 0  # copied between the host and a device


class Limit(StrEnum):
    OVERHEAD = "overhead"
    MEMORY = "memory"
    MEMORY_IN_PLACE = "memory in place"
    TRANSFER = "transfer"
    MATMUL = "matmul"
    CONVOLUTION = "convolution"


class Peak(NamedTuple):
    """Which of the machine's peaks: µs of a trivial pass, GB/s on so many bytes, or GFLOP/s in a dtype."""

    limit: Limit
    detail: str | int


class Roofline(NamedTuple):
    """A call's rates, what bounds it, and the share of that limit which it reaches."""

    gb_per_s: float | None = None
    gflop_per_s: float | None = None
    bound: str | None = None
    limit_share: float | None = None


class Peaks(NamedTuple):
    """None for one that is unknown or of no concern to the call."""

    overhead_us: float  # of a trivial pass in this direction
    call_us: float  # of a trivial forward call
    gb_per_s: float | None = None
    gflop_per_s: float | None = None
    transfer_gb_per_s: float | None = None


def size_class(size: int, device: str | None, cache_bytes: int | None) -> int:
    """A power of two, rounded down: a smaller working set is never slower, so its peak is still a limit."""
    least = _LEAST_BYTES if device == "cpu" else _LEAST_DEVICE_BYTES
    most = min(_BEYOND_CACHE * cache_bytes, _MOST_BYTES) if cache_bytes and device == "cpu" else _MOST_BYTES
    return 1 << (max(min(size, most), least).bit_length() - 1)


def find_bound(
    work: Work, peaks: Peaks, wall_us: float, device_us: float | None = None
) -> tuple[str | None, float | None]:
    """The bound and the share of that limit which the call reaches, each None where the evidence gives none.

    `device_us` is the time of an accelerator's kernels. Overhead is the host's, so it is always judged by the wall.
    """
    busy_us = device_us or wall_us
    overhead_us = peaks.overhead_us + max(work.operators - 1, 0) * peaks.call_us * _INNER_CALL
    shares = {
        "overhead": overhead_us / wall_us,
        "memory": work.bytes_moved / 1000 / peaks.gb_per_s / busy_us if peaks.gb_per_s else 0,
        "compute": work.product_flops / 1000 / peaks.gflop_per_s / busy_us if peaks.gflop_per_s else 0,
    }
    if work.crossing_bytes > TINY_BYTES:
        if not peaks.transfer_gb_per_s:
            return None, None
        shares["transfer"] = work.crossing_bytes / 1000 / peaks.transfer_gb_per_s / busy_us
    is_tiny = work.traffic_bytes <= TINY_BYTES * max(work.operators, 1) and work.bytes_moved <= TINY_BYTES
    if (is_tiny and "opaque" not in work.traits) or busy_us < wall_us * _NEAR:
        return "overhead", _unless_beyond(shares["overhead"])
    bound = max(shares, key=lambda name: shares[name])
    share = shares[bound]
    if share > _FAR_BEYOND and bound == "memory":
        return None, None
    if share >= _NEAR or bound in ("compute", "transfer"):
        return bound, _unless_beyond(share)
    if shares["memory"] * work.traffic_bytes >= _NEAR * work.bytes_moved > 0:  # busy with intermediate results
        return "memory", shares["memory"]
    return _far_from_limits(work, bound, share)


def _unless_beyond(share: float) -> float | None:
    return share if share <= _BEYOND else None


def _far_from_limits(work: Work, nearest: str, share: float) -> tuple[str | None, float | None]:
    """No peak says how fast a logarithm or a sort could be, so such a call is bound by compute without a share."""
    traits = set(work.traits)
    if share >= _FAR:
        return nearest, share
    if "opaque" in traits or ("jumps" in traits and traits & {"math", "algorithm"}):
        return None, None
    if "algorithm" in traits:  # on little data, setting it up may be what takes the time
        is_long = share < _SET_UP and not work.product_flops
        return "compute" if nearest == "memory" or is_long else None, None
    if "math" in traits:
        return "compute", None
    if share >= _VERY_FAR or (traits and nearest == "memory"):
        return nearest, share
    return "compute" if nearest == "memory" else None, None
