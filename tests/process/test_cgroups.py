import pytest

from benchmark.base.settings import Settings
from benchmark.process import cgroups
from benchmark.process.worker import environment, host, process_state

GB = 10**9


@pytest.fixture
def system(tmp_path, monkeypatch):
    def make(membership, files):
        (tmp_path / "cgroup").write_text(membership)
        for name, text in files.items():
            (tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "fs" / name).write_text(f"{text}\n")

    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path / "fs")
    return make


def test_slurms_limits_are_found_above_the_process_and_below_the_root(system):
    job = {
        "memory.max": GB,
        "memory.current": GB // 2,
        "memory.stat": "anon 5\ninactive_file 100",
        "cpu.max": "250000 100000",
    }
    step = {"memory.max": "max", "memory.current": 7, "cpu.max": "max 100000"}
    system(
        "0::/slurm/job/step\n",
        {f"slurm/job/{n}": v for n, v in job.items()} | {f"slurm/job/step/{n}": v for n, v in step.items()},
    )
    assert (cgroups.cpu_quota(), host.available_bytes()) == (2.5, GB // 2 + 100)


def test_a_container_of_version_1_sees_only_its_own_level(system):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": 50000, "cpu,cpuacct/cpu.cfs_period_us": 100000}
    files |= {"memory/memory.limit_in_bytes": GB, "memory/memory.usage_in_bytes": 1}
    system("4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n2:cpuset:/\n", files)
    assert (cgroups.cpu_quota(), cgroups.free_bytes()) == (0.5, GB - 1)


@pytest.mark.parametrize("membership", ["", "0::/\n", "4:cpu:/\n", "0::/../../elsewhere\n"])
def test_without_a_limit_there_is_none(system, membership):
    system(membership, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000})
    assert (cgroups.cpu_quota(), cgroups.free_bytes()) == (None, None)


def test_the_usual_threads_keep_within_a_quota_which_is_recorded(system, monkeypatch):
    system("0::/\n", {"cpu.max": "250000 100000"})
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(process_state.torch, "get_num_threads", lambda: 64)
    assert process_state._usual_threads() == 2
    assert environment.describe(Settings("cpu"))["cpu_quota"] == 2.5
