"""This process's share of its machine."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_MOST_WORKERS = 16
_GROUPS, _LIMITS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def default_workers(processes: int = 1) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // processes, 1), _MOST_WORKERS)


def machine_memory() -> int:
    """In bytes, within any limit that a container or a scheduler sets."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for file in _limit_files():
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(file.read_text()))
    return total


def _limit_files() -> Iterator[Path]:
    """Those of this process's control group and of each above it, in either version of the hierarchy."""
    for line in _GROUPS.read_text().splitlines() if _GROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            own = Path(group.lstrip("/"))
            yield from (_LIMITS / controller / each / name for each in (own, *own.parents))
