"""A model's survey, and the model with edits."""

import copy
import io
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmark import nd_operations
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.commands.advise.messages import CallSite, Edits, Replacement
from benchmark.commands.advise.worker import surveying
from benchmark.commands.advise.worker.faster import edited
from benchmark.commands.advise.worker.module_calls import ModuleTrace
from benchmark.commands.advise.worker.proposing import propose
from benchmark.commands.advise.worker.tracing import name_of
from benchmark.models.cases import ModelCase
from benchmark.models.worker.models import shared_model
from benchmark.process.worker import loading
from benchmark.rules.rewrites import REWRITE_RULES

SETTINGS = Settings(device="cpu", threads=1)
CASE = ModelCase(name="slow_model.model", fixed=(("batch", 2), ("size", 16)))


@pytest.fixture(scope="module")
def surveyed():
    nd_operations._load_all()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(surveying, "_LEAST_SHARE", 0)
        patch.setitem(loading.MODULES, "slow_model", loading.import_file(Path("examples/slow_model.py")))
        model = shared_model(CASE, SETTINGS, 0)
        for norm in (one for one in model.module.modules() if isinstance(one, nn.BatchNorm2d)):
            norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
        yield surveying.survey(CASE, SETTINGS, 0, REWRITE_RULES), model


def pattern(survey, word):
    return max((one for one in survey.targets if word in one.case.text), key=lambda one: len(one.sites[0].nodes))


def test_patterns_are_found_with_their_modules_and_lines(surveyed):
    survey, _ = surveyed
    lines = Path("examples/slow_model.py").read_text().splitlines()
    for word, module, source in [
        ("0.044715", "SlowModel", "tanh"),
        ("f64", "attention", "double"),
        ("stack", "head", "for"),
    ]:
        target = pattern(survey, word)
        assert target.is_pattern
        assert any(one.module == module and source in lines[int(one.line.split(":")[1]) - 1] for one in target.places)
    assert [place.module for place in survey.foldable] == ["stem.1", "patches.1"]


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_the_edited_model_answers_alike_without_the_replaced_operators(surveyed, is_channels_last):
    survey, model = surveyed
    gelu = Replacement(
        tuple(pattern(survey, "0.044715").sites), parse_call("gelu(x, approximate='tanh') with x=T([1])")
    )
    before = {name: one.clone() for name, one in model.module.state_dict().items()}
    faster = edited(
        model.module, model.inputs[0], {}, Edits(() if is_channels_last else (gelu,), True, is_channels_last)
    )
    x = torch.randn(2, 3, 16, 16)
    with torch.no_grad(), torch.profiler.profile() as profile:
        answer = faster(x)
    seen = {"aten::gelu", "aten::pow", "aten::batch_norm"} & {one.name for one in profile.events()}
    assert seen == {"aten::pow" if is_channels_last else "aten::gelu"}
    torch.testing.assert_close(answer, model.module(x), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.module.state_dict(), before)
    assert model.module.stem[0].weight.is_contiguous()


def test_a_change_that_spans_modules_is_left_out(surveyed):
    assert [*pattern(surveyed[0], "stack").obstacles.values()] == ["it spans several modules"]


SCALE = 2
LOG = []


class Peaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shift = nn.Linear(4, 4), 1

    def forward(self, x, count=None):
        return self.layer(x.max(1).values) * SCALE + self.shift


class ReadsAList(Peaks):
    def forward(self, x, count):
        return x.max(1).values[: count.tolist()[0]]


class Branches(Peaks):
    def forward(self, x, count):
        return x.max(1).values if count > 1 else -x.max(1).values


class Logs(Peaks):
    def forward(self, x, count):
        LOG.append(1)
        return x.max(1).values + len(LOG)


def with_amax(module):
    """The module with `amax` for its first two nodes after the inputs, which are `max` and the choice of its values."""
    args = torch.randn(4, 8), torch.tensor([1])
    trace = ModuleTrace(module.eval())
    trace.run(lambda: module(*args), args)
    first = next(number for number, node in enumerate(trace.nodes) if name_of(node) == "max")
    site = CallSite(nodes=(first, first + 1), inputs=(0,), results=(first + 1,))
    replacement = Replacement((site,), parse_call("x.amax(1) with x=T([4, 8])"))
    return edited(module, args, {}, Edits((replacement,)))


def uses_amax(module, *args):
    with torch.no_grad(), torch.profiler.profile() as profile:
        module(*args)
    return "aten::amax" in {one.name for one in profile.events()}


