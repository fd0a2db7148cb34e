"""Reads PEFT's LoRA adapters, with the meaning that its own `merge_and_unload` gives them."""

import math
import re
import threading
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from weightsurgery.checkpoint import documents
from weightsurgery.checkpoint.blueprint import blueprint
from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.model import Checkpoint
from weightsurgery.checkpoint.precision import Values
from weightsurgery.checkpoint.tensor import BLOCK, MemoryTensor, Tensor, spans
from weightsurgery.checkpoint.views import Scaled, View
from weightsurgery.errors import SurgeryError
from weightsurgery.residual.model import Residual
from weightsurgery.residual.updates import AdapterLayer, LowRank, Update

CONFIG = "adapter_config.json"
PREFIX = "base_model.model."
SIDE_FILE = "weightsurgery/"
"""Starts the metadata keys under which an emitted adapter keeps the configs that its fine-tune changed."""
_PART = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.(weight|bias))?")
# Initialisations that leave the base model as it was. The others subtract their first factors from it.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "nora", "mica")
_HARMLESS = ("use_rslora", "use_dora", "eva_config", "megatron_config")
_UNSUPPORTED = ("alora_invocation_tokens", "layer_replication", "target_parameters", "trainable_token_indices")


class _Transposed(View):
    def __init__(self, matrix: Tensor) -> None:
        super().__init__(matrix, shape=matrix.shape[::-1])
        self._whole: MemoryTensor | None = None

    def values(self, start: int, stop: int) -> Values:
        self._whole = self._whole or MemoryTensor(self.label, self.parts[0].matrix().T)
        return self._whole.values(start, stop)


class Adapted(LowRank):
    """An adapter's layer before its source is known, which settles its orientation and, for DoRA, its update."""

    magnitude: Tensor | None = None
    declared_transposed = False


