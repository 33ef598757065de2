"""The verdict where a side has no time."""

from __future__ import annotations

from typing import NamedTuple

from benchmark.base.vocabulary import Status, Verdict

# By the status of B, where A has a time. Any other status is a failure.
_WITHOUT_B: dict[str, Verdict] = {
    Status.TIMEOUT: Verdict.SLOWER,
    Status.SKIPPED: Verdict.MISSING,
    Status.ABSENT: Verdict.MISSING,
    Status.MISMATCH: Verdict.MISMATCH,
}


class SideStatus(NamedTuple):
    """How one side fared."""

    status: str
    reason: str | None = None

    def on(self, side: str) -> str:
        if self.status == Status.ABSENT:
            return f"not in {side}"
        return f"{self.status} on {side}: {self.reason}" if self.reason else f"{self.status} on {side}"


def verdict_without_time(
    a: SideStatus, b: SideStatus, names: tuple[str, str] = ("A", "B"), direction: str = "forward"
) -> tuple[Verdict, str] | None:
    """The verdict and its reason where a side has no time. None if both have one."""
    if a.status == b.status == Status.OK:
        return None
    if a.status == Status.OK and b.status == Status.ABSENT and direction == "backward":
        return Verdict.MISSING, f"{names[1]} has no backward pass"
    if a.status == Status.OK:
        return _WITHOUT_B.get(b.status, Verdict.FAILED), b.on(names[1])
    if b.status == Status.OK:
        return Verdict.NEW, a.on(names[0])
    untried = (Status.ABSENT, Status.SKIPPED)
    if a.status in untried and b.status not in untried:
        return Verdict.MISMATCH if b.status == Status.MISMATCH else Verdict.FAILED, b.on(names[1])
    is_alike = a.status == b.status != Status.ABSENT
    return Verdict.UNSURE, b.on("both sides") if is_alike else f"{a.on(names[0])}; {b.on(names[1])}"
