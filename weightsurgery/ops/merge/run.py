"""The `merge` call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from weightsurgery.delta.finetune import FineTune, TunedModel
from weightsurgery.engine.ranks import joins_ranks
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.checkpoint.reader import ModelLike
from weightsurgery.formats.registry import FineTuneLike, load_finetune, sink_for
from weightsurgery.model.configs import labels_of
from weightsurgery.model.model import Model
from weightsurgery.model.record import record
from weightsurgery.model.selection import Selection
from weightsurgery.model.side_files import SideChange
from weightsurgery.model.tokenizer_files import tokenizer_of
from weightsurgery.model.vocabulary import read_vocabulary
from weightsurgery.ops.merge.plan import plan_merge
from weightsurgery.ops.merge.recipe import Input, Recipe, recipe_for
from weightsurgery.ops.merge.recipe_file import read_recipe
from weightsurgery.ops.moving import deltas_on, open_input
from weightsurgery.ops.perform import perform, require_effect
from weightsurgery.ops.summary import Summary
from weightsurgery.options import Options, PathLike, checked, recorded
from weightsurgery.tensors.compare import same_values


@joins_ranks
def merge(
    inputs: Sequence[FineTuneLike] = (),
    *,
    method: str | None = None,
    base: ModelLike | None = None,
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
    options = checked(options, Options, "merge", emit="checkpoint")
    require_effect(options)
    if config is not None and (inputs or method or base or weights or parameters):
        raise SurgeryError("--config is the whole recipe. Leave out the inputs, --method, --base and parameters.")
    if config is None and not (inputs and method):
        raise SurgeryError("Give either --config RECIPE, or --method and the inputs.")
    recipe = recipe_for(method, inputs, weights, parameters, base) if config is None else read_recipe(Path(config))
    if sink_for(options["emit"]).holds_model:
        options = checked(options, Options, "merge", **({"dtype": recipe.dtype} if recipe.dtype else {}))
    recipe, model, finetunes = _opened(recipe, options, from_file=config is not None)
    identities = {f"input {index}": each.origin.identity for index, each in enumerate(finetunes, 1)}
    made = record("merge", recipe.described(seed) | recorded(options), {"target": model.identity, **identities})
    deltas = deltas_on(model, finetunes, model, options, together=True)
    plan = plan_merge(deltas, recipe, made, seed, Selection.of(options))
    return perform([replace(plan, inputs=(*plan.inputs, *([Path(config)] if config else [])))], options)[0]


def _opened(recipe: Recipe, options: Options, *, from_file: bool) -> tuple[Recipe, Model, list[FineTune]]:
    """The recipe with the base listed among the inputs exactly where the method mixes it in; the base; the inputs."""
    method, inputs = recipe.method, list(recipe.inputs)
    if recipe.base is None and not method.interpolates:
        raise SurgeryError(
            f"{method.name} needs the model that the inputs were tuned from: --base, or base_model in a recipe."
        )
    finetunes = [load_finetune(each.model, f"input {index}") for index, each in enumerate(inputs, 1)]
    if recipe.base is None and not all(each.is_model for each in finetunes):
        raise SurgeryError(
            "Residuals and adapters need the model that they were made for: --base, or base_model in a recipe."
        )
    base = finetunes[0].origin if recipe.base is None else recipe.base
    model = open_input(base, "base", options)
    is_base = [each.is_model and _is_same(each.origin, model) for each in finetunes]
    is_base = [found or each.model is base for found, each in zip(is_base, inputs, strict=True)]

    # mergekit counts the base as a model of a linear merge if a weight for all models gives it one.
    is_given_a_weight = from_file and method.interpolates and "weight" in recipe.parameters
    joins = len(inputs) == 1 if method.takes_a_pair else is_given_a_weight
    if joins and not any(is_base):
        inputs, finetunes, is_base = [Input(model), *inputs], [TunedModel.of(model), *finetunes], [True, *is_base]
    order = [index for index in range(len(inputs)) if method.interpolates or not is_base[index]]
    if method.takes_a_pair:
        order.sort(key=lambda index: not is_base[index])  # The way leads from the base to the other.
    if recipe.base is None or (method.takes_a_pair and any(is_base)):
        finetunes = [_as_peer(each, model, options) for each in finetunes]
    return replace(recipe, inputs=[inputs[index] for index in order]), model, [finetunes[index] for index in order]


def _is_same(first: Model, second: Model) -> bool:
    """Two paths are the same model if they are the same file. A state dict has only its values to go by."""
    if first.paths and second.paths:
        return first.paths[0].samefile(second.paths[0])
    if not first.in_memory and not second.in_memory:
        return first is second
    ours, theirs = first.structure, second.structure
    has_same_weights = ours.weights.keys() <= theirs.named.keys() and theirs.weights.keys() <= ours.named.keys()
    return has_same_weights and all(same_values(weight, theirs.named[name]) for name, weight in ours.weights.items())


def _as_peer(other: FineTune, first: Model, options: Options) -> FineTune:
    """Without a common base, nothing says which model changed a setting. The first one's stay, and gaps are filled."""
    if not other.is_model:
        return other
    ours, theirs = (set(labels_of(model.config).values()) for model in (first, other.origin))
    if ours and theirs and ours != theirs and not (options.get("include") or options.get("exclude")):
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
