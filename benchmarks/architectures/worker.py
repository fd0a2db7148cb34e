"""A child process that does the work, so that a toy which hangs or exhausts memory does not end the sweep."""

import gc
import logging
import multiprocessing
import resource
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import transformers

SECONDS_PER_CALL = 180
MOST_BYTES = 8 << 30

Result = TypeVar("Result")


class Worker:
    def __init__(self) -> None:
        self._start()

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Raises `TimeoutError` if the child hangs or dies, and starts another."""
        try:
            return self._pool.apply_async(function, arguments).get(SECONDS_PER_CALL)
        except multiprocessing.TimeoutError:
            self.close()
            self._start()
            raise TimeoutError(f"hung or died: no answer in {SECONDS_PER_CALL} s") from None

    def close(self) -> None:
        self._pool.terminate()

    def _start(self) -> None:
        self._pool = multiprocessing.get_context("spawn").Pool(1, _prepare)


def _prepare() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    sys.stdout = sys.stderr  # Some models print as they are built, and the report should stand alone.
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    # Each full collection walks all of torch and transformers, so make them rare.
    gc.set_threshold(50_000)
