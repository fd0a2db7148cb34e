"""The one training loop.

Everything random is a function of the seed and the step, so resuming needs only the weights and the optimiser's state.
"""

import contextlib
import hashlib
import json
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from trainers.config import TrainingSettings
from trainers.failures import is_out_of_memory, writing
from trainers.runtime import Runtime, without_tf32
from weightsurgery import SurgeryError
from weightsurgery.toolkit import Destination, Document, progress_bar, user_path

Batch = TypeVar("Batch")
Written = TypeVar("Written")
# Settings that may differ between a killed run and its continuation.
RUNTIME_ONLY_SETTINGS = {"device", "progress", "save_every", "cache"}
_PREFETCHED_STEPS = 4
_THEN_REPEAT = "Free some space there or allow writing, then repeat the command: it goes on from its last saved state."
# What random numbers are for. Each purpose has a stream of its own.
_FOR_ORDER, _FOR_LOADING, _FOR_TORCH = range(3)


class Task(ABC, Generic[Batch]):
    """What a trainer gives the loop: its parameters, its batches and its losses."""

    count: int
    """The examples in an epoch."""
    optimiser: type[torch.optim.Adam] | type[torch.optim.AdamW] = torch.optim.AdamW

    @abstractmethod
    def parameter_groups(self) -> list[tuple[list[torch.nn.Parameter], float]]:
        """The trained parameters, in groups with their share of the learning rate."""

    @abstractmethod
    def load(self, indices: list[int], rng: np.random.Generator) -> Batch:
        """Prepare a batch, on another thread and ahead of its step. It must not touch the model."""

    @abstractmethod
    def losses(self, batch: Batch) -> Mapping[str, torch.Tensor]:
        """The terms whose sum is minimised."""

    def parameters(self) -> list[torch.nn.Parameter]:
        """The trained parameters of all groups."""
        return [parameter for members, _ in self.parameter_groups() for parameter in members]

    def order(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        """The examples' indices, in the order of one epoch."""
        return rng.permutation(self.count)

    def state(self) -> list[torch.Tensor]:
        """The tensors besides the parameters that change in training, and that a resumed run needs."""
        return []

    def lr_factor(self, step: int, steps: int) -> float:
        """A further factor on the learning rate."""
        return 1.0

    def after_step(self, step: int, steps: int) -> bool:
        """Called after each update. True ends the run."""
        return False


def grouped_by_size(
    rng: np.random.Generator, batch_size: int, sizes: Sequence[int], pool: int | None = None
) -> np.ndarray:
    """A shuffled order whose batches hold examples of like size, and so need little padding.

    Examples are sorted within pools of so many batches: sorting all would give the same batches in every epoch.
    """
    shuffled = rng.permutation(len(sizes))
    pools = np.arange(len(sizes)) // (pool * batch_size if pool else len(sizes))
    grouped = shuffled[np.lexsort((np.asarray(sizes)[shuffled], pools))]
    in_full_batches = len(sizes) // batch_size * batch_size
    batches = rng.permutation(grouped[:in_full_batches].reshape(-1, batch_size))
    return np.concatenate([batches.ravel(), grouped[in_full_batches:]])


@dataclass(frozen=True)
class TrainingStats:
    """The figures of a finished run."""

    steps: int
    loss: float
    """The mean of the last tenth of the steps."""
    examples_per_second: float
    resumed_from: int = 0


class _TrialEnded(Exception):
    """Leaves a staging area without publishing what is in it."""


class Run:
    """A training run. Beside its output it keeps `<out>.metrics.jsonl`, and `<out>.resume` until `finish`."""

    def __init__(
        self, out: Path, schedule: TrainingSettings, runtime: Runtime, identity: Document, *, force: bool
    ) -> None:
        self.schedule, self.runtime, self._out = schedule, runtime, user_path(out)
        self._saved, self._log = (self._out.with_name(f"{out.name}.{end}") for end in ("resume", "metrics.jsonl"))
        # A step's examples may be divided anew, so that a run that ran out of memory can go on in smaller batches.
        self._per_step = schedule.batch_size * schedule.accumulate * runtime.processes
        settings = schedule.model_dump(mode="json", exclude={*RUNTIME_ONLY_SETTINGS, "batch_size", "accumulate"})
        described = [identity, settings, self._per_step]
        self._signature = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
        self._earlier = self._earlier_state(force)
        self._save_result: Callable[[], None] | None = None

    def try_writing(self, parameters: Sequence[torch.nn.Parameter], write: Callable[[Path], object]) -> None:
        """Before training, write an output and discard it, so that whatever would stop the real one shows now."""
        if self.runtime.rank == 0:
            trial = Destination(self._out.with_name(f"{self._out.name}.trial"))
            remedy = "Free some space there or allow writing, or choose another -o."
            with (
                writing(self._out, remedy),
                _nudged(parameters),
                contextlib.suppress(_TrialEnded),
                trial.staged() as draft,
            ):
                write(draft.with_name(self._out.name))
                raise _TrialEnded
        self.runtime.wait()

    def train(self, task: Task[Any]) -> TrainingStats:
        """Optimise the task's parameters, from where a killed run stopped if there was one."""
        schedule, runtime = self.schedule, self.runtime
        groups = [{"params": members, "share": share} for members, share in task.parameter_groups() if members]
        optimiser = task.optimiser(groups, schedule.lr, weight_decay=schedule.weight_decay, fused=True)
        parameters = task.parameters()
        per_epoch = math.ceil(task.count / self._per_step)
        steps = per_epoch * schedule.epochs
        if schedule.max_steps:
            steps = min(steps, schedule.max_steps)
        history, has_ended = self._resume(parameters + task.state(), optimiser)
        save = partial(self._save, parameters + task.state(), optimiser, history)
        first = len(history)
        started = saved = time.monotonic()
        with progress_bar(steps, runtime.progress, "step") as advance:
            advance(first)
            for step, loading in self._batches(task, range(first, first if has_ended else steps), per_epoch):
                rate = self._learning_rate(step, step // per_epoch, task.lr_factor(step, steps))
                for group in optimiser.param_groups:
                    group["lr"] = rate * group["share"]
                torch.manual_seed(int(self._rng(_FOR_TORCH, step, runtime.rank).integers(1 << 62)))
                optimiser.zero_grad()
                # Until the update, the state is that of the last whole step.
                with self._saving_on_failure(save if history else None):
                    totals = self._backward(task, [future.result() for future in loading])
                losses = self._update(totals, parameters, optimiser)
                history.append({"step": step + 1, "epoch": step // per_epoch + 1, "lr": rate, **losses})
                done = task.after_step(step + 1, steps)
                if runtime.rank == 0:
                    with writing(self._log, _THEN_REPEAT), self._log.open("a") as log:
                        log.write(json.dumps(history[-1]) + "\n")
                    if time.monotonic() - saved >= schedule.save_every and not done:
                        save()
                        saved = time.monotonic()
                advance(1)
                if done:
                    break
        self._save_result = partial(save, has_ended=True)
        recent = [entry["loss"] for entry in history[-max(1, len(history) // 10) :]]
        speed = (len(history) - first) * task.count / per_epoch / (time.monotonic() - started)
        return TrainingStats(len(history), sum(recent) / len(recent), speed, first)

    def finish(self, write: Callable[[Path], Written]) -> Written | None:
        """Have the first process write the output. If that fails, the trained state is kept for another try."""
        written = None
        if self.runtime.rank == 0:
            with self._saving_on_failure(self._save_result), writing(self._out, _THEN_REPEAT):
                written = write(self._out)
        self.discard_state()
        return written

    def discard_state(self) -> None:
        if self.runtime.rank == 0:
            self._saved.unlink(missing_ok=True)
        self.runtime.wait()

    @contextlib.contextmanager
    def _saving_on_failure(self, save: Callable[[], None] | None) -> Iterator[None]:
        """Save the state if the block fails for a reason that the user can mend."""
        try:
            yield
        except Exception as error:
            can_be_mended = isinstance(error, SurgeryError | OSError) or is_out_of_memory(error)
            if save and can_be_mended and self.runtime.rank == 0:
                with contextlib.suppress(SurgeryError):  # The first failure is the one to report.
                    save()
            raise

    def _learning_rate(self, step: int, epoch: int, task_factor: float) -> float:
        drops = sum(epoch >= drop for drop in self.schedule.lr_drops)
        warmup = min(1, (step + 1) / (self.schedule.warmup_steps or 1))
        return self.schedule.lr * 0.1**drops * (warmup * task_factor)

    def _rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.schedule.seed, *purpose])

    def _batches(self, task: Task[Batch], steps: range, per_epoch: int) -> Iterator[tuple[int, list[Future[Batch]]]]:
        """Each step's batches for this process, loaded a few steps ahead."""
        size, runtime = self.schedule.batch_size, self.runtime
        shares = self.schedule.accumulate * runtime.processes
        ahead: deque[tuple[int, list[Future[Batch]]]] = deque()
        epoch, order = -1, np.arange(0)
        with ThreadPoolExecutor(1 if runtime.device.type == "cpu" else 4) as pool:
            for step in steps:
                if step // per_epoch != epoch:
                    epoch = step // per_epoch
                    order = task.order(self._rng(_FOR_ORDER, epoch), size * shares)
                chosen = order[step % per_epoch * size * shares :][: size * shares]
                # Every process must take part in every step, so the last one of an epoch may repeat examples.
                parts = np.array_split(np.resize(chosen, max(len(chosen), shares)), shares)
                mine = range(runtime.rank, shares, runtime.processes)
                ahead.append(
                    (step, [pool.submit(task.load, parts[i].tolist(), self._rng(_FOR_LOADING, step, i)) for i in mine])
                )
                while ahead and (len(ahead) > _PREFETCHED_STEPS or step == steps[-1]):
                    yield ahead.popleft()

    def _backward(self, task: Task[Batch], batches: list[Batch]) -> dict[str, torch.Tensor]:
        """Add the gradients of this process's batches. Returns the mean of each loss term."""
        totals: dict[str, torch.Tensor] = {}
        for batch in batches:
            with self.runtime.autocast():
                losses = task.losses(batch)
            loss = sum((term.float() for term in losses.values()), torch.zeros((), device=self.runtime.device))
            if losses:
                with without_tf32():
                    (loss / len(batches)).backward()
            for name, term in {"loss": loss, **losses}.items():
                totals[name] = totals.get(name, 0) + term.detach().float() / len(batches)
        return totals

    def _update(
        self, totals: dict[str, torch.Tensor], parameters: list[torch.nn.Parameter], optimiser: torch.optim.Optimizer
    ) -> dict[str, float]:
        """One update from all processes' gradients. Returns the loss terms as numbers."""
        self.runtime.average([totals["loss"]])
        self.runtime.average_gradients(parameters)
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        if not torch.isfinite(norm.to(self.runtime.device) + totals["loss"]):
            raise SurgeryError(
                "Training diverged: the loss or its gradient is NaN or Inf. Lower --lr, or use --precision fp32."
            )
        if self.schedule.clip:
            torch.nn.utils.clip_grads_with_norm_(parameters, self.schedule.clip, norm)
        optimiser.step()
        return {name: float(total) for name, total in totals.items()}

    def _save(
        self, tensors: list[Any], optimiser: torch.optim.Optimizer, history: list[Document], has_ended: bool = False
    ) -> None:
        state = {
            "signature": self._signature,
            "history": json.dumps(history),
            "has_ended": has_ended,
            "optimiser": optimiser.state_dict(),
            "tensors": [tensor.detach() for tensor in tensors],
        }
        destination = Destination(self._saved, force=True, precious=True)
        # Given a path, torch would not tell why a write failed.
        with writing(self._saved, _THEN_REPEAT), destination.staged() as draft, draft.open("wb") as file:
            torch.save(state, file)

    def _earlier_state(self, force: bool) -> Document | None:
        """The saved state of a killed run with the same inputs and settings."""
        if not self._saved.exists():
            return None
        try:
            state: Document = torch.load(self._saved, map_location="cpu", weights_only=True)
        except Exception:  # torch reports a damaged archive through many exception types.
            state = {}
        if state.get("signature") == self._signature:
            return state
        if force:
            return None
        raise SurgeryError(
            f"{self._saved} is damaged, or is from an unfinished run with other inputs or settings. "
            "Repeat that run's command to finish it, or pass --force to start afresh."
        )

    def _resume(self, tensors: list[Any], optimiser: torch.optim.Optimizer) -> tuple[list[Document], bool]:
        """Load the earlier state, if there is one, and return its steps' metrics and whether they were all."""
        history, state, self._earlier = [], self._earlier, None
        if state:
            with torch.no_grad():
                for tensor, saved in zip(tensors, state["tensors"], strict=True):
                    tensor.copy_(saved)
            optimiser.load_state_dict(state["optimiser"])
            history = json.loads(state["history"])
        self.runtime.wait()
        if self.runtime.rank == 0:
            with writing(self._log, _THEN_REPEAT):
                self._log.parent.mkdir(parents=True, exist_ok=True)
                self._log.write_text("".join(json.dumps(entry) + "\n" for entry in history))
        return history, bool(state and state["has_ended"])


@contextlib.contextmanager
def _nudged(parameters: Sequence[torch.nn.Parameter]) -> Iterator[None]:
    """Change each parameter a little for a while, as training will. An output leaves out what has not changed."""
    values = [parameter.detach() for parameter in parameters]
    before = [value.to("cpu", copy=True) for value in values]
    try:
        for value in values:
            value.add_(1e-4)
        yield
    finally:
        for value, original in zip(values, before, strict=True):
            value.copy_(original)
