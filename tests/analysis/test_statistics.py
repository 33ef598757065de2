import math
import random

import pytest
from scipy import stats as reference

from benchmark.analysis import matching, stats
from benchmark.analysis.verdicts import read_threshold, verdict
from benchmark.base.errors import UsageError
from benchmark.results.rows.run import SavedSlice


@pytest.mark.parametrize("degrees_of_freedom", [1, 2, 3, 4, 9, 30, 60])
@pytest.mark.parametrize("confidence", [0.95, 0.99995])
def test_t_quantiles_are_scipys(confidence, degrees_of_freedom):
    assert stats.t_quantile(confidence, degrees_of_freedom) == pytest.approx(
        reference.t.ppf(0.5 + confidence / 2, degrees_of_freedom)
    )


def test_one_sample_has_no_spread_and_no_verdict():
    assert stats.estimate([10.0]) == (10.0, None)
    assert verdict(2.0, stats.paired_ratio([2.0]).interval(), 0.03) == "unsure"


@pytest.mark.parametrize("rounds", [3, 6, 10, 16])
def test_intervals_cover_the_truth_at_their_rate(rounds):
    draw = random.Random(rounds)
    trials = [[1.05 * draw.lognormvariate(0, 0.02) for _ in range(rounds)] for _ in range(1000)]
    for intervals in ([stats.paired_ratio(t).interval() for t in trials], [stats.estimate(t).interval for t in trials]):
        assert 930 <= sum(low <= 1.05 <= high for low, high in intervals) <= 975


def test_one_disturbed_round_does_not_hide_a_change():
    found = stats.paired_ratio([1.05, 1.051, 1.049, 1.052, 1.048, 1.05, 1.053, 1.047, 1.05, 0.5])
    assert verdict(found.ratio, found.interval(), 0.03) == "slower"


@pytest.mark.parametrize(
    ("ratio", "interval", "expected"),
    [
        (1.05, (1.01, 1.09), "slower"),
        (0.95, (0.91, 0.99), "faster"),
        (1.02, (1.015, 1.025), "same"),
        (1.02, (1.005, 1.035), "unsure"),
        (1.5, (0.99, 2.3), "unsure"),
    ],
)
def test_verdicts(ratio, interval, expected):
    assert verdict(ratio, interval, 0.03) == expected


def test_a_threshold_is_a_percentage_or_a_fraction():
    assert read_threshold("5%") == read_threshold(0.05) == 0.05
    with pytest.raises(UsageError):
        read_threshold("5")


def test_chance_findings_among_many_are_not_discoveries():
    evenly = [(n + 0.5) / 1000 for n in range(1000)]
    assert stats.discovery_cutoff(evenly) == -1
    assert stats.discovery_cutoff([1e-9, *evenly]) == 1e-9


def _run(call_us, slow_rounds):
    """In a slow round the reference takes 80% longer, and the operator 40%."""
    draw = random.Random(len(slow_rounds))
    return [
        SavedSlice(
            process=number,
            round=number,
            calls=10,
            time_us=10 * call_us * (1.4 if number in slow_rounds else 1) * draw.gauss(1, 0.005),
            reference_us=20 * (1.8 if number in slow_rounds else 1) * draw.gauss(1, 0.005),
        )
        for number in range(5)
        for _ in range(6)
    ]


def test_matching_by_the_reference_removes_the_machines_speed():
    a, b = _run(10, {0}), _run(10, {0, 1, 2})
    matched, flag = matching.ratio_from_slices(a, b, alike=True)
    assert flag is None
    assert matched.ratio == pytest.approx(1, abs=0.01)
    assert matching.ratio_from_slices(a, b, alike=False)[0].ratio == pytest.approx(1.4, abs=0.02)


def test_runs_that_never_met_at_one_speed_give_no_verdict():
    found, flag = matching.ratio_from_slices(_run(10, set()), _run(10, set(range(5))), alike=True)
    assert flag == "scaled"
    assert verdict(found.ratio, found.interval(), 0.1) == "unsure"
    assert math.isclose(found.p_value(), 1)
