"""Reads a PEFT adapter's tensors as changes to the weights of its base."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from weightsurgery.delta.dense import Dense
from weightsurgery.delta.finetune import Change, FineTune, Reach
from weightsurgery.errors import SurgeryError, some
from weightsurgery.formats.peft import bases
from weightsurgery.formats.peft.config import MERGE_FIRST, PREFIX, SIDE_FILE, AdapterConfig, in_wrapping_order
from weightsurgery.formats.peft.layers import Factors, oriented
from weightsurgery.model.model import Model
from weightsurgery.model.names import ending_of, part_of
from weightsurgery.model.roles import is_output_head
from weightsurgery.model.weight import Weight
from weightsurgery.tensors.rows import pick_rows
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Scaled

_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.(weight|bias))?")
_TOKEN_ROWS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta(?:\.default)?")
# PEFT adapts the output projection of an nn.MultiheadAttention inside its own wrapper.
_ATTENTION_OUTPUT = re.compile(rf"(?:{re.escape(PREFIX)})?(.+)\.base_layer\.out_proj\.lora_A\.")
_SIDE_WEIGHTS = re.compile(rf"([^/]+\.\w+)/({re.escape(PREFIX)})?(.+)")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save(\.default)?)(?=\.|$)")

Parts = dict[str, Tensor]
"""One wrapper's tensors: A, B and so on."""


@dataclass(frozen=True)
class Adapter(FineTune):
    has_stored_names = False

    config: AdapterConfig = field(kw_only=True)
    layers: Mapping[str, Factors] = field(kw_only=True)
    token_rows: Mapping[str, Tensor] = field(kw_only=True)
    """The rows that `trainable_token_indices` trained, by their tables."""

    @property
    def base_name(self) -> str | None:
        return self.config.settings.get("base_model_name_or_path")

    def for_source(self, source: Model) -> FineTune:
        """Trainers save the weights that they trained whole in a file beside the adapter, under the base's names."""
        origin = self.origin.without_strays(source)
        own = {name: each for name, each in self.changes.items() if part_of(name) not in origin.left}
        endings = {ending_of(name) for name in source.structure.all_names}
        parts = {name: _SIDE_WEIGHTS.fullmatch(name) for name in own if name not in source.tensors}
        of_base = {found[1] for found in parts.values() if found and (found[2] or ending_of(found[3]) in endings)}
        renamed = {name: found[3] for name, found in parts.items() if found and found[1] in of_base}
        changes = {name: change for name, change in own.items() if name not in renamed}
        for name, inner in renamed.items():
            beside = self.changes[name]
            changes[inner] = replace(changes[inner], values=beside.values) if inner in changes else beside
        if of_base:
            note = f"Took {some(sorted(of_base))}, beside the adapter, as trained weights of its base."
            origin = replace(origin, notes=(*origin.notes, note))
        return self if origin is self.origin else replace(self, origin=origin, changes=changes)

    def likeness_to(self, source: Model) -> float | None:
        return bases.likeness(self.origin.metadata, self.base_name, source)

    def changes_on(self, originals: Mapping[str, Tensor], source: Model) -> Mapping[str, Change]:
        changes = dict(self.changes)
        for name, rows in self.token_rows.items():
            if table := changes[name].values or originals.get(name):
                trained = self._with_trained_rows(name, table, rows)
                changes[name] = replace(changes[name], values=trained, update=None)
                for other in self.layers if changes[name].reach is Reach.ALL else ():
                    if _are_tied(originals.get(name), originals.get(other)):  # Its LoRA lies on top of the rows.
                        changes[other] = replace(changes[other], values=trained)
        for name, layer in oriented(self.layers, originals, self.config, source).items():
            changes[name] = replace(changes[name], update=layer.update(changes[name].values or originals.get(name)))
        return changes

    def _with_trained_rows(self, name: str, table: Tensor, rows: Tensor) -> Tensor:
        try:
            ids = np.array(self.config.trained_tokens(name.removesuffix(".weight")))
        except (KeyError, TypeError, ValueError, StopIteration):
            ids = np.array([], int)
        beyond = ids[ids >= table.shape[0]]
        leaves_no_gap = set(beyond) == set(range(table.shape[0], table.shape[0] + beyond.size))
        if rows.shape != (ids.size, *table.shape[1:]) or (ids < 0).any() or not leaves_no_gap:
            raise SurgeryError(
                f"{rows.label} does not fit trainable_token_indices and {table.label}. Check the base; if its "
                "vocabulary was resized, save the adapter with save_embedding_layers=True."
            )
        every = np.arange(table.shape[0] + beyond.size)
        trained = np.full(every.size, -1)
        trained[ids] = np.arange(ids.size)
        return pick_rows((rows, trained), (table, np.where(trained < 0, every, -1)), like=table.shape)


def _are_tied(first: Tensor | None, second: Tensor | None) -> bool:
    return isinstance(first, Weight) and isinstance(second, Weight) and first.root == second.root


