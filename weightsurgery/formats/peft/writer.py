"""Writes a plan as a PEFT LoRA adapter of the target."""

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
from weightsurgery.formats.peft import bases
from weightsurgery.formats.peft.config import CONFIG, PREFIX, SIDE_FILE
from weightsurgery.formats.peft.targets import adapter_layout
from weightsurgery.formats.safetensors.writer import open_writer
from weightsurgery.linalg.lowrank import Budget
from weightsurgery.model import configs, side_files
from weightsurgery.model.names import part_of
from weightsurgery.model.record import RECORD_KEY
from weightsurgery.model.roles import is_trainable
from weightsurgery.model.tokenizer_files import tokenizer_of
from weightsurgery.model.weight import Weight, weights_in
from weightsurgery.options import Options
from weightsurgery.tensors.precision import CODE, Values
from weightsurgery.tensors.rearrange import unstacked
from weightsurgery.tensors.tensor import MemoryTensor, Tensor
from weightsurgery.tensors.views import Sum


class PeftSink(Sink):
    """Matrices become LoRA factors. Whatever LoRA cannot express is stored whole, which PEFT loads too."""

    compresses = True

    def __init__(self, plan: Plan, options: Options) -> None:
        super().__init__(plan, options)
        self._layout, notes = adapter_layout(plan)
        self._whole = {name: plan.base(self._layout.views[name]) for name in self._layout.whole}
        self._factors: dict[str, dict[int, LowRank]] = {}
        """For each adapted tensor, those of its one matrix or of each expert that changed."""
        changed = side_files.changes(plan.target.files, self._files_with_ties()).after
        self._tokenizer = {name: side_files.without_paths(name, data) for name, data in tokenizer_of(changed).items()}
        others = (name for name in changed if name not in self._tokenizer)
        self._settings = {name: side_files.without_paths(name, changed[name]) for name in others}
        self.notes = tuple(notes)
        if unloaded := [*self._settings, *dict.fromkeys(filter(None, map(part_of, self._whole)))]:
            self.notes += (
                f"PEFT does not load the fine-tune's changes to {some(unloaded)}. `ws apply` restores them.",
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
        layout, rank, energy = self._layout, self.options.get("rank"), self.options.get("energy")
        jobs = []
        for name in (*layout.layers, *layout.experts):
            is_stack = name in layout.experts
            for index, matrix in enumerate(unstacked(layout.views[name]) if is_stack else [layout.views[name]]):
                if update := self.plan.update(matrix):
                    # As in PEFT's own adapters, an expert's fused gate and up get the rank once for each.
                    layers = len(weights_in(matrix)) if is_stack else 1
                    factored = as_low_rank(update, matrix, Budget(rank and rank * layers, energy))
                    jobs.append(Job(weights_in(matrix)[0].root, matrix, factored, partial(self._factored, name, index)))
        for name, base in self._whole.items():
            if update := self.plan.update(layout.views[name]):
                jobs.append(Job(weights_in(layout.views[name])[0].root, base, update, partial(self._summed, name)))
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
        layout, tensors = self._layout, dict[str, Tensor]()
        for name, matrices in self._factors.items():
            count, transposed = layout.views[name].shape[0], layout.is_transposed(name)
            if name in layout.experts:
                up, down = _stacked_factors(matrices, count, transposed=transposed)
            else:
                up, down = _balanced(matrices[0], transposed=transposed)
            shapes = layout.factor_shapes(name, _rank(matrices))
            for key, factor, shape in zip(layout.factor_keys(name), (down, up), shapes, strict=True):
                tensors[key] = MemoryTensor(name, factor.reshape(shape))
        return tensors

    def close(self) -> dict[str, Any]:
        layout, dtype = self._layout, CODE.get(self.options.get("dtype") or "")
        tensors = self._factor_tensors()
        slots = {PREFIX + key: Slot(dtype or factor.dtype, factor.shape) for key, factor in tensors.items()}
        for name, key in layout.whole_keys.items():
            view = layout.views[name]
            tensors[key] = tensor = self._whole.get(name) or self.plan.base(view)
            is_complex = isinstance(view, Weight) and view.is_complex
            slots[PREFIX + key] = Slot("C64", tensor.shape[:-1]) if is_complex else Slot(tensor.dtype, tensor.shape)
        metadata = {"format": "pt", RECORD_KEY: documents.compact(self.plan.record)}
        metadata[bases.SKETCH_KEY] = bases.sketch(self.plan.target)
        metadata |= {SIDE_FILE + name: data.decode(errors="replace") for name, data in self._settings.items()}
        writer = open_writer(self._stack, self._draft / "adapter_model.safetensors", slots, metadata)
        for key, tensor in tensors.items():
            stream.copy(writer.region(PREFIX + key), tensor, 0, tensor.size, finite=is_trainable(key, tensor))
        base = self.plan.target.name
        config = layout.config({name: _rank(matrices) for name, matrices in self._factors.items()})
        config["base_model_name_or_path"] = base if base.count("/") == 1 else None
        for name, data in {**self._tokenizer, CONFIG: documents.readable(config)}.items():
            (self._draft / name).write_bytes(data)
        return {}


def _rank(matrices: dict[int, LowRank]) -> int:
    return max(matrix.rank for matrix in matrices.values())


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
    rank, (first_up, first_down) = _rank(matrices), next(iter(factors.values()))
    ups = np.zeros((len(first_up), rank, experts), first_up.dtype)
    downs = np.zeros((experts, rank, first_down.shape[1]), first_down.dtype)
    for expert, (up, down) in factors.items():
        ups[:, : len(down), expert], downs[expert, : len(down)] = up, down
    return ups.reshape(len(ups), -1), downs.reshape(experts * rank, -1)
