"""The installed profiler's own output, live, exported and printed."""

import pickle
import subprocess
import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.checkpoint import checkpoint

from benchmark import parse
from benchmark.base.errors import UsageError
from benchmark.calls.case_files import read_cases
from benchmark.dumps.records import ANNOTATION, KERNEL, LAUNCH, OPERATOR, raw_events
from benchmark.dumps.windows import split_windows
from benchmark.utils.profiler_utils import parse_profiler_dump

from .traces import cells, cells_of

F, B = "forward", "backward"
nn = torch.nn.functional


def cpu_profile(**options):
    return profile(activities=[ProfilerActivity.CPU], **options)


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 4, 3, padding=1), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(256, 5)
    model, batch, target = torch.nn.Sequential(*layers), torch.randn(2, 3, 8, 8), torch.tensor([1, 4])
    with cpu_profile(record_shapes=True, profile_memory=True) as session:
        for _ in range(3):
            with record_function("step"):
                nn.cross_entropy(model(batch), target).backward()
    path = tmp_path_factory.mktemp("profile") / "trace.json"
    session.export_chrome_trace(str(path))
    return session, path


def test_rows_agree_with_torchs_own_account(training):
    session, path = training
    found, theirs = cells(path), {item.key: item for item in session.key_averages()}
    for op, name, key in [("conv2d", F, "aten::conv2d"), ("linear", F, "aten::linear"), ("relu", B, "ReluBackward0")]:
        assert found[op, name] == (3, pytest.approx(theirs[key].cpu_time_total, abs=0.01))
    assert {op for op, name in found if name == B} == {
        *("conv2d", "relu", "flatten", "linear", "cross_entropy", "(gradient accumulation)")
    }
    assert found["linear", B][0] == found["cross_entropy", B][0] == 3


@pytest.mark.parametrize("by", [None, "shape", "kernel"])
def test_a_live_profile_gives_what_its_trace_does(training, by):
    session, path = training
    assert parse(session, by=by).rows[0]["op"] == parse(path, by=by).rows[0]["op"]
    assert cells(session, by=by) == cells(path, by=by)


def test_its_table_adds_up_and_gives_the_traces_times_as_inclusive(training):
    session, path = training
    averages = session.key_averages()
    for source in (averages, averages.table(row_limit=-1)):
        result = parse(source)
        assert result.header["totals"]["cpu_us"] == pytest.approx(averages.self_cpu_time_total, rel=1e-3)
        assert cells_of(result, "inclusive_cpu_us")["conv2d", F][1] == pytest.approx(cells(path)["conv2d", F][1], 1e-3)


def test_parse_profiler_dump_takes_every_form_of_a_torch_profile(training):
    session, path = training
    expected = parse_profiler_dump("conv2d", session)
    assert expected["avg_time_forward_conv2d"] == pytest.approx(cells(path)["conv2d", F][1] / 3000)
    for dump in (path, path.read_text(), session.key_averages().table(row_limit=-1)):
        assert parse_profiler_dump("conv2d", dump) == pytest.approx(expected, rel=1e-3)


def test_a_profiler_that_has_not_run_is_refused():
    with pytest.raises(UsageError, match="recorded nothing yet"):
        parse(cpu_profile())


def test_parsing_a_file_does_not_import_torch(training, tmp_path):
    code = "import sys; from benchmark import parse; parse(sys.argv[1], save_cases=sys.argv[2]); "
    code += "print('torch' in sys.modules)"
    assert (
        subprocess.check_output([sys.executable, "-c", code, training[1], tmp_path / "cases"], text=True) == "False\n"
    )


def test_checkpoints_in_place_views_and_double_backward_find_their_operators():
    x = torch.randn(4, 4, requires_grad=True)
    with cpu_profile() as session:
        y = checkpoint(torch.tanh, x, use_reentrant=True)
        y[0].exp_()
        y.sum().backward()
        torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0].mean().backward()
    found = cells(session)
    assert (found["tanh", F][0], found["tanh", B][0], found["exp_", B][0], found["sin", B][0]) == (2, 1, 1, 1)
    assert not {"cos", "mul", "CopySlices", "CheckpointFunction"} & {op for op, _ in found}


def test_saved_cases_read_back_with_their_counts(training, tmp_path):
    session, path = training
    parse(path, save_cases=tmp_path / "cases")
    parse(session, save_cases=tmp_path / "live")
    cases = {str(call): count for call, count in read_cases(tmp_path / "cases")}
    image = "T([2, 3, 8, 8], f32, grad=False)"
    assert cases[f"aten.conv2d.default({image}, T([4, 3, 3, 3], f32), T([4], f32), [1, 1], [1, 1])"] == 3
    assert cases["aten.linear.default(T([2, 256], f32), T([5, 256], f32), T([5], f32))"] == 3
    assert read_cases(tmp_path / "live") == read_cases(tmp_path / "cases")
    with pytest.raises(UsageError, match="--force"):
        parse(path, save_cases=tmp_path / "cases")


