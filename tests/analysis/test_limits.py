import pytest

from benchmark.analysis.limits import Peaks, Work, find_bound

# A trivial call takes 1 µs, a megabyte 100 µs, and ten million operations 100 µs.
PEAKS = Peaks(overhead_us=1, call_us=1, gb_per_s=10, gflop_per_s=100)
MB = 10**6


def work(moved, *traits, products=0, traffic=None, operators=1):
    return Work(moved, products or None, products, None, None, traffic or moved, operators, traits)


@pytest.mark.parametrize(
    ("counted", "wall_us", "verdict"),
    [
        (work(0), 2, ("overhead", 0.5)),
        (work(32, "algorithm"), 20, ("overhead", 0.05)),
        (work(32, operators=3), 4, ("overhead", 0.5)),
        (work(MB), 125, ("memory", 0.8)),
        (work(MB), 98, ("memory", 100 / 98)),
        (work(MB), 90, ("memory", None)),
        (work(0), 0.5, ("overhead", None)),
        (work(MB, "moves", "jumps"), 2000, ("memory", 0.05)),
        (work(MB, "math", traffic=8 * MB, operators=4), 1000, ("memory", 0.1)),
        (work(MB, "algorithm", products=10**8), 2000, ("compute", 0.5)),
        (work(MB, "algorithm", products=10**8), 100, ("compute", None)),
        (work(MB, "math"), 5000, ("compute", None)),
        (work(8000, "math"), 12, ("compute", None)),
        (work(8000, "math", operators=5), 18, (None, None)),
        (work(8000, "algorithm"), 30, (None, None)),
        (work(8000, "algorithm"), 100, ("compute", None)),
        (work(8000, "algorithm", products=10**4), 100, (None, None)),
        (work(MB, "math", "jumps"), 5000, (None, None)),
        (work(MB, "opaque"), 5000, (None, None)),
        (work(MB), 10, (None, None)),
    ],
)
def test_a_bound_is_named_only_where_the_evidence_gives_one(counted, wall_us, verdict):
    assert find_bound(counted, PEAKS, wall_us) == pytest.approx(verdict)


def test_an_accelerator_is_judged_by_its_kernels_unless_it_waits_for_the_host():
    assert find_bound(work(MB), PEAKS, wall_us=150, device_us=125) == ("memory", 0.8)
    assert find_bound(work(MB // 100), PEAKS, wall_us=5, device_us=1.1) == ("overhead", 0.2)
