"""The `merge` call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.labels import labels_of
from weightsurgery.checkpoint.locate import CheckpointLike, PathLike
from weightsurgery.checkpoint.model import Checkpoint, record
from weightsurgery.checkpoint.sidefiles import SideChange, tokenizer_of
from weightsurgery.checkpoint.vocabulary import read_vocabulary
from weightsurgery.errors import SurgeryError
from weightsurgery.methods.merge.plan import merged
from weightsurgery.methods.merge.recipe import (
    INTERPOLATING,
    METHODS,
    Input,
    Recipe,
    method_named,
    parameters_of,
    read_recipe,
)
from weightsurgery.methods.move import plan_moves
from weightsurgery.methods.options import Options, Settings
from weightsurgery.methods.perform import perform
from weightsurgery.methods.summary import Summary
from weightsurgery.residual.load import ResidualLike, load_finetune
from weightsurgery.residual.model import Residual


def merge(
    inputs: Sequence[ResidualLike] = (),
    *,
    method: str | None = None,
    base: CheckpointLike | None = None,
    config: PathLike | None = None,
    weights: Sequence[Any] = (),
    parameters: Mapping[str, Any] | None = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> Summary:
    """Merge checkpoints, residuals and adapters, by `method` or as the mergekit recipe `config` says.

    `weights` has one entry per input. Each, and each of `parameters`, is a number, a gradient, or a list of
    `{"filter": ..., "value": ...}`, as in a recipe.
    """
    settings = Settings(**options)
    settings.only_if(settings.emit == "peft", "--emit peft", "rank", "energy")
    if config is not None and (inputs or method or base or weights or parameters):
        raise SurgeryError("--config is the whole recipe. Leave out the inputs, --method, --base and parameters.")
    if config is None and not (inputs and method):
        raise SurgeryError("Give either --config RECIPE, or --method and the inputs.")
    recipe = (
        read_recipe(Path(config)) if config is not None else recipe_for(str(method), inputs, weights, parameters, base)
    )
    settings = replace(settings, dtype=settings.dtype or (recipe.dtype if settings.emit == "checkpoint" else None))
    recipe, model, finetunes = _opened(recipe, settings, from_file=config is not None)
    settings.check(model.tensors, *(each.names for each in finetunes))
    made = record(
        "merge",
        described(recipe, seed) | settings.recorded,
        {
            "target": model.identity,
            **{f"input {index}": each.origin.identity for index, each in enumerate(finetunes, 1)},
        },
    )
    surgery = merged(
        plan_moves(finetunes, model, model, "addition", 1, made, settings, together=True), recipe, seed, settings
    )
    return perform([replace(surgery, inputs=(*surgery.inputs, *([Path(config)] if config else [])))], settings)[0]


def recipe_for(
    method: str,
    inputs: Sequence[ResidualLike],
    weights: Sequence[Any],
    parameters: Mapping[str, Any] | None,
    base: CheckpointLike | None = None,
) -> Recipe:
    if weights and len(weights) != len(inputs):
        raise SurgeryError(
            f"There are {len(inputs)} inputs and {len(weights)} weights. Give --weight once for each, in order."
        )
    own = [parameters_of({"weight": weight}, "the options") for weight in weights] or [{}] * len(inputs)
    recipe = Recipe(method_named(method), list(map(Input, inputs, own)), base, parameters_of(parameters, "the options"))
    if idle := recipe.idle_parameters():
        raise SurgeryError(f"{recipe.method} has no parameter {idle[0]}. It has: {', '.join(METHODS[recipe.method])}.")
    return recipe


def described(recipe: Recipe, seed: int) -> Document:
    if seed < 0:
        raise SurgeryError(f"--seed must be 0 or more, not {seed}.")
    count = len(recipe.inputs)
    if count < (2 if recipe.method in ("slerp", "model_stock") else 1) or (recipe.method == "slerp" and count > 2):
        needed = {"slerp": "exactly two models", "model_stock": "two or more fine-tunes"}.get(
            recipe.method, "a fine-tune"
        )
        raise SurgeryError(f"{recipe.method} needs {needed}, and has {count}.")
    own = [dict(each.parameters) for each in recipe.inputs]
    return {"method": recipe.method, "parameters": dict(recipe.parameters), "input_parameters": own, "seed": seed}


def _opened(recipe: Recipe, settings: Settings, *, from_file: bool) -> tuple[Recipe, Checkpoint, list[Residual]]:
    """The recipe with the base listed among the inputs exactly where the method mixes it in; the base; the inputs."""
    inputs, interpolates = list(recipe.inputs), recipe.method in INTERPOLATING
    if recipe.base is None and not interpolates:
        raise SurgeryError(
            f"{recipe.method} needs the model that the inputs were tuned from: --base, or base_model in a recipe."
        )
    finetunes = [load_finetune(each.model, f"input {index}") for index, each in enumerate(inputs, 1)]
    if recipe.base is None and not all(each.is_checkpoint for each in finetunes):
        raise SurgeryError(
            "Residuals and adapters need the model that they were made for: --base, or base_model in a recipe."
        )
    model = settings.open(finetunes[0].origin if recipe.base is None else recipe.base, "base")
    listed = [_is_same(each.origin, model) for each in finetunes]
    # mergekit counts the base as a model of a linear merge if a weight for all models gives it one.
    joins = (
        len(inputs) == 1 if recipe.method == "slerp" else from_file and interpolates and "weight" in recipe.parameters
    )
    if joins and not any(listed):
        inputs, finetunes, listed = [Input(model), *inputs], [load_finetune(model), *finetunes], [True, *listed]
    order = [index for index in range(len(inputs)) if interpolates or not listed[index]]
    if recipe.method == "slerp":
        order.sort(key=lambda index: not listed[index])  # t = 0 is the base.
    if recipe.base is None or (recipe.method == "slerp" and any(listed)):
        finetunes = [_as_peer(each, model, settings) for each in finetunes]
    return replace(recipe, inputs=[inputs[index] for index in order]), model, [finetunes[index] for index in order]


def _as_peer(other: Residual, first: Checkpoint, settings: Settings) -> Residual:
    """Without a common base, nothing says which model changed a setting. The first one's stay, and gaps are filled."""
    if not other.is_checkpoint:
        return other
    ours, theirs = (labels_of(model.config) for model in (first, other.origin))
    if ours and theirs and ours != theirs and not (settings.include or settings.exclude):
        raise SurgeryError(
            f"{first.label} and {other.label} have different labels. Leave their heads out with --exclude."
        )
    own, new = (read_vocabulary(model.files, model.label) for model in (first, other.origin))
    extends = own and new and own.tokens.items() < new.tokens.items()
    if own and new and not extends and not new.tokens.items() <= own.tokens.items():
        raise SurgeryError(
            f"{first.label} and {other.label} each have tokens of their own. Name their common base, with a "
            "method other than slerp."
        )
    files = {name: data for name, data in other.origin.files.items() if first.files.get(name) != data}
    tokenizer = tokenizer_of(other.origin.files) if tokenizer_of(files) else {}
    return replace(other, side=SideChange(tokenizer_of(first.files) if extends else {}, files | tokenizer))


def _is_same(first: Checkpoint, second: Checkpoint) -> bool:
    return first is second or bool(first.paths and second.paths and first.paths[0].samefile(second.paths[0]))
