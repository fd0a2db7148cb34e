"""Decides how an adapter holds each tensor that a plan changes: as LoRA factors, as experts' factors, or whole."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from weightsurgery.delta.low_rank import AdapterLayer
from weightsurgery.documents import Document
from weightsurgery.engine.plan import Plan
from weightsurgery.errors import SurgeryError, need, some
from weightsurgery.formats.peft.config import in_wrapping_order
from weightsurgery.formats.peft.layout import AdapterLayout, Experts, endings_of, module_of
from weightsurgery.formats.peft.trial import Trial, try_loading
from weightsurgery.model import configs, ties
from weightsurgery.model.families import transformers
from weightsurgery.model.families.transformers import Loader
from weightsurgery.model.fusion import holds_experts
from weightsurgery.model.names import bare, part_of
from weightsurgery.model.structure import Structure
from weightsurgery.model.weight import Weight, weights_in
from weightsurgery.tensors.tensor import Tensor, is_matrix

_EMBEDDING = re.compile(r"(emb|wte|wpe|tok)[^.]*$")
_OTHERWISE = "Use --emit checkpoint or residual"


def adapter_layout(plan: Plan) -> tuple[AdapterLayout, list[str]]:
    """The layout of an adapter for this plan, and notes. If transformers knows the model, PEFT has tried it."""
    result = _Result(plan)
    layout, loader = result.layout(), result.loader
    if loader is None:
        kind = result.structure.config.get("model_type") if result.needs_classes else None
        return layout, [f"transformers has no code for {kind}, so its layers' kinds go by their names."] if kind else []
    trial = _tried(layout, loader)
    if trial.error:
        unwanted = _refused(layout, loader)
    else:
        unwanted = {name for name in (*layout.layers, *layout.experts) if trial.ignored & {*layout.factor_keys(name)}}
    if unwanted:
        layout = result.layout(without=unwanted)
        trial = _tried(layout, loader)
    ignored = [name for name, key in layout.whole_keys.items() if key in trial.ignored]
    if trial.error or trial.ignored:
        finding = trial.error or f"it would ignore {some(ignored or sorted(trial.ignored))}"
        raise SurgeryError(f"PEFT cannot load an adapter for {plan.target.label}: {finding}. {_OTHERWISE}.")
    stored_whole = f"PEFT cannot adapt {some(sorted(unwanted))} in this model, so the adapter holds them whole."
    return layout, [stored_whole] if unwanted else []


def _tried(layout: AdapterLayout, loader: Loader) -> Trial:
    """With a rank of one, and without the tensors that the model's class does not have."""
    adapted, shapes = [*layout.layers, *layout.experts], loader.shapes
    keys = {key: shapes[name] for name, key in layout.whole_keys.items() if name in shapes}
    for name in adapted:
        keys |= dict(zip(layout.factor_keys(name), layout.factor_shapes(name, 1), strict=True))
    return try_loading(loader, layout.config(dict.fromkeys(adapted, 1)), keys)


def _refused(layout: AdapterLayout, loader: Loader) -> set[str]:
    """The layers of each kind that PEFT refuses by itself, as it does Mamba's `out_proj`. None if it refuses all."""
    kinds: dict[str, list[str]] = {}
    for name, layer in layout.layers.items():
        kinds.setdefault(layer.module.rpartition(".")[2], []).append(name)
    refused = set()
    for first, *rest in kinds.values():
        alone = replace(layout, layers={first: layout.layers[first]}, experts={}, whole=[], saved_modules=[])
        refused |= {first, *rest} if _tried(alone, loader).error else set()
    return set() if refused == layout.layers.keys() else refused


