"""`ab` on two versions of a project: `--base`, `--pytest`, and sides that load files of their own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil
import pytest

QUICK = "def swish(x):\n    return x * x.sigmoid()\n"
SLOW = "def swish(x):\n    return [x * x.sigmoid() for _ in range(30)][0]\n"
CALL = "mylib.swish(T([64], grad=False))"
# Like scikit-build-core's, it comes before sys.path and serves submodules too.
EDITABLE_FINDER = """
import importlib.util, os, sys
class Finder:
    def find_spec(self, name, path=None, target=None):
        place = os.path.join({folder!r}, *name.split("."))
        for file in (place + ".py", os.path.join(place, "__init__.py")):
            if name.startswith("mylib") and os.path.isfile(file):
                return importlib.util.spec_from_file_location(name, file)
sys.meta_path.insert(0, Finder())
"""


def package(folder, act=QUICK):
    return {f"{folder}mylib/__init__.py": "from mylib.act import *\n", f"{folder}mylib/act.py": act}


def write(root, files):
    for name, text in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(text)


def verdicts(out):
    return {row["case"]: row["verdict"] for row in json.loads(out)["rows"]}


@pytest.fixture
def project(opperf, repository, monkeypatch):
    monkeypatch.chdir(repository.folder)
    return repository


@pytest.mark.parametrize(
    ("folder", "install"), [("", None), ("src/", "path"), ("python/", "path"), ("python/", "finder")]
)
@pytest.mark.slow
def test_the_working_tree_is_set_against_the_base_however_it_is_installed(
    opperf, project, tmp_path, monkeypatch, folder, install
):
    project.commit(package(folder))
    write(project.folder, package(folder, SLOW))
    write(tmp_path, {"site/sitecustomize.py": EDITABLE_FINDER.format(folder=str(project.folder / folder))})
    if install:
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site" if install == "finder" else project.folder / folder))
    before = project.git("status", "--porcelain", "--ignored")
    status, out, err = opperf("ab", CALL, "--load", "mylib", "--base", "main", "--fail-on-slower", "-f", "json")
    assert (status, verdicts(out)) == (1, {CALL: "slower"}) and "1 row slower" in err.splitlines()[-1]
    ours, theirs = json.loads(out)["sources"].values()
    assert [name for name in ours if ours[name] != theirs[name]] == [f"{folder}mylib/act.py"]
    assert "--base main" in json.loads(out)["rows"][0]["command"]
    assert project.git("status", "--porcelain", "--ignored") == before


def test_a_new_operator_is_new_and_the_rest_is_compared(opperf, project):
    files = package("") | {"mylib/__init__.py": "from mylib.act import *\nfrom mylib import _version\n"}
    project.commit(files | {".gitignore": "_version.py\n"})
    changes = {"mylib/act.py": QUICK + "from mylib.more import cube\n", "mylib/more.py": "def cube(x): return x**3\n"}
    write(project.folder, changes | {"mylib/_version.py": "", "cases.txt": f"{CALL}\nmylib.cube(T([4], grad=False))\n"})
    words = "--cases", "cases.txt", "--load", "mylib", "--base", "HEAD", "--metric", "memory", "--fail-on-slower"
    status, out, _ = opperf("ab", *words, "-f", "json")
    assert (status, list(verdicts(out).values())) == (0, ["same", "new"])
    Path("cases.txt").write_text("mylib.absent(T([4]))\n")
    assert opperf("ab", *words)[0] == 2


def test_a_copy_that_is_installed_for_good_is_refused(opperf, project, tmp_path, monkeypatch):
    project.commit(package("python/") | {"bench.py": "from mylib import swish\n"})
    write(project.folder, package("python/", SLOW))
    write(tmp_path, package("site-packages/"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    status, _, err = opperf("ab", "bench.swish(T([4]))", "--load", "bench.py", "--base", "main")
    assert status == 2 and "python/mylib/act.py differs between the sides, but A ran another copy" in err


EXTENSION = """#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C(void) {
  PyObject *made = PyModule_Create(&module);
  PyModule_AddIntConstant(made, "TIMES", %d);
  return made;
}
"""
USES_EXTENSION = """
try:
    from mylib._C import TIMES
except ImportError:
    TIMES = 1
