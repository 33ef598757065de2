"""Says what limits a call's speed: overhead, memory, arithmetic or a transfer. This is the roofline model.

Each limit gives a least time for the call, and its *share* is that time over the measured one:

    overhead   the time of a trivial call
    memory     the bytes that the call must move / the machine's peak bandwidth
    compute    the FLOPs of its matrix products and convolutions / the machine's peak rate
    transfer   the bytes that it copies between host and device / the peak rate of such a copy

A call that moves 8 MB in 500 µs, on a machine that peaks at 20 GB/s, needs 400 µs for memory alone. So it is bound by
memory, with a share of 0.8. If no share reaches a half, the kind of operators in the call decides, or nothing is said.
"""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple

# A call with this share of a limit is bound by it, whatever it does.
_NEAR_SHARE = 0.5
# Below this share, a limit no longer explains the time of costly arithmetic.
_FAR_SHARE = 0.33
# Below this share, a limit does not explain even the time of the simplest arithmetic.
_VERY_FAR_SHARE = 0.1
# Only libraries of matrix products take longer than fifty trivial calls to set one call up.
_SET_UP_SHARE = 0.02
# A peak is a best time too, and as uncertain. A call that beats it by more has found a better way, and gets no share.
_MOST_SHARE = 1.05
# A call that beats the peak bandwidth by this factor does not move the bytes that were counted.
_IMPOSSIBLE_SHARE = 1.5
# Each further operator costs at least this share of a call from Python, since it may be called from C++.
_INNER_CALL_SHARE = 0.5
# Timing a smaller copy would measure the overhead of its call, not the bandwidth.
_LEAST_BYTES = 2**16
# The same on an accelerator, where the overhead is that of a launch.
_LEAST_DEVICE_BYTES = 2**25
# No bandwidth is measured on more than this.
_MOST_BYTES = 2**30
# From this many times the last-level cache, bandwidth no longer depends on the size.
_BEYOND_CACHE_FACTOR = 4
# This is too little data to take time, whatever is done with it.
TINY_BYTES = 1024
# Page faults that take this share of a call or a step are worth naming, and worth advice.
LARGE_FAULT_SHARE = 0.1


class Work(NamedTuple):
    """The bytes and the arithmetic of one call, as `measure.worker.limits.work` counts them."""

    bytes_moved: int  # the least that must move: inputs read once, and results written once
    flops: int | None  # None unless every operator's are known
    product_flops: int  # the part that is in products of this kind and dtype
    product_kind: str | None  # matmul or convolution
    product_dtype: str | None
    traffic_bytes: int  # what all its operators read and write, intermediate results included
    operators: int
    # What any of them does beyond simple element-wise arithmetic: costly element-wise "math", another "algorithm",
    # "moves" or sums data, "jumps" through memory, or is "opaque" because it is not one of torch's own.
    traits: tuple[str, ...]
    in_place: bool = False  # much of what it writes it has just read, which is cheaper than writing elsewhere
    crossing_bytes: int = 0  # copied between the host and a device


class Limit(StrEnum):
    """A kind of peak that can be measured on a machine."""

    OVERHEAD = "overhead"
    MEMORY = "memory"
    MEMORY_IN_PLACE = "memory in place"
    TRANSFER = "transfer"
    MATMUL = "matmul"
    CONVOLUTION = "convolution"


class Peak(NamedTuple):
    """Names one of the machine's peaks: µs of a trivial pass, GB/s on so many bytes, or GFLOP/s in a dtype."""

    limit: Limit
    detail: str | int  # the pass, the number of bytes, or the dtype


class Roofline(NamedTuple):
    """A call's rates, what bounds it, and the share of that limit which it reaches."""

    gb_per_s: float | None = None
    gflop_per_s: float | None = None
    bound: str | None = None
    limit_share: float | None = None


class Peaks(NamedTuple):
    """The measured peaks that one pass is set against. A peak is None if it is unknown or does not concern the pass."""

    overhead_us: float  # of a trivial pass in this direction
    call_us: float  # of a trivial forward call
    gb_per_s: float | None = None
    gflop_per_s: float | None = None
    transfer_gb_per_s: float | None = None


