import math
import os
import threading
from dataclasses import replace

import pytest

from benchmark.base import git
from benchmark.base.settings import Launch
from benchmark.commands.run import command as run_command
from benchmark.measure import rounds, speed, visits
from benchmark.measure.sampling import BestTimes
from benchmark.process import pool, processes
from tests.made_up_machine import machine  # noqa: F401 - a fixture

# Spinning OpenMP threads make a busy machine crawl, and no test needs them by default.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def opperf(capsys, tmp_path, monkeypatch):
    """Runs the command line in an empty folder. Returns its exit status, standard output and standard error."""
    from benchmark.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def terminal(monkeypatch):
    """Has text laid out for a terminal of 120 columns, where it would otherwise be left unwrapped."""
    from benchmark.results import text

    monkeypatch.setattr(text, "screen_width", lambda: 120)


@pytest.fixture
def every_sample_kept(monkeypatch):
    """For a test of something else that needs all of a run's samples: none is dropped for other work on the machine."""
    monkeypatch.setattr(rounds, "CONTENDED", math.inf)
    monkeypatch.setattr(visits, "CONTENDED", math.inf)


@pytest.fixture(scope="session", autouse=True)
def _remember_speeds_apart(tmp_path_factory):
    """The speeds that tests see beside each other say nothing of the machine, so each test remembers its own."""
    root = tmp_path_factory.mktemp("speeds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speed, "speeds_folder", lambda: root / f"{hash(os.environ.get('PYTEST_CURRENT_TEST')):x}")
        yield


class Repository:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.git("init", "-q", "-b", "main")

    def git(self, *words):
        return git.output(self.folder, "-c", "user.name=test", "-c", "user.email=test@example.com", *words)

    def commit(self, files=(), subject="A change"):
        for name, text in dict(files).items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "--no-gpg-sign", "-m", subject)
        return self.git("rev-parse", "HEAD")


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "repository")


class _KeptServer(processes.ForkServer):
    def close(self):
        pass


def _environment():
    return frozenset((name, value) for name, value in os.environ.items() if not name.startswith("PYTEST_"))


def pytest_configure(config):
    """Give each of xdist's processes a core of its own, so that none is other work to another's timings."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), config.workerinput["workercount"]
        number = int(config.workerinput["workerid"].removeprefix("gw"))
        os.sched_setaffinity(0, cores[number % len(cores) :: count])


@pytest.fixture(scope="session", autouse=True)
def _wait_for_no_quick_moments():
    """A run would spend seconds on a steadier best time, which no test looks at. `machine` undoes this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_command, "PLAN", replace(run_command.PLAN, best_times=BestTimes()).with_rounds(extra=0))
        yield


@pytest.fixture(scope="session", autouse=True)
def _kept_servers():
    """Ordinary runs fork their workers from one fork server, where each would otherwise import torch anew.

    Yields the server, or None before its first use, for each set of environment variables that counts as ordinary.
    """
    kept = {_environment(): None}

    def server(launch):
        environment = _environment()
        is_ordinary = launch == Launch() and environment in kept
        if not (processes.CAN_FORK and is_ordinary and threading.current_thread() is threading.main_thread()):
            return processes.ForkServer(launch)
        if kept[environment] is None:
            kept[environment] = _KeptServer(launch)
        return kept[environment]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "ForkServer", server)
        yield kept
    for started in filter(None, kept.values()):
        processes.ForkServer.close(started)


@pytest.fixture(autouse=True)
def _count_the_environment_as_ordinary(_kept_servers):
    """Importing Inductor sets a variable for good, which would otherwise cost each later run an import of torch."""
    _kept_servers.setdefault(_environment(), None)
