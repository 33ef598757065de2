"""A plugin of pytest's that makes the benchmarks which planted.txt names a tenth slower.

Every benchmark gets the same wrapper, so a side without that file pays for it too. The wrapper spins for a share of the
time that each call took, and takes what it overshoots from the next call's share.
"""

import time

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

SHARE = 0.1


def slowed(function, share):
    owed_ns, clock = 0.0, time.perf_counter_ns

    def wrapper(*args, **kwargs):
        nonlocal owed_ns
        start = clock()
        result = function(*args, **kwargs)
        now = clock()
        owed_ns += (now - start) * share
        while owed_ns > 0:
            before, now = now, clock()
            owed_ns -= now - before
        return result

    return wrapper


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    file = item.config.rootpath / "planted.txt"
    share = SHARE if file.exists() and item.nodeid in file.read_text().splitlines() else 0.0
    call, pedantic = BenchmarkFixture.__call__, BenchmarkFixture.pedantic
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BenchmarkFixture, "__call__", lambda self, f, /, *a, **k: call(self, slowed(f, share), *a, **k))
        patch.setattr(BenchmarkFixture, "pedantic", lambda self, f, *a, **k: pedantic(self, slowed(f, share), *a, **k))
        return (yield)