class Dora(View):
    """Dora(source, update, magnitude) is m · (W + BA) / ‖W + BA‖ − W, with one norm per output feature."""

    def __init__(self, source: Tensor, update: LowRank, magnitude: Tensor, *, by_column: bool) -> None:
        super().__init__(source, update, magnitude)
        self._width, self._by_column = source.size // source.shape[0], by_column
        self._factors: Values | None = None
        self._lock = threading.Lock()

    def _rows(self, first: int, last: int) -> tuple[Values, Values]:
        source, update = (self.read(part, first * self._width, last * self._width) for part in (0, 1))
        return source.reshape(-1, self._width), (source + update).reshape(-1, self._width)

    def values(self, start: int, stop: int) -> Values:
        with self._lock:
            if self._factors is None:
                panels = (self._rows(*span)[1] for span in spans(0, self.shape[0], max(1, BLOCK // self._width)))
                squares = [np.square(panel, dtype=np.float64).sum(0 if self._by_column else 1) for panel in panels]
                norms = np.sqrt(sum(squares) if self._by_column else np.concatenate(squares))
                self._factors = self.parts[2].shared() / norms
        first, last = start // self._width, -(-stop // self._width)
        source, merged = self._rows(first, last)
        factors = self._factors if self._by_column else self._factors[first:last, None]
        change = (merged * factors - source).astype(source.dtype).reshape(-1)
        return change[start - first * self._width : stop - first * self._width]


def settings_of(file: Checkpoint) -> Document:
    text = (file.files or file.nearby).get(CONFIG)
    return documents.parse(text, f"{CONFIG} of {file.label}") if text else {}


def read(file: Checkpoint) -> Residual:
    settings = settings_of(file)
    _refuse_unsupported(settings, file.label)
    layers: dict[str, dict[str, Tensor]] = {}
    whole = {}
    for stored, tensor in file.tensors.items():
        name = stored.removeprefix(PREFIX)
        if found := _PART.fullmatch(name):
            layers.setdefault(found[1], {})[found[2] + ("_bias" if found[3] == "bias" else "")] = tensor
        elif re.search(r"(^|\.)lora_|trainable_tokens", name):
            raise SurgeryError(f"{tensor.label} belongs to a LoRA variant that is not supported. {_MERGE_FIRST}")
        elif ".original_module." not in name:
            whole[re.sub(r"\.(base_layer|modules_to_save(\.default)?)\.", ".", name)] = tensor
    updates: dict[str, Update] = {}
    for module, parts in layers.items():
        try:
            updates |= _layer(module, parts, settings, f"{module} in {file.label}")
        except (KeyError, TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError, re.error) as error:
            raise SurgeryError(
                f"{module} in {file.label} has missing or mismatched factors or settings ({error!r}). Save it again."
            ) from None
    kept = {
        key.removeprefix(SIDE_FILE): text.encode() for key, text in file.metadata.items() if key.startswith(SIDE_FILE)
    }
    kept = {name: data for name, data in kept.items() if re.fullmatch(r"(\w+/)?\w[\w.-]*", name)}
    return Residual(file.stem, replace(file, files={**(file.files or file.nearby), **kept}), updates, whole)


_MERGE_FIRST = "Merge it with PEFT's merge_and_unload, and pass the merged model as --tuned."


def _refuse_unsupported(settings: Document, label: str) -> None:
    if not settings:
        raise SurgeryError(f"{label} holds LoRA factors, but no {CONFIG} with their scale. Name its folder.")
    if settings.get("peft_type") != "LORA":
        raise SurgeryError(f"{label} is a PEFT adapter of type {settings.get('peft_type')}, not LoRA. {_MERGE_FIRST}")
    start = settings.get("init_lora_weights")
    if start not in _PLAIN_STARTS:
        raise SurgeryError(f"{label} was initialised with {start}, so it assumes a changed base model. {_MERGE_FIRST}")
    for name, value in settings.items():
        variant = name.startswith("use_") or name.endswith("_config") or name in _UNSUPPORTED
        if value and variant and name not in _HARMLESS:
            raise SurgeryError(f"{label} uses {name}, a LoRA variant that is not supported. {_MERGE_FIRST}")


def _layer(module: str, parts: Mapping[str, Tensor], settings: Document, label: str) -> dict[str, Update]:
    embedding = "embedding_A" in parts
    down, up = (parts[f"embedding_{side}" if embedding else side] for side in "AB")
    rank = down.shape[0]
    if rank != _patterned(settings, "rank_pattern", module, settings["r"]) or up.size != up.shape[0] * rank:
        raise ValueError(f"its factors {up.shape} and {down.shape} do not have the config's rank")
    alpha = float(_patterned(settings, "alpha_pattern", module, settings["lora_alpha"]))
    scale = alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    left, right = Scaled(up, scale), Scaled(down, 1)
    left.shape, right.shape = (up.shape[0], rank), (rank, down.size // rank)
    update = Adapted(label, (up.shape[0], *down.shape[1:]), left, right, AdapterLayer(module, "linear"))
    if embedding:
        update = Adapted(
            label, update.shape[::-1], _Transposed(right), _Transposed(left), AdapterLayer(module, "embedding")
        )
    update.magnitude = parts["magnitude_vector"] if settings.get("use_dora") else None
    update.declared_transposed = bool(settings.get("fan_in_fan_out"))
    bias = {f"{module}.bias": Scaled(parts["B_bias"], scale)} if "B_bias" in parts else {}
    return {f"{module}.weight": update, **bias}


def _patterned(settings: Document, key: str, module: str, default: float) -> float:
    """The value of the first pattern that fits the end of the module's name, from a dot on."""
    fitting = (
        value for pattern, value in (settings.get(key) or {}).items() if re.search(rf"(^|\.)({pattern})$", module)
    )
    return next(fitting, default)


def settle(updates: Mapping[str, Update], sources: Mapping[str, Tensor], config: Document) -> dict[str, Update]:
    """The updates, with each adapter layer turned the way that its source tensor is stored.

    PEFT goes by a layer's class and saves one flag for the whole adapter, so the flag alone can be wrong.
    """
    layers = {name: update for name, update in updates.items() if isinstance(update, Adapted) and name in sources}
    linear = {name: u for name, u in layers.items() if len(u.shape) == 2 and u.layer and u.layer.layout == "linear"}
    turned = {name: sources[name].shape == u.shape[::-1] for name, u in linear.items() if u.shape[0] != u.shape[1]}
    signs = {*turned.values(), *(update.declared_transposed for update in linear.values())}
    doubtful = len(signs) > 1 or (not turned if True in signs else "n_embd" in config)
    settled = dict(updates)
    for name, update in layers.items():
        assert update.layer
        result = LowRank(update.label, update.shape, update.left, update.right, update.layer)
        if name in linear and (turned[name] if name in turned else _square_is_turned(update, signs, doubtful, config)):
            layer = replace(update.layer, layout="transposed")
            result = LowRank(
                update.label, update.shape[::-1], _Transposed(update.right), _Transposed(update.left), layer
            )
        settled[name] = result
        if update.magnitude is not None and result.layer and sources[name].shape == result.shape:
            by_column = result.layer.layout != "linear"
            if update.magnitude.size != result.shape[by_column]:
                raise SurgeryError(
                    f"{update.magnitude.label} does not have one value per output feature. Save it again."
                )
            settled[name] = Dora(sources[name], result, update.magnitude, by_column=by_column)
    return settled


def _square_is_turned(update: Adapted, signs: set[bool], doubtful: bool, config: Document) -> bool:
    assert update.layer
    if doubtful and (plan := blueprint(config)) and plan.has(name := plan.memory_name(f"{update.layer.module}.weight")):
        return plan.layout(name.removesuffix(".weight")) == "transposed"
    if len(signs) > 1:
        raise SurgeryError(
            f"{update.label} is square, among Linear and Conv1D layers, so its orientation is unknown. "
            "Name the source's folder, with transformers installed."
        )
    return True in signs
