"""Proves the alias map against the installed torch: by its profiler, or by its dispatcher for other devices' names."""

import warnings

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from benchmark.dumps.records import raw_events
from benchmark.dumps.windows import split_windows
from benchmark.rules import aliases
from benchmark.rules.aliases import backward_of, entries, forward_of, operator_of

F, aten = torch.nn.functional, torch.ops.aten


def x(*shape):
    return (torch.rand(shape or (3, 3), generator=torch.Generator().manual_seed(0)) / 2 + 0.25).requires_grad_()


def whole(*shape):
    return torch.ones(shape, dtype=torch.int64)


def float8(*shape):
    matrix = torch.ones(shape).to(torch.float8_e4m3fn)
    return matrix, matrix.t()


def cube(rank):
    return x(2, 2, *[4] * rank)


def without_mkldnn(function):
    with torch.backends.mkldnn.flags(enabled=False):
        return function()


# For each operator, calls that between them reach all of its entries that a CPU can.
RANKS = (1, 2, 3)
SMOOTH = {1: "linear", 2: "bilinear", 3: "trilinear"}
CALLS = {
    "adaptive_avg_pool2d": lambda: F.adaptive_avg_pool2d(cube(2), 3),
    "adaptive_avg_pool3d": lambda: F.adaptive_avg_pool3d(cube(3), 3),
    "affine_grid": lambda: F.affine_grid(x(1, 2, 3), [1, 1, 2, 2], align_corners=False),
    "batch_norm": lambda: F.batch_norm(cube(2), None, None, training=True),
    "bilinear": lambda: F.bilinear(x(), x(), x(2, 3, 3)),
    "cdist": lambda: [torch.cdist(x(), x(), p=1), torch.cdist(x(30, 2), x(30, 2))],
    "channel_shuffle": lambda: F.channel_shuffle(cube(2), 2),
    "conj": lambda: torch.ones(2, dtype=torch.cfloat).conj(),
    "conv1d": lambda: F.conv1d(cube(1), x(2, 2, 3), padding="same"),
    "conv2d": lambda: without_mkldnn(lambda: [F.conv2d(cube(2), x(2, 2, 2, 2), dilation=d) for d in (1, 2)]),
    "conv3d": lambda: without_mkldnn(lambda: [F.conv3d(cube(3), x(2, 2, 2, 2, 2), dilation=d) for d in (1, 2)]),
    "conv_transpose1d": lambda: F.conv_transpose1d(cube(1), cube(1)),
    "conv_transpose2d": lambda: without_mkldnn(lambda: F.conv_transpose2d(cube(2), cube(2))),
    "conv_transpose3d": lambda: without_mkldnn(lambda: F.conv_transpose3d(cube(3), cube(3))),
    "cross_entropy": lambda: F.cross_entropy(x(), whole(3)),
    "ctc_loss": lambda: F.ctc_loss(x(4, 1, 3), whole(1, 1), [4], [1]),
    "dropout2d": lambda: F.dropout2d(cube(2)),
    "einsum": lambda: torch.einsum("bij,bjk->bik", x(2, 3, 3), x(2, 3, 3)),
    "embedding": lambda: [F.embedding(whole(2), x(), sparse=sparse) for sparse in (False, True)],
    "embedding_bag": lambda: [F.embedding_bag(whole(2, 2), table) for table in (x(), x().detach())],
    "fold": lambda: F.fold(x(1, 4, 9), 4, 2),
    "grid_sample": lambda: [F.grid_sample(cube(n), x(2, *[2] * n, n), align_corners=False) for n in (2, 3)],
    "group_norm": lambda: F.group_norm(cube(2), 2),
    "grouped_mm": lambda: torch._grouped_mm(x(2, 4, 4), x(2, 4, 4)),
    "H": lambda: x().H,
    "index_put_": lambda: x().clone().index_put_((whole(1),), x(3)),
    "instance_norm": lambda: F.instance_norm(cube(2)),
    "interpolate": lambda: (
        [F.interpolate(cube(n), 5, mode=mode) for n in RANKS for mode in ("nearest", "nearest-exact", SMOOTH[n])]
        + [
            F.interpolate(cube(2), 5, mode=mode, antialias=aa)
            for mode in ("bilinear", "bicubic")
            for aa in (False, True)
        ]
    ),
    "item": lambda: x(1).item(),
    "layer_norm": lambda: F.layer_norm(x(), [3]),
    "linalg.det": lambda: torch.linalg.det(x()),
    "linalg.eigh": lambda: torch.linalg.eigh(x())[0],
    "linalg.slogdet": lambda: torch.linalg.slogdet(x())[1],
    "linalg.solve_ex": lambda: torch.linalg.solve_ex(x(), x())[0],
    "linalg.svd": lambda: torch.linalg.svd(x())[1],
    "linear": lambda: [F.linear(x(), x(), x(3)), F.linear(x(), x())],
    "log_softmax": lambda: F.log_softmax(x(), 0),
    "logcumsumexp": lambda: torch.logcumsumexp(x(), 0),
    "logsigmoid": lambda: F.logsigmoid(x()),
    "lstm": lambda: torch.lstm(x(2, 1, 3), [x(1, 1, 3)] * 2, [x(12, 3)] * 2, False, 1, 0.0, True, False, False)[0],
    "matmul": lambda: [x() @ x(), x(2, 3, 3) @ x(2, 3, 3)],
    "max_pool1d": lambda: F.max_pool1d(cube(1), 2),
    "max_pool2d": lambda: F.max_pool2d(cube(2), 2),
    "max_pool3d": lambda: F.max_pool3d(cube(3), 2),
    "multilabel_margin_loss": lambda: F.multilabel_margin_loss(x(), whole(3, 3)),
    "nll_loss": lambda: [F.nll_loss(x(), whole(3)), F.nll_loss(cube(2), whole(2, 4, 4))],
    "pad": lambda: [F.pad(cube(n), [1] * 2 * n, mode) for n in RANKS for mode in ("constant", "reflect", "replicate")],
    "pdist": lambda: F.pdist(x()),
    "prelu": lambda: F.prelu(x(), x(1)),
    "relu": lambda: F.relu(x()),
    "relu_": lambda: F.relu_(x().clone()),
    "reshape": lambda: x(4, 6).t().reshape(3, 2, 4),
    "rms_norm": lambda: F.rms_norm(x(), [3]),
    "rrelu": lambda: F.rrelu(x()),
    "scaled_dot_product_attention": lambda: [F.scaled_dot_product_attention(*[cube(2)] * 3, None, p) for p in (0, 0.5)],
    "scaled_mm": lambda: torch._scaled_mm(*float8(16, 16), *[torch.ones(())] * 2, out_dtype=torch.float32),
    "softmax": lambda: F.softmax(x(), 0),
    "sparse.mm": lambda: torch.sparse.mm(torch.eye(3).to_sparse(), x()),
    "sparse.sampled_addmm": lambda: torch.sparse.sampled_addmm(torch.eye(3).to_sparse_csr(), *[x().detach()] * 2),
    "Tensor.T": lambda: x().T,
    "Tensor.unfold": lambda: x().unfold(0, 2, 1),
    "to": lambda: x().to(torch.float64),
    "to_sparse": lambda: torch.eye(3).to_sparse(),
    "unfold": lambda: F.unfold(cube(2), 2),
    "unique": lambda: [torch.unique(whole(2, 2), dim=dim) for dim in (None, 0)],
}
# Names that eager calls on a CPU do not reach: other backends', the compiler's, or older versions'.
ELSEWHERE = (
    *("cudnn", "miopen", "mkldnn", "mps", "nnpack", "depthwise", "overrideable", "_efficient_", "_flash_attention"),
    *("_legit", "_with_update", "native_dropout", "_fused_", "_lu_with_info", "_pad_circular", "_safe_softmax"),
    *("_unique", "_unsafe_view", "_no_update", "lanczos", "_thnn_", "_scaled_grouped_mm", "_scaled_mm_v2"),
)
REMOVED = ("_cat", "_cumprod", "_cumsum", "_s_where")


