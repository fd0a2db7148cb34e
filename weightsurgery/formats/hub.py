"""Fetches a model from the Hugging Face Hub: its side files and one copy of its weights."""

import re
from pathlib import Path

from weightsurgery.errors import SurgeryError
from weightsurgery.formats.folder import WEIGHT_SUFFIXES, find_weights

_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?", re.ASCII)
_SMALL = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.spm", "*.tiktoken", "*.codes", "LICENSE*", "README.md"]
_PREFERRED = ["model.safetensors", "model-*.safetensors", "adapter_model.safetensors", "[0-9]_*/*.safetensors"]
_EXPORTS = ["onnx/*", "openvino/*", "coreml/*", "original/*", "checkpoint-*/*"]
_OTHERS = (["*.safetensors"], ["pytorch_model*.bin", "adapter_model.bin"])


def could_be_id(text: str) -> bool:
    """Whether a path that does not exist may be meant for the Hub. `runs/fog` is not, if `runs` is a folder."""
    return bool(_ID.fullmatch(text)) and not text.endswith(WEIGHT_SUFFIXES) and not Path(text.split("/")[0]).exists()


def download(text: str) -> Path:
    """The cached folder of `owner/name` or `owner/name@revision`."""
    from huggingface_hub import snapshot_download

    repository, _, revision = text.partition("@")
    try:
        for weights in (_PREFERRED, *_OTHERS):
            nested = _EXPORTS if weights is _PREFERRED else ["*/*"]
            patterns = [*_SMALL, *weights]
            folder = Path(
                snapshot_download(
                    repository, revision=revision or None, allow_patterns=patterns, ignore_patterns=nested
                )
            )
            if any(folder.glob("*.safetensors")) and find_weights(folder):
                break
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise SurgeryError(
            f"{text}: no such file or folder, and the Hugging Face Hub did not serve a model of that name ({reason}). "
            "Check the path; for a private or gated model, run `hf auth login`."
        ) from None
    return folder
