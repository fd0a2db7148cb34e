"""Refuses weights that are not what they seem: quantized ones, and the placeholders of a sharded training run."""

import re
from dataclasses import replace

from weightsurgery.errors import SurgeryError, quantized, some
from weightsurgery.model import configs
from weightsurgery.model.model import Model
from weightsurgery.tensors.precision import FLOATS

_KEYS = ("quantization_config", "quantization")
_QUANTIZED_NAMES = {
    "GPTQ or AWQ": re.compile(r"\.(qweight|qzeros)$"),
    "bitsandbytes": re.compile(r"\.(absmax|SCB|quant_state\.\w+)$"),
    "compressed-tensors": re.compile(r"\.weight_packed$"),
    "FP8 or MXFP4": re.compile(r"\.weight_scale_inv$|_proj_blocks$"),
}
_SCALES = re.compile(r"(weight|input)_(\w+_)?(scale|zero_point)|[._](scales|codebooks|qweight)$")
# Their layers quantize float weights as they run, so the setting is part of the model.
_QUANTIZING_AS_THEY_RUN = ("bitnet", "fp_quant")


def as_floats(model: Model) -> Model:
    """The model, without a `quantization_config` that its weights contradict."""
    _refuse_placeholders(model)
    settings = next((model.config[key] for key in _KEYS if isinstance(model.config.get(key), dict)), None)
    if settings is not None:
        scheme = str(settings.get("quant_method", "bitsandbytes" if "load_in_8bit" in settings else "see its config"))
        if scheme in _QUANTIZING_AS_THEY_RUN or not _is_plain(model):
            raise quantized(model.label, scheme.upper() if scheme in ("gptq", "awq", "fp8") else scheme)
    for scheme, pattern in _QUANTIZED_NAMES.items():
        if any(map(pattern.search, model.tensors)):
            raise quantized(model.label, scheme)
    for name, tensor in model.tensors.items():
        if name.endswith(".weight") and len(tensor.shape) > 1 and tensor.dtype in ("I8", "U8", "U32"):
            raise quantized(tensor.label, "integer weights")
    if settings is None:
        return model
    config = {key: value for key, value in model.config.items() if key not in _KEYS}
    files, nearby = (configs.with_config(own, config) if own else own for own in (model.files, model.nearby))
    note = f"{model.label} holds floats, so the quantization_config beside them was dropped."
    return replace(model, files=files, nearby=nearby, notes=(*model.notes, note))


def _is_plain(model: Model) -> bool:
    kinds = {tensor.dtype for tensor in model.tensors.values()}
    return kinds <= {*FLOATS, "I64", "BOOL"} and not any(map(_SCALES.search, model.tensors))


def _refuse_placeholders(model: Model) -> None:
    shapes = {name: tensor.shape for name, tensor in model.tensors.items() if not tensor.size}
    empty = [name for name in shapes if name.endswith(".weight")]
    has_empty_layers = any(len(shape) > 1 for shape in shapes.values())  # A placeholder has one axis.
    if empty and not has_empty_layers:
        raise SurgeryError(
            f"{model.label} has no values for {some(empty)}, as when DeepSpeed ZeRO-3 saves without gathering. "
            "Rebuild it with zero_to_fp32.py, or save with stage3_gather_16bit_weights_on_model_save."
        )
