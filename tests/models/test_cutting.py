"""Any range of a graph, cut out and put back, computes what the model does."""

import itertools

import pytest
import torch
from torch import nn

from benchmark.models.graph_summary import GraphSummary, Span
from benchmark.models.worker.capture import export
from benchmark.models.worker.cut import Cut
from benchmark.models.worker.numbered import NumberedGraph


class Awkward(nn.Module):
    """A residual, a tuple, a write through a view, a mutated buffer and input, and several outputs."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("count", torch.zeros(4))

    def forward(self, x, scale, other):
        y = self.linear(x)
        y += x
        left, right = y.split(2, dim=1)
        y[:, 0].mul_(scale)
        self.count.add_(1)
        other.neg_()
        values, places = (y.t() * self.count[:, None]).max(0)
        return {"a": values + left.sum() + other, "b": (places, right.to(torch.float64))}


def awkward():
    torch.manual_seed(0)
    return Awkward().eval(), (torch.randn(3, 4), 3.0, torch.randn(3))


@pytest.fixture(scope="module")
def graph():
    return NumberedGraph(export(*awkward()))


def place(graph, op):
    return [node.op for node in graph.describe()].index(op)


def test_every_range_spliced_into_the_model_gives_its_outputs(graph):
    module, args = awkward()
    with torch.no_grad():
        result = module(*args)
    count = len(graph.steps)
    for first, last in itertools.combinations_with_replacement(range(count), 2):
        cut = Cut(graph, Span(first, last))
        values = cut.reach()
        with torch.no_grad():
            values = cut.finish(values, list(cut.module()(*(values[node] for node in cut.inputs))))
        (output,) = next(iter(graph.given)).graph.find_nodes(op="output")
        torch.testing.assert_close([values[node] for node in output.args[0]], [result["a"], *result["b"]])


def test_calls_leave_the_examples_as_they_were(graph):
    for first in range(len(graph.steps)):
        cut = Cut(graph, Span(first, len(graph.steps) - 1))
        module, examples = cut.module(), cut.examples()
        once = [tensor.clone() for tensor in module(*cut.arguments(examples))]
        torch.testing.assert_close(list(module(*cut.arguments(examples))), once)


def test_nodes_have_shapes_and_modules_and_a_tuple_is_one_node(graph):
    nodes = graph.describe()
    assert nodes[0][:4] == ("linear", "linear", "in f32[3,4], w f32[4,4], w f32[4]", "f32[3,4]")
    assert nodes[place(graph, "max")].outputs == "f32[3], i64[3]"
    assert not {"getitem", "_assert_tensor_metadata"} & {node.op for node in nodes}


def test_weights_stay_weights(graph):
    cut = Cut(graph, Span(0, 0))
    assert len(cut.inputs) == 1 and [tuple(weight.shape) for weight in cut.module().parameters()] == [(4, 4), (4,)]


def test_a_range_writes_to_its_input_only_if_the_model_can_see_that(graph):
    residual, through_view, to_input = (Span(n, n) for n in (1, place(graph, "mul_"), place(graph, "neg_")))
    assert not Cut(graph, residual).mutated and "aten.add.Tensor" in Cut(graph, residual).module().code
    assert Cut(graph, through_view).mutated and Cut(graph, to_input).mutated


def test_blocks_are_identical_only_if_their_shapes_are():
    widths = [4, 4, 4, 8]
    blocks = [nn.Sequential(nn.Linear(a, b), nn.Dropout(), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    blocks[2][1].train()
    for block in blocks[:2]:
        block.eval()
    graph = NumberedGraph(export(nn.Sequential(*blocks), (torch.randn(2, 4),)))
    outline = GraphSummary(graph.describe())
    first, second, third = (outline.key(Span(n, n + 2)) for n in (0, 3, 6))
    assert first == second != third
    assert outline.module(Span(3, 5)) == "1" and graph.random == {7}
