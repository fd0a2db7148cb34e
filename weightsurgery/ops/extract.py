"""Extracts what a fine-tune changed as a residual file or an adapter."""

from dataclasses import replace
from typing import Literal, Unpack

from weightsurgery.engine.compress import as_band, as_low_rank
from weightsurgery.engine.cost import Cost
from weightsurgery.engine.plan import Output
from weightsurgery.engine.ranks import joins_ranks
from weightsurgery.engine.work import Outcome, PlannedUpdate
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.checkpoint.reader import ModelLike
from weightsurgery.formats.registry import FineTuneLike, load_finetune, sink_for, sinks
from weightsurgery.linalg.lowrank import Budget
from weightsurgery.model.record import record
from weightsurgery.ops.moving import deltas_on, open_input, plan_move
from weightsurgery.ops.perform import perform, require_effect
from weightsurgery.ops.summary import Summary
from weightsurgery.options import Options, checked, one_of, only_with, recorded

Kind = Literal["dense", "svft", "lora"]


@joins_ranks
def extract(
    *,
    base: ModelLike,
    tuned: FineTuneLike,
    kind: Kind | None = None,
    off_diag: int = 2,
    **options: Unpack[Options],
) -> Summary:
    """tuned − base: exactly (`dense`), as bands in the base's singular bases (`svft`), or as factors (`lora`).

    The kind defaults to `dense`, or to `lora` if a rank, an energy or an adapter is asked for.
    """
    given = checked(options, Options, "extract", emit="residual")
    one_of("emit", given["emit"], *(name for name, sink in sinks().items() if not sink.holds_model))
    is_adapter, budget = sink_for(given["emit"]).compresses, Budget(given.get("rank"), given.get("energy"))
    kind = kind or ("lora" if budget.rank or budget.energy or is_adapter else "dense")
    one_of("kind", kind, *(["lora"] if is_adapter else ["dense", "svft", "lora"]))
    if kind != "lora":
        only_with("--kind lora", given, "rank", "energy")
    require_effect(given, compresses=True)
    if off_diag < 0:
        raise SurgeryError(f"--off-diag must be 0 or more, not {off_diag}.")

    source, finetune = open_input(base, "base", given), load_finetune(tuned)
    (delta,) = deltas_on(source, [finetune], source, given, must_be_related=False)
    details = {"kind": kind} | ({"off_diag": off_diag} if kind == "svft" else {})
    inputs = {"source": source.identity, "finetune": finetune.origin.identity}
    plan = plan_move(delta, source, record("extract", details | recorded(given), inputs))
    outputs = plan.outputs  # An adapter's sink factors them itself, in the layout that the adapter has.
    if not is_adapter:
        outputs = {name: _compressed(output, kind, budget, off_diag) for name, output in outputs.items()}
    stem = f"{finetune.origin.stem}-{source.stem}"
    return perform([replace(plan, outputs=outputs, stem=stem, spectral=kind == "svft", compresses=True)], given)[0]


def _compressed(output: Output, kind: Kind, budget: Budget, off_diag: int) -> Output:
    update, original = output.update, output.original
    if update is None or original is None or not original.is_matrix:
        return output
    if kind == "lora":
        return replace(output, update=as_low_rank(update, original, budget))
    if kind == "svft":
        return replace(output, update=as_band(update, original, off_diag))
    if update.ready:
        return output
    # A band that was decoded would otherwise be stored as a band again.
    return replace(output, update=PlannedUpdate.after([update], lambda found, _: Outcome(found[0]), Cost()))
