"""Turns a check's result into a row, with the command that shows that result again."""

from __future__ import annotations

import math
from typing import Any

from benchmark.analysis.stats import tidy
from benchmark.base.vocabulary import CheckName, CheckVerdict, Flag
from benchmark.commands.verify.coverage import VARYING_INPUTS
from benchmark.commands.verify.format import CheckRow, LayerRecord
from benchmark.commands.verify.options import VerifyOptions
from benchmark.commands.verify.trial_runner import CheckResult
from benchmark.correctness.harness import Harness, TrialResult
from benchmark.correctness.matches import CallMatch, Match
from benchmark.correctness.messages import KernelGaps, Variation

_NEED_OTHER_CHECKS = (CheckName.STRENGTH, CheckName.COVERAGE, CheckName.SPEED)  # so their commands have no --only


def check_row(options: VerifyOptions, harness: Harness, name: CheckName, result: CheckResult) -> CheckRow:
    """Return the row for one check of the harness's candidate."""
    match, error = harness.match, result.max_error
    is_asked = name in options.wanted_checks or name is CheckName.OUTPUTS
    row = CheckRow(
        **harness.candidate_settings.as_dict(),
        case=match.reference.short_name,
        candidate=match.candidate.short_name,
        check=name.value,
        verdict=result.verdict,
        reason=result.reason,
        max_error=tidy(error) if error is not None and math.isfinite(error) else None,
        trials=result.trials,
        refused=result.refused,
        asked=None if is_asked else False,
        command=_command(options, harness, name, result),
    )
    if name is CheckName.COVERAGE and result.untried:
        row.untried = result.untried
    if result.location:
        row.where = result.location.where
        row.layers = [LayerRecord(**layer._asdict()) for layer in result.location.layers]
    if result.flag:
        row.flags.append(result.flag)
    if not row.command:
        row.flags.append(Flag.FROM_PYTHON)
    return row


def add_kernel_gaps(row: CheckRow, gaps: KernelGaps) -> None:
    """Note in the row of the check `outputs` which operators the candidate's device lacks, or hands to the CPU."""
    if gaps.missing:
        row.missing_kernels = [*gaps.missing]
    if gaps.fallbacks:
        row.cpu_fallbacks = [*gaps.fallbacks]
        row.flags.append(Flag.FALLBACK)


def _command(options: VerifyOptions, harness: Harness, name: CheckName, result: CheckResult) -> str | None:
    """Return the command that repeats a check, or None if the sides are objects of the caller's Python.

    A failure's inputs become the given ones, as far as a command can express them.
    """
    match = harness.match
    cases = [match.reference, match.candidate]
    settings = _common_settings(options, harness)
    if result.verdict is CheckVerdict.FAIL and (failed := result.shown_by):
        settings["dtype"] = failed.trial.dtype or settings["dtype"]
        if not failed.scenario.sentinel:  # which no command can express
            cases = [failed.reference, failed.candidate]
            name = _check_that_shows(name, failed, match)
    elif name is CheckName.DTYPES:
        settings["dtype"] = ",".join(options.dtypes)
    words = match.command_words(*cases)
    if name not in _NEED_OTHER_CHECKS:
        words += ["--only", name]
    settings = {key: value for key, value in settings.items() if key not in options.without}
    line = options.command_line(words, settings, a=options.reference_variant.words, b=options.candidate_variant.words)
    return options.command_for(cases, line)


def _check_that_shows(name: CheckName, failed: TrialResult, match: Match) -> CheckName:
    """Return the check that finds a failure again, once the failed trial's inputs are the given ones.

    A call can express all of its inputs. A problem can express only its sizes and dtype.
    """
    is_expressed = isinstance(match, CallMatch) or failed.trial.variation == Variation()
    if name in VARYING_INPUTS and is_expressed:
        return CheckName.PRECISION if failed.wrong else CheckName.MUTATION
    return CheckName.VALUES if name is CheckName.DTYPES else name


def _common_settings(options: VerifyOptions, harness: Harness) -> dict[str, Any]:
    """Return the settings that a command gives to both sides, before --a and --b change them."""
    reference, candidate = harness.settings.as_dict(), harness.candidate_settings.as_dict()
    changed_by_a = options.reference_variant.settings
    common = {name: candidate[name] if name in changed_by_a else reference[name] for name in reference}
    common["backend"] = "eager" if "backend" in options.candidate_variant.settings else candidate["backend"]
    common["switches"] = options.requested_settings[0].switches
    return common
