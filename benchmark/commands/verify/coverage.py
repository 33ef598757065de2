"""The check `coverage`: whether enough was tried for a pass to mean something, and what was left out."""

from __future__ import annotations

import statistics
from collections.abc import Collection, Mapping, Sequence

from benchmark.base.units import plural
from benchmark.base.vocabulary import CheckName, CheckVerdict
from benchmark.commands.verify.trial_runner import CheckResult

OF_OTHER_INPUTS = (CheckName.VALUES, CheckName.SPECIAL, CheckName.SHAPES, CheckName.LAYOUTS, CheckName.DTYPES)
_WITHOUT_TRIALS = (CheckName.OUTPUTS, CheckName.STRENGTH, CheckName.COVERAGE, CheckName.SPEED)


def coverage(
    found: Mapping[CheckName, CheckResult], wanted: Collection[CheckName], untried: Sequence[str]
) -> CheckResult:
    """Each check counts alike, so that a kernel for contiguous inputs of some widths can still pass."""
    asked = [name for name in found if name in wanted and name not in _WITHOUT_TRIALS]
    varied = {name: found[name] for name in OF_OTHER_INPUTS if found[name].trials + found[name].refused}
    refused, answered = (sum(getattr(one, count) for one in varied.values()) for count in ("refused", "trials"))
    if varied and statistics.mean(one.refused / (one.trials + one.refused) for one in varied.values()) > 0.5:
        names = ", ".join(name for name, one in varied.items() if one.refused > one.trials)
        count = f"{refused} of {plural(refused + answered, 'trial')}"
        return CheckResult(
            CheckVerdict.FAIL, f"it refuses {count}, and most of {names}; --skip what it is not meant for"
        )
    if asked and all(found[name].outcome is CheckVerdict.SKIPPED for name in asked):
        return CheckResult(CheckVerdict.FAIL, f"nothing was tried; {asked[0]}: {found[asked[0]].reason}")
    parts = [*untried, *(part for one in found.values() for part in one.untried)]
    parts += [f"{plural(refused, 'input')} that it refuses"] if refused else []
    if left_out := [name for name in found if name not in wanted and name not in _WITHOUT_TRIALS]:
        parts.append(f"the checks {', '.join(left_out)}" if len(left_out) <= len(asked) else "all other checks")
    return CheckResult(CheckVerdict.PASS, f"not tried: {'; '.join(dict.fromkeys(parts))}" if parts else None)
