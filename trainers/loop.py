"""The one training loop.

Everything random is a function of the seed and the step, so resuming needs only the weights and the optimiser's state.
"""

import hashlib
import json
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from trainers.config import TrainingSettings
from trainers.runtime import Runtime
from weightsurgery import SurgeryError
from weightsurgery.toolkit import Destination, Document, progress_bar

Batch = TypeVar("Batch")
# Settings that may differ between a killed run and its continuation.
RUNTIME_ONLY_SETTINGS = {"device", "progress", "save_every", "cache"}
_PREFETCHED_STEPS = 4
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


class Run:
    """A training run. Beside its output it keeps `<out>.metrics.jsonl`, and `<out>.resume` until `finish`."""

    def __init__(
        self, out: Path, schedule: TrainingSettings, runtime: Runtime, identity: Document, *, force: bool
    ) -> None:
        self.schedule, self.runtime = schedule, runtime
        self._saved, self._log = (out.with_name(f"{out.name}.{suffix}") for suffix in ("resume", "metrics.jsonl"))
        described = [identity, schedule.model_dump(mode="json", exclude=RUNTIME_ONLY_SETTINGS), runtime.processes]
        self._signature = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
        self._earlier = self._earlier_state(force)

    def train(self, task: Task[Any]) -> TrainingStats:
        """Optimise the task's parameters, from where a killed run stopped if there was one."""
        schedule, runtime = self.schedule, self.runtime
        groups = [{"params": members, "share": share} for members, share in task.parameter_groups() if members]
        optimiser = task.optimiser(groups, schedule.lr, weight_decay=schedule.weight_decay, fused=True)
        parameters = [parameter for members, _ in task.parameter_groups() for parameter in members]
        per_step = schedule.batch_size * schedule.accumulate * runtime.processes
        per_epoch = math.ceil(task.count / per_step)
        steps = per_epoch * schedule.epochs
        if schedule.max_steps:
            steps = min(steps, schedule.max_steps)
        history = self._resume(parameters + task.state(), optimiser)
        first = len(history)
        started = saved = time.monotonic()
        with progress_bar(steps, runtime.progress, "step") as advance:
            advance(first)
            for step, batches in self._batches(task, range(first, steps), per_epoch):
                rate = self._learning_rate(step, step // per_epoch, task.lr_factor(step, steps))
                for group in optimiser.param_groups:
                    group["lr"] = rate * group["share"]
                torch.manual_seed(int(self._rng(_FOR_TORCH, step, runtime.rank).integers(1 << 62)))
                losses = self._step(task, batches, parameters, optimiser)
                history.append({"step": step + 1, "epoch": step // per_epoch + 1, "lr": rate, **losses})
                done = task.after_step(step + 1, steps)
                if runtime.rank == 0:
                    with self._log.open("a") as log:
                        log.write(json.dumps(history[-1]) + "\n")
                    if time.monotonic() - saved >= schedule.save_every and not done:
                        self._save(parameters + task.state(), optimiser, history)
                        saved = time.monotonic()
                advance(1)
                if done:
                    break
        recent = [entry["loss"] for entry in history[-max(1, len(history) // 10) :]]
        speed = (len(history) - first) * task.count / per_epoch / (time.monotonic() - started)
        return TrainingStats(len(history), sum(recent) / len(recent), speed, first)

    def finish(self) -> None:
        """Delete the saved state. Call it once the output is safely written."""
        if self.runtime.rank == 0:
            self._saved.unlink(missing_ok=True)
        self.runtime.wait()

    def _learning_rate(self, step: int, epoch: int, task_factor: float) -> float:
        drops = sum(epoch >= drop for drop in self.schedule.lr_drops)
        warmup = min(1, (step + 1) / (self.schedule.warmup_steps or 1))
        return self.schedule.lr * 0.1**drops * (warmup * task_factor)

    def _rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.schedule.seed, *purpose])

    def _batches(self, task: Task[Batch], steps: range, per_epoch: int) -> Iterator[tuple[int, list[Batch]]]:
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
                    ready, futures = ahead.popleft()
                    yield ready, [future.result() for future in futures]

    def _step(
        self,
        task: Task[Batch],
        batches: list[Batch],
        parameters: list[torch.nn.Parameter],
        optimiser: torch.optim.Optimizer,
    ) -> dict[str, float]:
        """One update from this process's batches. Returns the mean of each loss term."""
        totals: dict[str, torch.Tensor] = {}
        optimiser.zero_grad()
        for batch in batches:
            with self.runtime.autocast():
                losses = task.losses(batch)
            loss = sum((term.float() for term in losses.values()), torch.zeros((), device=self.runtime.device))
            if losses:
                (loss / len(batches)).backward()
            for name, term in {"loss": loss, **losses}.items():
                totals[name] = totals.get(name, 0) + term.detach().float() / len(batches)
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

    def _save(self, tensors: list[Any], optimiser: torch.optim.Optimizer, history: list[Document]) -> None:
        state = {"signature": self._signature, "history": json.dumps(history), "optimiser": optimiser.state_dict()}
        with Destination(self._saved, force=True, precious=True).staged() as draft:
            torch.save({**state, "tensors": [tensor.detach() for tensor in tensors]}, draft)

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

    def _resume(self, tensors: list[Any], optimiser: torch.optim.Optimizer) -> list[Document]:
        """Load the earlier state, if there is one, and return its steps' metrics."""
        history, state, self._earlier = [], self._earlier, None
        if state:
            with torch.no_grad():
                for tensor, saved in zip(tensors, state["tensors"], strict=True):
                    tensor.copy_(saved)
            optimiser.load_state_dict(state["optimiser"])
            history = json.loads(state["history"])
        self.runtime.wait()
        if self.runtime.rank == 0:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            self._log.write_text("".join(json.dumps(entry) + "\n" for entry in history))
        return history
