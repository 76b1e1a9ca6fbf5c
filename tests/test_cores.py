"""The kernel's files, laid out as containers and Slurm leave them, on a machine of 64 cores and 512 GB."""

from types import SimpleNamespace

import pytest

from loaderbench import cores

GB = 10**9
UNLIMITED = 9223372036854771712
JOB_V2, JOB_V1 = "system.slice/slurmstepd.scope/job_7", "slurm/uid_1/job_7"


@pytest.fixture
def limits(tmp_path, monkeypatch):
    monkeypatch.setattr("loaderbench.cgroups._PROCESS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=512 * GB, available=400 * GB))

    def under(memberships=None, mounts=(), files=None):
        lines = [f"3 2 0:9 {root} {tmp_path / place} rw shared:4 - {kind}" for root, place, kind in mounts]
        own = {"cgroup": memberships, "mountinfo": "\n".join(["2 1 8:1 / / rw - ext4 /dev/sda rw", *lines])}
        for name, text in (own | files if memberships else {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return cores.usable_cores(), cores.usable_memory() / GB, cores.available_memory() / GB

    return under


def test_without_cgroups_the_machine_is_the_limit(limits):
    assert limits() == (64, 512, 400)


def test_version_2_takes_the_tightest_level_above_the_task(limits):
    files = {
        "fs/system.slice/cpu.max": "3200000 100000",
        f"fs/{JOB_V2}/cpu.max": "400000 100000",
        f"fs/{JOB_V2}/memory.max": 16 * GB,
        f"fs/{JOB_V2}/memory.current": 15 * GB,
        f"fs/{JOB_V2}/memory.stat": f"anon {3 * GB}\nactive_file {4 * GB}\ninactive_file {8 * GB}",
        f"fs/{JOB_V2}/step_0/task_0/cpu.max": "max 100000",
        f"fs/{JOB_V2}/step_0/task_0/memory.max": "max",
        "fs/system.slice/slurmstepd.scope/job_8/memory.max": GB,
    }
    assert limits(f"0::/{JOB_V2}/step_0/task_0", [("/", "fs", "cgroup2 cgroup2 rw")], files) == (4, 16, 13)


def test_version_1_has_a_hierarchy_for_each_controller(limits):
    mounts = [("/", name, f"cgroup cgroup rw,{name}") for name in ("cpuset", "cpu,cpuacct", "memory")]
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/users/cpu.cfs_quota_us": 600000,
        "cpu,cpuacct/users/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": UNLIMITED,
        f"memory/{JOB_V1}/memory.limit_in_bytes": 8 * GB,
        f"memory/{JOB_V1}/memory.usage_in_bytes": 7 * GB,
        f"memory/{JOB_V1}/memory.stat": f"inactive_file 0\ntotal_inactive_file {5 * GB}",
        f"memory/{JOB_V1}/step_0/memory.limit_in_bytes": UNLIMITED,
    }
    memberships = f"5:memory:/{JOB_V1}/step_0\n4:cpu,cpuacct:/users\n3:cpuset:/{JOB_V1}\n0::/"
    assert limits(memberships, mounts, files) == (6, 8, 6)


@pytest.mark.parametrize("root", ["/", "/docker/1f"])
def test_a_container_has_its_own_cgroup_at_the_mount(limits, root):
    files = {"fs/cpu.max": "20000 100000", "fs/memory.max": 4 * GB, "fs/memory.high": 2 * GB}
    assert limits(f"0::{root}", [(root, "fs", "cgroup2 cgroup2 rw")], files) == (1, 2, 2)
