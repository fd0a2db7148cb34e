"""Runs steps on a pool of threads and hands back their results in order."""

import contextlib
import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from weightsurgery.engine.cost import Cost
from weightsurgery.engine.machine import default_workers, machine_memory
from weightsurgery.engine.progress import progress_bar
from weightsurgery.engine.ranks import Ranks
from weightsurgery.linalg.sharing import HELPERS

Result = TypeVar("Result")

_BATCH = 4 << 20


@dataclass(frozen=True)
class Step(Generic[Result]):
    work: Callable[[], Result]
    size: int
    """The bytes that it covers, for progress."""
    cost: Cost = Cost()  # noqa: RUF009  It is frozen.
    """If it does more than stream."""
    lane: str = ""
    """Steps of one lane compete, as writes to one file do, so lanes are interleaved."""


def run(
    steps: Sequence[Step[Result]],
    consume: Callable[[Result], object],
    *,
    workers: int | None = None,
    progress: bool = False,
    ranks: Ranks = Ranks(),  # noqa: B008  It is frozen.
) -> None:
    """Do every step, and pass the results to `consume` on this thread, in an order that only the steps determine.

    Each of several ranks does its share, and the leader consumes all results. Steps start only while those under
    way fit in a third of the machine's memory, but one always runs. When this returns or raises, none is running.
    """
    workers = workers or default_workers(ranks.here)
    budget = machine_memory() // (3 * ranks.here)
    # Freeing one large block raises glibc's thresholds, so that it reuses block buffers instead of mapping new ones.
    np.empty(16 << 20, np.uint8)
    pending: deque[tuple[Callable[[], list[Result]], list[Step[Result]], bool]] = deque()
    peaks: deque[int] = deque()  # Of this rank's own pending batches.
    total = sum(step.size for step in steps)
    # One BLAS thread per step makes the bytes independent of the number of workers and cores.
    with threadpool_limits(1, "blas"), progress_bar(total, progress and ranks.leads) as advance:

        def finish_oldest() -> None:
            results, done, own = pending.popleft()
            if ranks.leads:
                for result in results():
                    consume(result)
            else:
                ranks.report(results())
            if own:
                peaks.popleft()
            advance(sum(step.size for step in done))

        pool = ThreadPoolExecutor(workers)
        try:
            for owner, batch in _shared_out(_batches(_interleaved(steps)), ranks.count):
                if owner == ranks.rank:
                    peak = max(step.cost.memory for step in batch)
                    while peaks and (len(peaks) >= 4 * workers or sum(peaks) + peak > budget):
                        finish_oldest()
                    pending.append((pool.submit(_do, batch, pool).result, batch, True))
                    peaks.append(peak)
                elif ranks.leads:
                    pending.append((partial(ranks.hear, owner), batch, False))
            while pending:
                finish_oldest()
        finally:
            pool.shutdown(cancel_futures=True)


def gather(steps: Sequence[Step[Result]], *, workers: int | None = None, progress: bool = False) -> list[Result]:
    """The results of steps that are all in one lane, in their order."""
    results: list[Result] = []
    run(steps, results.append, workers=workers, progress=progress)
    return results


@contextlib.contextmanager
def helpers(workers: int | None = None) -> Iterator[None]:
    """Within the block, this thread can `share` work outside any step, as it does while it plans."""
    count = (workers or default_workers()) - 1
    with ThreadPoolExecutor(max(count, 1)) as pool:
        before = HELPERS.set(pool if count else None)
        try:
            yield
        finally:
            HELPERS.reset(before)


def _do(batch: list[Step[Result]], pool: ThreadPoolExecutor) -> list[Result]:
    HELPERS.set(pool)
    with np.errstate(all="ignore"):  # Results are checked for NaN and Inf where they are written.
        return [step.work() for step in batch]


def _shared_out(batches: Iterable[list[Step[Result]]], count: int) -> Iterator[tuple[int, list[Step[Result]]]]:
    """Each batch with its rank: the one that has had the least work. A byte takes as long as 100 operations."""
    loads = [(0.0, rank) for rank in range(count)]
    for batch in batches:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sum(100 * step.size + step.cost.operations for step in batch), rank))
        yield rank, batch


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
        weight += step.size + step.cost.memory + 4096
        if weight >= _BATCH:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch
