"""Teleport, Task Analogy and ParamΔ: three ways to move a fine-tune, and `apply`, which leaves it where it is."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, Unpack

from weightsurgery.checkpoint.documents import Document
from weightsurgery.checkpoint.locate import CheckpointLike
from weightsurgery.checkpoint.model import Checkpoint, record
from weightsurgery.checkpoint.tensor import Tensor
from weightsurgery.engine.cost import factoring
from weightsurgery.engine.execute import helpers
from weightsurgery.engine.stream import Tally
from weightsurgery.errors import SurgeryError
from weightsurgery.methods.options import Options, Settings, finite_scale, one_of
from weightsurgery.methods.perform import perform
from weightsurgery.methods.plan import Bench, Deferred, Outcome, Surgery
from weightsurgery.methods.summary import Summary
from weightsurgery.residual.load import ResidualLike, load_finetune, load_residual
from weightsurgery.residual.model import Residual
from weightsurgery.residual.transfer import Site, Transfer, line_up, require_related
from weightsurgery.residual.transport import Layer, Method
from weightsurgery.residual.updates import LowRank, scaled
from weightsurgery.residual.variance import VarianceUpdate, is_variance

Align = Literal["procrustes", "project"]
Space = Literal["spectral", "weight"]


def teleport(
    residual: ResidualLike | None = None,
    *,
    source: CheckpointLike,
    target: CheckpointLike,
    tuned: CheckpointLike | None = None,
    scale: float = 1.0,
    align: Align = "procrustes",
    **options: Unpack[Options],
) -> Summary:
    """Add U_T L C Rᵀ V_Tᵀ to each layer of the target, for the update τ = U_S C V_Sᵀ of the source.

    L = polar(U_Tᵀ U_S) and R = polar(V_Tᵀ V_S); with `align="project"`, without `polar`.
    """
    one_of("align", align, "procrustes", "project")
    return _move("teleport", the_finetune(residual, tuned), source, target, align, scale, {"align": align}, options)


def analogy(
    residual: ResidualLike | None = None,
    *,
    source: CheckpointLike,
    target: CheckpointLike,
    tuned: CheckpointLike | None = None,
    scale: float = 1.0,
    **options: Unpack[Options],
) -> Summary:
    """target + scale · (tuned − source)."""
    return _move("analogy", the_finetune(residual, tuned), source, target, "addition", scale, {}, options)


def paramdelta(
    residual: ResidualLike | None = None,
    *,
    source: CheckpointLike,
    target: CheckpointLike,
    tuned: CheckpointLike | None = None,
    scale: float = 1.0,
    space: Space | None = None,
    **options: Unpack[Options],
) -> Summary:
    """Reuse the update's coefficients: U_T C V_Tᵀ in spectral space, τ in weight space.

    The default is the space that the residual is stored in.
    """
    finetune = the_finetune(residual, tuned)
    space = space or ("spectral" if finetune.spectral else "weight")
    one_of("space", space, "spectral", "weight")
    method: Method = "spectral" if space == "spectral" else "addition"
    return _move("paramdelta", finetune, source, target, method, scale, {"space": space}, options)


def apply(residual: ResidualLike, *, base: CheckpointLike, scale: float = 1.0, **options: Unpack[Options]) -> Summary:
    """base + scale · τ, on the model that the residual was made for."""
    return _move("apply", load_residual(residual), base, base, "addition", scale, {}, options)


def the_finetune(residual: ResidualLike | None, tuned: CheckpointLike | None) -> Residual:
    if residual is not None and tuned is None:
        return load_residual(residual)
    if tuned is not None and residual is None:
        return load_finetune(tuned)
    raise SurgeryError("Name the fine-tune once: either --residual or --tuned.")


def _move(
    operation: str,
    residual: Residual,
    source: CheckpointLike,
    target: CheckpointLike,
    method: Method,
    scale: float,
    details: Document,
    options: Options,
) -> Summary:
    settings = Settings(**options)
    finite_scale(scale)
    settings.only_if(settings.emit == "peft", "--emit peft", "rank", "energy")
    old = settings.open(source, "base" if source is target else "source")
    new = old if source is target else settings.open(target, "target")
    settings.check(residual.names, old.tensors, new.tensors)
    inputs = {"source": old.identity, "target": new.identity, "finetune": residual.origin.identity}
    made = record(operation, {**details, "scale": scale, **settings.recorded}, inputs)
    if source is target:  # Nothing moves, so there is nothing to be related.
        settings = replace(settings, allow_unrelated=True)
    return perform(plan_moves([residual], old, new, method, scale, made, settings), settings)[0]


def plan_moves(
    residuals: Sequence[Residual],
    source: Checkpoint,
    target: Checkpoint,
    method: Method,
    scale: float,
    made: Document,
    settings: Settings,
    *,
    together: bool = False,
) -> list[Surgery]:
    """A checked surgery for each residual.

    If they go `together` into one model, each sees the earlier ones' side files.
    """
    surgeries, files = [], None
    for residual in residuals:
        with helpers(settings.workers):
            transfer = line_up(
                residual, source=source, target=target, selection=settings, files=files, may_be_empty=together
            )
        if not settings.allow_unrelated:
            require_related(transfer, source, target)
        surgeries.append(plan_move(transfer, source, target, method, scale, made))
        files = transfer.baggage.files if together else None
    return surgeries


def plan_move(
    transfer: Transfer, source: Checkpoint, target: Checkpoint, method: Method, scale: float, made: Document
) -> Surgery:
    residual = transfer.residual
    layers = {name: Layer(site.source, site.target) for name, site in transfer.sites.items()}
    updates = {name: _moved(name, site, layers[name], method, scale) for name, site in transfer.sites.items()}
    return Surgery(
        target,
        updates,
        transfer.baggage,
        made,
        stem=f"{target.stem}+{residual.origin.stem}",
        name=residual.name,
        inputs=(*source.paths, *target.paths, *residual.origin.paths),
        own_source=frozenset(
            name for name, update in updates.items() if isinstance(update, Tensor) and layers[name].identical
        ),
        adapter_layers={
            n: s.update.layer for n, s in transfer.sites.items() if isinstance(s.update, LowRank) and s.update.layer
        },
        reports_distance=source is not target,
        spectral=residual.spectral and (method == "spectral" or source is target),
    )


def _moved(name: str, site: Site, layer: Layer, method: Method, scale: float) -> Tensor | Deferred:
    if is_variance(name) and isinstance(site.update, Tensor):
        return VarianceUpdate(site.target, site.source, site.update, scale)
    update = scaled(site.update, scale)
    if isinstance(update, Tensor) and layer.is_addition(method):
        return site.reorder(update)
    return Deferred(
        partial(_transport, replace(site, update=update), method),
        factoring(site.source, 2 if method == "spectral" else 1),
    )


def _transport(site: Site, method: Method, bench: Bench) -> Outcome:
    moved = bench.layer(site.source, site.target).move(site.update, method)
    tally = Tally(shrinkage=moved.shrinkage, departure=moved.departure, unrotated=moved.unrotated)
    return Outcome(site.reorder(moved.update), tally, moved.band if site.rows is None else None)
