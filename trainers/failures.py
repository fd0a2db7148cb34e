"""Says what ran out, when memory or disk space does. It imports no torch, so that the commands can use it."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from weightsurgery import SurgeryError

# torch has a class only for its own GPU allocator's failure. The driver's, cuBLAS's and the CPU's are RuntimeErrors.
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|STATUS_ALLOC_FAILED|bad_alloc")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


@contextlib.contextmanager
def memory_explained(*, training: bool) -> Iterator[None]:
    """Turn a lack of memory into an error for the user."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        subject = "The GPU" if re.search("CUDA|CUBLAS|CUDNN|MPS", str(error)) else "The machine"
        remedy = (
            "Lower --batch-size and raise --accumulate by the same factor, or choose another --device: the run then "
            "goes on from its saved state, if it has one."
            if training
            else "Lower --image-size, or choose another --device."
        )
        raise SurgeryError(f"{subject} is out of memory. {remedy}") from None


@contextlib.contextmanager
def writing(path: Path, remedy: str) -> Iterator[None]:
    """Turn a failure to write `path` into an error for the user."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides it behind its own.
        if not isinstance(cause, OSError):
            raise
        raise SurgeryError(f"{path} cannot be written: {cause.strerror or cause}. {remedy}") from None
