import pytest

from paddle_moe import host


@pytest.fixture
def system(tmp_path, monkeypatch):
    def write(files):
        for name, text in {
            "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB",
            **files,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(host, "PROC", tmp_path / "proc")
    monkeypatch.setattr(host, "CGROUPS", tmp_path / "cg")
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(8))
    return write


def test_no_limits(system):
    system(
        {
            "proc/self/cgroup": "0::/",
            "cg/cpu.max": "max 100000",
            "cg/memory.max": "max",
            "cg/memory.current": "5",
        }
    )
    assert (host.usable_cores(), host.available_memory()) == (8, 8000 * 1024)


def test_cgroup_v2_with_the_limit_on_a_parent(system):
    system(
        {
            "proc/self/cgroup": "0::/pod/app\n",
            "cg/pod/app/cpu.max": "max 100000",
            "cg/pod/cpu.max": "250000 100000",
            "cg/pod/memory.max": "1000",
            "cg/pod/memory.current": "700",
            "cg/pod/memory.stat": "anon 450\ninactive_file 200\nactive_file 50",
        }
    )
    assert (host.usable_cores(), host.available_memory()) == (2, 550)


def test_cgroup_v1_inside_a_container(system):
    system(
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
            "cg/cpu/cpu.cfs_quota_us": "50000",
            "cg/cpu/cpu.cfs_period_us": "100000",
            "cg/memory/memory.limit_in_bytes": "1000",
            "cg/memory/memory.usage_in_bytes": "900",
            "cg/memory/memory.stat": "total_inactive_file 300",
        }
    )
    assert (host.usable_cores(), host.available_memory()) == (1, 400)
