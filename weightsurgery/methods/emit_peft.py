"""Writes a surgery's result as a PEFT LoRA adapter of the target."""

import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from weightsurgery.checkpoint import documents, sidefiles, ties
from weightsurgery.checkpoint.blueprint import Blueprint, blueprint
from weightsurgery.checkpoint.model import RECORD_KEY
from weightsurgery.checkpoint.tensor import MemoryTensor, Tensor, is_matrix
from weightsurgery.checkpoint.views import Sum
from weightsurgery.checkpoint.writer import Slot
from weightsurgery.engine import stream
from weightsurgery.engine.execute import Step
from weightsurgery.engine.stream import Tally
from weightsurgery.errors import SurgeryError, need, some
from weightsurgery.methods.compress import to_be_factored, to_low_rank
from weightsurgery.methods.emitter import Emitter, Piece, open_writer
from weightsurgery.methods.landing import Landing
from weightsurgery.methods.options import Settings
from weightsurgery.methods.plan import Bench, Deferred, Outcome, Surgery
from weightsurgery.residual import peft
from weightsurgery.residual.matrices import energy_of
from weightsurgery.residual.updates import AdapterLayer, LowRank

_EMBEDDING = re.compile(r"(emb|wte|wpe|tok)[^.]*$")


class PeftEmitter(Emitter):
    """Matrices become LoRA factors. Whatever LoRA cannot express is stored whole, which PEFT loads too."""

    is_folder = True

    def __init__(self, surgery: Surgery, settings: Settings) -> None:
        super().__init__(surgery, settings)
        target, baggage = surgery.target, surgery.baggage
        if baggage.untied:
            raise SurgeryError(f"An adapter cannot untie {some(baggage.untied)}. Use --emit checkpoint or residual.")
        self._landing = Landing(surgery, None)
        self._plan = None if surgery.updates.keys() <= surgery.adapter_layers.keys() else self._blueprint()
        if self._plan and (fused := self._plan.converted([*surgery.updates, *baggage.whole])):
            raise SurgeryError(
                f"transformers fuses or splits {some(fused)} as it loads them, so PEFT would ignore their update. "
                "Use --emit checkpoint or residual, or leave them out with --exclude."
            )
        self._layers = {name: layer for name in surgery.updates if (layer := self._layer(name))}
        if not self._layers:
            raise SurgeryError("The update changes no layer that LoRA can adapt. Use --emit checkpoint or residual.")
        self._tensors = {name: self._landing.tensors[name] for name in (*baggage.whole, *baggage.new_rows)}
        self._factors: dict[str, Tensor] = {}
        self._ranks: dict[str, int] = {}
        changed = sidefiles.changes(target.files, self._landing.files).after
        self._tokenizer = sidefiles.tokenizer_of(changed)
        self._settings = {
            name: sidefiles.without_paths(name, data) for name, data in changed.items() if name not in self._tokenizer
        }
        if self._settings:
            self.notes = (
                f"PEFT does not load the fine-tune's changes to {some(self._settings)}. `ws apply` restores them.",
            )
        self._base = target.name if "/" in target.name else None

    def _blueprint(self) -> Blueprint | None:
        """Only the model's classes can tell a Linear from a Conv1D or an embedding, and its names in memory."""
        config = (
            documents.parse(self._landing.files["config.json"], "config.json")
            if "config.json" in self._landing.files
            else self.surgery.target.config
        )
        if "model_type" in config:
            need("transformers", extra="train", purpose="--emit peft")
        return blueprint(config)

    def _memory_name(self, name: str) -> str:
        return self._plan.memory_name(name) if self._plan else name

    def _layer(self, name: str) -> AdapterLayer | None:
        target, base = self.surgery.target, self.surgery.base(name)
        table = ties.is_token_table(name, base, target.config)
        # LoRA on a tied embedding would leave the output head behind until it is merged.
        if self._landing.tensors[name] is not base or (table and ties.ties_embeddings(target.config)):
            return None
        if name in self.surgery.adapter_layers:
            return self.surgery.adapter_layers[name]
        module, _, leaf = self._memory_name(name).rpartition(".")
        if leaf != "weight" or not is_matrix(base.shape):
            return None
        if self._plan is None:
            return None if _EMBEDDING.search(module) and len(base.shape) == 2 else AdapterLayer(module, "linear")
        layout = self._plan.layout(module) if self._plan.has(f"{module}.weight") else None
        return AdapterLayer(module, layout) if layout else None

    def deferred(self) -> dict[str, Deferred]:
        return {
            name: to_be_factored(update, self.surgery.base(name), self.settings)
            if name in self._layers
            else Deferred.of(update)
            for name, update in self.surgery.updates.items()
        }

    def open(self, stack: ExitStack, draft: Path | None, *, guest: bool = False) -> None:
        assert draft is not None
        self._stack, self._draft = stack, draft

    def steps(self) -> list[Step[Piece]]:
        return []

    def finish(self, name: str, outcome: Outcome, bench: Bench) -> Piece:
        if name not in self._layers:
            update = self._landing.place(name, outcome.update)
            whole = Sum(self._landing.tensors[name], update)
            return Piece(Tally(update=energy_of(update)), partial(PeftEmitter._keep_whole, name=name, tensor=whole))
        factors, tally = to_low_rank(outcome.update, self.settings, bench)
        keep = partial(PeftEmitter._keep, layer=self._layers[name], update=factors)
        return Piece(tally + Tally(update=tally.compressed - tally.dropped), keep)

    def _keep_whole(self, name: str, tensor: Tensor) -> None:
        self._tensors[name] = tensor

    def _keep(self, layer: AdapterLayer, update: LowRank) -> None:
        up, down = update.left.matrix(), update.right.matrix()
        if layer.layout != "linear":
            up, down = down.T, up.T
        # Factors of like size train on well, and lose least in a 16-bit dtype.
        norms = np.linalg.norm(up, axis=0), np.linalg.norm(down, axis=1)
        balance = np.sqrt(np.divide(*norms, out=np.ones_like(norms[0]), where=norms[0] * norms[1] > 0))
        up, down = up / balance, down * balance[:, None]
        if len(update.shape) > 2:
            up, down = up.reshape(*up.shape, *[1] * (len(update.shape) - 2)), down.reshape(-1, *update.shape[1:])
        form = "lora_embedding_{}" if layer.layout == "embedding" else "lora_{}.weight"
        for side, factor in (("A", down), ("B", up)):
            self._factors[f"{layer.module}.{form.format(side)}"] = MemoryTensor(update.label, factor)
        self._ranks[layer.module] = update.rank

    def close(self) -> dict[str, Any]:
        tensors = dict(self._factors)
        heads = self._modules_to_save()
        untouched = {n: t for n, t in self._landing.tensors.items() if self._module(n) in heads}
        for name, tensor in (untouched | self._tensors).items():
            module, dot, leaf = self._memory_name(name).rpartition(".")
            tensors[f"{module}.base_layer.{leaf}" if module in self._ranks else module + dot + leaf] = tensor
        dtype = self.settings.float_dtype
        slots = {
            peft.PREFIX + n: Slot(dtype if dtype and n in self._factors else t.dtype, t.shape)
            for n, t in tensors.items()
        }
        metadata = {"format": "pt", RECORD_KEY: documents.compact(self.surgery.record)}
        metadata |= {peft.SIDE_FILE + name: data.decode(errors="replace") for name, data in self._settings.items()}
        writer = open_writer(self._stack, self._draft / "adapter_model.safetensors", slots, metadata)
        for name, tensor in tensors.items():
            stream.copy(writer, peft.PREFIX + name, tensor, 0, tensor.size, finite=True)
        for name, data in {
            **self._tokenizer,
            peft.CONFIG: documents.readable(self._config(heads)),
        }.items():
            (self._draft / name).write_bytes(data)
        return {}

    def _module(self, name: str) -> str:
        return self._memory_name(name).rpartition(".")[0]

    def _modules_to_save(self) -> list[str]:
        """The changed modules that PEFT can keep copies of. It loads any other tensor straight into the base model."""
        target = self.surgery.target
        modules = set(map(self._module, self._landing.tensors))
        parents = {module.rsplit(".", cut)[0] for module in modules for cut in range(1, module.count(".") + 1)}
        tables = {n for n, t in target.tensors.items() if ties.is_token_table(n, t, target.config)}
        changed = set(map(self._module, self._tensors.keys() - tables)) - parents - self._ranks.keys() - {""}
        # PEFT takes each entry as an ending, and would then look for the tensors of every module that has it.
        return sorted(name for name in changed if all(other in changed for other in modules if other.endswith(name)))

    def _config(self, heads: list[str]) -> documents.Document:
        """alpha equals the rank everywhere, so that the factors are the update."""
        ranks = list(self._ranks.values())
        usual = max(sorted(set(ranks)), key=ranks.count)
        patterns = {"^" + re.escape(module): rank for module, rank in sorted(self._ranks.items()) if rank != usual}
        # PEFT takes a listed name as an ending, so `fc` would also adapt `head.fc`. A pattern must fit the whole name.
        modules = set(map(self._module, self.surgery.target.tensors))
        endings = {module.split(".", cut)[-1] for module in modules for cut in range(1, module.count(".") + 1)}
        listed = sorted(self._ranks)
        return {
            "peft_type": "LORA",
            "base_model_name_or_path": self._base,
            "inference_mode": True,
            "target_modules": "|".join(map(re.escape, listed)) if endings & self._ranks.keys() else listed,
            "r": usual,
            "lora_alpha": usual,
            "rank_pattern": patterns,
            "alpha_pattern": patterns,
            "fan_in_fan_out": any(layer.layout == "transposed" for layer in self._layers.values()),
            "modules_to_save": heads or None,
        }