def recognises(file: Model) -> bool:
    has_factors = any(".lora_A" in name or ".lora_embedding_A" in name for name in file.tensors)
    return has_factors or any(main.path.name.startswith("adapter_model.") for main in file.opened[:1])


def read(file: Model) -> FineTune:
    config = AdapterConfig.of(file)
    wrappers, token_rows, whole = _sorted_tensors(file)
    changes = {name: Change(values, reach=_reach_of_values(name, config)) for name, values in whole.items()}
    layers: dict[str, Factors] = {}
    attentions = {found[1] for found in map(_ATTENTION_OUTPUT.match, file.tensors) if found}
    for module, nested in wrappers.items():
        label = f"{module} in {file.label}"
        try:
            layers |= _layers(module, nested, config, label, attentions)
        except (KeyError, TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError, re.error) as error:
            raise SurgeryError(
                f"{label} has missing or mismatched factors or settings ({error!r}). Save it again."
            ) from None
        if "B_bias" in nested[0]:
            bias = Dense(Scaled(nested[0]["B_bias"], config.scale(module)))
            changes[f"{module}.bias"] = Change(whole.get(f"{module}.bias"), bias, reach=Reach.VALUES)
    changes |= {name: Change(whole.get(name), layer.update(), reach=Reach.VALUES) for name, layer in layers.items()}
    for name, rows in token_rows.items():
        # PEFT ties an output head to the embedding's trained rows, but not the reverse.
        reach = Reach.NOTHING if is_output_head(name) else Reach.ALL
        changes[name] = Change(whole.get(name), Dense(rows), reach=reach)
    origin = replace(file, files={**(file.files or file.nearby), **_kept_side_files(file)})
    return Adapter(file.stem, origin, changes, config=config, layers=layers, token_rows=token_rows)


def _sorted_tensors(file: Model) -> tuple[dict[str, list[Parts]], Parts, Parts]:
    """Each module's wrappers from the innermost outwards, the rows of trained tokens, and the tensors saved whole."""
    wrappers: dict[str, dict[str, Parts]] = {}
    token_rows, whole = {}, {}
    for stored, tensor in file.tensors.items():
        name = stored.removeprefix(PREFIX)
        if found := _FACTOR.fullmatch(name):
            part = found[2] + ("_bias" if found[3] == "bias" else "")
            wrappers.setdefault(_WRAPPERS.sub("", found[1]), {}).setdefault(found[1], {})[part] = tensor
        elif found := _TOKEN_ROWS.fullmatch(name):
            token_rows[f"{found[1]}.weight"] = tensor
        elif re.search(r"(^|\.)lora_|trainable_tokens_delta", name):
            raise SurgeryError(f"{tensor.label} belongs to a LoRA variant that is not supported. {MERGE_FIRST}")
        elif ".original_module." not in name and ".trainable_tokens_original" not in name:
            whole[_WRAPPERS.sub("", name)] = tensor
    nested = {module: [own[name] for name in sorted(own, key=len, reverse=True)] for module, own in wrappers.items()}
    return nested, token_rows, whole


def _reach_of_values(name: str, config: AdapterConfig) -> Reach:
    """PEFT loads any other tensor straight into the base model, under all of its names."""
    return Reach.NOTHING if config.keeps_a_copy_of(name) else Reach.ALL


def _layers(
    module: str, nested: list[Parts], config: AdapterConfig, label: str, attentions: set[str]
) -> dict[str, Factors]:
    """By the weights that they adapt. `attentions` are the modules that are nn.MultiheadAttention."""
    if module in attentions:
        return {f"{module}.in_proj_weight": Factors.of_parameter(module, module, nested[0], config, label)}
    if module.endswith(".out_proj") and (attention := module.removesuffix(".out_proj")) in attentions:
        parts = nested[0] | ({"B": Scaled(nested[0]["B"], 2)} if config.doubles_attention_output else {})
        return {f"{module}.weight": Factors.of_parameter(module, attention, parts, config, label)}
    parameters = config.targeted_parameters(module)
    if not parameters and len(nested) == 1:
        return {f"{module}.weight": Factors.of_module(module, nested[0], config, label)}
    ordered = in_wrapping_order(parameters)
    if ordered is None or len(ordered) != len(nested):
        raise SurgeryError(f"{label} adapts parameters that target_parameters does not tell apart. {MERGE_FIRST}")
    names = [f"{module}.{parameter}" for parameter in ordered]
    return {
        name: Factors.of_parameter(module, name, parts, config, label)
        for name, parts in zip(names, nested, strict=True)
    }


def _kept_side_files(file: Model) -> dict[str, bytes]:
    kept = {key.removeprefix(SIDE_FILE): text for key, text in file.metadata.items() if key.startswith(SIDE_FILE)}
    return {name: text.encode() for name, text in kept.items() if re.fullmatch(r"(\w+/)?\w[\w.-]*", name)}
