"""Runs mergekit for each line of JSON on stdin, and answers each with a line that holds its error or null.

A request has a `recipe`, an `out` folder, a `rank` for extraction, and one of these as its `route`:

- `yaml`: as mergekit-yaml, which goes by its knowledge of the architecture.
- `pytorch`: mergekit-pytorch, which merges bare files by tensor name. The base's config is then copied beside them.
- `extract-lora`, with any flags: `pytorch`, then mergekit-extract-lora against the recipe's base.
"""

import contextlib
import importlib
import io
import json
import logging
import shutil
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

SECONDS_PER_REQUEST = 150

# Imported by name because mergekit is not in the environment that checks this project's types.
common, config, merge, options, extract_lora, merge_raw_pytorch = (
    importlib.import_module(f"mergekit.{name}")
    for name in ("common", "config", "merge", "options", "scripts.extract_lora", "scripts.merge_raw_pytorch")
)
_FLAGS = ["--allow-crimes", "--clone-tensors", "--quiet"]


def run(request: dict[str, Any], scratch: Path) -> None:
    command, *flags = request["route"].split()
    recipe, out = request["recipe"], request["out"]
    for entry in recipe["models"]:
        entry["model"] = with_lora_merged(entry["model"], scratch)
    if command == "yaml":
        merge_folders(recipe, out)
    elif command == "pytorch":
        merge_files(recipe, out, scratch)
    else:
        merged = str(scratch / "merged")
        merge_files(recipe, merged, scratch)
        models = ["--base-model", recipe["base_model"], "--model", merged, "--out-path", out]
        extract_lora.main.main([*models, "--max-rank", str(request["rank"]), *flags, *_FLAGS], standalone_mode=False)


def with_lora_merged(model: str, scratch: Path) -> str:
    """Has mergekit merge a `model+lora` first. Left in a recipe, that fails unless it knows the architecture."""
    reference = common.ModelReference.model_validate(model)
    return str(reference.merged(cache_dir=str(scratch / "loras"), lora_merge_dtype="float32").model.path)


def merge_folders(recipe: dict[str, Any], out: str) -> None:
    favourable = options.MergeOptions(
        allow_crimes=True, clone_tensors=True, copy_tokenizer=False, write_model_card=False, quiet=True
    )
    merge.run_merge(config.MergeConfiguration.model_validate(recipe), out, favourable)


def merge_files(recipe: dict[str, Any], out: str, scratch: Path) -> None:
    files = {
        "base_model": f"{recipe['base_model']}/model.safetensors",
        "models": [entry | {"model": f"{entry['model']}/model.safetensors"} for entry in recipe["models"]],
    }
    path = scratch / "recipe.yml"
    path.write_text(json.dumps(recipe | files))
    merge_raw_pytorch.main.main([str(path), out, *_FLAGS], standalone_mode=False)
    shutil.copy(Path(recipe["base_model"], "config.json"), out)


def main() -> None:
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        error = None
        signal.alarm(SECONDS_PER_REQUEST)  # Ends this process, which the caller then replaces.
        chatter = io.StringIO()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                with contextlib.redirect_stdout(chatter), contextlib.redirect_stderr(chatter):
                    run(json.loads(line), Path(scratch))
            except Exception as raised:
                error = f"{type(raised).__name__}: {' '.join(str(raised).split())}"[:400]
        signal.alarm(0)
        print(json.dumps({"error": error}), flush=True)


if __name__ == "__main__":
    main()
