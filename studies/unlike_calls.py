"""Does `ab` overstate the ratio of very unlike calls? Its usual slices against slices of 5 ms, by turns.

    python studies/unlike_calls.py

Starting a slice costs a long path through Python and torch some microseconds, which slices of 5 ms make negligible.
"""

import statistics
from dataclasses import replace

from benchmark.base.settings import PASSES, Launch, Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.comparison import stages as ab
from benchmark.measure.jobs import Job, Side
from benchmark.measure.plan import Plan
from benchmark.process.pool import Pool

_A = "neg(T([4]))"
_B = [
    *("einsum('ij,jk->ik', T([4, 4]), T([4, 4]))", "interpolate(T([1, 1, 4, 4]), scale_factor=2.0)"),
    *("cross_entropy(T([4, 4]), T([4, 4]))", "linalg.solve(T([4, 4]), T([4, 4]))"),
    "conv2d(T([1, 8, 16, 16]), T([8, 8, 3, 3]))",
]
_LONG = ab.SCREENING.with_slices(slice_us=5000, paired_slice_us=5000)
_TURNS = 5


def ratio(pool: Pool, job: Job, plan: Plan) -> float:
    stages = ab.Stages(pool, plan, threshold=1000)  # so that nothing is a suspect
    stages.run([job])
    return stages.comparisons[0][0].ratio


def main() -> None:
    print(f"| over `{_A}` | pass | ratio, long slices | usual over long |\n|---|---|--:|--:|")
    with Pool() as pool:
        settings = pool.resolve_settings(Launch(), Settings("cpu", threads=1)).settings
        for text in _B:
            job = Job(tuple(Side(Case((parse_call(one),)), settings) for one in (_A, text)))
            for direction in PASSES:
                turns = [
                    [ratio(pool, job, replace(plan, passes=(direction,), seed=seed)) for plan in (_LONG, ab.SCREENING)]
                    for seed in range(_TURNS)
                ]
                long, usual = map(statistics.fmean, zip(*turns, strict=True))
                print(f"| `{text}` | {direction} | {long:.2f} | {usual / long:.3f} |", flush=True)


if __name__ == "__main__":
    main()
