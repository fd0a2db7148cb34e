"""The settings of ABRA's two kinds of expert. The defaults are the paper's."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from trainers.config import TrainingSettings


class ExpertSettings(TrainingSettings, frozen=True):
    lr_drops: tuple[int, ...] = (7, 9)
    clip: float | None = Field(default=0.1, gt=0)
    head_lr: float = Field(default=1e-3, gt=0)
    """For the rows of DETR's class head that new names take."""
    full: bool = False
    """Fine-tune every parameter."""
    shots: int | None = Field(default=None, ge=1)
    """Images per class."""
    fda: Path | list[Path] | None = None
    """Unlabelled target images, as a folder or a list, whose style the training images take."""
    fda_beta: float = Field(default=0.01, ge=0, lt=0.5)
    augment: bool = False
    """Flip and rescale at random. Features are then not cached."""
    image_size: int | None = Field(default=None, ge=16)
    split: str | None = None
    prompts: dict[str, str] = Field(default_factory=dict)
    """The phrase for a class, where its name will not do."""
    cache: Path | None = None


class DomainSettings(ExpertSettings, frozen=True):
    weight_decay: float = Field(default=1e-4, ge=0)
    labels: Literal["object", "real"] = "object"
    partial: bool = False
    """Write only the trained tensors."""


class ClassSettings(ExpertSettings, frozen=True):
    epochs: int = Field(default=12, ge=1)
    batch_size: int = Field(default=4, ge=1)
    lr: float = Field(default=1e-2, gt=0)
    off_diag: int = Field(default=2, ge=0)
