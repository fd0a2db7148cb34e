"""Teleport, Task Analogy and ParamΔ: three ways to move a fine-tune, and `apply`, which leaves it where it is."""

from typing import Literal, Unpack

from weightsurgery.delta.finetune import FineTune
from weightsurgery.delta.transport import ADDITION, ALIGNMENTS, SPACES, Transport
from weightsurgery.documents import Document
from weightsurgery.engine.ranks import joins_ranks
from weightsurgery.formats.checkpoint.reader import ModelLike
from weightsurgery.formats.registry import FineTuneLike, load_residual, the_finetune
from weightsurgery.model.record import record
from weightsurgery.ops.moving import deltas_on, open_input, plan_move
from weightsurgery.ops.perform import perform, require_effect
from weightsurgery.ops.summary import Summary
from weightsurgery.options import Options, checked, finite_scale, one_of, recorded

Align = Literal["procrustes", "project"]
Space = Literal["spectral", "weight"]


@joins_ranks
def teleport(
    residual: FineTuneLike | None = None,
    *,
    source: ModelLike,
    target: ModelLike,
    tuned: ModelLike | None = None,
    scale: float = 1.0,
    align: Align = "procrustes",
    **options: Unpack[Options],
) -> Summary:
    """Add U_T L C Rᵀ V_Tᵀ to each layer of the target, for the update τ = U_S C V_Sᵀ of the source.

    L = polar(U_Tᵀ U_S) and R = polar(V_Tᵀ V_S); with `align="project"`, without `polar`.
    """
    one_of("align", align, *ALIGNMENTS)
    options, finetune = checked(options, Options, "teleport", emit="checkpoint"), the_finetune(residual, tuned)
    return _move("teleport", finetune, source, target, ALIGNMENTS[align], {"align": align, "scale": scale}, options)


@joins_ranks
def analogy(
    residual: FineTuneLike | None = None,
    *,
    source: ModelLike,
    target: ModelLike,
    tuned: ModelLike | None = None,
    scale: float = 1.0,
    **options: Unpack[Options],
) -> Summary:
    """target + scale · (tuned − source)."""
    options, finetune = checked(options, Options, "analogy", emit="checkpoint"), the_finetune(residual, tuned)
    return _move("analogy", finetune, source, target, ADDITION, {"scale": scale}, options)


@joins_ranks
def paramdelta(
    residual: FineTuneLike | None = None,
    *,
    source: ModelLike,
    target: ModelLike,
    tuned: ModelLike | None = None,
    scale: float = 1.0,
    space: Space | None = None,
    **options: Unpack[Options],
) -> Summary:
    """Reuse the update's coefficients: U_T C V_Tᵀ in spectral space, τ in weight space.

    The default is the space that the residual is stored in.
    """
    options, finetune = checked(options, Options, "paramdelta", emit="checkpoint"), the_finetune(residual, tuned)
    space = space or ("spectral" if finetune.spectral else "weight")
    one_of("space", space, *SPACES)
    return _move("paramdelta", finetune, source, target, SPACES[space], {"space": space, "scale": scale}, options)


@joins_ranks
def apply(residual: FineTuneLike, *, base: ModelLike, scale: float = 1.0, **options: Unpack[Options]) -> Summary:
    """base + scale · τ, on the model that the residual was made for."""
    given = checked(options, Options, "apply", emit="checkpoint")
    return _move("apply", load_residual(residual), base, base, ADDITION, {"scale": scale}, given)


def _move(
    operation: str,
    finetune: FineTune,
    source: ModelLike,
    target: ModelLike,
    transport: Transport,
    details: Document,
    options: Options,
) -> Summary:
    """`details` are the operation's own options, with its scale."""
    finite_scale(details["scale"])
    require_effect(options)
    stays = source is target
    old = open_input(source, "base" if stays else "source", options)
    new = old if stays else open_input(target, "target", options)
    inputs = {"source": old.identity, "target": new.identity, "finetune": finetune.origin.identity}
    made = record(operation, details | recorded(options), inputs)
    # What does not move has nothing to be related to.
    (delta,) = deltas_on(new, [finetune], old, options, must_be_related=not stays)
    return perform([plan_move(delta, old, made, transport, details["scale"])], options)[0]
