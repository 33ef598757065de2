"""The check `coverage`: whether enough was tried for a pass to mean something, and what was left out.

A candidate may refuse other inputs than the given ones with an error, and no other check fails for that. Without this
one, a candidate that refuses nearly everything would pass.
"""

from __future__ import annotations

import statistics
from collections.abc import Collection, Mapping, Sequence

from benchmark.base.units import plural
from benchmark.base.vocabulary import CheckName, CheckVerdict
from benchmark.commands.verify.trial_runner import CheckResult

VARYING_INPUTS = (CheckName.VALUES, CheckName.SPECIAL, CheckName.SHAPES, CheckName.LAYOUTS, CheckName.DTYPES)
_WITHOUT_TRIALS = (CheckName.OUTPUTS, CheckName.STRENGTH, CheckName.COVERAGE, CheckName.SPEED)
_MOST_REFUSED_SHARE = 0.5


def check_coverage(
    results: Mapping[CheckName, CheckResult], wanted: Collection[CheckName], untried: Sequence[str]
) -> CheckResult:
    """Fail if the candidate refuses most trials or none was made, and otherwise list what was not tried.

    `untried` is what no single check has reported as left out.
    """
    varied = {name: results[name] for name in VARYING_INPUTS if results[name].trials + results[name].refused}
    refused = sum(result.refused for result in varied.values())
    if _refuses_most(varied.values()):
        total = refused + sum(result.trials for result in varied.values())
        names = [name for name, result in varied.items() if result.refused > result.trials]
        return CheckResult(
            CheckVerdict.FAIL,
            f"it raises an error in {refused} of {plural(total, 'trial')}, and in most of those of {', '.join(names)};"
            f" if it is not meant for such inputs, add --skip {','.join(names)}",
        )
    with_trials = [name for name in results if name not in _WITHOUT_TRIALS]
    made = [name for name in with_trials if name in wanted]
    if made and all(results[name].verdict is CheckVerdict.SKIPPED for name in made):
        reason = f"nothing was tried; the check {made[0]} was skipped: {results[made[0]].reason}"
        return CheckResult(CheckVerdict.FAIL, reason)
    gaps = [*untried, *(gap for result in results.values() for gap in result.untried)]
    if refused:
        gaps.append(f"{plural(refused, 'input')} that it refuses")
    if left_out := [name for name in with_trials if name not in wanted]:
        gaps.append(f"the checks {', '.join(left_out)}" if len(left_out) <= len(made) else "all other checks")
    gaps = list(dict.fromkeys(gaps))
    return CheckResult(CheckVerdict.PASS, f"not tried: {'; '.join(gaps)}" if gaps else None, untried=gaps)


def _refuses_most(results: Collection[CheckResult]) -> bool:
    """Return whether more than half of the trials were refused, with each check counting alike.

    So a kernel that takes only contiguous inputs of some widths can still pass, however many shapes were tried.
    """
    shares = [result.refused / (result.trials + result.refused) for result in results]
    return bool(shares) and statistics.mean(shares) > _MOST_REFUSED_SHARE
