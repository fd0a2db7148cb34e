"""What differs between kinds of model: what the teacher says, and how a student is taught and marked on it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import weightsurgery as ws
from trainers.refine.lora import adaptable_layers
from trainers.refine.settings import RefineSettings
from trainers.runtime import Runtime
from weightsurgery.toolkit import Files


class Lesson(ABC):
    """Used in order: `admit`, `ask_teacher` (which keeps the answers and lets the teacher go), `enrol`, the rest."""

    samples: Sequence[Any]
    model: Any
    """The student."""
    agreement_means: str

    def __init__(self, samples: Path, settings: RefineSettings, runtime: Runtime) -> None:
        self.settings, self.runtime = settings, runtime
        self.notes: list[str] = []

    def admit(self, student: ws.Model) -> None:  # noqa: B027
        """Refuse a student that cannot read the samples, by its side files alone: the teacher's pass takes long."""

    @abstractmethod
    def ask_teacher(self, teacher: ws.Model) -> None: ...

    @abstractmethod
    def enrol(self, student: ws.Model) -> None: ...

    @abstractmethod
    def losses(self, indices: Sequence[int]) -> Mapping[str, torch.Tensor]: ...

    @abstractmethod
    def mark(self, indices: Sequence[int]) -> tuple[float, float]:
        """Agreement with the teacher from 0 to 1, and the mean loss, which breaks ties."""

    def length(self, index: int) -> int:
        """Samples of like length are batched together."""
        return 0

    def layers(self) -> list[str]:
        """The names of the student's layers that get a LoRA."""
        inside = set(adaptable_layers(self.model.base_model).values())
        return [name for name, layer in self.model.named_modules() if layer in inside and "pooler." not in f"{name}."]

    def head_parameters(self) -> list[torch.nn.Parameter]:
        """What trains in full."""
        return []

    def head(self) -> dict[str, torch.Tensor]:
        """The tensors that those change, by their names in memory."""
        trained = set(self.head_parameters())
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter in trained}

    def side_files(self) -> Files | None:
        """The output's side files, if they are not those that the student was loaded with."""
        return None

    def recorded(self) -> dict[str, Any]:
        """What the output's record says besides the settings."""
        return {}

    def batches(self, indices: Sequence[int], size: int) -> list[list[int]]:
        ordered = sorted(indices, key=self.length)
        return [ordered[start : start + size] for start in range(0, len(ordered), size)]
