"""torch.compile's backends, through ones that generate no code and so are quick."""

import pytest
import torch

from benchmark import backends
from benchmark.base.backend_names import backend_name, split_backend
from benchmark.base.errors import Unsupported, UsageError

pytestmark = pytest.mark.slow


@pytest.fixture
def runs(mine):
    """Gains an item whenever a graph runs on the backend `mine.counting`."""
    seen = []
    mine.counting = lambda graph, examples: lambda *inputs: (seen.append(1), graph(*inputs))[1]
    return seen


def test_options_have_one_spelling():
    assert backend_name("inductor+max-autotune=True+freezing") == "inductor+freezing+max_autotune"
    name = backend_name("inductor+a=1e30+b=O0+c='1'+d=false")
    assert split_backend(name) == ("inductor", {"a": 1e30, "b": "O0", "c": "1", "d": False})


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("inducter", "did you mean inductor"),
        ("inductor+freez", "did you mean freezing"),
        ("inductor+freezing=3", "should be bool"),
        ("inductor+dynamic=2", "True or False"),
        ("aoti+mode=fast", "unknown Inductor mode"),
        ("onnxruntime+optimize=9", "choose from off"),
        ("numpy+dynamic", "takes no options"),
        ("inductor+", "cannot read"),
        ("other.backend", "pass --load other.py"),
    ],
)
def test_a_wrong_name_or_option_is_one_clear_line(name, words):
    with pytest.raises(UsageError, match=words):
        backends.find(name)


def test_no_shape_falls_back_to_eager_past_the_recompile_limit(opened, runs):
    subject = opened("mine.counting", *(f"neg(T([{n}]))" for n in range(2, 14)))
    runs.clear()
    subject.workload.time(12)
    assert (len(runs), subject.flags()) == (12, [])


def test_no_case_falls_back_to_eager_however_many_share_a_function(opened, mine, runs):
    def broken(x):
        torch._dynamo.graph_break()
        return x.neg()

    mine.broken = broken
    for size in range(2, 12):
        subject = opened("mine.counting", f"mine.broken(T([{size}]))")
        runs.clear()
        subject.workload.time(1)
        assert (len(runs), subject.flags()) == (1, ["graph-break"])


@pytest.mark.parametrize(("name", "flags"), [("mine.counting", ["recompile"]), ("mine.counting+dynamic", [])])
def test_a_recompile_during_the_timing_is_flagged(opened, runs, name, flags):
    subject = opened(name, "neg(T([4]))", "neg(T([5]))", repeat=False)
    assert subject.flags() == []
    subject.workload.time(1)
    assert subject.flags() == flags


def test_a_call_that_is_not_captured_is_flagged(opened, mine, runs):
    mine.hidden = torch.compiler.disable(lambda x: x.neg())
    assert opened("mine.counting", "mine.hidden(T([4]))").flags() == ["eager-fallback"]


@pytest.mark.parametrize("grad_mode", ["off", "record", "inference"])
def test_an_in_place_call_starts_from_its_inputs_in_every_grad_mode(opened, grad_mode):
    subject = opened("aot_eager", "mul_(T([4]), T([4]))", grad_mode=grad_mode)
    subject.workload.time(40)
    result = subject.workload.call()
    assert torch.equal(result, torch.mul(*subject.prepared.inputs[0]))
    assert result.requires_grad == (grad_mode == "record")
    assert (subject.error().problem, subject.flags()) == (None, [])


def test_backward_runs_the_compiled_graph_again_and_again(opened):
    subject = opened("aot_eager", "bias_gelu(T([2, 4]), T([4]))", direction="backward")
    subject.workload.time(3)
    assert "Compiled" in subject.workload.frames[0][0][0].grad_fn.name()
    assert subject.error().max_error < 1e-6
    assert subject.report.compiled.compile_us > 0


def test_a_backend_without_its_package_is_skipped(opened, mine):
    def needy(graph, examples):
        raise ModuleNotFoundError("No module named 'tensorcompiler'")

    mine.needy = needy
    with pytest.raises(Unsupported, match=r"tensorcompiler.*install it"):
        opened("mine.needy", "neg(T([4]))")


def test_a_backend_that_records_no_backward_says_so(opened, mine):
    mine.detaching = lambda graph, examples: lambda *inputs: [result.detach() for result in graph(*inputs)]
    with pytest.raises(Unsupported, match="records no backward"):
        opened("mine.detaching", "neg(T([4]))", direction="backward")
