"""Builds the benchmarks' checkpoints: real architectures with random weights, so nothing is downloaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from weightsurgery.nn import SVFT

ENCODER_ATTENTION = [f"model.encoder.layers.*.{module}.*.weight" for module in ("self_attn", "fusion_layer.attn")]


def llamas(folder: Path, names: Sequence[str]) -> list[Path]:
    """1.9 GB bfloat16 Llamas in four shards. Each but `source` is it plus noise of 5% of its spread."""
    paths = [folder / f"llama-{name}" for name in names]
    shape = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**shape, num_hidden_layers=19, vocab_size=32000, dtype="bfloat16")
    for name, path in zip(names, paths, strict=True):
        if not (path / "model.safetensors.index.json").exists():
            with torch.device("meta"):
                model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
            shared, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(sum(name.encode()))
            with torch.no_grad():
                for weight in model.to_empty(device="cpu").parameters():
                    values = torch.randn(weight.shape, generator=shared)
                    if name != "source":
                        values += 0.05 * torch.randn(weight.shape, generator=own)
                    weight.copy_(0.02 * values)
            model.save_pretrained(path, max_shard_size="500MB")
    return paths


def grounding_dino(folder: Path, residuals: int = 1) -> tuple[Path, Path, list[Path]]:
    """A source and a target of Grounding DINO's size (690 MB), and SVFT residuals on the 84 encoder matrices."""
    source, target = folder / "dino-source" / "model.safetensors", folder / "dino-target.safetensors"
    experts = [folder / f"dino-class-{index}.safetensors" for index in range(residuals)]
    if not all(path.exists() for path in (target, *experts)):
        torch.manual_seed(0)
        model: Any = transformers.GroundingDinoForObjectDetection(transformers.GroundingDinoConfig())
        with torch.no_grad():
            for weight in model.model.encoder.parameters():
                if weight.ndim == 2 and not weight.any():  # The sampling layers start at zero, and have no basis.
                    weight.normal_(std=0.02)
        model.save_pretrained(source.parent)
        tensors = load_file(source)
        for name, tensor in tensors.items():
            if name.startswith("model.encoder.") and tensor.ndim == 2:
                tensors[name] = tensor + 0.05 * tensor.std() * torch.randn_like(tensor)
        save_file(tensors, target)
        svft = SVFT(model, include=ENCODER_ATTENTION)
        for path in experts:
            for band in svft.parameters():
                band.data.normal_(std=0.01)
            svft.save(path, force=True)
    return source, target, experts
