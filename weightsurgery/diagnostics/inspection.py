"""Inspects a checkpoint, a residual, a bank, or a pair of checkpoints with the residuals to be moved between them."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from weightsurgery.delta.align import delta_on
from weightsurgery.delta.delta import WeightDelta
from weightsurgery.diagnostics import measure
from weightsurgery.diagnostics.banks import describe_bank
from weightsurgery.diagnostics.report import Effect, LayerReport, Overlap, Report
from weightsurgery.diagnostics.residuals import describe_residual
from weightsurgery.diagnostics.verdict import census, judged
from weightsurgery.documents import Document
from weightsurgery.engine import execute
from weightsurgery.engine.cost import factoring, total
from weightsurgery.engine.device import Device, choose
from weightsurgery.engine.staging import Destination
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.bank import MANIFEST
from weightsurgery.formats.checkpoint.reader import ModelLike
from weightsurgery.formats.registry import FineTuneLike, as_finetune, load_finetune, open_model, open_whole
from weightsurgery.linalg.arrays import Put
from weightsurgery.model.matching import match
from weightsurgery.model.model import Model
from weightsurgery.model.selection import Selection
from weightsurgery.model.structure import Structure
from weightsurgery.model.weight import Weight, weights_in
from weightsurgery.options import Globs, PathLike
from weightsurgery.tensors.tensor import Tensor, is_matrix

# Moving an update multiplies weights with each other, and the products must stay inside float64's range.
_LARGEST_MOVED = 1e75


def inspect(
    source: ModelLike,
    target: ModelLike | None = None,
    *,
    residuals: Sequence[FineTuneLike] = (),
    top: int = 32,
    html: PathLike | None = None,
    force: bool = False,
    include: Globs = (),
    exclude: Globs = (),
    rename: Mapping[str, str] | None = None,
    device: str | Device = "auto",
    workers: int | None = None,
    progress: bool = False,
) -> Report:
    """Measure one input or compare two; `top` is the size of the singular subspaces that are compared."""
    if top < 1:
        raise SurgeryError(f"--top must be at least 1, not {top}.")
    selection = Selection(include=include, exclude=exclude, rename=rename or {})
    page = Destination(Path(html), force=force) if html else None
    if isinstance(source, str | os.PathLike) and (Path(source) / MANIFEST).is_file():
        if target is not None or residuals or selection.has_globs:
            raise SurgeryError(f"{source} is a bank. Inspect it by itself, or name one of its files.")
        if page:
            page.check([Path(source), *Path(source).rglob("*.safetensors"), Path(source) / MANIFEST])
        return _published(describe_bank(Path(source)), page)
    first = open_whole(source, "source")
    alone = as_finetune(first)
    if alone and (target is not None or residuals):
        raise SurgeryError(f"{first.label} is a residual. Compare it as: ws inspect SOURCE [TARGET] --residual R ...")
    second = None if target is None else open_model(target, "target")
    finetunes = [load_finetune(each, "residual") for each in residuals]
    inputs = [first, *([second] if second else []), *(each.origin for each in finetunes)]
    if page:
        page.check([path for each in inputs for path in each.paths])
    models = [] if alone else [first, *([second] if second else [])]
    selection.check(
        *(each.structure.all_names for each in models), *(each.names for each in ([alone] if alone else finetunes))
    )
    if alone:
        report = describe_residual(alone, first, selection)
    else:
        pairs, unmatched = _pairs(first, second, selection)
        updates: dict[str, dict[str, WeightDelta]] = {}
        names = _distinct([each.name for each in finetunes])
        for name, finetune in zip(names, finetunes, strict=True):
            for home, entry in delta_on(second or first, finetune, source=first, selection=selection).weights.items():
                if entry.update:
                    updates.setdefault(home, {})[name] = entry
                    pairs.setdefault(home, (entry.source, entry.target))
        costs = {name: factoring(old, 1 + 3 * len(updates.get(name, ()))) for name, (old, _) in pairs.items()}
        chosen = choose(device, total(costs.values()).operations)
        steps = [
            chosen.step(partial(_layer, name, old, new, updates.get(name, {}), top), old.nbytes, costs[name])
            for name, (old, new) in pairs.items()
        ]
        with chosen.ready():
            measured = execute.gather(steps, workers=workers, progress=progress)
        layers = [layer for layer, _ in measured]
        totals = tuple(_overall(name, layers) for name in names)
        report = Report(
            "checkpoint" if second is None else "pair",
            tuple(each.name for each in inputs),
            "",
            top=None if second is None else top,
            layers=tuple(layer for layer in layers if is_matrix(layer.shape)),
            vectors=tuple(layer for layer in layers if not is_matrix(layer.shape)),
            unmatched=unmatched,
            residuals=totals,
            overlaps=tuple(_overlap(a, b, [products for _, products in measured]) for a, b in combinations(totals, 2)),
        )
        if second:
            report = judged(report, inputs, selected=selection.has_globs)
        else:
            report = replace(report, summary=census(report, first))
    return _published(report, page)


def _published(report: Report, page: Destination | None) -> Report:
    """The report, once its page is written if one was asked for."""
    if page:
        from weightsurgery.diagnostics.page import render

        with page.staged() as draft:
            draft.write_text(render(report), encoding="utf-8", errors="backslashreplace")
    return report


def _distinct(names: Sequence[str]) -> list[str]:
    return [name if names.count(name) == 1 else f"{name} ({index})" for index, name in enumerate(names, 1)]


def _pairs(
    source: Model, target: Model | None, selection: Selection
) -> tuple[dict[str, tuple[Tensor, Tensor | None]], tuple[Document, ...]]:
    """The tensors to measure, by the target's names, and those that do not match."""
    if target is None:
        return {weight.name: (weight, None) for weight in _stored_weights(source.structure, selection)}, ()
    matching = match(source.structure, target.structure, selection.rename)
    pairs: dict[str, tuple[Tensor, Tensor | None]] = {}
    unmatched: list[Document] = []
    for old in _stored_weights(matching.theirs, Selection()):
        new = matching.views.get(old.name)
        homes = weights_in(new) if new else []
        names = [spelling for home in homes for spelling in matching.ours.spellings(home.name)]
        if not selection.keeps(*matching.theirs.spellings(old.name), *names):
            continue
        if new and new.shape == old.shape and all(home.is_trainable for home in homes):
            is_stored = isinstance(new, Weight) and new.stored_as in target.tensors
            name = (new.name if is_stored else new.root) if isinstance(new, Weight) else old.name
            pairs.setdefault(name, (old, new))
        elif new or matching.lacks(old.name):
            unmatched.append({"name": old.name, "source_shape": old.shape, "target_shape": new and new.shape})
    unmatched += [
        {"name": weight.name, "source_shape": None, "target_shape": weight.shape}
        for weight in matching.left_over()
        if selection.keeps(*matching.ours.spellings(weight.name))
    ]
    return pairs, tuple(unmatched)