@pytest.mark.parametrize("kind", [ReadsAList, Branches, Logs])
def test_code_that_a_trace_cannot_stand_for_keeps_running(kind):
    assert not uses_amax(with_amax(kind()), torch.randn(4, 8), torch.tensor([3]))


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda module, patch: module.layer.weight.data.mul_(3),
        lambda module, patch: setattr(module, "shift", 5),
        lambda module, patch: setattr(module, "layer", nn.Tanh()),
        lambda module, patch: module.layer.register_forward_hook(lambda _, args, result: -result),
        lambda module, patch: module.register_forward_hook(lambda _, args, result: -result),
        lambda module, patch: patch.setitem(globals(), "SCALE", 7),
    ],
)
def test_the_faster_module_follows_any_change(change, monkeypatch):
    original, args = Peaks(), (torch.randn(4, 8), torch.tensor([1]))
    faster = with_amax(original)
    assert uses_amax(faster, *args) and [*faster.state_dict()] == [*original.state_dict()]
    for module in (original, faster):
        change(module, monkeypatch)
    with torch.no_grad():
        torch.testing.assert_close(faster(*args), original(*args))
        torch.testing.assert_close(copy.deepcopy(faster)(*args), original(*args))


def test_folded_layers_follow_training_and_can_be_saved():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)), torch.randn(2, 3, 4, 4)
    faster = edited(model, [x], {}, Edits(folds=True, is_channels_last=True)).train()
    faster(x).square().mean().backward()
    torch.optim.SGD(faster.parameters(), 0.5).step()
    model.load_state_dict(faster.state_dict())
    with torch.no_grad():
        for module in (faster.eval(), saved_and_loaded(faster)):
            torch.testing.assert_close(module(x), model.eval()(x), check_stride=True)


def test_a_model_that_cannot_view_channels_last_goes_back():
    class Viewing(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    model, x = Viewing(3, 4, 3), torch.randn(2, 3, 6, 6)
    torch.testing.assert_close(edited(model, [x], {}, Edits(is_channels_last=True))(x), model(x))


@pytest.mark.parametrize("body", ["s, i = x.sort(-1); return s[:, :5], i[:, :5]", "return x.sort(-1)[0][:, :5].exp()"])
def test_the_start_of_a_sort_is_found_inside_a_function(body, tmp_path, monkeypatch):
    nd_operations._load_all()
    (tmp_path / "sampling.py").write_text(f"def best(x): {body}")
    monkeypatch.setitem(loading.MODULES, "sampling", loading.import_file(tmp_path / "sampling.py"))
    survey = surveying.survey(Case((parse_call("sampling.best(T([4, 2000]))"),)), SETTINGS, 0, REWRITE_RULES)
    found = [one for target in survey.targets for one in propose(target.case, SETTINGS, 0, REWRITE_RULES).proposals]
    assert any("topk(5" in one.python and one.keeps_strides for one in found)


def test_lower_precision_excuses_no_other_indices():
    nd_operations._load_all()
    proposals = propose(Case((parse_call("T([4, 2000]).sort(-1)"),)), SETTINGS, 0, REWRITE_RULES).proposals
    assert proposals and not any(one.idea.lowers_precision for one in proposals)


class Router(nn.Module):
    def forward(self, x):
        scores, order = x.sort(-1, descending=True)
        weights = scores[:, :2].softmax(-1)  # before the second result is taken
        return weights, order[:, :2] + 1


class ExtremesAroundAWrite(nn.Module):
    def forward(self, x):
        x = x.clone()
        least = x.min()
        x[:32] -= least
        return x / x.max()


class CausalAttention(nn.Module):
    def forward(self, q, k, v):
        scores = q @ k * 0.25
        return scores.masked_fill(torch.ones(8, 8).tril() == 0, -torch.inf).softmax(-1) @ v


def patterns_in_training(module, *args):
    """The calls of several operators that are searched when this module is in a training step."""
    nd_operations._load_all()
    step = surveying.Step(lambda: module(*args), [*args], {}, module)
    return [one for one in surveying.costly_calls(step, SETTINGS, 0, REWRITE_RULES, whole_us=0) if one.is_pattern]


def test_both_results_of_a_sort_are_replaced_in_a_model():
    model, x = Router(), torch.randn(4, 64)
    (target,) = patterns_in_training(model, x)
    proposals = propose(target.case, SETTINGS, 0, REWRITE_RULES).proposals
    top = next(one for one in proposals if "topk(2" in one.python)
    faster = edited(model, [x], {}, Edits((Replacement(tuple(target.sites), top.case.calls[0]),)))
    x = torch.randn(4, 64)
    with torch.no_grad(), torch.profiler.profile() as profile:
        answer = faster(x)
    assert {"aten::topk", "aten::sort"} & {one.name for one in profile.events()} == {"aten::topk"}
    torch.testing.assert_close(answer, model(x))


def test_two_operators_are_not_joined_across_a_write():
    assert not any(
        len(one.sites[0].results) > 1 for one in patterns_in_training(ExtremesAroundAWrite(), torch.randn(64))
    )


def test_a_pattern_is_found_though_its_mask_is_computed_in_the_middle_of_it():
    found = patterns_in_training(CausalAttention(), torch.randn(8, 4), torch.randn(4, 8), torch.randn(8, 4))
    assert any(one.case.text.startswith("(x @ y * 0.25).masked_fill(z, -inf).softmax(-1) @ w") for one in found)
