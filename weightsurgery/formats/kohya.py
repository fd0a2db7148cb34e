"""LoRAs in kohya's format, which are recognised only to be refused."""

from weightsurgery.delta.finetune import FineTune
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.format import Format
from weightsurgery.model.model import Model


def _recognises(file: Model) -> bool:
    return any(".lora_down." in name or ".lora_up." in name for name in file.tensors)


def _read(file: Model) -> FineTune:
    raise SurgeryError(f"{file.label} is a LoRA in kohya's format, which is not supported. Convert it to PEFT's.")


FORMAT = Format("kohya", _recognises, _read)
