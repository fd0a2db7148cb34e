"""Writes a plan as a PEFT LoRA adapter of the target."""

import re
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from weightsurgery import documents
from weightsurgery.delta.low_rank import LowRank
from weightsurgery.engine import stream
from weightsurgery.engine.compress import as_low_rank
from weightsurgery.engine.plan import Plan
from weightsurgery.engine.sink import Job, Sink, StepResult
from weightsurgery.engine.stream import Tally
from weightsurgery.engine.work import Outcome, Workspace
from weightsurgery.engine.writer import Slot
from weightsurgery.errors import some
from weightsurgery.formats.peft.config import CONFIG, PREFIX, SIDE_FILE
from weightsurgery.formats.peft.targets import choose_targets, module_of
from weightsurgery.formats.safetensors.writer import open_writer
from weightsurgery.linalg.lowrank import Budget
from weightsurgery.model import configs, side_files
from weightsurgery.model.record import RECORD_KEY
from weightsurgery.model.roles import is_trainable
from weightsurgery.model.tokenizer_files import tokenizer_of
from weightsurgery.model.weight import Weight, weights_in
from weightsurgery.options import Options
from weightsurgery.tensors.precision import CODE, Values
from weightsurgery.tensors.rearrange import unstacked
from weightsurgery.tensors.tensor import MemoryTensor, Tensor
from weightsurgery.tensors.views import Sum

# The first PEFT that reads experts' factors the way round that they are written here.
_EXPERTS_NEED = "0.19.0"


