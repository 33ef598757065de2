"""Which values set a proposal apart from its original. Nothing here is timed."""

from dataclasses import replace
from unittest.mock import Mock

import pytest

import benchmark
from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.commands.advise import calls, command
from benchmark.commands.advise.bench import Gain, ProposalBench
from benchmark.commands.advise.messages import Idea, Proposal, Proposed
from benchmark.commands.advise.vetting import vet
from benchmark.correctness.harness import Harness
from benchmark.correctness.matches import CallMatch
from benchmark.rules.rewrites import ORDER, TIES

ROWS = "x=T([16, 128])"
FACTORS = "x=T([32]), y=T([32, 24])"
# An original, a proposal, their inputs, and the values on which the proposal must be found to differ.
PAIRS = [
    ("x.argsort(1)[:, :4]", "x.topk(4, 1, False).indices", ROWS, None),
    ("x.argsort(1, True)[:, 0]", "x.argmax(1)", ROWS, None),
    ("x.sort(1).indices[:, 40]", "x.kthvalue(41, 1).indices", ROWS, None),
    ("x.argsort(1)[:, 0]", "x.argmin(1)", ROWS, "NaN"),
    ("x.argsort(dim=1, stable=True)[:, :4]", "x.topk(4, 1, False).indices", ROWS, "ties"),
    ("x.diag() @ y", "x.unsqueeze(1) * y", FACTORS, "NaN"),
    ("x.diag() @ y", "x.unsqueeze(1) * y + (y * 0).sum(0)", FACTORS, None),
    ("(x @ y).amax(1)", "(x @ F.pad(y, [0, 1])).amax(1)", "x=T([7, 31]), y=T([31, 63])", "and then negative"),
    (
        "(x * y).sum(1) / y.sum(1).clamp(min=1)",
        "(x * y).sum(1) / y.sum(1)",
        f"{ROWS}, y=T([16, 128], b8)",
        "masks that are all false",
    ),
]
IN_FLOAT32 = [
    ("x.double().softmax(1).float()", "x.softmax(1)", ROWS, None),
    ("(x.double().abs() + 1e-100).log().float()", "(x.abs() + 1e-100).log()", ROWS, "zeros"),
    ("x.double().exp().sum(1).log().float()", "x.exp().sum(1).log()", ROWS, "values around 100"),
    (
        "x.double().masked_fill(y, -1e100).softmax(1).float()",
        "x.double().masked_fill(y, -1e100).float().softmax(1)",
        f"{ROWS}, y=T([16, 128], b8)",
        "masks that are all true",
    ),
]


def vetted(monkeypatch, pairs, lowers_precision=False):
    results, idea = [], Idea(lowers_precision=lowers_precision)

    def vet_all(bench, target, *_):
        for *texts, lets, _ in pairs:
            match = CallMatch(*(Case((parse_call(f"{text} with {lets}"),)) for text in texts))
            results.append(vet(Harness(bench.pool, match, bench.launch, bench.settings, bench.plan), idea))
        return calls.CallAdvice(target)

    monkeypatch.setattr(command, "search", vet_all)
    benchmark.advise("T([4]).exp()", threads=1)
    return results


@pytest.mark.slow
@pytest.mark.parametrize(("pairs", "lowers_precision"), [(PAIRS, False), (IN_FLOAT32, True)])
def test_a_proposal_is_refused_for_the_values_on_which_it_differs(monkeypatch, pairs, lowers_precision):
    for (_, proposal, _, expected), result in zip(pairs, vetted(monkeypatch, pairs, lowers_precision), strict=True):
        assert expected in result.differs_on if expected else result.differs_on is None, (proposal, result)


@pytest.mark.slow
def test_a_gradient_that_is_nan_on_a_row_of_zeros_is_a_caveat(monkeypatch):
    pairs = [("x.norm(4, 1)", f"x.square().square().sum(1){guard} ** 0.25", ROWS, None) for guard in ("", ".relu()")]
    bare, guarded = vetted(monkeypatch, pairs)
    assert "gradient differs where all values are zero" in bare.caveats[0]
    assert (guarded.caveats, guarded.differs_on) == ((), None)


@pytest.mark.slow
def test_a_training_step_takes_a_selection_but_no_other_gradient_at_ties(monkeypatch):
    def all_are_gains(bench, case, proposals):
        return [Gain(proposal, None, None) for proposal in proposals]

    monkeypatch.setattr(ProposalBench, "screen", lambda bench, case, proposals: proposals)
    monkeypatch.setattr(ProposalBench, "play_off", lambda bench, case, proposals: proposals)
    monkeypatch.setattr(ProposalBench, "confirm", all_are_gains)
    offers = [
        ("x.sort(1, True).values[:, :2]", [("x.topk(2, 1).values", ORDER)]),
        ("x.sort(1).values[:, -1]", [("x.amax(1)", TIES), ("x.topk(1, 1).values[:, 0]", ORDER)]),
        ("x.max(1).values", [("x.amax(1)", TIES)]),
    ]
    found = []

    def search_all(bench, target, *_):
        for original, rewrites in offers:
            proposals = [
                Proposal(Case((parse_call(f"{text} with {ROWS}"),)), Idea((SuggestionKind.SPELLING,), (caveat,)), text)
                for text, caveat in rewrites
            ]
            proposed = Proposed(original, proposals=proposals)
            monkeypatch.setattr(calls, "_request_proposals", lambda *_, proposed=proposed: proposed)
            inner = Mock(case=Case((parse_call(f"{original} with {ROWS}"),)), is_inner=True)
            found.append(calls.search(bench, inner, compiles=False, for_training=True))
        return calls.CallAdvice(target)

    monkeypatch.setattr(command, "search", search_all)
    benchmark.advise("T([4]).exp()", threads=1)
    suggested = [[gain.proposal.python for gain in advice.gains] for advice in found]
    assert suggested == [["x.topk(2, 1).values"], ["x.topk(1, 1).values[:, 0]"], []]
    assert [len(advice.notes) for advice in found] == [0, 0, 1]
    assert "x.amax(1) is no suggestion for x.max(1).values: ties share the gradient" in found[2].notes[0]


def stepwise(lets, *steps):
    """Return the proposal of a combination, from each step's text and whether it lowers precision."""
    first, second = (
        Proposal(Case((parse_call(f"{text} with {lets}"),)), Idea(lowers_precision=lowers), text, ratio=1)
        for text, lowers in steps
    )
    return replace(second, idea=first.idea + second.idea, steps=(first, second))


@pytest.mark.slow
def test_a_cast_to_bfloat16_excuses_no_rewrite_before_or_after_it(monkeypatch):
    cast = "x.bfloat16().relu().float()"
    wrong, right = "where({x} > 0, {x}, 0)", "{x}.clamp(min=0)"  # the first turns NaN into 0
    proposals = {}
    for text in (wrong, right):
        both = text.format(x="x.bfloat16()") + ".float()"
        proposals[text, "before"] = stepwise(ROWS, (text.format(x="x"), False), (both, True))
        proposals[text, "after"] = stepwise(ROWS, (cast, True), (both, False))
    passed, notes = [], []

    def vet_all(bench, target, *_):
        advice = calls.CallAdvice(target, notes=notes)
        passed.extend(key for key, proposal in proposals.items() if calls._vet_proposal(bench, advice, proposal))
        return calls.CallAdvice(target)

    monkeypatch.setattr(command, "search", vet_all)
    benchmark.advise(f"x.relu() with {ROWS}", threads=1)
    assert passed == [(right, "before"), (right, "after")]
    assert len(notes) == 2 and all("NaN" in note for note in notes)
