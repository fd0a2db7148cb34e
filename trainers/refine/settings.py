"""The settings of `refine`."""

from pydantic import Field

from trainers.config import Precision, TrainingSettings


class RefineSettings(TrainingSettings, frozen=True):
    rank: int = Field(default=16, ge=1)
    batch_size: int = Field(default=8, ge=1)
    lr: float = Field(default=1e-3, gt=0)
    warmup_steps: int = Field(default=10, ge=0)
    clip: float | None = Field(default=1, gt=0)
    precision: Precision = "fastest"
    held_out: float = Field(default=0.1, gt=0, lt=1)
    """The share of the samples that measures agreement, 256 at the most."""
    patience: int = Field(default=2, ge=1)
    """Checks in a row without a gain, after which it stops. Each such check lowers the rate to a third."""
    stop: tuple[str, ...] = ()
    max_new_tokens: int = Field(default=64, ge=1)
    threshold: float = Field(default=0.3, gt=0, lt=1)
    """The lowest score of a detection that the student learns."""
    classes: tuple[str, ...] = ()
    image_size: int | None = Field(default=None, ge=16)
    """For detectors. By default each model's own."""

    def sized_for(self, samples: int) -> "RefineSettings":
        """Unless `epochs` was given: enough to see about 6,000 samples, within 3 to 10 epochs."""
        if "epochs" in self.model_fields_set:
            return self
        return self.model_copy(update={"epochs": min(max(round(6000 / samples), 3), 10)})