class PeftSink(Sink):
    """Matrices become LoRA factors. Whatever LoRA cannot express is stored whole, which PEFT loads too."""

    compresses = True

    def __init__(self, plan: Plan, options: Options) -> None:
        super().__init__(plan, options)
        self._targets = targets = choose_targets(plan)
        self._whole = {name: plan.base(targets.views[name]) for name in targets.whole}
        self._factors: dict[str, dict[int, LowRank]] = {}
        """For each adapted tensor, those of its one matrix or of each expert that changed."""
        changed = side_files.changes(plan.target.files, self._files_with_ties()).after
        self._tokenizer = tokenizer_of(changed)
        others = (name for name in changed if name not in self._tokenizer)
        self._settings = {name: side_files.without_paths(name, changed[name]) for name in others}
        self.notes = targets.notes
        if self._settings:
            self.notes += (
                f"PEFT does not load the fine-tune's changes to {some(self._settings)}. `ws apply` restores them.",
            )

    @property
    def is_folder(self) -> bool:
        return True

    def _files_with_ties(self) -> dict[str, bytes]:
        """The adapter's own layers untie what came apart, so its config need not."""
        plan = self.plan
        config = configs.config_of(plan.files, "the output")
        return configs.with_config(plan.files, configs.with_ties_of(config, plan.target.config))

    def open(self, stack: ExitStack, draft: Path | None, *, guest: bool = False) -> None:
        assert draft is not None
        self._stack, self._draft = stack, draft

    def jobs(self) -> list[Job]:
        targets, rank, energy = self._targets, self.options.get("rank"), self.options.get("energy")
        jobs = []
        for name in (*targets.layers, *targets.experts):
            is_stack = name in targets.experts
            for index, matrix in enumerate(unstacked(targets.views[name]) if is_stack else [targets.views[name]]):
                if update := self.plan.update(matrix):
                    # As in PEFT's own adapters, an expert's fused gate and up get the rank once for each.
                    layers = len(weights_in(matrix)) if is_stack else 1
                    factored = as_low_rank(update, matrix, Budget(rank and rank * layers, energy))
                    jobs.append(Job(weights_in(matrix)[0].root, matrix, factored, partial(self._factored, name, index)))
        for name, base in self._whole.items():
            if update := self.plan.update(targets.views[name]):
                jobs.append(Job(weights_in(targets.views[name])[0].root, base, update, partial(self._summed, name)))
        return jobs

    def _factored(self, name: str, index: int, outcome: Outcome, _: Workspace) -> StepResult:
        assert outcome.update.factors is not None
        keep = partial(PeftSink._keep_factors, name=name, index=index, factors=outcome.update.factors)
        return StepResult(Tally(update=outcome.tally.compressed - outcome.tally.dropped), keep)

    def _keep_factors(self, name: str, index: int, factors: LowRank) -> None:
        self._factors.setdefault(name, {})[index] = factors

    def _summed(self, name: str, outcome: Outcome, _: Workspace) -> StepResult:
        keep = partial(PeftSink._keep_whole, name=name, tensor=Sum(self._whole[name], outcome.update))
        return StepResult(Tally(update=outcome.update.energy()), keep)

    def _keep_whole(self, name: str, tensor: Tensor) -> None:
        self._whole[name] = tensor

    def _factor_tensors(self) -> dict[str, Tensor]:
        targets, tensors = self._targets, dict[str, Tensor]()
        for name, matrices in self._factors.items():
            if name in targets.experts:
                experts, count = targets.experts[name], targets.views[name].shape[0]
                module, form = experts.wrapper, "lora_{}.weight"
                up, down = _stacked_factors(matrices, count, transposed=experts.transposed)
            else:
                layer, shape = targets.layers[name], matrices[0].shape
                module, form = layer.module, "lora_embedding_{}" if layer.layout == "embedding" else "lora_{}.weight"
                up, down = _balanced(matrices[0], transposed=layer.layout != "linear")
                if len(shape) > 2:
                    up, down = up.reshape(*up.shape, *[1] * (len(shape) - 2)), down.reshape(-1, *shape[1:])
            for side, factor in (("A", down), ("B", up)):
                tensors[f"{module}.{form.format(side)}"] = MemoryTensor(name, factor)
        return tensors

    def _whole_tensors(self) -> dict[str, tuple[Tensor, Slot]]:
        """A saved module needs all its tensors, changed or not. One beside a wrapped weight lies inside the wrapper."""
        targets, saved = self._targets, set(self._targets.saved_modules)
        wrappers = Counter([*(layer.module for layer in targets.layers.values()), *map(module_of, targets.experts)])
        tensors = {}
        for name, view in targets.views.items():
            if name in self._whole or module_of(name) in saved:
                tensor = self._whole.get(name) or self.plan.base(view)
                is_complex = isinstance(view, Weight) and view.is_complex
                slot = Slot("C64", tensor.shape[:-1]) if is_complex else Slot(tensor.dtype, tensor.shape)
                module, dot, leaf = name.rpartition(".")
                tensors[module + ".base_layer" * wrappers[module] + dot + leaf] = tensor, slot
        return tensors

    def close(self) -> dict[str, Any]:
        dtype = CODE.get(self.options.get("dtype") or "")
        factors = self._factor_tensors().items()
        tensors = {
            name: (each, Slot(dtype or each.dtype, each.shape)) for name, each in factors
        } | self._whole_tensors()
        metadata = {"format": "pt", RECORD_KEY: documents.compact(self.plan.record)}
        metadata |= {SIDE_FILE + name: data.decode(errors="replace") for name, data in self._settings.items()}
        slots = {PREFIX + name: slot for name, (_, slot) in tensors.items()}
        writer = open_writer(self._stack, self._draft / "adapter_model.safetensors", slots, metadata)
        for name, (tensor, _) in tensors.items():
            stream.copy(writer.region(PREFIX + name), tensor, 0, tensor.size, finite=is_trainable(name, tensor))
        for name, data in {**self._tokenizer, CONFIG: documents.readable(self._config())}.items():
            (self._draft / name).write_bytes(data)
        return {}

    def _config(self) -> documents.Document:
        """alpha equals the rank everywhere, so that the factors are the update."""
        targets, base = self._targets, self.plan.target.name
        ranks = {
            targets.layers[name].module if name in targets.layers else name: max(
                each.rank for each in matrices.values()
            )
            for name, matrices in self._factors.items()
        }
        usual = max(sorted(set(ranks.values())), key=Counter(ranks.values()).__getitem__)
        patterns = {"^" + re.escape(name): rank for name, rank in sorted(ranks.items()) if rank != usual}
        experts = {"target_parameters": sorted(targets.experts), "peft_version": _EXPERTS_NEED}
        return {
            "peft_type": "LORA",
            "base_model_name_or_path": base if "/" in base else None,
            "inference_mode": True,
            "target_modules": self._target_modules(),
            "r": usual,
            "lora_alpha": usual,
            "rank_pattern": patterns,
            "alpha_pattern": patterns,
            "fan_in_fan_out": any(layer.layout == "transposed" for layer in targets.layers.values()),
            "modules_to_save": targets.saved_modules or None,
        } | (experts if targets.experts else {})

    def _target_modules(self) -> list[str] | str:
        """PEFT takes a listed name as an ending, so `fc` would also adapt `head.fc`. A pattern fits whole names."""
        listed = sorted(layer.module for layer in self._targets.layers.values())
        others = set(map(module_of, self._targets.views)) - set(listed)
        endings = {module.split(".", cut)[-1] for module in others for cut in range(1, module.count(".") + 1)}
        return "|".join(map(re.escape, listed)) if endings.intersection(listed) else listed


def _balanced(update: LowRank, *, transposed: bool) -> tuple[Values, Values]:
    """PEFT's B and A. Factors of like size train on well, and lose least in a 16-bit dtype."""
    up, down = update.left.matrix(), update.right.matrix()
    if transposed:
        up, down = down.T, up.T
    norms = np.linalg.norm(up, axis=0), np.linalg.norm(down, axis=1)
    balance = np.sqrt(np.divide(*norms, out=np.ones_like(norms[0]), where=norms[0] * norms[1] > 0))
    return up / balance, down * balance[:, None]


def _stacked_factors(matrices: dict[int, LowRank], experts: int, *, transposed: bool) -> tuple[Values, Values]:
    """B as (outputs, rank · experts) and A as (experts · rank, inputs), padded with zeros to one rank."""
    factors = {expert: _balanced(matrix, transposed=transposed) for expert, matrix in matrices.items()}
    rank, (first_up, first_down) = max(matrix.rank for matrix in matrices.values()), next(iter(factors.values()))
    ups = np.zeros((len(first_up), rank, experts), first_up.dtype)
    downs = np.zeros((experts, rank, first_down.shape[1]), first_down.dtype)
    for expert, (up, down) in factors.items():
        ups[:, : len(down), expert], downs[expert, : len(down)] = up, down
    return ups.reshape(len(ups), -1), downs.reshape(experts * rank, -1)
