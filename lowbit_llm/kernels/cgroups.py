"""The limits that Linux's control groups, and so containers, put on this process."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def _groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's group and of those above it, and if they are of version 1."""
    for line in _OWN.read_text().splitlines() if _OWN.exists() else ():
        _, controllers, path = line.split(":", 2)
        is_version_1, group = controller in controllers.split(","), Path(path.lstrip("/"))
        for folder in (group, *group.parents) if is_version_1 or not controllers else ():
            yield _ROOT / controllers / folder, is_version_1


def cpu_quota() -> float:
    """In CPUs."""
    quotas = [math.inf]
    for folder, is_version_1 in _groups("cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_version_1 else ("cpu.max",)
        with suppress(OSError, ValueError):  # no such group here, or "max"
            time, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            quotas += [time / period] if time > 0 else []
    return min(quotas)


def memory_left() -> float:
    """In bytes. Cached files count as free, since they are dropped when room is needed."""
    left = [math.inf]
    for folder, is_version_1 in _groups("memory"):
        limits = ("memory.limit_in_bytes",) if is_version_1 else ("memory.max", "memory.high")
        held = ("total_rss", "total_shmem") if is_version_1 else ("anon", "shmem")
        used = 0
        with suppress(OSError, ValueError):
            usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            used = sum(int(usage.get(name, 0)) for name in held)
        for name in limits:
            with suppress(OSError, ValueError):
                left.append(max(0, int((folder / name).read_text()) - used))
    return min(left)
