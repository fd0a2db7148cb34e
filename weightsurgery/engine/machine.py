"""This process's share of its machine."""

import contextlib
import os
from pathlib import Path

_MOST_WORKERS = 16


def default_workers(processes: int = 1) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(cores // processes, 1), _MOST_WORKERS)


def machine_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):  # A container's limit, where there is one.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
