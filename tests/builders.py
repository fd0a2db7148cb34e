"""Small checkpoints for tests, written and read by the safetensors library."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

SHAPES = {"tall.weight": (40, 12), "wide.weight": (10, 36), "square.weight": (16, 16), "conv.weight": (8, 3, 3, 3)}


def weights(seed=0, shapes=None):
    generator = torch.Generator().manual_seed(seed)
    shapes = shapes or {**SHAPES, "tall.bias": (40,)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def nudged(state, seed, amount=0.1, only=None):
    generator = torch.Generator().manual_seed(seed)

    def nudge(name, tensor):
        if not tensor.is_floating_point() or (only is not None and name not in only):
            return tensor.clone()
        return (tensor + amount * torch.randn(tensor.shape, generator=generator)).to(tensor.dtype)

    return {name: nudge(name, tensor) for name, tensor in state.items()}


def save(path, state, metadata=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in state.items()}, path, metadata)
    return Path(path)


def save_folder(path, state, shards=1, files=None):
    path = Path(path)
    names = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    homes = {name: names[index % shards] for index, name in enumerate(state)}
    for shard in names:
        save(path / shard, {name: state[name] for name in state if homes[name] == shard}, {"format": "pt"})
    index = {"model.safetensors.index.json": {"weight_map": homes}} if shards > 1 else {}
    for name, content in {**index, **(files or {})}.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def load(path):
    path = Path(path)
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def trio(source=None, amount=0.1):
    """Writes src, tgt and tuned files, and returns their tensors."""
    source = source or weights()
    states = source, nudged(source, 1, amount), nudged(source, 2, amount)
    for name, state in zip(("src", "tgt", "tuned"), states, strict=True):
        save(f"{name}.safetensors", state)
    return states


MOVE = "--src src.safetensors --tgt tgt.safetensors --tuned tuned.safetensors -o out.safetensors"


def summed(source, target, tuned):
    return {name: target[name] + (tuned[name] - source[name]) for name in target}


def assert_same(found, expected, tolerance=0.0):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name], tensor, rtol=0, atol=tolerance, msg=lambda text, n=name: f"{n}: {text}")


def with_spectrum(rows, columns, spectrum, seed=0):
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(length, len(spectrum))))[0] for length in (rows, columns))
    return torch.tensor(left * np.asarray(spectrum) @ right.T)


def snapshot(folder="."):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def word_tokenizer(tokens, added=(), **special):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token=tokens[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, **special)
    tokenizer.add_tokens(list(added))
    return tokenizer


def tiny_llama(seed=0, **settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    shape = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**{**shape, "num_key_value_heads": 1, "vocab_size": 30, **settings})).eval()


def shaken(model, seed, amount=0.004):
    """A copy of a model with every parameter moved a little."""
    import copy

    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += amount * torch.randn(parameter.shape, generator=generator)
    return model


def shrink_panels(monkeypatch):
    """Makes small matrices take the path of huge ones: read in panels, multiplied in tiles, and never kept."""
    for name, size in {"PANEL_ROWS": 16, "PANEL_SIZE": 1, "TILE": 13, "KEPT_SIZE": 0}.items():
        monkeypatch.setattr(f"weightsurgery.linalg.panels.{name}", size)
    monkeypatch.setattr("weightsurgery.tensors.matrices.PANEL_SIZE", 1)
