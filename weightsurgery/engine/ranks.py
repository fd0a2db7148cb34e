"""The processes of a torchrun job that share one plan. Rank 0 leads: it stages the output and publishes it."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

from weightsurgery.errors import SurgeryError, need

Message = TypeVar("Message")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

# A rank that dies closes its sockets, which the others see at once. This only has to outlast the slowest layer.
_PATIENCE = timedelta(hours=12)
# For the launcher to start every process. Ranks join before they read any input.
_ARRIVAL = timedelta(minutes=30)


class RankLost(SurgeryError):
    """Another process stopped, so its part of the work is missing."""


@dataclass(frozen=True)
class Ranks:
    """By default, one process alone."""

    rank: int = 0
    count: int = 1
    place: int = 0
    """This process's number among those on its machine."""
    here: int = 1
    """The processes on its machine."""
    _group: list[Any] = field(default_factory=list)
    """The one reference to the process group, whose sockets close only when that goes."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def _call(self, function: str, *arguments: Any, **options: Any) -> None:
        import torch.distributed

        with contextlib.suppress(RuntimeError):
            getattr(torch.distributed, function)(*arguments, **options, group=self._group[0])
            return
        # Raised outside the handler, since torch's traceback holds the group.
        raise RankLost("Another rank stopped, so no output was written. Its own message gives the cause.")

    def report(self, message: object) -> None:
        """Send a message to the leader."""
        self._call("send_object_list", [message], dst=0)

    def hear(self, rank: int) -> Any:
        """As the leader: that rank's next message."""
        box = [None]
        self._call("recv_object_list", box, src=rank)
        return box[0]

    def gather(self, message: object = None) -> list[Any]:
        """For the leader, every rank's message once all have come this far. The others get none."""
        if self.leads:
            return [message, *map(self.hear, range(1, self.count))]
        self.report(message)
        return []

    def announce(self, message: Message) -> Message:
        """The leader's message, on every rank."""
        box = [message]
        if self.count > 1:
            self._call("broadcast_object_list", box, src=0)
        return box[0]


_current: ContextVar[Ranks | None] = ContextVar("ranks", default=None)


@contextlib.contextmanager
def joined(distributed: bool) -> Iterator[Ranks]:
    """Leaving the outermost such block, for whatever reason, tells the other ranks that this one has gone."""
    current = _current.get() if distributed else Ranks()
    if current is not None:
        yield current
        return
    group = need("torch.distributed", extra="torch", purpose="--distributed")
    if not group.is_initialized() and not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise SurgeryError("--distributed needs the ranks of a launcher. Run: torchrun ... -m weightsurgery ...")
    try:
        if not group.is_initialized():
            group.init_process_group("gloo", timeout=_ARRIVAL)
        own = [group.new_group(backend="gloo", timeout=_PATIENCE)]
    except RuntimeError as error:
        raise RankLost(f"The ranks did not all arrive, so no output was written: {error}") from None
    place, here = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    ranks = Ranks(group.get_rank(), group.get_world_size(), place, here, own)
    token = _current.set(ranks)
    try:
        yield ranks
    finally:
        _current.reset(token)
        group.destroy_process_group(own.pop())


def joined_for(options: Mapping[str, Any]) -> contextlib.AbstractContextManager[Ranks]:
    """The ranks that share an operation with these options. A dry run shares nothing."""
    return joined(bool(options.get("distributed")) and not options.get("dry_run"))


def joins_ranks(operation: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Have an operation join the ranks before it plans, so that none waits for one that failed while planning."""

    @functools.wraps(operation)
    def shared(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with joined_for(options):
            return operation(*arguments, **options)

    return shared
