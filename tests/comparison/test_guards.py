import pytest

from benchmark.analysis.limits import Work
from benchmark.comparison import guards
from benchmark.measure import round_checks
from benchmark.measure.jobs import CallCost, PassChecks, PassRecord
from benchmark.process.messages import MemoryAndWorkCounts, Reaction


def reacting(*times):
    reactions = [Reaction(("input 0",), seen, new, False, True, ()) for seen, new in times]
    return PassRecord(checks=PassChecks(reactions=dict(enumerate(reactions))))


@pytest.mark.parametrize(
    ("a", "b", "blamed"),
    [
        ([(400, 410)] * 3, [(30, 420)] * 3, "B"),
        ([(30, 420)] * 3, [(400, 410)] * 3, "A"),
        ([(400, 410)] * 3, [(30, 420), (30, 420), (30, 33)], None),  # two calls were disturbed
        ([(100, 400)] * 3, [(30, 150)] * 3, None),  # a predictor had learnt the values for both
        ([(4, 4)] * 3, [(2, 12)] * 3, None),
        ([(400, 410)], [(100, 420)], None),
        ([(400, 410)], [(30, 420)], "B"),
    ],
)
def test_a_side_that_is_quick_only_on_old_values_is_doubted(a, b, blamed):
    doubt = guards.find_doubt(reacting(*a), reacting(*b), "AB")
    assert (doubt and (doubt.flag, doubt.reason[0])) == (blamed and ("keeps-answers", blamed))


def moving(size, call_us, peak=None):
    work = None if size is None else Work(size, None, 0, None, None, size, 1, ())
    return PassRecord(
        cost=CallCost(call_us), details=MemoryAndWorkCounts(work=work), checks=PassChecks(peak_gb_per_s=peak)
    )


def test_a_side_that_torch_cannot_see_must_still_move_the_others_bytes():
    plain, hidden = moving(2_000_000, 400), moving(None, 0.6, peak=50)
    assert round_checks.bytes_in_doubt(hidden, [plain, hidden]) == 2_000_000
    reason = "B seems to skip work: it would have moved 2.00 MB in 600 ns, and this machine moves only 50 GB/s"
    assert guards.find_doubt(plain, hidden, "AB") == ("beyond-limit", reason)
    assert guards.find_doubt(plain, moving(None, 20, peak=50), "AB") is None


def test_a_view_or_a_count_that_is_off_for_both_sides_is_no_cause_for_doubt():
    plain, view = moving(2_000_000, 400), moving(0, 0.6)
    assert round_checks.bytes_in_doubt(view, [plain, view]) is None
    both = [moving(2_000_000, 1), moving(2_000_000, 0.8)]
    assert round_checks.bytes_in_doubt(both[1], both) is None
