"""Takes a plan for a live model, and keeps its updates on that model's device, ready to be added."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from weightsurgery.engine.plan import Plan
from weightsurgery.engine.sink import Job, Sink, StepResult
from weightsurgery.engine.work import Outcome, Workspace
from weightsurgery.errors import SurgeryError, some
from weightsurgery.model.weight import Role, weights_in
from weightsurgery.tensors.arrays import wrap
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Shape, Tensor

Factors = tuple[torch.Tensor, ...]
"""An update on the model's device: itself, or its two factors."""


class LiveTensor(Tensor):
    """A live model's tensor, which reads as it is with no residual on."""

    def __init__(self, name: str, live: torch.Tensor) -> None:
        super().__init__(f"{name} in the model", wrap(live.new_empty(0), name).dtype, tuple(live.shape))
        self.live, self.original = live, live

    def raw(self, start: int, stop: int) -> Values:
        return wrap(self.original.reshape(-1)[start:stop], self.label).raw(0, stop - start)

    def values(self, start: int, stop: int) -> Values:
        return wrap(self.original.reshape(-1)[start:stop], self.label).values(0, stop - start)

    def keep_original(self) -> None:
        if self.original is self.live:
            self.original = self.live.clone()

    def reset(self) -> None:
        self.live.copy_(self.original)
        self.original = self.live


@dataclass(frozen=True)
class Block:
    """A live tensor, or the stretch of it that holds one expert or one of its fused layers."""

    tensor: LiveTensor
    first: int
    shape: Shape
    is_variance: bool

    @property
    def is_whole(self) -> bool:
        return self.shape == self.tensor.shape

    def _part_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_complex():
            return torch.view_as_real(tensor)
        return (
            tensor
            if self.is_whole
            else tensor.view(-1)[self.first :][: torch.Size(self.shape).numel()].view(self.shape)
        )

    def add(self, terms: Sequence[Factors], scale: float) -> None:
        """Set it to its original values plus the scaled sum of these updates."""
        live, original = self._part_of(self.tensor.live), self._part_of(self.tensor.original)
        first, *rest = ((term[0] if len(term) == 1 else term[0] @ term[1]).view(self.shape) for term in terms)
        if self.is_variance:  # Ratios multiply, so a variance stays positive.
            ratios = torch.stack([1 + (update / original).nan_to_num(0, 0, 0) for update in (first, *rest)])
            live.copy_(original * ratios.prod(0).clamp(min=1e-12) ** scale)
        else:
            torch.add(original, sum(rest, first), alpha=scale, out=live)


class LiveSink(Sink):
    def __init__(self, plan: Plan, tensors: Mapping[str, LiveTensor]) -> None:
        super().__init__(plan, {})
        brought = [name for name, output in plan.outputs.items() if output.original is None or output.rows is not None]
        if brought or plan.untied:
            raise SurgeryError(
                f"{plan.name!r} adds or resizes {some([*brought, *plan.untied])}, which a live model cannot do. "
                "Use `ws bank build`."
            )
        self._tensors = tensors
        self.updates: dict[Block, Factors] = {}

    def jobs(self) -> list[Job]:
        jobs = {}
        for name, tensor in self._tensors.items():
            for first, view in self.plan.blocks(name):
                weight, update = weights_in(view)[0], self.plan.update(view)
                block = Block(tensor, first, view.shape, weight.role is Role.VARIANCE)
                if update:
                    jobs[block] = Job(weight.root, view, update, partial(self._finish, block))
        return list(jobs.values())

    def _finish(self, block: Block, outcome: Outcome, _: Workspace) -> StepResult:
        update, live = outcome.update, block.tensor.live
        parts = update.factors.parts if update.factors and update.stored_size < update.size else (update,)
        dtype = torch.float64 if live.dtype == torch.float64 else torch.float32
        values = (part.matrix() if part.shape else part.shared() for part in parts)
        self.updates[block] = tuple(torch.tensor(each, dtype=dtype, device=live.device) for each in values)
        return StepResult()
