"""What differs between kinds of model: the teacher's outputs, and the student's loss and agreement on them."""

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


class Distiller(ABC):
    """Distils one kind of model. Call `check_student`, `run_teacher` and `load_student` first, in that order.

    So the teacher and the student are never in memory together. `indices` are into `samples`.
    """

    samples: Sequence[Any]
    student: Any
    """The torch model, once it is loaded."""
    agreement_means: str
    """What the agreement measures, in words for the summary."""
    own_settings: tuple[str, ...] = ()
    """The settings that apply to this kind of model alone."""

    def __init__(self, samples: Path, settings: RefineSettings, runtime: Runtime) -> None:
        self.settings, self.runtime = settings, runtime
        self.notes: list[str] = []

    def check_student(self, student: ws.Model) -> None:  # noqa: B027
        """Refuse a student that cannot read the samples, by its side files alone: the teacher's pass takes long."""

    @abstractmethod
    def run_teacher(self, teacher: ws.Model) -> None:
        """Compute and keep the teacher's outputs for all samples."""

    @abstractmethod
    def load_student(self, student: ws.Model) -> None:
        """Build the student, frozen, as `self.student`."""

    @abstractmethod
    def losses(self, indices: Sequence[int]) -> Mapping[str, torch.Tensor]:
        """The terms of the student's loss on these samples."""

    @abstractmethod
    def evaluate(self, indices: Sequence[int]) -> tuple[float, float]:
        """Agreement with the teacher from 0 to 1, and the mean loss, which breaks ties."""

    def length(self, index: int) -> int:
        """A sample's size. Those of like size are batched together."""
        return 0

    def layers(self) -> list[str]:
        """The names of the student's layers that get a LoRA."""
        inside = set(adaptable_layers(self.student.base_model).values())
        return [name for name, layer in self.student.named_modules() if layer in inside and "pooler." not in f"{name}."]

    def head_parameters(self) -> list[torch.nn.Parameter]:
        """The parameters that train in full, beside the LoRA."""
        return []

    def head(self) -> dict[str, torch.Tensor]:
        """The student's tensors that `head_parameters` change, by name."""
        trained = set(self.head_parameters())
        return {name: parameter for name, parameter in self.student.named_parameters() if parameter in trained}

    def side_files(self) -> Files | None:
        """The output's side files, if they are not those that the student was loaded with."""
        return None

    def recorded(self) -> dict[str, Any]:
        """What the output's record says besides the settings."""
        return {}

    def batches(self, indices: Sequence[int], size: int) -> list[list[int]]:
        """The indices in batches of like length."""
        ordered = sorted(indices, key=self.length)
        return [ordered[start : start + size] for start in range(0, len(ordered), size)]
