import types

import pytest

from benchmark import backends, nd_operations
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.process.worker import loading


@pytest.fixture
def opened():
    """Makes a subject of some calls, in this process, and opens a pass."""
    nd_operations._load_all()

    def make(backend, *calls, direction="forward", dtype="float32", repeat=True, **settings):
        case = Case(tuple(map(parse_call, calls)), repeat)
        subject = CallSubject(case, Settings("cpu", dtype, 1, backend, allocator="system", **settings), 0)
        subject.report = subject.open(direction)
        return subject

    yield make
    backends.forget()


@pytest.fixture
def mine(monkeypatch):
    """The module that `--load mine.py` would give."""
    module = types.ModuleType("mine")
    monkeypatch.setitem(loading.MODULES, "mine", module)
    return module


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("OPPERF_CACHE_DIR", str(tmp_path / "cache"))