def test_saved_cases_keep_strides_and_autocast_and_list_what_they_lack(tmp_path):
    x = torch.randn(4, 6)
    with cpu_profile(record_shapes=True) as session:
        torch.add(x.t(), x.t(), alpha=2)
        torch.sum(x, 1, dtype=torch.float64)
        x * 3.0
        torch.einsum("ij->j", x)
        with torch.autocast("cpu"):
            nn.linear(x, x)
    session.export_chrome_trace(str(tmp_path / "trace"))
    result = parse(tmp_path / "trace", save_cases=tmp_path / "cases")
    text = (tmp_path / "cases").read_text().replace(", grad=False", "")
    assert "1 aten.add.Tensor(T([6, 4], f32, stride=(1, 6)), T([6, 4], f32, stride=(1, 6)), alpha=2)\n" in text
    assert "1 aten.sum.dim_IntList(T([4, 6], f32), [1], dtype=f64)\n" in text
    assert "1 aten.linear.default(T([4, 6], bf16), T([4, 6], bf16))\n" in text
    assert "1 aten.mul.Tensor(T([4, 6], f32), 1.5)  # assumed: the value of other\n" in text
    assert "# 1 einsum on [[4, 6]]: not recorded: equation\n" in text
    assert "1 call could not be saved (einsum)" in result.header["warnings"][0]


def test_windows_hold_the_marked_calls_and_nothing_between_them():
    x, bias = torch.randn(8, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    with cpu_profile() as session:
        with record_function("mark"):
            y = torch.clip(x, 0) + bias
        gradient = torch.ones(8, 8)
        with record_function("mark"):
            y.backward(gradient)
        with record_function("mark"):
            x.contiguous()
    raw = pickle.loads(pickle.dumps(raw_events(session.profiler.kineto_results.events())))
    forward, backward, nothing = split_windows(raw, "mark")
    assert set(forward.ops) == set(backward.ops) == {"clamp", "add"}
    assert forward.cpu_us == pytest.approx(sum(forward.ops.values()))
    assert (forward.dispatched["aten::clamp"], backward.dispatched["aten::sum"]) == (1, 1)
    assert (forward.device_us, nothing.cpu_us) == (None, None)


def test_a_kernel_belongs_to_the_window_that_launched_it():
    def record(source, name, start, length, correlation=0, thread=1):
        return source, name, thread, start * 1000, length * 1000, -1, 0, correlation, 0

    raw = [record(ANNOTATION, "mark", 0, 10), record(ANNOTATION, "mark", 20, 10), record(OPERATOR, "aten::mm", 1, 8)]
    for number, (name, launch) in enumerate([("gemm", 2), ("flush", 15), ("triton", 22)], 1):
        raw += [
            record(LAUNCH, "cudaLaunchKernel", launch, 1, number),
            record(KERNEL, name, 21 + launch, number, number, 7),
        ]
    first, second = split_windows(raw, "mark")
    assert (first.cpu_us, first.device_us, first.kernels) == (8, 1, {"gemm": 1})
    assert (second.cpu_us, second.kernels) == (None, {"triton": 3})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_live_kernels_go_where_the_traces_do(tmp_path):
    x = torch.randn(256, 256, device="cuda", requires_grad=True)
    with profile() as session:
        nn.linear(x, x).relu().sum().backward()
        torch.cuda.synchronize()
    session.export_chrome_trace(str(tmp_path / "trace"))
    assert cells(session, "device_us") == cells(tmp_path / "trace", "device_us")
    assert cells(session, "device_us")["linear", B][1] > 0


def test_events_of_a_torch_without_is_python_function_are_read():
    class Older:
        def __init__(self, event):
            self._event = event

        def __getattr__(self, name):
            if name == "is_python_function":
                raise AttributeError(name)
            return getattr(self._event, name)

    with torch.autograd.profiler.profile(use_kineto=True) as session:
        torch.ones(2, requires_grad=True).sum().backward()
    events = session.kineto_results.events()
    records = raw_events(map(Older, events))
    assert records == raw_events(events) and "SumBackward0" in [record[1] for record in records]


@pytest.mark.parametrize("use", ["checkpoint", "create_graph", "penalty"])
def test_only_what_a_checkpoint_runs_again_is_recomputation(use):
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8), torch.nn.Tanh())
    x = torch.randn(4, 8, requires_grad=True)
    with torch.profiler.profile(record_shapes=True) as session:
        for _ in range(2):
            y = checkpoint(layers, x, use_reentrant=False) if use == "checkpoint" else layers(x)
            (gradient,) = torch.autograd.grad(y.sum(), [x], create_graph=use != "checkpoint")
            if use == "penalty":
                gradient.square().sum().backward()
    backward = {row["op"]: row["backward"] for row in parse(session).rows if row["backward"]}
    assert ("(recomputation)" in backward) == (use == "checkpoint")
    if use == "checkpoint":
        assert (backward["(recomputation)"]["calls"], backward["tanh"]["calls"]) == (2 * 4, 2)
        assert backward["tanh"]["bytes_moved"] == 2 * (2 * x.nbytes + 4)  # the gradient of a sum is one number
