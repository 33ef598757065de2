"""The changes of a step, their checks and their code, in this process and without any timing."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmark.commands.advise.messages import Edits
from benchmark.commands.advise.worker.faster import edited
from benchmark.commands.advise.worker.steps import layouts, linear_weights, optimizers, syncs
from benchmark.commands.advise.worker.steps.linear_weights import RECIPES
from benchmark.commands.advise.worker.steps.observing import Observation, Read
from benchmark.commands.advise.worker.steps.source import Line

pytestmark = pytest.mark.filterwarnings("ignore:.*quantize")


def observed(step):
    step()
    with (seen := Observation()).watching(has_accelerator=False):
        step()
    return seen


def by_name(changes):
    return {change.proposal.name.split()[0]: change for change in changes}


def training(model, optimizer, x, foreach=None):
    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        if foreach is False:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=False)
        optimizer.step()

    return step


def test_a_fused_optimizer_is_checked_and_its_line_is_edited():
    model = nn.Linear(8, 8)
    optimizer = torch.optim.RAdam(model.parameters())
    assert [*by_name(optimizers.changes(observed(training(model, optimizer, torch.randn(2, 8)))))] == ["foreach"]
    adam = torch.optim.Adamax(model.parameters(), foreach=True)
    assert not by_name(optimizers.changes(observed(training(model, adam, torch.randn(2, 8)))))
    adam = torch.optim.AdamW(model.parameters(), foreach=False, lr=0.1)
    change = by_name(optimizers.changes(observed(training(model, adam, torch.randn(2, 8)))))["fused"]
    assert change.proposal.python == "adam = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)"
    number = int(change.proposal.places[0].line.rpartition(":")[2])
    assert Path(__file__).read_text().splitlines()[number - 1].strip() == change.proposal.original
    before = copy.deepcopy((model.state_dict(), adam.state_dict()["state"]))
    assert change.check().problem is None
    torch.testing.assert_close((model.state_dict(), adam.state_dict()["state"]), before, rtol=0, atol=0)
    with change.applied(), torch.profiler.profile() as profile:
        adam.step()
    assert "aten::_fused_adamw_" in {event.name for event in profile.events()}
    assert not adam.param_groups[0]["fused"] and adam.param_groups[0]["foreach"] is False


def test_a_fused_kernel_that_updates_otherwise_is_refused(monkeypatch):
    model = nn.Linear(8, 8)
    step = training(model, torch.optim.Adam(model.parameters(), weight_decay=0.1), torch.randn(2, 8))
    change = by_name(optimizers.changes(observed(step)))["fused"]
    monkeypatch.setattr(torch, "_fused_adam_", torch._fused_adamw_)
    assert "differs" in change.check().problem


def test_clipping_is_changed_only_where_foreach_is_off():
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
    assert not [*optimizers.changes(observed(training(model, optimizer, torch.randn(2, 8))))]
    step = training(model, optimizer, torch.randn(2, 8), foreach=False)
    (change,) = optimizers.changes(observed(step))
    assert change.proposal.python == "nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)"
    assert change.check().problem is None
    with change.applied(), torch.profiler.profile() as profile:
        step()
    assert "aten::_foreach_norm" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    ("kind", "options", "is_tied", "is_proposed"),
    [
        (torch.optim.SGD, {}, False, True),
        (torch.optim.Adagrad, {}, False, True),
        (torch.optim.SGD, {}, True, False),
        (torch.optim.SGD, {"momentum": 0.9}, False, False),
        (torch.optim.SGD, {"weight_decay": 0.1}, False, False),
        (torch.optim.Adam, {}, False, False),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_are_proposed_only_where_the_update_stays(kind, options, is_tied, is_proposed):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
    if is_tied:
        model[1].weight = model[0].weight
    step = training(model, kind(model.parameters(), lr=0.1, **options), torch.tensor([1, 1, 7]))
    change = by_name(optimizers.changes(observed(step))).get("sparse")
    assert (change is not None) == is_proposed
    if change:
        assert change.proposal.python == "model[0].sparse = True" and change.check().problem is None
        with change.applied():
            step()
            assert model[0].weight.grad.is_sparse
        assert not model[0].sparse and not model[0].weight.grad.is_sparse


def test_a_layout_carries_the_optimizers_state_along_and_is_taken_back():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())
    (change,) = layouts.changes(observed(training(model, optimizer, torch.randn(2, 3, 8, 8))))
    weight = model[0].weight
    before = copy.deepcopy(model.state_dict())
    assert change.check().problem is None
    with change.applied():
        assert not weight.is_contiguous() and optimizer.state[weight]["exp_avg"].stride() == weight.stride()
    assert weight.is_contiguous() and optimizer.state[weight]["exp_avg"].is_contiguous()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_model_that_depends_on_its_layout_is_refused():
    class ReadsMemory(nn.Conv2d):
        def forward(self, x):
            y = super().forward(x)
            return y.as_strided([y.numel()], [1])

    model = ReadsMemory(3, 4, 3)
    step = training(model, torch.optim.SGD(model.parameters(), 0.1), torch.randn(2, 3, 8, 8))
    (change,) = layouts.changes(observed(step))
    assert "differs" in change.check().problem


class Conv1D(nn.Module):
    """GPT-2's linear layer."""

    def __init__(self, nf, nx):
        super().__init__()
        self.nf, self.weight, self.bias = nf, nn.Parameter(torch.randn(nx, nf)), nn.Parameter(torch.randn(nf))

    def forward(self, x):
        return x @ self.weight + self.bias


