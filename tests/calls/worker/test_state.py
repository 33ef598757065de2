"""State that a call changes is the same for every call, and state that does not change the work is left."""

import itertools
import types

import pytest
import torch
from torch import nn

import benchmark
from benchmark.base.errors import Unsupported
from benchmark.calls.worker.state import CallState

X = torch.ones(4)
HISTORY = [X]


def seen_by_calls(function, calls=3):
    """Return the results of some calls that are rewound as timed ones are, and the names of what is rewound."""
    state = CallState([function])
    state.learn(function, [])
    results = []
    for _ in range(calls):
        state.rewind()
        results.append(function())
    state.rewind()
    return results, state.names


class Static(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(32, 4))
        self.position = 16

    def forward(self, x=X):
        assert self.position == 16 and not self.keys.any()
        self.keys[self.position] = x
        self.position += 1
        return self.keys[: self.position].sum(0)


class Slotted:
    __slots__ = ("keys",)


def test_a_cache_that_grows_is_never_called_on_its_grown_state():
    cache, lengths = Slotted(), []
    cache.keys = X

    def step():
        print(len(cache.keys), file=types.SimpleNamespace(write=lengths.append), end="")
        cache.keys = torch.cat([cache.keys, X])

    assert seen_by_calls(step)[1] == ("keys",)
    assert set(lengths) == {"4", ""} and cache.keys is X


def test_a_static_cache_and_its_position_are_rewound():
    module = Static()
    assert set(seen_by_calls(module)[1]) == {"keys", "position"}
    assert module.position == 16 and not module.keys.any()


def test_a_global_list_is_rewound():
    def step():
        HISTORY.append(X + 1)
        return len(torch.stack(HISTORY))

    assert seen_by_calls(step)[0] == [2, 2, 2]


def test_a_dictionary_that_grows_is_rewound_and_a_table_that_is_filled_once_is_not():
    grows, table = {}, {}

    def step():
        was_filled = "table" in table
        table.setdefault("table", X * 2)
        grows[len(grows)] = X + 1
        return len(grows), was_filled

    assert seen_by_calls(step)[0] == [(1, True)] * 3


def test_a_cache_that_starts_empty_is_emptied_with_its_flag():
    cache = types.SimpleNamespace(keys=None, is_ready=False)

    def step():
        if not cache.is_ready:
            cache.keys, cache.is_ready = X[:0], True
        cache.keys = torch.cat([cache.keys, X])
        return len(cache.keys)

    assert seen_by_calls(step)[0] == [4, 4, 4]


@pytest.mark.parametrize("block", [1, 8])
def test_a_position_alone_is_rewound(block):
    position = 16

    def step():
        nonlocal position
        position += 1
        torch.ones(position // block)
        return position

    assert seen_by_calls(step)[0] == [17, 17, 17]


def test_what_does_not_change_the_work_is_left():
    held = types.SimpleNamespace(calls=0, last=None, table=X, length=4, workspace=torch.zeros(4))

    def counts():
        held.calls += 1
        held.last = X.exp() if held.calls % 10 == 0 else X + 1

    def extends_once():
        if held.length < 8:
            held.table, held.length = torch.arange(8.0), 8
        return held.table + 1

    def overwrites():
        torch.add(X, 1, out=held.workspace)

    assert [seen_by_calls(function)[1] for function in (counts, extends_once, overwrites)] == [(), (), ()]
    assert held.length == 8


def test_training_is_not_rewound_but_the_callers_model_is_given_back():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(net.parameters())
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}

    def step(x):
        with torch.enable_grad():
            net(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    (row,) = benchmark.run(step, args=(torch.rand(3, 4),), isolate=False, passes="forward", runs=3).rows
    assert row["status"] == "ok" and "rewound" not in row["flags"]
    assert all(torch.equal(tensor, before[name]) for name, tensor in net.state_dict().items())
    assert not optimizer.state


def test_an_iterator_is_refused_only_if_it_changes_the_work():
    lengths, batches = itertools.count(1), itertools.cycle([X, X + 1])
    with pytest.raises(Unsupported, match=r"lengths \(count\) cannot be put back"):
        seen_by_calls(lambda: torch.ones(next(lengths)))
    assert seen_by_calls(lambda: next(batches) * 2)[1] == ()


@pytest.mark.parametrize("isolate", [False, True])
def test_run_rewinds_a_module_in_both_passes(isolate):
    module = Static()
    (row,) = benchmark.run(module, args=(torch.rand(4, requires_grad=True),), isolate=isolate, runs=3).rows
    assert row["status"] == "ok" and "rewound" in row["flags"] and row["backward"]
    assert module.position == 16 and not module.keys.any() and not module.keys.requires_grad


def test_a_list_among_the_arguments_does_not_grow():
    def step(tensors):
        assert len(tensors) == 1
        tensors.append(tensors[0] + 1)

    (row,) = benchmark.run(step, args=([X],), isolate=False, passes="forward", runs=3).rows
    assert row["status"] == "ok"


def test_two_sides_may_share_a_cache():
    module = Static()
    result = benchmark.ab(lambda x: module(x), lambda x: module(x) + 0, args=(X,), isolate=False, passes="forward")
    assert result.rows[0]["verdict"] != "mismatch" and not result.rows[0].get("reason")


def appends(x):
    HISTORY[0] = torch.cat([HISTORY[0], x])
    return HISTORY[0].sum()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("reads", "is_right_at_first"),
    [(lambda x: torch.cat([HISTORY[0], x]).sum(), True), (lambda x: HISTORY[0].sum() + 0 * x.sum(), False)],
)
def test_a_side_that_only_reads_a_cache_sees_it_as_the_other_side_does(reads, is_right_at_first, order):
    (row,) = benchmark.ab(*(appends, reads)[::order], args=(X * 2,), isolate=False, passes="forward").rows
    assert row["verdict"] == "mismatch" and ("third call" in row["reason"]) == is_right_at_first


def test_rewinding_does_not_hide_a_side_that_forgets_to_clear_its_buffer():
    total = torch.zeros(4)
    result = benchmark.ab(lambda x: x + 0, lambda x: total.add_(x) + 0, args=(X,), isolate=False, passes="forward")
    assert result.rows[0]["verdict"] == "mismatch"


def test_model_rewinds_a_module():
    result = benchmark.model(Static(), args=(X,), runs=2)
    assert "sum" in {row["op"] for row in result.rows}


CACHES = """
import types, torch
a, b = (types.SimpleNamespace(keys=torch.linspace(0, 1, 1024).view(16, 64)) for _ in range(2))
def attend(cache, x):
    assert len(cache.keys) == 16
    cache.keys = torch.cat([cache.keys, x])
    return (x @ cache.keys.T).softmax(-1) @ cache.keys
def reference(x): return attend(a, x)
def candidate(x): return attend(b, x) + 0
"""


@pytest.mark.slow
@pytest.mark.parametrize("words", [("verify", "kv.reference(x)", "kv.candidate(x)"), ("advise", "kv.reference(x)")])
def test_verify_and_advise_rewind_a_cache(opperf, tmp_path, words):
    (tmp_path / "kv.py").write_text(CACHES)
    status, out, err = opperf(*words, "--let", "x=T([1, 64])", "--load", tmp_path / "kv.py")
    assert status == 0 and "AssertionError" not in out + err, out + err
