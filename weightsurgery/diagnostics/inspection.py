"""Inspects a checkpoint, a residual, or a pair of checkpoints with the residuals to be moved between them."""

import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from weightsurgery.checkpoint import compare
from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.locate import CheckpointLike, PathLike, open_weights
from weightsurgery.checkpoint.model import Checkpoint, is_weight
from weightsurgery.checkpoint.pairing import in_style_of, pair
from weightsurgery.checkpoint.selection import Globs, Selection
from weightsurgery.checkpoint.staging import Destination
from weightsurgery.checkpoint.tensor import Tensor, is_matrix
from weightsurgery.diagnostics import measure
from weightsurgery.diagnostics.report import Effect, LayerReport, Overlap, Report
from weightsurgery.diagnostics.residuals import describe_residual
from weightsurgery.engine import execute
from weightsurgery.engine.cost import factoring, total
from weightsurgery.engine.device import Device, choose
from weightsurgery.errors import SurgeryError
from weightsurgery.linalg.arrays import Put
from weightsurgery.residual.load import ResidualLike, as_residual, load_finetune, open_model
from weightsurgery.residual.transfer import Site, line_up


def inspect(
    source: CheckpointLike,
    target: CheckpointLike | None = None,
    *,
    residuals: Sequence[ResidualLike] = (),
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
    first = open_weights(source, "source")
    alone = as_residual(first)
    if alone and (target is not None or residuals):
        raise SurgeryError(f"{first.label} is a residual. Compare it as: ws inspect SOURCE [TARGET] --residual R ...")
    second = None if target is None else open_model(target, "target")
    finetunes = [load_finetune(each, "residual") for each in residuals]
    inputs = [first, *([second] if second else []), *(each.origin for each in finetunes)]
    page = Destination(Path(html), force=force) if html else None
    if page:
        page.check([path for each in inputs for path in each.paths])
    selection.check(*(each.tensors for each in inputs), *(each.names for each in ([alone] if alone else finetunes)))
    if alone:
        report = describe_residual(alone, selection)
    else:
        first = in_style_of(first, second or first)
        pairs, unmatched = _pairs(first, second, selection)
        sites: dict[str, dict[str, Site]] = {}
        names = _distinct([each.name for each in finetunes])
        for name, finetune in zip(names, finetunes, strict=True):
            for home, site in line_up(
                finetune, source=first, target=second or first, selection=selection
            ).sites.items():
                sites.setdefault(home, {})[name] = site
                pairs.setdefault(home, (site.source, site.target))
        costs = {name: factoring(old, 1 + 3 * len(sites.get(name, ()))) for name, (old, _) in pairs.items()}
        chosen = choose(device, total(costs.values()).operations)
        steps = [
            chosen.step(partial(_layer, name, old, new, sites.get(name, {}), top), old.nbytes, costs[name])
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
        report = _judged(report, inputs) if second else replace(report, summary=_census(report, first))
    if page:
        from weightsurgery.diagnostics.page import render

        with page.staged() as draft:
            draft.write_text(render(report), encoding="utf-8", errors="backslashreplace")
    return report


def _distinct(names: Sequence[str]) -> list[str]:
    return [name if names.count(name) == 1 else f"{name} ({index})" for index, name in enumerate(names, 1)]


def _pairs(
    source: Checkpoint, target: Checkpoint | None, selection: Selection
) -> tuple[dict[str, tuple[Tensor, Tensor | None]], tuple[Document, ...]]:
    """The tensors to measure, by the target's names, and those that do not match."""
    weights = {name: tensor for name, tensor in source.tensors.items() if is_weight(name, tensor)}
    if target is None:
        return {name: (tensor, None) for name, tensor in weights.items() if selection.keeps(name)}, ()
    homes = pair(source, target, selection.rename).pairs
    pairs: dict[str, tuple[Tensor, Tensor | None]] = {}
    unmatched: list[Document] = []
    for name, old in weights.items():
        home = homes.get(name, [name])[0]
        new = target.tensors[home] if name in homes else None
        if selection.keeps(name, home):
            if new is not None and new.shape == old.shape and is_weight(home, new):
                pairs.setdefault(home, (old, new))
            else:
                unmatched.append({"name": name, "source_shape": old.shape, "target_shape": new and new.shape})
    taken = {home for found in homes.values() for home in found}
    unmatched += [
        {"name": name, "source_shape": None, "target_shape": tensor.shape}
        for name, tensor in target.tensors.items()
        if name not in taken and is_weight(name, tensor) and selection.keeps(name)
    ]
    return pairs, tuple(unmatched)


def _layer(
    name: str, source: Tensor, target: Tensor | None, sites: Mapping[str, Site], top: int, put: Put
) -> tuple[LayerReport, measure.Products]:
    layer = measure.single(name, source, put) if target is None else measure.pair(name, source, target, top, put)
    if not sites or layer.status == "nan":
        return layer, {}
    effects, products = measure.effects(sites, put)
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


def _faults(report: Report) -> str:
    counts = Counter(layer.status for layer in report.worst_first())
    words = {"nan": "with NaN or Inf", "zero": "zero", "constant": "constant"}
    listed = [f"{counts[status]} {word}" for status, word in words.items() if counts[status]]  # type: ignore[index]
    return f" Layers to look at: {', '.join(listed)}." if listed else ""


def _census(report: Report, checkpoint: Checkpoint) -> str:
    values = sum(tensor.size for tensor in checkpoint.tensors.values())
    return (
        f"{checkpoint.name} has {len(checkpoint.tensors)} tensors with {values:,} values; {len(report.layers)} "
        f"matrices were measured.{_faults(report)}"
    )


def _judged(report: Report, inputs: Sequence[Checkpoint]) -> Report:
    """The layers that a residual touches decide; without one, those that differ, unless that is only a new head."""
    differing = [layer for layer in report.layers if layer.drift != 0]
    voters = [layer for layer in report.layers if layer.residuals] or (
        differing if len(differing) > 2 else report.layers
    )
    cosine = compare.median(layer.cosine for layer in voters or report.vectors)
    source, target, *residuals = (shlex.quote(each.label) for each in inputs)
    both = f"{report.inputs[0]} and {report.inputs[1]}"
    arguments = f"--src {source} --tgt {target} " + (f"--residual {residuals[0]}" if residuals else "--tuned FINETUNE")
    if cosine is None or cosine < compare.RELATED:
        reason = (
            "no matching layers can be compared"
            if cosine is None
            else f"the median cosine of their layers is {cosine:.3f}"
        )
        summary = (
            f"{both} are unrelated: {reason}. No weight arithmetic will move a fine-tune between them, but "
            "distillation on a few unlabelled samples can."
        )
        command = f"ws refine {arguments} --samples SAMPLES -o OUT"
        return replace(
            report, verdict="unrelated", median_cosine=cosine, summary=summary + _faults(report), next_command=command
        )
    drift = compare.median(layer.drift for layer in voters or report.vectors) or 0
    summary = (
        f"{both} are related: {len(differing)} of {len(report.layers)} matrices differ, with a median cosine of "
        f"{cosine:.4f} and a median drift of {drift:.1%}."
    )
    distance = max((effect.teleport_vs_addition or 0 for effect in report.residuals), default=None)
    if distance is not None:
        summary += f" Teleporting differs from plain addition by {distance:.1%} of the update."
    command = f"ws {'analogy' if distance is not None and distance < 0.01 else 'teleport'} {arguments}"
    return replace(
        report, verdict="related", median_cosine=cosine, summary=summary + _faults(report), next_command=command
    )
