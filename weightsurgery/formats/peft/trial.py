"""Has PEFT load an adapter's names into a model without weights, to find what it would refuse or ignore.

PEFT renames adapters' tensors as it loads them, refuses some layers of some models, and says nothing of a tensor that
finds no place.
"""

import warnings
from collections.abc import Mapping
from typing import NamedTuple

from weightsurgery.documents import Document
from weightsurgery.errors import need
from weightsurgery.formats.peft.config import PREFIX
from weightsurgery.model.families.transformers import Loader
from weightsurgery.tensors.tensor import Shape


class Trial(NamedTuple):
    error: str = ""
    """Why PEFT refused the adapter, if it did."""
    ignored: frozenset[str] = frozenset()
    """The tensors that it did not load."""


def try_loading(loader: Loader, config: Document, shapes: Mapping[str, Shape]) -> Trial:
    """`shapes` has the adapter's tensors, without PEFT's prefix."""
    peft = need("peft", extra="train", purpose="--emit peft")
    import torch

    state = {PREFIX + name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            settings = peft.LoraConfig(**config)
            adapted = peft.PeftModel(loader.copy_of_model(), settings, low_cpu_mem_usage=True)
            report = peft.set_peft_model_state_dict(adapted, state)
    except Exception as error:  # PEFT and the models raise errors of every type.
        return Trial(" ".join(str(error).split())[:200].rstrip(".") or repr(error))
    unfilled = {name.removeprefix(PREFIX).replace(".default", "") for name in report.missing_keys if ".lora_" in name}
    unplaced = {name.removeprefix(PREFIX) for name in report.unexpected_keys}
    return Trial(ignored=frozenset(shapes.keys() & (unfilled | unplaced)))
