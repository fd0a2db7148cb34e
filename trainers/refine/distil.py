"""The training task of `refine`: it checks the student as it goes, and keeps its best state."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from trainers.loop import Task, like_with_like
from trainers.refine.lesson import Lesson
from trainers.refine.lora import Lora

_MOST_HELD = 256
_FEWEST_HELD = 8
_CHECKS_APART = (32, 256)


class _Record(NamedTuple):
    agreement: float
    """The best so far."""
    its_loss: float
    lowest_loss: float
    stalled: float = 0
    """The checks since the last gain."""
    stalls: float = 0
    """All checks without a gain."""


class Distillation(Task[list[int]]):
    def __init__(self, lesson: Lesson, lora: Lora) -> None:
        self._lesson, settings = lesson, lesson.settings
        order = np.random.default_rng(settings.seed).permutation(len(lesson.samples)).tolist()
        held = min(max(round(settings.held_out * len(order)), _FEWEST_HELD), _MOST_HELD, len(order) // 2)
        self.held, self._taught, self.count = order[:held], order[held:], len(order) - held
        self._parameters = [*lora.parameters(), *lesson.head_parameters()]
        self._best = [parameter.detach().clone() for parameter in self._parameters]
        half_epoch = self.count // (2 * settings.batch_size * settings.accumulate * lesson.runtime.processes)
        self._apart = min(max(half_epoch, _CHECKS_APART[0]), _CHECKS_APART[1])
        self.before, loss = self._mark()
        self._stored = torch.tensor(_Record(self.before, loss, loss), dtype=torch.float64)

    @property
    def _record(self) -> _Record:
        return _Record(*self._stored.tolist())

    @property
    def after(self) -> float:
        return self._record.agreement

    def _mark(self) -> tuple[float, float]:
        with torch.no_grad(), self._lesson.runtime.autocast():
            marks = torch.tensor(self._lesson.mark(self.held), device=self._lesson.runtime.device)
        self._lesson.runtime.average([marks])  # Every process must come to the same decision.
        return float(marks[0]), float(marks[1])

    def groups(self) -> list[tuple[list[torch.nn.Parameter], float]]:
        return [(self._parameters, 1.0)]

    def state(self) -> list[torch.Tensor]:
        return [*self._best, self._stored]

    def order(self, rng: np.random.Generator, batch_size: int) -> np.ndarray:
        return like_with_like(rng, batch_size, [self._lesson.length(index) for index in self._taught], 16)

    def load(self, indices: list[int], rng: np.random.Generator) -> list[int]:
        return [self._taught[index] for index in indices]

    def losses(self, batch: list[int]) -> Mapping[str, torch.Tensor]:
        return self._lesson.losses(batch)

    def pace(self, step: int, steps: int) -> float:
        return (1 - step / steps) / math.pow(3, self._record.stalls)

    def after_step(self, step: int, steps: int) -> bool:
        if step % self._apart and step < steps:
            return False
        (agreement, loss), (best, its_loss, lowest, stalled, stalls) = self._mark(), self._record
        gained = agreement > best or loss < lowest - 0.01 * abs(lowest)
        if (agreement, -loss) > (best, -its_loss):
            best, its_loss = agreement, loss
            torch._foreach_copy_(self._best, [parameter.detach() for parameter in self._parameters])
        stalled, stalls = (0, stalls) if gained else (stalled + 1, stalls + 1)
        self._stored.copy_(self._stored.new_tensor(_Record(best, its_loss, min(lowest, loss), stalled, stalls)))
        return bool(stalled >= self._lesson.settings.patience)

    def keep_best(self) -> None:
        torch._foreach_copy_([parameter.detach() for parameter in self._parameters], self._best)
