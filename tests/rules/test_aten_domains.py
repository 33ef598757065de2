import pytest
import torch

from benchmark.calls.parser import parse_call
from benchmark.rules import aten_domains as module
from benchmark.rules.aten_domains import aten_domains


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("embedding.default(T([2, 8]), T([64], i64))", {1: (0, 2)}),
        ("embedding.default(weight=T([2, 8]), indices=T([64], i64))", {"indices": (0, 2)}),
        ("embedding_dense_backward.default(T([64, 8]), T([64], i64), 512, -1, False)", {1: (0, 512)}),
        ("nll_loss_forward.default(T([64, 10]), T([64], i64), None, 1, -100)", {1: (0, 10)}),
        ("cross_entropy_loss.default(T([64, 10]), T([64, 10]))", {1: (0, 1)}),
        ("gather.default(T([5, 3]), -1, T([5, 9], i64))", {2: (0, 3)}),
        ("scatter_add_.default(T([5, 3]), 0, T([2, 3], i64), T([2, 3]))", {2: (0, 5)}),
        ("index.Tensor(T([2, 9, 7]), [None, T([4], i64), T([4], i64)])", {1: (0, 7)}),
        ("index.Tensor(T([2, 3, 7]), [T([2, 3], b8), T([1], i64)])", {1: (0, 7)}),
        ("adaptive_max_pool2d_backward.default(T([1, 2, 2]), T([1, 6, 5]), T([1, 2, 2], i64))", {2: (0, 30)}),
        ("add.Tensor(T([4], i64), T([4], i64))", {}),
        ("gather.default(T([5, 3]), 7, T([5], i64))", {}),
    ],
)
def test_indices_stay_inside_what_they_index(text, expected):
    assert aten_domains(parse_call(f"aten.{text}")) == expected


@pytest.mark.parametrize("name", module._BY_NAME)
def test_each_entry_has_its_arguments_where_torch_does(name):
    parameters, domains = module._BY_NAME[name]
    packet = getattr(torch.ops.aten, name)
    signatures = [
        [item.name for item in getattr(packet, overload)._schema.arguments] for overload in packet.overloads()
    ]
    places = {parameters.index(parameter): parameter for parameter in domains}
    assert any(
        all(names[place : place + 1] in ([parameter], ["save_var"]) for place, parameter in places.items())
        for names in signatures
    )