def swish(x):
    return [x * x.sigmoid() for _ in range(TIMES)][0]
"""


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="it needs a C compiler")
@pytest.mark.slow
def test_a_compiled_extension_is_built_for_each_side_or_refused(opperf, project):
    project.commit(package("", USES_EXTENSION) | {"ext.c": EXTENSION % 1, ".gitignore": "*.so\n"})
    build = f"cc -shared -fPIC -I{sysconfig.get_path('include')} ext.c -o mylib/_C.so"
    subprocess.run(build, shell=True, check=True)  # and then it goes stale
    write(project.folder, {"ext.c": EXTENSION % 30})
    words = "ab", CALL, "--load", "mylib", "--base", "main"
    status, _, err = opperf(*words)
    assert status == 2 and "mylib._C is compiled" in err and "--build" in err
    assert verdicts(opperf(*words, "--build", build, "-f", "json")[1]) == {CALL: "slower"}
    assert "main cannot be built: the build exited with 3" in opperf(*words, "--build", "exit 3")[2]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_build_ends_with_the_command(project, tmp_path, ending):
    project.commit(package(""))
    build = f"sleep 60 & echo $! > {tmp_path}/pid.tmp; mv {tmp_path}/pid.tmp {tmp_path}/pid; wait"
    command = [sys.executable, "-m", "benchmark.opperf", "ab", CALL, "--load", "mylib", "--base", "main"]
    with subprocess.Popen([*command, "--build", build], env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        while not (tmp_path / "pid").exists():
            assert process.poll() is None
            time.sleep(0.05)
        sleeper = psutil.Process(int((tmp_path / "pid").read_text()))
        process.send_signal(ending)
    end = time.monotonic() + 20
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < end:
            if sleeper.status() == psutil.STATUS_ZOMBIE:  # a container's first process may not reap it
                raise psutil.NoSuchProcess(sleeper.pid)
            time.sleep(0.05)


@pytest.mark.slow
def test_sides_that_load_their_own_files_import_their_own_packages_or_are_refused(opperf, tmp_path, monkeypatch):
    ops = "from mylib import swish\n"
    write(tmp_path, package("base/") | package("", SLOW) | {"base/ops.py": ops, "ops.py": ops})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    words = "ab", "ops.swish(T([64], grad=False))", "--a", "load=base/ops.py", "--b", "load=ops.py", "--fail-on-slower"
    status, out, _ = opperf(*words)
    assert status == 1 and "1 slower" in out and "these differ: mylib/act.py" in out
    shutil.rmtree("base/mylib")
    status, _, err = opperf(*words)
    assert status == 2 and "both sides ran mylib/" in err
    assert "the same source files" in opperf(*words[:2], "--a", "load=ops.py", "--b", "load=./ops.py")[2]


CONFTEST = """
import os, pytest, torch
@pytest.fixture(scope="session")
def x():
    open(marker := os.path.join(os.environ["MARKERS"], str(os.getpid())), "w").close()
    yield torch.rand(64)
    os.remove(marker)
"""
TESTS = """
import pytest, torch, mylib

@pytest.mark.parametrize("scale", [1, 2])
def test_swish(benchmark, x, scale):
    with torch.inference_mode():
        result = benchmark(lambda: (mylib.swish(x * scale), torch.is_inference_mode_enabled() or 1 / 0))
    assert result[0].shape == x.shape and benchmark.stats["rounds"]

def test_consumes(benchmark, x):
    calls = []
    benchmark.pedantic(lambda items: calls.append(mylib.swish(items.pop()).dim()), setup=lambda: (([x],), {}), rounds=3)
    assert len(calls) == 3

def test_backward(benchmark_op):
    benchmark_op(mylib.swish, torch.rand(64), backward=True)

def test_result(benchmark, x):
    assert benchmark(mylib.answer) == 42

@pytest.mark.skip(reason="needs a GPU")
def test_skipped(benchmark): ...

def test_no_benchmark():
    assert False
