"""Builds the benchmarks' checkpoints: real architectures with random weights, so nothing is downloaded."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

from weightsurgery.nn import SVFT

ENCODER_ATTENTION = [f"model.encoder.layers.*.{module}.*.weight" for module in ("self_attn", "fusion_layer.attn")]
Shapes = dict[str, tuple[int, ...]]


def decoder(blocks: int, width: int, hidden: int) -> Shapes:
    """The tensors of a Llama's blocks, with a quarter as many key heads as query heads."""
    block: Shapes = {f"self_attn.{part}_proj": (width // 4 if part in "kv" else width, width) for part in "qkvo"}
    block |= {"mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden)}
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    return {f"layers.{index}.{name}.weight": shape for index in range(blocks) for name, shape in block.items()}


def _weights(shapes: Iterable[Sequence[int]], name: str) -> Iterator[torch.Tensor]:
    """Each model but `source` is it plus noise of 5% of its spread."""
    shared, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(sum(name.encode()))
    for shape in shapes:
        values = torch.randn(shape, generator=shared)
        if name != "source":
            values.add_(torch.randn(shape, generator=own), alpha=0.05)
        yield values.mul_(0.02)


def family(folder: Path, shapes: Shapes, dtype: str) -> list[Path]:
    """Three safetensors files: `source`, `target` and `tuned`."""
    paths = [folder / name for name in ("source", "target", "tuned")]
    folder.mkdir(exist_ok=True)
    for path in paths:
        if not path.exists():
            tensors = (values.to(getattr(torch, dtype)) for values in _weights(shapes.values(), path.name))
            save_file(dict(zip(shapes, tensors, strict=True)), path)
    return paths


def llamas(folder: Path, names: Sequence[str]) -> list[Path]:
    """1.9 GB bfloat16 Llamas in four shards."""
    paths = [folder / f"llama-{name}" for name in names]
    shape = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    config = transformers.LlamaConfig(**shape, num_hidden_layers=19, vocab_size=32000, dtype="bfloat16")
    for name, path in zip(names, paths, strict=True):
        if not (path / "model.safetensors.index.json").exists():
            with torch.device("meta"):
                model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
            weights = list(model.to_empty(device="cpu").parameters())
            for weight, values in zip(weights, _weights([weight.shape for weight in weights], name), strict=True):
                weight.data.copy_(values)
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
