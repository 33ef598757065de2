"""The search, over seeded samples in place of workers."""

import math
import random

import pytest

from benchmark.analysis.stats import paired_ratio
from benchmark.base.settings import Launch
from benchmark.commands.bisect import revisions
from benchmark.commands.bisect.search import Bisection, verdict_on
from benchmark.commands.shared import judging
from benchmark.results.rows.comparison import ComparisonRow


def search(line, time_of, noise=0.02, seed=0):
    """`time_of` gives None for a revision that does not build. Returns the answer, the search and its trials."""
    draw, trials = random.Random(seed), []

    def measure(trial):
        trials.append(trial)
        if None in (times := (time_of(trial.a), time_of(trial.b))):
            return "it does not build"
        ratios = [times[1] / times[0] * draw.lognormvariate(0, noise) for _ in range(trial.rounds or 12)]
        row = ComparisonRow(case="f()", direction="forward", metric="wall", verdict="unsure", round_ratios=ratios)
        judging.set_ratio(row, paired_ratio(ratios), 0.03)
        return row

    found = Bisection(line, measure, verdict_on(measure, line.good, line.bad), 0.03)
    return found.run(), found, trials


@pytest.fixture
def line(monkeypatch):
    monkeypatch.setattr(revisions, "interpreter", str)
    return revisions.Environments([str(number) for number in range(65)], Launch())


def test_ten_percent_among_64_is_named_despite_noise(line):
    for first in range(1, 65):
        answer, found, _ = search(line, lambda name: 1.1 if int(name) >= first else 1, noise=0.04, seed=first)  # noqa: B023
        assert answer == str(first) and len(found.rows) <= 12


def test_a_revision_in_doubt_is_measured_longer(line):
    _, found, _ = search(line, lambda name: 1 if int(name) < 32 else math.sqrt(1.2) if name == "32" else 1.2)
    assert (
        found.rows["32"].rounds == 28
        and found.rows["32"].reason
        and found.rows["48" if "48" in found.rows else "16"].rounds == 4
    )


def test_a_long_stretch_that_does_not_build_is_stepped_over(line):
    answer, found, _ = search(line, lambda name: None if 20 <= int(name) <= 44 else 1.1 if int(name) >= 50 else 1)
    assert answer == "50" and sum(row.verdict == "skipped" for row in found.rows.values()) <= 5


def test_a_culprit_among_broken_revisions_leaves_candidates(line):
    answer, found, _ = search(line, lambda name: None if name in ("9", "10") else 1.1 if int(name) >= 10 else 1)
    assert (answer, sorted(found.candidates, key=int)) == (None, ["9", "10", "11"])


def test_a_drift_names_nothing(line):
    assert search(line, lambda name: 1.003 ** int(name), noise=0.01)[0] is None


def test_a_revision_that_chance_put_on_the_wrong_side_is_tried_again(line):
    tries = []

    def time_of(name):
        tries.append(name)
        return 1.1 if int(name) >= 50 or (name == "32" and tries.count(name) == 1) else 1

    assert search(line, time_of, noise=0.005)[0] == "50"


def test_a_commit_on_a_merged_branch_is_named(repository, monkeypatch):
    monkeypatch.chdir(repository.folder)
    good = repository.commit()
    repository.git("checkout", "-qb", "side")
    side = [repository.commit({"side": str(number)}) for number in range(5)]
    repository.git("checkout", "-q", "main")
    main = [repository.commit({"main": str(number)}) for number in range(5)]
    repository.git("merge", "-q", "--no-edit", "--no-gpg-sign", "side")
    line = revisions.Commits(good, "HEAD", Launch(), None, None)
    assert search(line, lambda commit: 1 if commit in (good, *main, *side[:2]) else 1.2)[0] == side[2]
