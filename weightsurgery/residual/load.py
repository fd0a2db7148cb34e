"""Opens a fine-tune in any of its forms: a residual file, an adapter, an ABRA expert or a tuned checkpoint."""

from weightsurgery.checkpoint import documents
from weightsurgery.checkpoint.locate import CheckpointLike, open_weights
from weightsurgery.checkpoint.model import RECORD_KEY, Checkpoint
from weightsurgery.errors import SurgeryError
from weightsurgery.residual import abra, native, peft
from weightsurgery.residual.model import Residual

ResidualLike = CheckpointLike | Residual


def as_residual(file: Checkpoint) -> Residual | None:
    """None if these weights are a model."""
    record = documents.parse(file.metadata.get(RECORD_KEY, "{}"), f"The record in {file.label}")
    if "residual" in record:
        return native.read(file, record)
    if abra.recognises(file):
        return abra.read(file)
    if any(".lora_down." in name or ".lora_up." in name for name in file.tensors):
        raise SurgeryError(f"{file.label} is a LoRA in kohya's format, which is not supported. Convert it to PEFT's.")
    factors = any(".lora_A" in name or ".lora_embedding_A" in name for name in file.tensors)
    if factors or any(path.name.startswith("adapter_model.") for path in file.paths):
        return peft.read(file)
    return None


def open_model(what: CheckpointLike, role: str) -> Checkpoint:
    """Open a model's weights, refusing a residual in their place."""
    file = open_weights(what, role)
    if as_residual(file):
        raise SurgeryError(
            f"{file.label} is a residual or adapter, but the {role} must be a model. "
            "Pass it as --residual, or make a model of it with `ws apply`."
        )
    return file


def load_residual(what: ResidualLike) -> Residual:
    """Open a residual file, a PEFT adapter or an ABRA class expert."""
    if isinstance(what, Residual):
        return what
    file = open_weights(what, "residual")
    residual = as_residual(file)
    if residual is None:
        raise SurgeryError(
            f"{file.label} is a checkpoint, not a residual or adapter. If it is the fine-tune, use --tuned."
        )
    return residual


def load_finetune(what: ResidualLike, role: str = "tuned model") -> Residual:
    """Open a tuned checkpoint, or any residual."""
    if isinstance(what, Residual):
        return what
    file = open_weights(what, role)
    return as_residual(file) or Residual(file.stem, file, whole=file.tensors, is_checkpoint=True)
