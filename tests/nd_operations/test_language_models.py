"""The operators of language models, against plain PyTorch. Those that a CPU lacks are checked on the meta device."""

import math

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from benchmark import nd_operations
from benchmark.analysis.flops import grouped_product_flops
from benchmark.base.dtypes import DTYPES
from benchmark.base.errors import Unsupported, UsageError
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.calls.tensor_spec import T, strides_of
from benchmark.calls.tree import Symbol, tensors_of
from benchmark.calls.worker import inputs, operators, outputs
from benchmark.calls.worker.resolve import resolve
from benchmark.correctness.worker.sides import editing
from benchmark.measure.worker.subjects.call import CallSubject
from benchmark.nd_operations.decoder_operators import sample_top_k, sample_top_p
from benchmark.rules.llm_params import llm_cases
from benchmark.rules.rule import RULES

nd_operations._load_all()
FLOAT8 = [dtype.short for dtype in DTYPES if dtype.name.startswith("float8")]

pytestmark = pytest.mark.filterwarnings("ignore")


def require(name):
    if operators.find(name) is None:
        pytest.skip(f"torch {torch.__version__} has no {name}")


def opened(call):
    call = parse_call(call) if isinstance(call, str) else call
    require(call.op)
    subject = CallSubject(Case((call,)), Settings("cpu", "float32", 1, allocator="warm"), 0)
    subject.open("forward")
    return subject


def inputs_and_outputs(call):
    subject = opened(call)
    return subject.prepared.inputs[0], subject.outputs()


def every_call(name):
    own = [call for preset in ("quick", "default", "large") for call in RULES[name].calls(preset)]
    return own + [case.calls[0] for case in llm_cases() if case.op == name]


def on_meta(call):
    """Return the call's arguments and keywords, with tensors on the meta device."""

    def made(node):
        if isinstance(node, T):
            return torch.empty_strided(
                node.shape, strides_of(node), dtype=inputs.torch_dtype(node.dtype), device="meta"
            )
        return inputs.constant(node) if isinstance(node, Symbol) else node

    call = resolve(call, Settings("cpu", "bfloat16", 1))
    return [made(node) for node in call.args], {key: made(node) for key, node in call.kwargs.items()}


@pytest.mark.parametrize("name", ["scaled_grouped_mm", "varlen_attn", "varlen_attn_out", "_weight_int4pack_mm"])
def test_what_a_cpu_lacks_is_skipped_for_a_true_reason(name):
    require(name)
    (call,) = RULES[name].calls("quick")
    with pytest.raises(Unsupported, match=r"has no cpu kernel for aten::\w+") as skipped:
        opened(call)
    kernel = str(skipped.value).rpartition(" ")[2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(RULES[name]), "unavailable", None)
        with pytest.raises(NotImplementedError, match=f"Could not run '{kernel}' with arguments from the 'CPU'"):
            opened(call)


@pytest.mark.parametrize(
    "name", ["scaled_mm", "_scaled_mm", "grouped_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"]
)
def test_products_of_every_preset_pass_the_checks_of_the_meta_device(name):
    require(name)
    for call in every_call(name):
        with FakeTensorMode():  # the check of int4 tiles asks for a fake tensor's device
            arguments, keywords = on_meta(call)
            result = operators.resolve(name)(*arguments, **keywords)
        assert RULES[name].flops(call) == 2 * result.numel() * arguments[0].shape[1]


def test_scaled_grouped_products_pass_the_checks_of_the_meta_device():
    require("scaled_grouped_mm")
    for call in every_call("scaled_grouped_mm"):
        (left, right, left_scales, _, right_scales, _), keywords = on_meta(call)
        # The public function has no meta kernel. The older operator, which takes no recipes, has CUDA's checks.
        result = torch._scaled_grouped_mm(left, right, left_scales, right_scales, **keywords, out_dtype=torch.bfloat16)
        assert RULES[call.op].flops(call) == 2 * result.numel() * left.shape[1]


@pytest.mark.parametrize("name", ["varlen_attn", "varlen_attn_out"])
def test_packed_sequences_are_valid_and_pass_the_meta_device(name):
    require(name)
    for call in every_call(name):
        arguments, keywords = on_meta(call)
        assert operators.resolve(name)(*arguments, **keywords).shape == arguments[0].shape
        bounds = inputs.build(tensors_of(call)[-1], "cpu", 0, 0)
        assert (bounds[0], bounds[-1]) == (0, len(arguments[0]))
        assert 0 < bounds.diff().min() < bounds.diff().max() == call.args[-1]


def test_the_packed_int4_weights_have_the_shapes_that_torch_packs():
    tiles, flat = (every_call(name)[0].args[1] for name in ("_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"))
    weights = torch.empty(64, 128, dtype=torch.int32, device="meta")
    assert torch._convert_weight_to_int4pack_for_cpu(weights, 1).shape == flat.shape
    assert torch._convert_weight_to_int4pack(weights[:, :64].byte(), 8).shape == tiles.shape


def test_a_scaled_product_scales_rows_and_columns():
    (left, right, rows, columns), (result,) = inputs_and_outputs(RULES["scaled_mm"].calls("default")[-1])
    torch.testing.assert_close(result, ((left.float() * rows) @ (right.float() * columns)).bfloat16())
    assert result.count_nonzero() > 0.99 * result.numel()


@pytest.mark.parametrize("name", ["grouped_mm", "_grouped_mm", "aten._grouped_mm.default"])
@pytest.mark.parametrize(
    ("left", "right", "ends"),
    [([24, 8], [3, 8, 4], [8, 16, 24]), ([3, 4, 8], [8, 12], [4, 8, 12]), ([4, 48], [48, 8], [16, 32, 48])],
)
def test_a_users_grouped_product_gets_offsets_that_cover_it(name, left, right, ends):
    subject = opened(f"{name}(T({left}), T({right}), offs=T([3], i32))")
    assert subject.prepared.inputs[0][2].tolist() == ends
    inner = ends[0] if len(left) == len(right) else left[-1]
    assert subject.work().flops == grouped_product_flops(T(left), T(right)) == 2 * inner * subject.outputs()[0].numel()


@pytest.mark.parametrize("values", ["ends", "ends:", "bounds:-1", "ends:99999999999"])
def test_offsets_need_their_total(values):
    with pytest.raises(UsageError, match="number of rows"):
        inputs.build(T([4], "i32", values=values), "cpu", 0, 0)


def test_a_mixture_of_experts_equals_a_loop_over_tokens():
    subject = opened("moe_layer(T([9, 32], scale=20), T([5, 32]), T([5, 32, 32]), T([5, 32, 16]), 2)")
    x, router, gate_up, down = subject.prepared.inputs[0]
    expected = torch.zeros_like(x)
    with FlopCounterMode(display=False) as counter:
        for token, logits in enumerate(x @ router.T):
            best, experts = logits.topk(2)
            for weight, expert in zip(best.softmax(0), experts, strict=True):
                gate, up = (x[token, None] @ gate_up[expert].T).chunk(2, dim=1)
                expected[token] += weight * ((functional.silu(gate) * up) @ down[expert].T)[0]
    torch.testing.assert_close(subject.outputs()[0], expected)
    assert subject.work().flops == counter.get_total_flops()


def test_only_the_chosen_experts_count_as_read():
    subject = opened("moe_layer(T([1, 32]), T([16, 32]), T([16, 32, 32]), T([16, 32, 16]), 2)")
    assert subject.work().bytes_moved == 4 * (32 + 16 * 32 + 2 * 3 * 16 * 32 + 32)


def test_a_cache_update_writes_only_its_positions():
    (keys, values, new_keys, new_values, _), results = inputs_and_outputs(RULES["kv_cache_update"].calls("quick")[0])
    expected = [torch.cat((new, old[:, :, 1:]), dim=2) for new, old in ((new_keys, keys), (new_values, values))]
    torch.testing.assert_close(results, expected)


@pytest.mark.parametrize(("sample", "limit", "tokens"), [(sample_top_k, 2, {1, 3}), (sample_top_p, 0.8, {0, 1, 3})])
def test_sampling_draws_only_the_likeliest_tokens(sample, limit, tokens):
    torch.manual_seed(0)
    logits = torch.tensor([0.15, 0.4, 0.1, 0.3, 0.05]).log().expand(500, 5)
    assert set(sample(logits, limit).flatten().tolist()) == tokens


def test_flex_attention_equals_attention_with_its_mask_and_cap():
    text = "T([1, 4, 32, 16]), T([1, 2, 32, 16]), T([1, 2, 32, 16]), is_causal=True, window=5, softcap=0.5"
    subject = opened(f"flex_attention({text}, enable_gqa=True)")
    (query, key, value), (result,) = subject.prepared.inputs[0], subject.outputs()
    scores = 0.5 * torch.tanh(query @ key.repeat_interleave(2, dim=1).mT / 4 / 0.5)
    hidden = torch.ones(32, 32).tril().triu(-4) == 0
    expected = scores.masked_fill(hidden, -math.inf).softmax(-1) @ value.repeat_interleave(2, dim=1)
    torch.testing.assert_close(result, expected)
    assert subject.work().flops == 4 * int((~hidden).sum()) * 2 * (16 + 16)


@pytest.mark.parametrize("chunked", [False, True])
def test_the_fused_loss_gives_the_gradients_of_the_plain_one(chunked):
    require("linear_cross_entropy")
    call = f"linear_cross_entropy_with_grads(T([16, 8]), T([40, 8]), T([16], i64), chunked={chunked})"
    (x, weight, target), results = inputs_and_outputs(call)
    leaves = [tensor.clone().requires_grad_() for tensor in (x, weight)]
    loss = functional.cross_entropy(functional.linear(*leaves), target)
    torch.testing.assert_close(results, [loss, *torch.autograd.grad(loss, leaves)])


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_inputs_stay_in_their_range(dtype):
    (tensor,), (widened,) = inputs_and_outputs(f"cast(T([4096], {dtype}, values=(0.3, 4)), f32)")
    assert tensor.dtype == inputs.torch_dtype(dtype)
    assert 0.3 <= widened.min() < widened.max() < 4


def test_a_nan_in_float8_is_noticed():
    assert outputs.is_finite(torch.full([4], 448.0).to(torch.float8_e4m3fn))
    assert not outputs.is_finite(torch.tensor([1, math.nan]).to(torch.float8_e4m3fn))


def test_a_recipe_is_written_as_in_torch():
    assert str(parse_call("f(F.ScalingType.RowWise, torch.nn.functional.SwizzleType.NO_SWIZZLE)")) == (
        "f(ScalingType.RowWise, SwizzleType.NO_SWIZZLE)"
    )


def test_verify_can_edit_a_float8_input():
    tensor, fresh = (torch.tensor(values).to(torch.float8_e5m2) for values in ([1.0, 1.0], [-2.0, 0.5]))
    editing._edit_elements(tensor, fresh, next(edit for edit in editing.Edit if edit is not editing.Edit.SWAP), 0)
    assert sorted(tensor.tolist()) == [-2, 1]