"""


@pytest.mark.slow
def test_pytest_benchmark_tests_are_paired_unchanged(opperf, project, tmp_path, monkeypatch):
    (markers := tmp_path / "markers").mkdir()
    monkeypatch.setenv("MARKERS", str(markers))
    only = "def test_{}(benchmark):\n    benchmark(sum, [1])\n"
    configuration = "[pytest]\naddopts = --benchmark-skip --benchmark-autosave -n 2\n"
    suite = {"benchmark/__init__.py": "", "benchmark/conftest.py": CONFTEST, "pytest.ini": configuration}
    base = package("src/", QUICK + "def answer(): return 42\n") | {"benchmark/test_a.py": TESTS + only.format("old")}
    project.commit(base | suite)
    changes = {
        "benchmark/test_a.py": TESTS + only.format("new"),
        "benchmark/test_b.py": "import nothing_of_that_name\n",
    }
    write(project.folder, package("src/", SLOW + "def answer(): return 41\n") | changes)
    status, out, _ = opperf("ab", "--pytest", "benchmark", "--base", "main", "--fail-on-slower", "-f", "json")
    rows = {row["case"].removeprefix("benchmark/test_a.py::test_"): row for row in json.loads(out)["rows"]}
    assert {name: (row["pass"], row["verdict"]) for name, row in rows.items() if name != "backward"} == {
        "swish[1]": ("forward", "slower"),
        "swish[2]": ("forward", "slower"),
        "consumes": ("forward", "slower"),
        "result": ("forward", "failed"),
        "skipped": ("forward", "unsure"),
        "old": ("forward", "missing"),
        "new": ("forward", "new"),
        "benchmark/test_b.py": ("forward", "failed"),
    }
    assert (status, rows["backward"]["pass"], rows["backward"]["statuses"]) == (1, "backward", ["ok", "ok"])
    assert "41 == 42" in rows["result"]["reason"] and "needs a GPU" in rows["skipped"]["reason"]
    assert "'--pytest=benchmark/test_a.py::test_swish[1]'" in rows["swish[1]"]["command"]
    assert not list(markers.iterdir()) and not Path(".benchmarks").exists()


@pytest.mark.slow
def test_bisect_follows_a_test_that_was_written_later(opperf, project):
    commits = [project.commit(package("", SLOW if number >= 2 else QUICK) | {"n": str(number)}) for number in range(4)]
    test = "import torch, mylib\ndef test_swish(benchmark):\n    benchmark(mylib.swish, torch.rand(64))\n"
    write(project.folder, {"tests/test_speed.py": test + test.replace("test_swish", "test_other")})
    words = "--pytest", "tests/test_speed.py::test_swish", "--good", commits[0], "--threshold", "50%", "-f", "json"
    result = json.loads(opperf("bisect", *words)[1])
    assert (result["commit"], result["ends"]["case"]) == (commits[2], "tests/test_speed.py::test_swish")


def test_bisect_sets_an_old_branch_against_its_own_start(opperf, project):
    fork = project.commit({"ops.py": SLOW})
    good = project.commit({"ops.py": QUICK}, "A speed-up")
    project.git("checkout", "-q", "-b", "docs", fork)
    for number in range(6):
        project.commit({"README": str(number)})
    project.git("checkout", "-q", "main")
    project.git("merge", "-q", "--no-gpg-sign", "-m", "Merge", "docs")
    guilty = project.commit({"ops.py": SLOW})
    words = "ops.swish(T([64], grad=False))", "--load", "ops.py", "--good", good, "--metric", "memory", "-f", "json"
    assert json.loads(opperf("bisect", *words)[1])["commit"] == guilty


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([CALL, "--base", "main"], "--base needs your code"),
        ([CALL, "--load", "mylib", "--base", "mian"], "--base mian is no commit"),
        ([CALL, "--b", "threads=1", "--build", "make"], "--build needs --base"),
        (["--pytest", "nowhere", "--base", "main"], "no such file"),
        (["--pytest", "mylib", "--base", "main"], "no test in mylib uses"),
        (["--pytest", "mylib", "--b", "dtype=bf16"], "dtype would change nothing"),
        (["--pytest", "broken", "--base", "main"], "pytest cannot start: ModuleNotFoundError"),
    ],
)
def test_wrong_usage_gets_one_line(opperf, project, words, said):
    project.commit(package("") | {"broken/conftest.py": "import nothing_of_that_name\n"})
    status, _, err = opperf("ab", *words)
    assert (status, err.count("\n")) == (2, 1) and said in err
