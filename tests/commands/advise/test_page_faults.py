"""Advice against page faults."""

import sys

import pytest
import torch
import torch.nn.functional as F

import benchmark
from benchmark.base.settings import Settings
from benchmark.calls.cases import Case
from benchmark.calls.parser import parse_call
from benchmark.calls.worker import selection
from benchmark.commands.advise import page_faults
from benchmark.commands.advise.messages import Idea, Proposal
from benchmark.commands.advise.worker.proposing import propose
from benchmark.process.worker import host


def reusing(text):
    case = selection.identify(Case((parse_call(text),)))
    return {one.python: one for one in propose(case, Settings("cpu", threads=1), 0, []).reusing}


def test_forms_that_allocate_less_give_the_same_result_when_pasted():
    found = reusing("F.silu(x * x.sigmoid()) + 1 with x=T([256, 256])")
    assert [(one.idea.kinds, one.idea.overwrites) for one in found.values()] == [
        (("in place",), False),
        (("out",), True),
    ]
    for python in found:
        names = {"torch": torch, "F": F, "x": (x := torch.randn(256, 256)).clone()}
        *steps, last = python.splitlines()
        exec("\n".join(steps), names)
        torch.testing.assert_close(eval(last, names), F.silu(x * x.sigmoid()) + 1)
        assert torch.equal(names["x"], x)


def test_only_a_form_that_says_so_overwrites_an_input():
    found = reusing("x.t().exp() with x=T([256, 256])") | reusing("x.t().contiguous().exp() with x=T([256, 256])")
    assert not any("exp_" in python for python in found)
    (in_place,) = (one for python, one in reusing("exp(T([256, 256]))").items() if "exp_" in python)
    assert in_place.idea.overwrites and "it overwrites its input" in in_place.idea.caveats


def test_a_small_call_gets_none():
    assert reusing("x * x.sigmoid() with x=T([8, 8])") == {}


@pytest.mark.skipif(sys.platform != "linux" or host.huge_pages() == "always", reason="needs glibc's page faults")
@pytest.mark.slow
def test_a_call_that_is_mostly_page_faults_gets_the_lines_that_avoid_them(monkeypatch):
    fixes = page_faults.allocator_fixes
    monkeypatch.setattr(page_faults, "allocator_fixes", lambda *given: [*fixes(*given)][:1])  # each takes two imports
    rows = benchmark.advise("fill(T([8400000]), 1)", ctx="cpu", threads=1).rows
    (row,) = (row for row in rows if row["kind"] == "allocator")
    assert row["variables"]["MALLOC_MMAP_MAX_"] == "0" and row["python"].startswith("MALLOC_MMAP_MAX_=0 ")
    assert "--b env.MALLOC_MMAP_MAX_=0" in row["command"]


def test_a_gain_that_the_heap_can_undo_is_no_suggestion_but_a_note():
    hidden, plain = (Proposal(None, Idea(), "x * x", ratio=1.1, reused_ratio=reused) for reused in (0.1, 1.1))
    assert page_faults.hidden_gains([plain, hidden]) == [hidden]
    note = page_faults.note_on_hidden_gain("x ** 2", hidden)
    assert note.startswith("x * x looked 10") and "MALLOC_MMAP_MAX_=0" in note
