"""Settings from defaults, a YAML file and flags, each overriding the one before."""

from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from pydantic import Field

from trainers.data.dataset import normalize_spaces
from weightsurgery import SurgeryError
from weightsurgery.toolkit import PathLike, read_yaml, refuse_all, unknown_keys

Precision = Literal["auto", "fastest", "fp32", "bf16"]


class Config(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Checked, frozen settings. An unknown key is refused."""

    @classmethod
    def resolve(cls, file: PathLike | None = None, **flags: Any) -> Self:
        """The defaults, overridden by a YAML file and then by flags. A flag that is None or empty was not given."""
        stated = {str(key).replace("-", "_"): value for key, value in read_yaml(Path(file)).items()} if file else {}
        refuse_all(
            unknown_keys(stated, cls.model_fields, str(file)) + unknown_keys(flags, cls.model_fields, "The call")
        )
        try:
            return cls(**stated | {key: value for key, value in flags.items() if value not in (None, (), {})})
        except pydantic.ValidationError as error:
            raise invalid(error, "The settings" if file is None else str(file)) from None

    @pydantic.field_validator("prompts", check_fields=False)
    @classmethod
    def _tidy_prompts(cls, prompts: dict[str, str]) -> dict[str, str]:
        return {name: normalize_spaces(phrase) for name, phrase in prompts.items()}

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans(cls, value: Any, field: pydantic.ValidationInfo) -> Any:
        """YAML reads `no` and `on` as booleans, which would pass for 0 and 1."""
        if isinstance(value, bool) and cls.model_fields[field.field_name or ""].annotation is not bool:
            raise ValueError("it is not a yes-or-no setting")
        return value


def invalid(error: pydantic.ValidationError, subject: str) -> SurgeryError:
    """pydantic's first finding about `subject`, as one line for the user."""
    first = error.errors()[0]
    found = "" if first["type"] == "missing" else f", but is {first['input']!r:.60}"
    more = f" ({error.error_count() - 1} more such faults follow it)" if error.error_count() > 1 else ""
    return SurgeryError(f"{subject}: {'.'.join(map(str, first['loc']))}: {first['msg']}{found}{more}.")


class DeviceSettings(Config, frozen=True):
    """Where and how a model runs."""

    device: str = "auto"
    precision: Precision = "auto"
    """`auto` is bf16 on a CUDA device that has it, else fp32. `fastest` also takes bf16 on a CPU that has it."""
    progress: bool = False


class TrainingSettings(DeviceSettings, frozen=True):
    """What the shared training loop needs."""

    epochs: int = Field(default=10, ge=1)
    max_steps: int | None = Field(default=None, ge=1)
    batch_size: int = Field(default=2, ge=1)
    """Per process."""
    accumulate: int = Field(default=1, ge=1)
    lr: float = Field(default=1e-4, gt=0)
    lr_drops: tuple[int, ...] = ()
    """After so many epochs, the rate falls to a tenth."""
    warmup_steps: int = Field(default=0, ge=0)
    weight_decay: float = Field(default=0, ge=0)
    clip: float | None = Field(default=None, gt=0)
    seed: int = Field(default=0, ge=0)
    save_every: float = Field(default=60, ge=0)
    """Seconds between saves of the state that a killed run resumes from."""
