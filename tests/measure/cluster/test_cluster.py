"""Against real Dask clusters, on the loopback interface and across two network namespaces.

OPPERF_MACHINE makes the workers stand for two machines.
"""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmark.base.settings import Launch, Settings
from benchmark.measure.cluster import admission, connection
from benchmark.measure.cluster.packed_files import PackedFiles
from benchmark.measure.cluster.remote_pool import Machine
from benchmark.measure.trust import WITHHELD
from benchmark.process.messages import ResolvedSettings

pytestmark = pytest.mark.slow

distributed = pytest.importorskip("distributed")

# It logs when and where it runs. Once armed, it kills a Dask worker after a few calls.
MINE = """
import os, signal, time
from neighbour import FOLDER

def logged(x):
    with open(f"{FOLDER}/log", "a") as log:
        log.write(f"{os.environ['OPPERF_MACHINE']} {os.environ['WORKER']} {time.time()} {os.getpid()} {len(x)}\\n")
    is_due = os.environ["OPPERF_MACHINE"] == "alpha" and open(f"{FOLDER}/log").read().count("alpha") > 3
    if is_due and os.path.exists(f"{FOLDER}/armed"):
        os.remove(f"{FOLDER}/armed")
        with open(f"{FOLDER}/{os.environ['WORKER']}.pid") as file:
            os.kill(int(file.read()), signal.SIGKILL)
    return x + 1
"""
BRIEF = ("--pass", "forward", "-w", "1", "-r", "2")
NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
ON_LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp", "scheduler_kwargs": NO_DASHBOARD}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One machine has two workers of two threads. The other has one, under a nanny, and another environment."""
    folder = tmp_path_factory.mktemp("cluster")
    with distributed.LocalCluster(n_workers=0, **ON_LOOPBACK) as scheduler:
        workers = []
        for name, machine in (("a1", "alpha"), ("a2", "alpha"), ("b", "beta")):
            flags = [
                "--host",
                "127.0.0.1",
                "--no-dashboard",
                "--local-directory",
                folder,
                "--nthreads",
                "2",
                "--dashboard-address",
                "127.0.0.1:0",
            ]
            command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address, *flags]
            environment = os.environ | {"OPPERF_MACHINE": machine, "WORKER": name, "TMPDIR": str(folder)}
            if name == "b":
                del environment["OMP_NUM_THREADS"]
                environment["MKL_DYNAMIC"] = "FALSE"  # which makes its environment another
            workers.append(
                subprocess.Popen(
                    command + ["--no-nanny"] * (name != "b"),
                    env=environment,
                    cwd=folder,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            )
        try:
            with distributed.Client(scheduler, set_as_default=False) as client:
                client.wait_for_workers(3, timeout=120)
                for name, pid in client.run(lambda: (os.environ["WORKER"], os.getpid())).values():
                    (folder / f"{name}.pid").write_text(str(pid))
            yield scheduler.scheduler_address, folder
        finally:
            for worker in workers:
                os.killpg(worker.pid, signal.SIGKILL)  # with a nanny's child
                worker.wait()


@pytest.fixture
def mine(cluster, opperf):
    """Only in the folder of the command, which the workers know nothing of."""
    address, folder = cluster
    Path("mine.py").write_text(MINE)
    Path("neighbour.py").write_text(f"FOLDER = {str(folder)!r}")
    (folder / "log").write_text("")
    return ("--scheduler", address, "--load", "mine.py")


def calls_logged(folder):
    lines = sorted(
        (line.split() for line in (folder / "log").read_text().splitlines()), key=lambda line: float(line[2])
    )
    return [(machine, worker, int(pid), int(size)) for machine, worker, _, pid, size in lines]


def run_until_timed(opperf, *command):
    """Run, and resume while out.json has withheld times. Returns the worst exit status and all of standard error.

    The two machines are only names for one, so each is other work to the other, which rightly withholds some times.
    """
    runs = [opperf(*command)]
    while WITHHELD in Path("out.json").read_text() and len(runs) < 6:
        runs.append(opperf(*command, "--resume"))
    return max(status for status, _, _ in runs), "".join(told for _, _, told in runs)


def test_runs_and_pairs_on_a_cluster_that_loses_a_worker(opperf, cluster, mine):
    command = ("mine.logged(T([n]))", "--sweep", "n=1:7", *mine, *BRIEF, "-o", "out.json")
    status, _ = run_until_timed(opperf, *command)
    text = Path("out.json").read_text()
    result = json.loads(text)
    rows = result["rows"]
    assert status == 0
    assert [(row["case"], row["status"]) for row in rows] == [(f"mine.logged(T([{n}]))", "ok") for n in range(1, 7)]
    assert all("--load mine.py" in row["command"] for row in rows)
    assert socket.gethostname() not in text and "127.0.0.1" not in text and "alpha" not in text

    # Each row has its own machine's settings, environment and peaks. A nanny's variables are not inherited.
    assert len({row["machine"] for row in rows}) == len({row["environment"] for row in rows}) == 2
    for row in rows:
        environment = result["environments"][row["environment"]]
        assert row["threads"] == environment["threads"] and f"--threads {row['threads']}" in row["command"]
        assert ("OMP_NUM_THREADS" in environment["variables"]) != ("MKL_DYNAMIC" in environment["variables"])
        assert "MALLOC_TRIM_THRESHOLD_" not in environment["variables"]
        assert row["forward"]["bound"] == "overhead"
        assert any((p["machine"], p["environment"]) == (row["machine"], row["environment"]) for p in result["peaks"])

    # On a machine, one process has finished before the next begins.
    for machine in ("alpha", "beta"):
        turns = [pid for pid, _ in itertools.groupby(c[2] for c in calls_logged(cluster[1]) if c[0] == machine)]
        assert len(turns) == len(set(turns)) > 1

    # Resuming measures only what is missing, and a lost worker's cases come once.
    Path("out.json").write_text(json.dumps(result | {"complete": False, "rows": rows[:2]}))
    (cluster[1] / "armed").touch()
    (cluster[1] / "log").write_text("")
    status, told = run_until_timed(opperf, *command, "--resume")
    assert status == 0 and "a Dask worker was lost" in told and not (cluster[1] / "armed").exists()
    resumed = json.loads(Path("out.json").read_text())["rows"]
    assert [(row["case"], row["status"]) for row in resumed] == [(row["case"], "ok") for row in rows]
    assert resumed[:2] == rows[:2] and {c[3] for c in calls_logged(cluster[1])} == {3, 4, 5, 6}

    # A pair stays on one machine, from screening to confirming.
    (cluster[1] / "log").write_text("")
    pair = ("mine.logged(T([n]))", "mine.logged(T([n, 2]))", "--sweep", "n=11,12", "--threads", "1")
    status, out, _ = opperf("ab", *pair, *mine, *BRIEF, "-f", "json")
    rows = json.loads(out)["rows"]
    assert status == 0 and len({row["machine"] for row in rows}) == 2
    assert all(row["ratio"] and row["a"]["environment"] == row["b"]["environment"] for row in rows)
    assert len({(c[0], c[3]) for c in calls_logged(cluster[1])}) == 2


# It says that it has begun on its machine, and then waits for as long as it is held there.
HELD = """
import os, pathlib, time

def held(x):
    place = pathlib.Path(os.environ["TMPDIR"])
    (place / "begun").write_text(str(os.getpid()))
    while (place / "hold").exists():
        time.sleep(0.05)
    return x + 1
"""
HOSTS = {"near": "10.0.0.1", "far": "10.0.0.2"}  # they exist only inside the namespaces


def wait_until(is_true):
    deadline = time.monotonic() + 120
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Network:
    """Two network namespaces, joined to each other by a veth pair and to nothing else."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        self.names = {host: f"opperf-test-{os.getpid()}-{host}" for host in HOSTS}
        for host, name in self.names.items():
            if subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
                pytest.skip("network namespaces cannot be made here")
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", name], check=True)
            (folder / host).mkdir()
        self.ip("near", f"link add near type veth peer name far netns {self.names['far']}")
        for host, address in HOSTS.items():
            self.ip(host, f"address add {address}/30 dev {host}")
            self.ip(host, f"link set {host} up")
            self.ip(host, "link set lo up")

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self.names[host], *command.split()], check=True)

    def start(self, host, module, *words, **options):
        """Run a Python module in a namespace, by default in that host's own folder."""
        variables = {"OPPERF_MACHINE": host, "TMPDIR": str(self.folder / host)}
        variables["DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP"] = "12s"  # how soon a cut link is noticed
        options = {"cwd": self.folder / host, "stderr": subprocess.DEVNULL} | options
        command = ["ip", "netns", "exec", self.names[host], sys.executable, "-m", module, *words]
        process = subprocess.Popen(command, env=os.environ | variables, text=True, **options)
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process


@pytest.fixture
def network(tmp_path):
    if not shutil.which("ip") or os.geteuid():
        pytest.skip("network namespaces need root and iproute2")
    with contextlib.ExitStack() as cleanup:
        yield Network(tmp_path, cleanup)


def test_across_a_network_whose_link_is_cut(network, tmp_path):
    scheduler, near, far = f"tcp://{HOSTS['near']}:8786", tmp_path / "near", tmp_path / "far"
    quiet = ("--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    network.start("near", "distributed.cli.dask_scheduler", "--host", HOSTS["near"], "--port", "8786", *quiet)
    (tmp_path / "mine.py").write_text(HELD)  # in neither worker's folder

    def start_worker(host):
        flags = ("--host", HOSTS[host], "--no-nanny", *quiet)
        return network.start(host, "distributed.cli.dask_worker", scheduler, *flags)

    def start_run(output):
        words = ("mine.held(T([n]))", "--sweep", "n=1:5", "--load", "mine.py", "--threads", "1", *BRIEF, "-o", output)
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        return network.start("near", "benchmark.opperf", *words, "--scheduler", scheduler, cwd=tmp_path, **pipes)

    # Ctrl-C ends the run at once, and its processes on the far machine once their round is over.
    far_worker = psutil.Process(start_worker("far").pid)
    (far / "hold").touch()
    run = start_run("interrupted.json")
    wait_until((far / "begun").exists)
    run.send_signal(signal.SIGINT)
    assert run.wait(120) == 130 and far_worker.children()
    (far / "hold").unlink()
    wait_until(lambda: not far_worker.children() and not [path for path in far.glob("opperf-*") if path.is_dir()])

    # The only worker is cut off in the middle of a case. One that joins later measures all of them.
    (far / "begun").unlink()
    (far / "hold").touch()
    run = start_run("out.json")
    wait_until((far / "begun").exists)
    network.ip("far", "link set far down")
    start_worker("near")
    told = run.communicate(timeout=180)[1]
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert run.returncode == 0 and "a Dask worker was lost" in told and "Traceback" not in told
    assert [row["case"] for row in rows] == [f"mine.held(T([{n}]))" for n in range(1, 5)]
    assert all(row["status"] == "ok" or "withheld" in row["reason"] for row in rows)  # other tests share the cores
    assert len({row["machine"] for row in rows}) == 1 and (near / "begun").exists()


def test_an_unreachable_scheduler_is_one_line(opperf, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{closed.getsockname()[1]}", "", "no-such-file.json"):
            status, out, told = opperf("relu(T([4]))", "--scheduler", address)
            assert (status, out, told.count("\n")) == (2, "", 1) and "cannot reach a Dask scheduler" in told


def test_a_missing_extra_is_one_line(opperf, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    status, _, told = opperf("ab", "relu(T([4]))", "abs(T([4]))", "--scheduler", "tcp://127.0.0.1:1")
    assert status == 2 and told.count("\n") == 1 and "dask extra" in told


@pytest.mark.parametrize(
    ("ours", "theirs", "disturbs"),
    [
        (("one", None), ("one", None), True),
        (("one", None), ("two", None), False),
        (("one", "gpu 0"), ("one", "gpu 0"), True),
        (("one", "gpu 0"), ("one", "gpu 1"), False),
        (("one", "gpu 0"), ("one", None), True),
    ],
)
def test_only_different_machines_or_gpus_measure_at_once(ours, theirs, disturbs):
    a, b = (
        Machine(machine, {(Launch(), Settings()): ResolvedSettings(Settings(), {}, gpu)})
        for machine, gpu in (ours, theirs)
    )
    assert a.disturbs(b) == b.disturbs(a) == disturbs


def test_files_travel_with_what_they_import_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = {
        "ops/mine.py": "import torch, shapes\nfrom parts.first import x",
        "ops/shapes.py": "import mine",
        "ops/parts/first.py": "",
        "ops/unused.py": "",
        "other/mine.py": "# of the same name",
        "package/__init__.py": "",
    }
    for name, text in sources.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    launch, files = Launch(load=("ops/mine.py", "other/mine.py", "package", "json")), PackedFiles()
    files.pack(launch)
    files.unpack(there := tmp_path / "there")
    moved = files.unpacked(launch, there)
    assert [Path(path).read_text() for path in moved.load[:2]] == [sources["ops/mine.py"], sources["other/mine.py"]]
    assert {path.name for path in Path(moved.load[0]).parent.rglob("*.py")} == {"mine.py", "shapes.py", "first.py"}
    assert moved.load[2:] == ("package", "json")
    assert Path(dict(moved.env)["PYTHONPATH"].split(os.pathsep)[-1], "package/__init__.py").exists()


@pytest.mark.parametrize("other", ["scheduler", "workers"])
def test_another_minor_version_of_python_is_refused_before_anything_is_sent(opperf, monkeypatch, other):
    def versions(client, check):
        ours, theirs = ({"host": {"python": f"{version}.1.final.0"}} for version in (admission.PYTHON, "3.99"))
        workers = dict.fromkeys(client.nthreads(), theirs if other == "workers" else ours)
        return {"scheduler": theirs if other == "scheduler" else ours, "workers": workers}

    monkeypatch.setattr(distributed.Client, "get_versions", versions)
    monkeypatch.setattr(connection, "_entry_points", lambda: (pytest.fail, pytest.fail))
    with distributed.LocalCluster(n_workers=1, processes=False, **ON_LOOPBACK) as local:
        status, _, err = opperf("run", "neg(T([4]))", "--scheduler", local.scheduler_address)
    assert status == 2 and "Python 3.99" in err
