"""Decides how an adapter holds each tensor that a plan changes: as LoRA factors, as experts' factors, or whole."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from weightsurgery.delta.low_rank import AdapterLayer
from weightsurgery.documents import Document
from weightsurgery.engine.plan import Plan
from weightsurgery.errors import SurgeryError, need, some
from weightsurgery.formats.peft.config import in_wrapping_order
from weightsurgery.model import configs, ties
from weightsurgery.model.families import transformers
from weightsurgery.model.families.transformers import Loader
from weightsurgery.model.fusion import holds_experts
from weightsurgery.model.names import bare
from weightsurgery.model.structure import Structure
from weightsurgery.model.weight import Weight, weights_in
from weightsurgery.tensors.rearrange import unstacked
from weightsurgery.tensors.tensor import Tensor, is_matrix

_EMBEDDING = re.compile(r"(emb|wte|wpe|tok)[^.]*$")
_OTHERWISE = "Use --emit checkpoint or residual"


@dataclass(frozen=True)
class Experts:
    """A parameter with a matrix for each expert."""

    wrapper: str
    """The name of the PEFT wrapper that holds its factors."""
    transposed: bool
    """Whether PEFT takes its matrices to be (inputs, outputs)."""


@dataclass(frozen=True)
class Targets:
    """All by the names that the tensors have in memory."""

    views: Mapping[str, Tensor]
    """Every tensor of the result, as a view over the plan's weights."""
    layers: Mapping[str, AdapterLayer]
    experts: Mapping[str, Experts]
    whole: list[str]
    saved_modules: list[str]
    """Those of which PEFT is to keep a copy. It loads any other whole tensor straight into the base model."""
    notes: tuple[str, ...]


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def choose_targets(plan: Plan) -> Targets:
    config = configs.config_of(plan.files, "the output") or plan.target.config
    config = configs.with_ties_of(config, plan.target.config)  # The adapter is for the target, whose ties hold.
    structure = Structure(plan.target.label, config, plan.layout, on_disk=plan.target.structure.on_disk)
    loader = _loader(config) if _needs_classes(plan, structure) else None
    views = _in_memory(plan, structure, loader)
    if loader:
        structure = ties.with_loaded_ties(structure, loader)
    # A bias comes apart from its tie only if PEFT keeps a copy of its whole module, changed or not.
    apart = [name for name, view in views.items() if _came_apart(plan, view) and not is_matrix(view.shape)]
    changed = [name for name, view in views.items() if name in apart or _is_changed(plan, view)]
    copied = set(map(module_of, apart))
    adaptable = [
        name
        for name in changed
        if _is_only_updated(plan, views[name])
        and not _stays_tied(plan, structure, views[name])
        and module_of(name) not in copied
    ]
    layers = {name: layer for name in adaptable if (layer := _layer(name, views, plan, loader))}
    experts = _experts([name for name in adaptable if _is_stack(name, views[name], loader)], loader)
    if not layers and not experts:
        raise SurgeryError(f"The update changes no layer that LoRA can adapt. {_OTHERWISE}.")
    whole = [name for name in changed if name not in layers and name not in experts]
    wrapped = {*(layer.module for layer in layers.values()), *map(module_of, experts)}
    saved = _saved_modules(plan, structure, views, whole, wrapped, loader)
    is_guess = loader is None and "model_type" in config and _needs_classes(plan, structure)
    guess = f"transformers has no code for {config.get('model_type')}, so its layers' kinds go by their names."
    return Targets(views, layers, experts, whole, saved, (guess,) if is_guess else ())


def _needs_classes(plan: Plan, structure: Structure) -> bool:
    """False if the fine-tune was an adapter, all of whose layers can go out under the names that they came in with."""
    for weight in structure.named.values():
        output = plan.output(weight)
        is_new_head = output.original is None and weight.name not in plan.target.structure.named
        if output.is_changed and not is_new_head:
            goes_out_as_it_came = output.layer and not weight.is_part and _is_only_updated(plan, weight)
            if not goes_out_as_it_came or _stays_tied(plan, structure, weight):
                return True
    return False


def _loader(config: Document) -> Loader | None:
    """Only the model's classes can tell a Linear from a Conv1D or an embedding, and its tensors' names in memory."""
    if "model_type" not in config:
        return None
    need("transformers", extra="train", purpose="--emit peft")
    loader = transformers.loader_for(config)
    if loader is None and transformers.knows(config):
        raise SurgeryError(
            f"transformers cannot build this {config['model_type']} model from its config, so the names that PEFT "
            f"needs are unknown. {_OTHERWISE}."
        )
    return loader


def _in_memory(plan: Plan, structure: Structure, loader: Loader | None) -> dict[str, Tensor]:
    stored = {bare(name): view for name, view in plan.layout.items()}
    if loader is None:
        return stored
    loaded = loader.load(stored, on_disk=structure.on_disk)
    lost = [view for view in loaded.unreadable if _is_changed(plan, view)]
    if lost:
        raise SurgeryError(
            f"transformers converts {some(weights_in(view)[0].stored_as for view in lost)} on loading in a way that an "
            f"adapter cannot follow. {_OTHERWISE}, or leave them out with --exclude."
        )
    return loaded.tensors


