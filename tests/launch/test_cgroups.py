"""The limits of containers, Slurm jobs and systemd units, in the layouts that Linux gives them."""

import pytest

from labsupport.launch import cgroups, placement

MB = 10**6
SLURM = "system.slice/slurmstepd.scope/job_7"
LAYOUTS = {
    "container": (
        "0::/",
        {"memory.max": 300 * MB, "memory.stat": f"anon {100 * MB}\nfile 9", "cpu.max": "150 100"},
    ),
    "container that sees the host's path": (
        "0::/docker/abc",
        {"memory.max": 300 * MB, "memory.stat": f"anon {100 * MB}", "cpu.max": "50 100"},
    ),
    "systemd unit": (
        "0::/system.slice/hub.service",
        {
            "system.slice/memory.max": "max",
            "system.slice/cpu.max": "max 100000",
            "system.slice/hub.service/memory.max": 250 * MB,
            "system.slice/hub.service/memory.stat": f"anon {50 * MB}",
            "system.slice/hub.service/cpu.max": "100000 100000",
        },
    ),
    "Slurm, whose job is tighter than its step": (
        f"0::/{SLURM}/step_0/user/task_0",
        {
            f"{SLURM}/memory.max": 900 * MB,
            f"{SLURM}/memory.stat": f"anon {700 * MB}",
            f"{SLURM}/cpu.max": "100 100",
            f"{SLURM}/step_0/user/memory.max": 800 * MB,
            f"{SLURM}/step_0/user/memory.stat": f"anon {10 * MB}",
            f"{SLURM}/step_0/user/task_0/memory.max": "max",
        },
    ),
    "Slurm on version 1": (
        "5:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/a:b\n0::/",
        {
            "memory/memory.limit_in_bytes": 9223372036854771712,
            "memory/slurm/job_7/memory.limit_in_bytes": 300 * MB,
            "memory/slurm/job_7/memory.stat": f"rss 0\ntotal_rss {100 * MB}",
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100000,
            "cpu/slurm/job_7/cpu.cfs_quota_us": 100000,
            "cpu/slurm/job_7/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    return tmp_path


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_tightest_limit_applies(machine, name):
    membership, files = LAYOUTS[name]
    for path, content in (files | {"membership": membership}).items():
        (machine / path).parent.mkdir(parents=True, exist_ok=True)
        (machine / path).write_text(f"{content}\n")
    assert (placement.free_memory(), list(cgroups.cores()), placement.cores()) == (200 * MB, [1], 1)


@pytest.mark.usefixtures("machine")
def test_a_system_without_control_groups_has_no_limits():
    assert [*cgroups.free_memory(), *cgroups.cores()] == []
