"""Runs the same recipes through mergekit and `ws`: python -m benchmarks.agreement --peers ENVIRONMENT"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks import mergekit
from benchmarks.timing import WS, largest_difference, measure

_WEIGHTS = [
    [0.2, 1, 0.5],
    [{"filter": "mlp", "value": [1, 0.1]}, {"filter": "lm_head", "value": 0.3}, {"value": 0.7}],
    0.4,
]
_SPARSE = {"density": [0.2, 0.6], "lambda": 0.8}
# Each method with the number of fine-tunes that it takes, and its parameters.
_RECIPES: list[tuple[str, int, dict[str, Any]]] = [
    ("linear", 3, {"weight": 1}),
    ("slerp", 1, {"t": [{"filter": "self_attn", "value": [0, 0.5, 0.3, 1]}, {"value": [0.2, 0.9]}]}),
    ("task_arithmetic", 3, {"normalize": True}),
    ("ties", 3, _SPARSE),
    ("breadcrumbs", 3, {**_SPARSE, "gamma": 0.05, "rescale": True}),
    ("breadcrumbs_ties", 3, _SPARSE),
    ("model_stock", 3, {"filter_wise": True}),
    ("model_stock", 3, {}),
]


def small_llamas(folder: Path) -> list[Path]:
    """A float32 base, and three fine-tunes that share a part of their update."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=64, intermediate_size=160, num_hidden_layers=5, num_attention_heads=4, vocab_size=300
    )
    model, paths = transformers.LlamaForCausalLM(config), [folder / f"model-{index}" for index in range(4)]
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    common = {name: torch.randn_like(tensor) for name, tensor in base.items()}
    for index, path in enumerate(paths):
        model.load_state_dict(
            {name: t + 0.005 * (index > 0) * (common[name] + torch.randn_like(t)) for name, t in base.items()}
        )
        model.save_pretrained(path)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="a virtual environment with mergekit")
    peers = parser.parse_args().peers.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        base, *tuned = small_llamas(Path(scratch))
        for index, (method, count, parameters) in enumerate(_RECIPES):
            models = {path: {"weight": weight} for path, weight in zip(tuned[:count], _WEIGHTS, strict=False)}
            config = mergekit.recipe(Path(scratch, "recipe.yml"), method, base, models, parameters=parameters)
            ours, theirs = Path(scratch, f"ours-{index}"), Path(scratch, f"theirs-{index}")
            measure([*WS, "merge", "--config", config, "-o", ours])
            measure(mergekit.command(peers, config, theirs))
            print(
                f"{method}: largest difference {largest_difference(ours, theirs):.1e}, of "
                f"{largest_difference(ours, base):.1e} from the base",
                flush=True,
            )


if __name__ == "__main__":
    main()
