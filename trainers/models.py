"""Builds transformers models from checkpoints."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import weightsurgery as ws
from weightsurgery import SurgeryError
from weightsurgery.nn import state_dict
from weightsurgery.toolkit import documents, has_tokenizer, some

_UNLIMITED = 1 << 30


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Silence transformers' loading reports and bars: what matters in them is checked here."""
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def preprocessor(checkpoint: ws.Model, kind: Any) -> Any:
    """A tokenizer or image processor, by its Auto class. A checkpoint's own code is never run."""
    if kind is transformers.AutoTokenizer and not has_tokenizer(checkpoint):
        raise SurgeryError(f"{checkpoint.label} has no tokenizer. Save the model's tokenizer into its folder.")
    with tempfile.TemporaryDirectory() as folder, silenced():
        for name, data in checkpoint.files.items():
            if "/" not in name:
                Path(folder, name).write_bytes(data)
        try:
            return kind.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0].replace(folder, checkpoint.label)
            raise SurgeryError(
                f"The tokenizer or image processor of {checkpoint.label} does not load: {reason}"
            ) from None


def configuration(checkpoint: ws.Model, classes: Any) -> Any:
    """The config object. `classes` maps config classes to model classes, as transformers' auto mappings do."""
    kind = checkpoint.config.get("model_type")
    if kind not in transformers.CONFIG_MAPPING or transformers.CONFIG_MAPPING[kind] not in classes:
        raise SurgeryError(
            f"{checkpoint.label} has no config.json for a suitable model of transformers (found: {kind})."
        )
    # Only the way through a file decodes what transformers encodes in one, such as {"__float__": "Infinity"}.
    with tempfile.TemporaryDirectory() as folder, silenced():
        Path(folder, "config.json").write_bytes(documents.readable(checkpoint.config))
        try:
            return transformers.CONFIG_MAPPING[kind].from_pretrained(folder)
        except Exception as error:  # Config classes check their fields with errors of every type.
            reason = " ".join(str(error).split())[:300].replace(folder, checkpoint.label)
            raise SurgeryError(
                f"transformers refuses the config.json of {checkpoint.label} ({reason}). Correct it."
            ) from None


def max_positions(config: Any) -> int:
    """The most tokens that a model can read."""
    stated = getattr(config, "max_position_embeddings", None)
    return stated if stated and stated > 0 else _UNLIMITED


def build(checkpoint: ws.Model, classes: Any, *, new_head: bool = False) -> Any:
    """The checkpoint as a float32 model of one of `classes`. With `new_head`, the head and pooler may start afresh."""
    config = configuration(checkpoint, classes)
    with silenced():
        model, report = classes[type(config)].from_pretrained(
            None,
            config=config,
            state_dict=state_dict(checkpoint),
            dtype=torch.float32,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    lacking = sorted([*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])])
    if new_head:
        lacking = [name for name in lacking if name.startswith(f"{model.base_model_prefix}.") and "pooler." not in name]
    if lacking:
        raise SurgeryError(
            f"{checkpoint.label} lacks {some(lacking)} in the shape that its config gives. "
            "If it is a partial checkpoint, name its base with --over."
        )
    return model