def language_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(70, 40), Conv1D(33, 40), nn.Linear(33, 40), nn.Linear(40, 70, bias=False))
    model[3].weight = model[0].weight
    for weight in model.parameters():  # one byte off, as in a mapped safetensors file
        memory = torch.frombuffer(bytearray(weight.nbytes + 1), dtype=weight.dtype, offset=1)
        weight.data = memory.view_as(weight).copy_(weight.data)
    return model.eval()


@pytest.mark.parametrize("name", RECIPES)
def test_the_pasted_code_of_a_recipe_has_the_error_that_is_shown(name):
    model, tokens = language_model(), torch.arange(12).view(3, 4)
    run = torch.no_grad()(lambda: [model(tokens)])
    (expected,) = run()
    changes = {change.proposal.name: change for change in linear_weights.changes(observed(run), run)}
    max_error, problem = changes[name].check()
    if problem is None and not RECIPES[name].lowers_precision:
        assert max_error < 1e-3
    else:
        assert problem is None and 0 < changes[name].relative_error < 0.05
    assert torch.equal(run()[0], expected)
    table = model[0].weight.clone()
    exec(changes[name].proposal.python, {"torch": torch, changes[name].proposal.original: model})
    assert float((run()[0] - expected).abs().max()) == pytest.approx(max_error, abs=1e-5)
    assert torch.equal(model[0].weight, table)
    assert RECIPES[name].keeps_layers or not any(isinstance(layer, nn.Linear | Conv1D) for layer in model)


def test_aligned_weights_are_tried_in_training_and_put_back_with_their_new_values():
    model, tokens = language_model(), torch.arange(12).view(3, 4)
    seen = observed(lambda: model(tokens).sum().backward())
    (change,) = [change for change in layouts.changes(seen) if change.proposal.name.startswith("aligned")]
    weight = model[2].weight
    address = weight.data_ptr()
    with change.applied():
        assert weight.data_ptr() % 64 == 0
        assert not any(other.proposal.name.startswith("aligned") for other in layouts.changes(seen))
        weight.data.fill_(3)
    assert weight.data_ptr() == address and bool((weight == 3).all())


def test_weights_that_ruin_the_outputs_are_refused():
    model, x = nn.Sequential(nn.Linear(32, 32, bias=False)), torch.randn(4, 32)
    model[0].weight.data[:, 0] = 0
    x[:, 0] = 1e4  # it takes all of int8's range, and adds nothing
    run = torch.no_grad()(lambda: [model(x)])
    changes = {change.proposal.name: change for change in linear_weights.changes(observed(run), run)}
    assert "standard deviation" in changes["int8"].check().problem
    assert changes["int8-weight-only"].check().problem is None


def deferred(tmp_path, code, read):
    (tmp_path / "loop.py").write_text(code)
    seen = Observation(reads={Line(str(tmp_path / "loop.py"), 1, "loop.py"): [read]})
    return next(syncs.changes(seen), None), [*syncs.notes(seen)]


@pytest.mark.parametrize(
    ("code", "edited"),
    [
        ("total += loss.item() * len(x)", "total += loss.detach().double() * len(x)"),
        ("self.losses.append(loss.item())", "self.losses.append(loss.detach())"),
        ("scores.append(y.detach().cpu())", "scores.append(y.detach())"),
        ("total += math.exp(loss.item())", None),
        ("if loss.item() > 9: total += 1", None),
        ("print(loss.item()); total += loss.item()", None),
        ("last = loss.item()", None),
    ],
)
def test_only_a_value_that_is_collected_is_left_on_the_device(tmp_path, code, edited):
    value = torch.tensor(2.0)
    change, notes = deferred(tmp_path, code, Read("cpu", value, value) if "cpu" in code else Read("item", value, 2.0))
    assert (change and change.proposal.python) == edited
    assert change.check().problem is None if edited else "loop.py:1" in notes[0]


def test_a_tensor_that_is_overwritten_later_must_be_read_at_once(tmp_path):
    change, _ = deferred(tmp_path, "means.append(mean.item())", Read("item", torch.tensor(3.0), 2.0))
    assert "differs" in change.check().problem


def test_the_optimizer_of_an_installed_trainer_is_changed_in_the_users_own_line(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("options = TrainingArguments('out', optim='adamw_torch')\nTrainer(model, options).train()\n")
    model = nn.Linear(8, 8)
    seen = observed(training(model, torch.optim.AdamW(model.parameters()), torch.randn(2, 8)))
    stack = [
        Line("/site-packages/transformers/trainer.py", 9, "transformers/trainer.py"),
        Line(str(script), 2, "train.py"),
    ]
    seen.optimizers = {key: call._replace(stack=stack) for key, call in seen.optimizers.items()}
    changes = by_name(optimizers.changes(seen))
    assert changes["fused"].proposal.python == "options = TrainingArguments('out', optim='adamw_torch_fused')"
    assert [changes[name].proposal.places[0].line for name in ("fused", "foreach")] == ["train.py:1", "train.py:2"]


def test_the_optimizers_of_one_line_are_one_change():
    models = [nn.Linear(8, 8), nn.Linear(8, 8)]
    nadams = [torch.optim.NAdam(model.parameters()) for model in models]
    steps = [training(*pair, torch.randn(2, 8)) for pair in zip(models, nadams, strict=True)]
    (change,) = optimizers.changes(observed(lambda: [step() for step in steps]))
    assert change.check().problem is None
    with change.applied():
        assert all(optimizer.param_groups[0]["foreach"] for optimizer in nadams)


def test_an_edited_model_is_timed_on_the_originals_memory_and_handed_out_as_a_copy():
    model = language_model()
    copies = [edited(model, (), {}, Edits(), shares_weights) for shares_weights in (True, False)]
    own, timed, handed_out = ([weight.data_ptr() for weight in module.parameters()] for module in (model, *copies))
    assert timed == own and not {*own} & {*handed_out}