def _is_changed(plan: Plan, view: Tensor) -> bool:
    return any(output.is_changed for output in plan.outputs_in(view))


def _is_only_updated(plan: Plan, view: Tensor) -> bool:
    return all(output.original is not None and output.rows is None for output in plan.outputs_in(view))


def _came_apart(plan: Plan, view: Tensor) -> bool:
    return any(weight.root in plan.untied.values() for weight in weights_in(view))


def _stays_tied(plan: Plan, structure: Structure, view: Tensor) -> bool:
    """LoRA changes one layer, and would leave the other users of a tied weight behind."""

    def is_tied(weight: Weight) -> bool:
        may_have_a_head = weight.is_embedding and bool(structure.config) and not configs.says_untied(structure.config)
        return len(structure.tied_names(weight.name)) > 1 or (may_have_a_head and not structure.knows_all_ties)

    return any(map(is_tied, weights_in(view))) and not _came_apart(plan, view)


def _layer(name: str, views: Mapping[str, Tensor], plan: Plan, loader: Loader | None) -> AdapterLayer | None:
    view, module = views[name], module_of(name)
    if not name.endswith(".weight") or not is_matrix(view.shape) or not all(own.is_matrix for own in weights_in(view)):
        return None
    if loader is not None:
        kind = loader.layer_kind(module) if name in loader else None
        return kind and AdapterLayer(module, kind)
    if isinstance(view, Weight) and (known := plan.output(view).layer):
        return known
    is_embedding = len(view.shape) == 2 and _EMBEDDING.search(module)
    is_in_attention = f"{module_of(module)}.in_proj_weight".removeprefix(".") in views
    is_stack = len(view.shape) == 3 and holds_experts(name)
    return None if is_embedding or is_in_attention or is_stack else AdapterLayer(module, "linear")


def _is_stack(name: str, view: Tensor, loader: Loader | None) -> bool:
    if len(view.shape) != 3 or view.shape[0] < 2 or not holds_experts(name) or (loader and name not in loader):
        return False
    return all(weight.is_matrix for weight in weights_in(view)) and is_matrix(unstacked(view)[0].shape)


def _experts(names: list[str], loader: Loader | None) -> dict[str, Experts]:
    """Those whose wrappers a reader can tell apart. PEFT nests them, the module's first parameter innermost."""
    modules: dict[str, list[str]] = {}
    for name in names:
        modules.setdefault(module_of(name), []).append(name.rpartition(".")[2])
    registered = {name: place for place, name in enumerate(loader.shapes)} if loader else None
    experts = {}
    for module, parameters in modules.items():
        ordered = [f"{module}.{parameter}" for parameter in in_wrapping_order(parameters) or ()]
        if registered is None or ordered == sorted(ordered, key=registered.__getitem__):
            transposed = loader is not None and loader.transposes_experts(module)
            for depth, name in enumerate(reversed(ordered)):
                experts[name] = Experts(module + ".base_layer" * depth, transposed)
    return experts


def _saved_modules(
    plan: Plan,
    structure: Structure,
    views: Mapping[str, Tensor],
    whole: list[str],
    wrapped: set[str],
    loader: Loader | None,
) -> list[str]:
    """A copy leaves the base model as it is. A tensor that stays tied cannot have one, and an untied one must."""
    modules = set(map(module_of, [*views, *(loader.shapes if loader else ())]))
    parents = {module.rsplit(".", cut)[0] for module in modules for cut in range(1, module.count(".") + 1)}
    apart = [name for name in whole if _came_apart(plan, views[name])]
    shared = {module_of(name) for name, view in views.items() if _stays_tied(plan, structure, view)}
    tables = {module_of(name) for name in whole if name not in apart and weights_in(views[name])[0].is_embedding}
    known = [name for name in whole if loader is None or name in loader or _is_new(plan, views[name])]
    candidates = set(map(module_of, known)) - parents - wrapped - shared - tables - {""}
    # PEFT takes each entry as an ending, and would then look for the tensors of every module that has it.
    endings = {name: [other for other in modules if other.endswith(name)] for name in candidates if "." not in name}
    longer = {module.split(".", cut)[-1] for module in modules - candidates for cut in range(1, module.count(".") + 1)}
    saved = {name for name in candidates - longer if candidates.issuperset(endings.get(name, ()))}
    # One name of a tie may be loaded into the base model, as long as every other has a copy.
    on_the_base = {name: weights_in(view)[0].root for name, view in views.items() if module_of(name) not in saved}
    users = Counter(on_the_base.values())
    if stuck := [name for name in apart if name in on_the_base and users[on_the_base[name]] > 1]:
        raise SurgeryError(f"An adapter cannot untie {some(stuck)}. {_OTHERWISE}.")
    return sorted(saved)


def _is_new(plan: Plan, view: Tensor) -> bool:
    return all(output.original is None for output in plan.outputs_in(view))
