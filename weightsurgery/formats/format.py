"""What a module of this package declares, as `FORMAT`, to have its files read and written by every command."""

from collections.abc import Callable
from dataclasses import dataclass

from weightsurgery.delta.finetune import FineTune
from weightsurgery.engine.sink import Sink
from weightsurgery.model.model import Model


@dataclass(frozen=True)
class Format:
    name: str
    """The value of `--emit` that writes it."""
    recognises: Callable[[Model], bool] | None = None
    """Whether an opened file or folder holds a fine-tune in this format. It looks at names and metadata."""
    read: Callable[[Model], FineTune] | None = None
    sink: type[Sink] | None = None
