"""The cores and memory that this process may use, within its container's limits."""

import os
from collections.abc import Iterator
from pathlib import Path

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


def _read_fields(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _number_after(label: str, path: Path) -> int:
    fields = _read_fields(path)
    return int(fields[fields.index(label) + 1]) if label in fields else 0


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors, any of which can set the limit."""
    for line in _read_fields(PROC / "self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            root = CGROUPS / controller if controllers else CGROUPS
            yield from (root / level for level in (path, *path.parents))


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for folder in _cgroup_folders("cpu"):
        quota = _read_fields(folder / "cpu.max") or (
            _read_fields(folder / "cpu.cfs_quota_us") + _read_fields(folder / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, max(1, int(quota[0]) // int(quota[1])))
    return cores


def available_memory() -> int:
    """Returns the bytes that can still be allocated without swapping or being killed."""
    available = _number_after("MemAvailable:", PROC / "meminfo") * 1024
    for folder in _cgroup_folders("memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _read_fields(folder / limit_file), _read_fields(folder / usage_file)
            if limit and usage and limit[0].isdigit():
                page_cache = sum(
                    _number_after(prefix + kind, folder / "memory.stat")
                    for kind in ("inactive_file", "active_file")
                )
                available = min(available, int(limit[0]) - int(usage[0]) + page_cache)
    return max(available, 0)


def require_memory(needed: int, available: int, purpose: str, advice: str = "") -> None:
    if needed > available:
        raise MemoryError(
            f"{purpose} needs {needed / 1e9:.2f} GB of memory "
            f"and {available / 1e9:.2f} GB is available{advice}"
        )