class _Result:
    """A plan's result as PEFT will find it in memory."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        config = configs.config_of(plan.files, "the output") or plan.target.config
        config = configs.with_ties_of(config, plan.target.config)  # The adapter is for the target, whose ties hold.
        self.structure = Structure(plan.target.label, config, plan.layout, on_disk=plan.target.structure.on_disk)
        self.needs_classes = not all(map(self._goes_out_as_it_came, self.structure.named.values()))
        self.loader = _loader(config) if self.needs_classes else None
        self._views = self._in_memory()
        if self.loader:
            self.structure = ties.with_loaded_ties(self.structure, self.loader)
        names = [*self._views, *(self.loader.shapes if self.loader else ())]
        self._parents = {name.rsplit(".", cut)[0] for name in names for cut in range(2, name.count(".") + 1)}
        self._modules = {*self._parents, *map(module_of, names), *(self.loader.modules if self.loader else ())}

    def _goes_out_as_it_came(self, weight: Weight) -> bool:
        """True if it is unchanged, a new head, or an adapter's layer that can keep its name."""
        output = self._plan.output(weight)
        is_new_head = output.original is None and weight.name not in self._plan.target.structure.named
        if not output.is_changed or is_new_head:
            return True
        return bool(output.layer) and not weight.is_part and self._is_adaptable(weight)

    def _in_memory(self) -> dict[str, Tensor]:
        stored = {bare(name): view for name, view in self._plan.layout.items()}
        if self.loader is None:
            return stored
        loaded = self.loader.load(stored, on_disk=self.structure.on_disk)
        if lost := [weights_in(view)[0].stored_as for view in loaded.unreadable if self._is_changed(view)]:
            raise SurgeryError(
                f"transformers converts {some(lost)} on loading in a way that an adapter cannot follow. "
                f"{_OTHERWISE}, or leave them out with --exclude."
            )
        return loaded.tensors

    def _is_changed(self, view: Tensor) -> bool:
        return any(output.is_changed for output in self._plan.outputs_in(view))

    def _came_apart(self, view: Tensor) -> bool:
        return any(weight.root in self._plan.untied.values() for weight in weights_in(view))

    def _stays_tied(self, view: Tensor) -> bool:
        structure = self.structure
        may_tie_embeddings = bool(structure.config) and not configs.says_untied(structure.config)

        def is_tied(weight: Weight) -> bool:
            may_have_a_head = weight.is_embedding and may_tie_embeddings and not structure.knows_all_ties
            return len(structure.tied_names(weight.name)) > 1 or may_have_a_head

        return any(map(is_tied, weights_in(view))) and not self._came_apart(view)

    def _is_adaptable(self, view: Tensor) -> bool:
        """LoRA adds to one layer's matrix, and would leave a tied weight's other users behind."""
        only_updated = all(
            each.original and each.original.is_matrix and each.rows is None for each in self._plan.outputs_in(view)
        )
        came_whole = any(weight.name in self._plan.saved_whole for weight in weights_in(view))
        return only_updated and not came_whole and not self._stays_tied(view)

    def layout(self, without: Collection[str] = ()) -> AdapterLayout:
        """`without` are tensors to store whole, although LoRA could hold them."""
        views = self._views
        # A bias comes apart from its tie only if PEFT keeps a copy of its whole module, changed or not.
        biases = [name for name, view in views.items() if self._came_apart(view) and not is_matrix(view.shape)]
        changed = [name for name, view in views.items() if name in biases or self._is_changed(view)]
        copied = set(map(module_of, biases))
        adaptable = [
            name
            for name in changed
            if name not in without and module_of(name) not in copied and self._is_adaptable(views[name])
        ]
        experts = self._experts(adaptable)
        wrapped = set(map(module_of, experts))
        layers = {name: layer for name in adaptable if not _lies_in(name, wrapped) and (layer := self._layer(name))}
        if not layers and not experts:
            raise SurgeryError(f"The update changes no layer that LoRA can adapt. {_OTHERWISE}.")
        whole = [name for name in changed if name not in layers and name not in experts]
        wrapped |= {layer.module for layer in layers.values()}
        return AdapterLayout(views, self._modules, layers, experts, whole, self._saved_modules(whole, wrapped))

    def _layer(self, name: str) -> AdapterLayer | None:
        view, module = self._views[name], module_of(name)
        if part_of(name) or not name.endswith(".weight") or not is_matrix(view.shape):
            return None
        if self.loader is not None:
            kind = self.loader.layer_kind(module) if name in self.loader else None
            return kind and AdapterLayer(module, kind)
        if isinstance(view, Weight) and (known := self._plan.output(view).layer):
            return known
        is_embedding = len(view.shape) == 2 and _EMBEDDING.search(module)
        is_in_attention = f"{module_of(module)}.in_proj_weight".removeprefix(".") in self._views
        is_stack = len(view.shape) == 3 and holds_experts(name)
        return None if is_embedding or is_in_attention or is_stack else AdapterLayer(module, "linear")

    def _experts(self, names: list[str]) -> dict[str, Experts]:
        """The stacks whose wrappers a reader can tell apart. PEFT nests them, the first parameter's innermost."""
        loader, modules = self.loader, dict[str, list[str]]()
        for name in names:
            shape = self._views[name].shape
            is_stack = len(shape) == 3 and shape[0] > 1 and is_matrix(shape[1:]) and holds_experts(name)
            if is_stack and (loader is None or name in loader):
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

    def _saved_modules(self, whole: list[str], wrapped: set[str]) -> list[str]:
        """A copy leaves the base model as it is. A tensor that stays tied cannot have one, and an untied one must."""
        views, loader = self._views, self.loader
        apart = [name for name in whole if self._came_apart(views[name])]
        tied = [name for name, view in views.items() if self._stays_tied(view)]
        tied += [name for group in (loader.tie_groups if loader else ()) if set(group) & set(tied) for name in group]
        tables = [name for name in whole if name not in apart and weights_in(views[name])[0].is_embedding]
        modules = {module_of(name) for name in whole if not _lies_in(name, wrapped) and self._can_copy(name)}
        candidates = modules - self._parents - set(map(module_of, [*tied, *tables])) - {""}
        # PEFT takes each entry as an ending, and would then look for the tensors of every module that has it.
        others = self._modules - candidates
        taken = endings_of(others)
        saved = {
            name
            for name in candidates
            if name not in taken and ("." in name or not any(other.endswith(name) for other in others))
        }
        # One name of a tie may be loaded into the base model, as long as every other has a copy.
        on_the_base = {name: weights_in(view)[0].root for name, view in views.items() if module_of(name) not in saved}
        users = Counter(on_the_base.values())
        if stuck := [name for name in apart if name in on_the_base and users[on_the_base[name]] > 1]:
            raise SurgeryError(f"An adapter cannot untie {some(stuck)}. {_OTHERWISE}.")
        return sorted(saved)

    def _can_copy(self, name: str) -> bool:
        if part_of(name) or self.loader is None:
            return not part_of(name)
        if name in self.loader:
            return self.loader.is_only_called(module_of(name))
        return all(output.original is None for output in self._plan.outputs_in(self._views[name]))  # A new head.


def _lies_in(name: str, modules: Collection[str]) -> bool:
    return any(name.rsplit(".", cut)[0] in modules for cut in range(1, name.count(".") + 1))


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
