"""The training task of `refine`: it checks the student on held-out samples as it goes, and keeps its best state."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from trainers.loop import Task, grouped_by_size
from trainers.refine.distiller import Distiller
from trainers.refine.lora import Lora

_FEWEST_HELD_OUT, _MOST_HELD_OUT = 8, 256
_FEWEST_STEPS_BETWEEN_CHECKS, _MOST_STEPS_BETWEEN_CHECKS = 32, 256
_BATCHES_SORTED_TOGETHER = 16
# A loss must fall by this share of itself to count as a gain.
_LEAST_GAIN = 0.01


class _EarlyStopping(NamedTuple):
    """What the checks have found so far."""

    best_agreement: float
    loss_at_best: float
    lowest_loss: float
    checks_since_gain: float = 0
    checks_without_gain: float = 0


class DistillationTask(Task[list[int]]):
    """Trains the LoRA and the head. A batch is a list of indices into the distiller's samples."""

    def __init__(self, distiller: Distiller, lora: Lora) -> None:
        self._distiller, settings = distiller, distiller.settings
        order = np.random.default_rng(settings.seed).permutation(len(distiller.samples)).tolist()
        wanted = max(round(settings.held_out * len(order)), _FEWEST_HELD_OUT)
        held_out = min(wanted, _MOST_HELD_OUT, len(order) // 2)
        self.held_out, self._train_indices = order[:held_out], order[held_out:]
        self.count = len(self._train_indices)
        self._parameters = [*lora.parameters(), *distiller.head_parameters()]
        self._best_values = [parameter.detach().clone() for parameter in self._parameters]
        half_epoch = self.count // (2 * settings.batch_size * settings.accumulate * distiller.runtime.processes)
        self._check_every = min(max(half_epoch, _FEWEST_STEPS_BETWEEN_CHECKS), _MOST_STEPS_BETWEEN_CHECKS)
        self.agreement_before, loss = self._evaluate()
        # It is kept as a tensor, so that the loop saves it for a resumed run.
        self._stopping_state = torch.tensor(_EarlyStopping(self.agreement_before, loss, loss), dtype=torch.float64)

    @property
    def _stopping(self) -> _EarlyStopping:
        return _EarlyStopping(*self._stopping_state.tolist())

    @property
    def best_agreement(self) -> float:
        return self._stopping.best_agreement

    def _evaluate(self) -> tuple[float, float]:
        """The agreement and the loss on the held-out samples."""
        runtime = self._distiller.runtime
        with torch.no_grad(), runtime.autocast():
            metrics = torch.tensor(self._distiller.evaluate(self.held_out), device=runtime.device)
        runtime.average([metrics])  # Every process must come to the same decision.
        return float(metrics[0]), float(metrics[1])

    def parameter_groups(self) -> list[tuple[list[torch.nn.Parameter], float]]:
        return [(self._parameters, 1.0)]

    def state(self) -> list[torch.Tensor]:
        return [*self._best_values, self._stopping_state]

    def order(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        lengths = [self._distiller.length(index) for index in self._train_indices]
        return grouped_by_size(rng, batch_size, lengths, _BATCHES_SORTED_TOGETHER)

    def load(self, indices: list[int], rng: np.random.Generator) -> list[int]:
        return [self._train_indices[index] for index in indices]

    def losses(self, batch: list[int]) -> Mapping[str, torch.Tensor]:
        return self._distiller.losses(batch)

    def lr_factor(self, step: int, steps: int) -> float:
        return (1 - step / steps) / math.pow(3, self._stopping.checks_without_gain)

    def after_step(self, step: int, steps: int) -> bool:
        is_due = step % self._check_every == 0 or step == steps
        if not is_due:
            return False
        agreement, loss = self._evaluate()
        before = self._stopping
        now = before._replace(lowest_loss=min(before.lowest_loss, loss))
        is_best = (agreement, -loss) > (before.best_agreement, -before.loss_at_best)
        if is_best:
            now = now._replace(best_agreement=agreement, loss_at_best=loss)
            torch._foreach_copy_(self._best_values, [parameter.detach() for parameter in self._parameters])
        loss_fell = loss < before.lowest_loss - _LEAST_GAIN * abs(before.lowest_loss)
        if agreement > before.best_agreement or loss_fell:
            now = now._replace(checks_since_gain=0)
        else:
            now = now._replace(
                checks_since_gain=before.checks_since_gain + 1, checks_without_gain=before.checks_without_gain + 1
            )
        self._stopping_state.copy_(self._stopping_state.new_tensor(now))
        return now.checks_since_gain >= self._distiller.settings.patience

    def restore_best(self) -> None:
        """Set the parameters to those of the best check."""
        torch._foreach_copy_([parameter.detach() for parameter in self._parameters], self._best_values)
