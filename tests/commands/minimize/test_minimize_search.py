"""The search, on graphs whose times are made up."""

import random

import pytest

from benchmark.base.errors import UsageError
from benchmark.commands.minimize.search import Gap, MismatchSearch, SlowRangeSearch
from benchmark.models.graph_summary import GraphSummary, NodeSummary, Span, read_span

NODE_US = 10


def chain(count=300, block=None):
    """With `block`, the nodes form identical modules of that size."""
    return GraphSummary(
        [
            NodeSummary(
                "op",
                f"layers.{n // block}" if block else "",
                "",
                "",
                str(n % (block or count)),
                ((n - 1, 0),),
                (n + 1,),
            )
            for n in range(count)
        ]
    )


class Fake:
    """B loses `losses[span]` on every range that holds the span."""

    def __init__(self, losses, noise=0.0, seed=0, broken=(), most=10**6, node_us=lambda node: NODE_US):
        self.losses, self.noise, self.broken, self.most, self.node_us = losses, noise, broken, most, node_us
        self.random, self.lowered = random.Random(seed), set()

    def __call__(self, spans):
        if len(self.lowered | set(spans)) > self.most:
            raise TimeoutError
        self.lowered.update(spans)
        return [self.gap(span) for span in spans]

    def loss(self, span):
        return sum(us for (first, last), us in self.losses.items() if span.holds(Span(first, last)))

    def gap(self, span):
        if any(span.first <= node <= span.last for node in self.broken):
            return None
        a = sum(map(self.node_us, range(span.first, span.last + 1)))
        b = (a + self.loss(span)) * self.random.gauss(1, self.noise)
        return Gap(a, b, b - a, 2 * self.noise * b)


def findings(graph, measure):
    search = SlowRangeSearch(graph, measure, 0.02)
    search.run()
    return search.findings()


def spans(graph, measure):
    return [tuple(found.span) for found in findings(graph, measure)]


def test_one_slow_node_is_found_anywhere_in_forty_lowerings():
    graph = chain()
    for node in range(0, 300, 7):
        fake = Fake({(node, node): 600}, noise=0.02, seed=node)
        assert spans(graph, fake) == [(node, node)]
        assert len(fake.lowered) < 40


def test_noise_alone_names_nothing():
    graph = chain()
    assert not any(spans(graph, Fake({}, noise=0.03, seed=seed)) for seed in range(20))


def test_several_culprits_are_ranked_by_their_loss():
    found = findings(chain(), Fake({(20, 20): 200, (23, 23): 500, (250, 250): 300}))
    assert [(tuple(one.span), one.weight) for one in found] == [((23, 23), 500), ((250, 250), 300), ((20, 20), 200)]


def test_a_loss_is_found_though_the_whole_shows_no_gap():
    assert spans(chain(), Fake({(200, 200): 300, **{(n, n): -5 for n in range(60)}})) == [(200, 200)]


def test_a_loss_is_found_though_a_gain_in_its_own_block_cancels_it():
    fake = Fake({(3, 3): -900, (30, 30): 900}, node_us=lambda node: 1000 if node == 3 else NODE_US)
    assert spans(chain(), fake) == [(30, 30)]


@pytest.mark.parametrize("reach", [1, 2, 20])
def test_neighbours_that_are_slow_only_together_are_found_across_any_cut(reach):
    graph = chain(100)
    for first in range(100 - reach):
        assert spans(graph, Fake({(first, first + reach): 300})) == [(first, first + reach)]


def test_neighbours_are_found_beside_a_single_culprit():
    graph = chain(100)
    for first in range(30, 50):
        assert spans(graph, Fake({(first, first + 1): 400, (28, 28): 300})) == [(first, first + 1), (28, 28)]


def test_a_fusion_that_a_cut_prevents_is_no_culprit():
    graph = chain()
    end = graph.pieces()[2].last
    assert spans(graph, Fake({(end, end): 400, (end, end + 1): -400})) == []


def test_halves_that_overstate_leave_their_parent_as_the_finding():
    (found,) = findings(chain(), Fake({(4, 4): 400, (5, 5): 400, (4, 5): -600}))
    assert found.span.holds(Span(4, 5)) and found.span.size <= 3 and found.weight == 200


def test_a_slowdown_that_is_everywhere_names_no_node():
    assert spans(chain(), Fake({(n, n): 1 for n in range(300)})) == []


def test_identical_blocks_are_lowered_once_and_counted_together():
    graph = chain(240, block=20)
    fake = Fake({(n, n): 10 for n in range(7, 240, 20)})  # each is below the threshold
    (found,) = findings(graph, fake)
    assert found.copies == [Span(n, n) for n in range(7, 240, 20)] and found.weight == 120
    assert len({graph.key(span) for span in fake.lowered}) == len(fake.lowered)


def test_the_search_goes_on_around_nodes_that_cannot_be_run():
    graph = chain()
    fake = Fake({(12, 12): 600}, broken=[piece.first + 3 for piece in graph.pieces()])
    assert spans(graph, fake) == [(12, 12)]


def test_a_search_that_is_cut_short_has_a_range_around_the_culprit():
    sizes = []
    for most in (3, 11, 15):
        search = SlowRangeSearch(chain(), Fake({(50, 50): 600}, most=most), 0.02)
        with pytest.raises(TimeoutError):
            search.run()
        (found,) = search.findings()
        assert found.span.holds(Span(50, 50))
        sizes.append(found.span.size)
    assert sizes[0] >= sizes[1] > sizes[2]


@pytest.mark.parametrize(
    ("wrong", "first"),
    [
        ([], None),
        ([(170, 170), (90, 90), (95, 95)], (90, 90)),
        ([(37, 38), (60, 60)], (37, 38)),
        ([(5, 250)], (5, 250)),
    ],
)
def test_the_first_mismatch_is_found(wrong, first):
    search = MismatchSearch(chain(), lambda span: any(span.holds(Span(*one)) for one in wrong))
    search.run()
    assert search.smallest == first


def test_a_mismatch_is_found_beside_a_node_that_cannot_be_run():
    search = MismatchSearch(chain(), lambda span: None if span.holds(Span(8, 8)) else span.holds(Span(9, 9)))
    search.run()
    assert search.smallest == (9, 9)


@pytest.mark.parametrize("count", [1, 2, 3, 9, 300])
def test_pieces_cover_the_graph_and_each_range_has_a_middle(count):
    graph = chain(count, block=7)
    assert [n for piece in graph.pieces() for n in range(piece.first, piece.last + 1)] == list(range(count))
    assert all(0 <= graph.middle(Span(0, last)) < last for last in range(1, count))


@pytest.mark.parametrize("text", ["5,2", "-1,3", "a,b", "1,2,3", ""])
def test_a_wrong_range_is_refused(text):
    with pytest.raises(UsageError, match="FIRST,LAST"):
        read_span(text)


def test_a_range_out_of_bounds_is_told_the_bounds():
    with pytest.raises(UsageError, match="0 to 299"):
        chain().require(Span(290, 300))
