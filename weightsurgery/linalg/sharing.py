"""Lets idle workers help with one large piece of work. The parts are fixed, so no result depends on who did them."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, wait
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TypeVar

Part = TypeVar("Part")
Result = TypeVar("Result")

HELPERS: ContextVar[Executor | None] = ContextVar("helpers", default=None)
"""The pool that the current step runs in."""
_MOST_HELPERS = 15


def share(work: Callable[[Part], Result], parts: Iterable[Part]) -> list[Result]:
    """[work(part) for part in parts]. This thread takes parts too, so it never waits for a worker to come free."""
    waiting, pool = deque(enumerate(partial(work, part) for part in parts)), HELPERS.get()
    count, results = len(waiting), {}

    def take() -> None:
        while True:
            try:
                index, call = waiting.popleft()
            except IndexError:
                return
            results[index] = call()

    helpers = []
    try:
        for _ in range(min(count - 1, _MOST_HELPERS)):
            helpers += [pool.submit(copy_context().run, take)] if pool else []
        take()
    finally:
        waiting.clear()  # A cancelled request stays in the pool's queue, and must not keep the operands alive.
        helpers = [helper for helper in helpers if not helper.cancel()]
        wait(helpers)
    for helper in helpers:
        helper.result()
    return [results.pop(index) for index in range(count)]