@pytest.fixture(scope="module")
def seen():
    """For each operator, the windows of its forward and its backward."""
    with profile(activities=[ProfilerActivity.CPU]) as session, warnings.catch_warnings(action="ignore"):
        for call in CALLS.values():
            with record_function("mark"):
                out = call()
            outs = [item for item in (out if isinstance(out, list) else [out]) if getattr(item, "grad_fn", None)]
            gradients = [torch.ones_like(item) for item in outs]
            with record_function("mark"):
                torch.autograd.backward(outs, gradients)
    windows = split_windows(raw_events(session.profiler.kineto_results.events()), "mark")
    return dict(zip(CALLS, zip(windows[::2], windows[1::2], strict=True), strict=True))


def pairs(section):
    return [(op, name) for op, names in entries(section).items() for name in names]


def test_each_call_is_found_under_its_catalogue_name(seen):
    assert [op for op, (forward, _) in seen.items() if op not in forward.ops] == []


@pytest.mark.parametrize(("op", "name"), pairs("aten"))
def test_an_aten_name_runs_under_its_operator(op, name, seen):
    under = ["conv1d", "conv2d"] if op == "convolution" else [op]
    if name not in REMOVED and not any(
        f"aten::{name}" in seen[owner][0].dispatched for owner in under if owner in seen
    ):
        assert any(part in name for part in ELSEWHERE)
        assert torch.__version__ < "2.13" or getattr(aten, name).overloads()
    assert operator_of(f"aten::{name}") == op