def size_class(size: int, device: str | None, cache_bytes: int | None) -> int:
    """Return the bytes on which to measure the peak bandwidth, for a call that moves `size` bytes.

    It is a power of two, rounded down: a smaller working set is never slower, so its peak is still a limit.
    """
    least = _LEAST_BYTES if device == "cpu" else _LEAST_DEVICE_BYTES
    most = min(_BEYOND_CACHE_FACTOR * cache_bytes, _MOST_BYTES) if cache_bytes and device == "cpu" else _MOST_BYTES
    return 1 << (max(min(size, most), least).bit_length() - 1)


def needed_peaks(work: Work, direction: str, device: str | None, cache_bytes: int | None) -> dict[str, Peak]:
    """Return the peaks that could limit a pass which does this work, by their fields in `Peaks`."""
    needed = {"overhead_us": Peak(Limit.OVERHEAD, direction), "call_us": Peak(Limit.OVERHEAD, "forward")}
    if work.traffic_bytes > TINY_BYTES:
        size = size_class(work.bytes_moved, device, cache_bytes)
        needed["gb_per_s"] = Peak(Limit.MEMORY_IN_PLACE if work.in_place else Limit.MEMORY, size)
        if work.product_kind and work.product_dtype and work.bytes_moved > TINY_BYTES:
            needed["gflop_per_s"] = Peak(Limit(work.product_kind), work.product_dtype)
        if work.crossing_bytes > TINY_BYTES and device != "cpu":
            needed["transfer_gb_per_s"] = Peak(Limit.TRANSFER, size_class(0, device, None))
    return needed


def find_bound(
    work: Work, peaks: Peaks, wall_us: float, device_us: float | None = None
) -> tuple[str | None, float | None]:
    """Return what bounds a call and the share of that limit which it reaches, each None where nothing shows it.

    `device_us` is the time of an accelerator's kernels. Overhead is the host's, so it is always judged by `wall_us`.
    """
    busy_us = device_us or wall_us
    overhead_us = peaks.overhead_us + max(work.operators - 1, 0) * peaks.call_us * _INNER_CALL_SHARE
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
    if (is_tiny and "opaque" not in work.traits) or busy_us < wall_us * _NEAR_SHARE:
        return "overhead", share_if_plausible(shares["overhead"])
    bound = max(shares, key=lambda name: shares[name])
    share = shares[bound]
    if share > _IMPOSSIBLE_SHARE and bound == "memory":
        return None, None
    if share >= _NEAR_SHARE or bound in ("compute", "transfer"):
        return bound, share_if_plausible(share)
    if shares["memory"] * work.traffic_bytes >= _NEAR_SHARE * work.bytes_moved > 0:  # busy with intermediate results
        return "memory", shares["memory"]
    return _bound_by_traits(work, bound, share)


def share_if_plausible(share: float) -> float | None:
    """Return the share, or None if the call has clearly beaten the peak."""
    return share if share <= _MOST_SHARE else None


def _bound_by_traits(work: Work, nearest: str, share: float) -> tuple[str | None, float | None]:
    """Return the bound and share of a call that is far from every limit, by the kind of operators that it runs.

    No peak says how fast a logarithm or a sort could be, so such a call is bound by compute without a share.
    """
    traits = set(work.traits)
    if share >= _FAR_SHARE:
        return nearest, share
    if "opaque" in traits or ("jumps" in traits and traits & {"math", "algorithm"}):
        return None, None
    if "algorithm" in traits:  # on little data, setting it up may be what takes the time
        outlasts_set_up = share < _SET_UP_SHARE and not work.product_flops
        bound = "compute" if nearest == "memory" or outlasts_set_up else None
        return bound, None
    if "math" in traits:
        # A chain of operators on little data also pays for the Python between them, which no limit counts.
        is_mostly_calls = work.operators > 1 and nearest == "overhead" and share >= _VERY_FAR_SHARE
        return None if is_mostly_calls else "compute", None
    if share >= _VERY_FAR_SHARE or (traits and nearest == "memory"):
        return nearest, share
    if nearest == "memory":
        return "compute", None
    return None, None
