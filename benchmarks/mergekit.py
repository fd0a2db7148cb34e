"""Runs mergekit, from an environment of its own."""

import json
from pathlib import Path
from typing import Any

from benchmarks.timing import Command

# The fastest CPU options that we found.
_OPTIONS = [
    "--quiet",
    "--no-copy-tokenizer",
    "--no-write-model-card",
    "--async-write",
    "--out-shard-size",
    "250M",
    "-j",
    "2",
]


def recipe(path: Path, method: str, base: Path | None, models: dict[Path, dict[str, Any]], **rest: Any) -> Path:
    """Write a recipe as JSON, which is YAML."""
    listed = [{"model": str(model), "parameters": parameters} for model, parameters in models.items()]
    path.write_text(json.dumps({"merge_method": method, "base_model": base and str(base), "models": listed, **rest}))
    return path


def command(environment: Path, config: Path, out: Path) -> Command:
    return [environment / "bin" / "mergekit-yaml", config, out, *_OPTIONS]


def extraction(environment: Path, base: Path, tuned: Path, rank: int, out: Path) -> Command:
    models: Command = ["--base-model", base, "--model", tuned, "--out-path", out]
    return [
        environment / "bin" / "mergekit-extract-lora",
        *models,
        "--max-rank",
        str(rank),
        "--embed-lora",
        "--quiet",
        "-j",
        "2",
    ]