@pytest.mark.parametrize(("part", "owner"), [pair for pair in pairs("parts") if pair[0] != "rnn"])  # GPUs only
def test_a_part_runs_under_its_owner(part, owner, seen):
    assert part in map(operator_of, seen[owner][0].dispatched)


@pytest.mark.parametrize(("op", "stem"), pairs("nodes"))
def test_a_listed_node_runs_in_its_operators_backward(op, stem, seen):
    assert f"{stem}Backward0" in seen[op][1].dispatched
    assert forward_of(f"{stem}Backward0") == op


@pytest.mark.parametrize(("op", "stem"), pairs("backward"))
def test_a_listed_gradient_runs_in_its_operators_backward(op, stem, seen):
    name = f"{stem}_backward"
    if any(part in name for part in ("_attention", "mps", "_thnn_", "_bag_sparse")):
        assert getattr(aten, name).overloads()
    else:
        assert f"aten::{name}" in seen[op][1].dispatched
    assert backward_of(f"aten::{name}") == op


def test_backward_nodes_find_their_operator_by_name_alone(seen):
    decomposed = {"dropout2d", "einsum", "H", "max_pool1d", "rms_norm", "Tensor.T"}
    for op, (_, backward) in seen.items():
        nodes = [name for name in backward.dispatched if aliases.is_node(name)]
        assert not nodes or op in decomposed or op in {forward_of(name, {op}) for name in nodes}, nodes


def synonym_arguments():
    matrix = x().detach() + torch.eye(3) / 5
    yield from ([matrix, matrix.t()], [matrix, 0.5], [matrix, 0, 1], [matrix], [matrix, 1], [[matrix, matrix]])
    yield from ([matrix[0], matrix[1]], [matrix, matrix[0]], [whole(2), whole(2)])


@pytest.mark.parametrize(("op", "name"), pairs("synonyms"))
def test_a_synonym_gives_its_operators_result(op, name):
    ours, compared = getattr(aten, op.replace(".", "_")), 0
    for arguments in synonym_arguments():
        try:
            expected, actual = ours(*arguments), getattr(aten, name)(*arguments)
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        torch.testing.assert_close(actual, expected, equal_nan=True)
        compared += 1
    assert compared
    assert operator_of(f"aten::{name}") == op


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("aten.add.Tensor", "add"),
        ("torch.ops.aten.add_.Tensor", "add_"),
        ("aten::clip_", "clamp_"),
        ("aten::special_entr", "special.entr"),
        ("torch.nn.functional.unfold", "unfold"),
        ("mylib::swish.out", "mylib::swish"),
        ("opperf::custom_add_one", "custom_add_one"),
        ("FullyConnected", "linear"),
        ("aten::thnn_conv2d_forward", "conv2d"),
        ("thnn_conv_depthwise2d_forward", "conv2d"),
        ("aten::_mps_linear", "linear"),
        ("aten::cudnn_convolution_relu", "cudnn_convolution_relu"),
        ("linear_forward", "linear_forward"),
    ],
)
def test_spellings_lead_to_the_catalogues_name(name, op):
    assert operator_of(name) == op


def test_catalogue_names_stay_as_they_are():
    assert [name for name in aliases.public_names() if operator_of(name) != name] == []


@pytest.mark.parametrize(
    ("node", "present", "op"),
    [
        ("CudnnConvolutionBackward", {"conv2d"}, "conv2d"),
        ("ConvolutionBackward0", {"conv1d", "conv2d"}, "convolution"),
        ("CudnnRnnBackward0", {"gru"}, "gru"),
        ("ThnnConvDepthwise2DBackward", {"conv2d"}, "conv2d"),
        ("torch::autograd::CppNode<a::Permute<&a::on_gpu> >", set(), "Permute"),
        ("ReluBackward1", {"relu_"}, "relu_"),
        ("ViewBackward0_copy", set(), "view_copy"),
        ("torch::autograd::CppNode<vision::ops::ROIAlignFunction>", set(), "ROIAlignFunction"),
        ("GeneratedBackwardFor_my_lib_swish_defaultBackward", {"my_lib::swish"}, "my_lib::swish"),
    ],
)
def test_a_node_prefers_the_operator_that_ran_forward(node, present, op):
    assert forward_of(node, present) == op
