import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmark.results.public import Results

WORKFLOW = Path(__file__).parents[3] / "examples" / "github-ab.yml"


def test_the_workflow_fails_a_slower_pull_request_and_writes_the_summary(repository):
    steps = pytest.importorskip("yaml").safe_load(WORKFLOW.read_text())["jobs"]["ab"]["steps"]
    scripts = {step["name"]: step["run"] for step in steps if "run" in step}
    folder, slow = repository.folder, "def swish(x):\n    return [x * x.sigmoid() for _ in range(30)][0]\n"
    repository.commit({"ops.py": "def swish(x):\n    return x * x.sigmoid()\n"})
    cases = "ops.swish(T([64], grad=False))\nops.cube(T([64], grad=False))\n"
    repository.commit({"ops.py": f"{slow}def cube(x):\n    return x**3\n", "cases.txt": cases})
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": "summary.md"}
    statuses = [
        subprocess.run(["bash", "-ec", scripts[name]], cwd=folder, env=environment, capture_output=True).returncode
        for name in ("Compare", "Write the job summary")
    ]
    assert statuses == [1, 0]
    assert "1 slower, 1 new" in (folder / "summary.md").read_text() and (folder / "opperf/ab.html").exists()


@pytest.mark.parametrize("name", ["github-ab.yml", "github-nightly.yml"])
def test_a_workflow_needs_nothing_that_a_fork_lacks(name):
    assert not re.search(r"\b(vars|secrets)\.", WORKFLOW.with_name(name).read_text())


def test_the_nightly_workflow_fails_on_the_night_of_a_step_alone(tmp_path):
    steps = pytest.importorskip("yaml").safe_load(WORKFLOW.with_name("github-nightly.yml").read_text())
    script = next(step["run"] for step in steps["jobs"]["nightly"]["steps"] if step.get("name") == "Look for steps")
    environment = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])}
    (tmp_path / "nights").mkdir()
    statuses = []
    for night, count in enumerate([1000, 1020, 1020]):
        row = {"case": "f()", "forward": {"best_us": 1, "instructions": count, "counter": "callgrind"}}
        Results("run", rows=[row]).save(tmp_path / f"nights/{night}.json", force=True)
        shutil.rmtree(tmp_path / "opperf", ignore_errors=True)
        statuses.append(subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment).returncode)
    assert statuses == [0, 1, 0] and "1 slower" in (tmp_path / "opperf/counts.md").read_text()
