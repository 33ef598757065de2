"""The verdict where a side has no time, because it failed, was skipped or does not exist.

If only B lacks a time, the change has broken or removed the case. If only A does, the case is new. If both do, nothing
can be said, unless B is the first to try the case and fails.
"""

from __future__ import annotations

from typing import NamedTuple

from benchmark.base.vocabulary import Status, Verdict

# The verdict for each status of B, where A has a time. Any other status is a failure.
_VERDICT_WITHOUT_B: dict[str, Verdict] = {
    Status.TIMEOUT: Verdict.SLOWER,
    Status.SKIPPED: Verdict.MISSING,
    Status.ABSENT: Verdict.MISSING,
    Status.MISMATCH: Verdict.MISMATCH,
}
_UNTRIED = (Status.ABSENT, Status.SKIPPED)


class SideStatus(NamedTuple):
    """The status of one side, with the reason if it was not measured."""

    status: str
    reason: str | None = None

    def describe(self, side: str) -> str:
        """Return the status in words, for the side of this name."""
        if self.status == Status.ABSENT:
            return f"not in {side}"
        return f"{self.status} on {side}: {self.reason}" if self.reason else f"{self.status} on {side}"


def verdict_without_time(
    a: SideStatus, b: SideStatus, names: tuple[str, str] = ("A", "B"), direction: str = "forward"
) -> tuple[Verdict, str] | None:
    """Return the verdict and its reason where a side has no time, or None if both have one."""
    name_a, name_b = names
    if a.status == b.status == Status.OK:
        return None
    if a.status == Status.OK and b.status == Status.ABSENT and direction == "backward":
        return Verdict.MISSING, f"{name_b} has no backward pass"
    if a.status == Status.OK:
        return _VERDICT_WITHOUT_B.get(b.status, Verdict.FAILED), b.describe(name_b)
    if b.status == Status.OK:
        return Verdict.NEW, a.describe(name_a)
    if a.status in _UNTRIED and b.status not in _UNTRIED:
        verdict = Verdict.MISMATCH if b.status == Status.MISMATCH else Verdict.FAILED
        return verdict, b.describe(name_b)
    if a.status == b.status != Status.ABSENT:
        return Verdict.UNSURE, b.describe("both sides")
    return Verdict.UNSURE, f"{a.describe(name_a)}; {b.describe(name_b)}"
