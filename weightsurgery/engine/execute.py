"""Runs steps on a pool of threads and hands back their results in order."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

Result = TypeVar("Result")

_BATCH = 4 << 20
_MOST_WORKERS = 16


@dataclass(frozen=True)
class Step(Generic[Result]):
    work: Callable[[], Result]
    size: int
    """The bytes that it covers, for progress."""
    memory: int = 0
    """The bytes that it holds at its peak, if it works on whole tensors."""
    lane: str = ""
    """Steps of one lane compete, as writes to one file do, so lanes are interleaved."""


def run(
    steps: Sequence[Step[Result]],
    consume: Callable[[Result], object],
    *,
    workers: int | None = None,
    progress: bool = False,
    memory: int | None = None,
) -> None:
    """Do every step, and pass the results to `consume` on this thread, in an order that only the steps determine.

    Steps start only while those under way fit in `memory` (by default a third of the machine's), but one always
    runs. When this returns or raises, no step is still running.
    """
    workers = workers or min(_cores(), _MOST_WORKERS)
    budget = memory or machine_memory() // 3
    # Freeing one large block raises glibc's thresholds, so that it reuses block buffers instead of mapping new ones.
    np.empty(16 << 20, np.uint8)
    pending: deque[tuple[Future[list[Result]], list[Step[Result]]]] = deque()
    # One BLAS thread per step makes the bytes independent of the number of workers and cores.
    with threadpool_limits(1, "blas"), progress_bar(sum(step.size for step in steps), progress) as advance:

        def finish_oldest() -> None:
            future, done = pending.popleft()
            for result in future.result():
                consume(result)
            advance(sum(step.size for step in done))

        pool = ThreadPoolExecutor(workers)
        try:
            for batch in _batches(_interleaved(steps)):
                while pending and (
                    len(pending) >= 4 * workers or sum(map(_peak, [batch, *(held for _, held in pending)])) > budget
                ):
                    finish_oldest()
                pending.append((pool.submit(_do, batch), batch))
            while pending:
                finish_oldest()
        finally:
            pool.shutdown(cancel_futures=True)


def gather(steps: Sequence[Step[Result]], *, workers: int | None = None, progress: bool = False) -> list[Result]:
    """The results of steps that are all in one lane, in their order."""
    results: list[Result] = []
    run(steps, results.append, workers=workers, progress=progress)
    return results


def _do(batch: list[Step[Result]]) -> list[Result]:
    with np.errstate(all="ignore"):  # Results are checked for NaN and Inf where they are written.
        return [step.work() for step in batch]


def _peak(batch: list[Step[Result]]) -> int:
    return max(step.memory for step in batch)


def _interleaved(steps: Sequence[Step[Result]]) -> list[Step[Result]]:
    """Every lane spread evenly over the whole run, each in its own order."""
    lanes: dict[str, list[Step[Result]]] = {}
    for step in steps:
        lanes.setdefault(step.lane, []).append(step)
    placed = [(index / len(lane), step) for lane in lanes.values() for index, step in enumerate(lane)]
    return [step for _, step in sorted(placed, key=lambda pair: pair[0])]


def _batches(steps: Iterable[Step[Result]]) -> Iterator[list[Step[Result]]]:
    """Small steps travel together: handing one to a thread costs more than copying a bias."""
    batch: list[Step[Result]] = []
    weight = 0
    for step in steps:
        batch.append(step)
        weight += step.size + step.memory + 4096
        if weight >= _BATCH:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch


@contextlib.contextmanager
def progress_bar(total: int, shown: bool, unit: str = "B") -> Iterator[Callable[[int], object]]:
    if not shown:
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=unit, unit_scale=unit == "B", leave=False, delay=0.5) as bar:
        yield bar.update


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine_memory() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):  # A container's limit, where there is one.
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