def _stored_weights(structure: Structure, selection: Selection) -> list[Weight]:
    weights = (weight for view in structure.layout.values() for weight in weights_in(view))
    return [weight for weight in weights if weight.is_trainable and selection.keeps(*structure.spellings(weight.name))]


def _layer(
    name: str, source: Tensor, target: Tensor | None, updates: Mapping[str, WeightDelta], top: int, put: Put
) -> tuple[LayerReport, measure.Products]:
    layer = measure.single(name, source, put) if target is None else measure.pair(name, source, target, top, put)
    if not updates or layer.status == "nan":
        return layer, {}
    if any(side and (side.norm or 0) > _LARGEST_MOVED for side in (layer.source, layer.target)):
        raise SurgeryError(f"{name} is too large to move an update on. Leave it out with --exclude {name!r}.")
    effects, products = measure.effects(updates, put)
    if not all(math.isfinite(effect.norm) for effect in effects):
        return replace(layer, status="nan"), {}
    return replace(
        layer, residuals=effects, teleport_vs_addition=max(e.teleport_vs_addition or 0.0 for e in effects)
    ), products


def _overall(name: str, layers: Sequence[LayerReport]) -> Effect:
    """Shares and squared distances are averaged with each layer's squared norm as its weight."""
    effects = [effect for layer in layers for effect in layer.residuals if effect.residual == name]

    def mean(figure: str, power: int) -> float | None:
        known = [
            (getattr(each, figure) ** power, each.norm**2) for each in effects if getattr(each, figure) is not None
        ]
        whole = sum(weight for _, weight in known)
        return (sum(value * weight for value, weight in known) / whole) ** (1 / power) if whole else None

    norm = math.hypot(*(effect.norm for effect in effects))
    shares = mean("inside_target", 1), mean("band_after_teleport", 1)
    return Effect(name, norm, *shares, mean("teleport_vs_addition", 2), mean("paramdelta_vs_addition", 2))


def _overlap(first: Effect, second: Effect, layers: Sequence[measure.Products]) -> Overlap:
    key, scale = (first.residual, second.residual), first.norm * second.norm
    shared, signed, unsigned = np.sum([np.zeros(3), *(each[key] for each in layers if key in each)], 0).tolist()
    conflict = max(0.0, (unsigned - signed) / (2 * unsigned)) if unsigned else None
    return Overlap(*key, int(shared), signed / scale if scale else None, unsigned / scale if scale else None, conflict)
