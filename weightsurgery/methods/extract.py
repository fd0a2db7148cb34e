"""Extracts what a fine-tune changed as a residual file."""

from dataclasses import replace
from functools import partial
from typing import Literal, Unpack

from weightsurgery.checkpoint.locate import CheckpointLike
from weightsurgery.checkpoint.model import record
from weightsurgery.checkpoint.tensor import Tensor, is_matrix
from weightsurgery.engine.cost import Cost, factoring
from weightsurgery.errors import SurgeryError
from weightsurgery.methods.compress import to_band, to_be_factored, to_low_rank
from weightsurgery.methods.move import plan_move
from weightsurgery.methods.options import Options, Settings, one_of
from weightsurgery.methods.perform import perform
from weightsurgery.methods.plan import Bench, Deferred, Outcome
from weightsurgery.methods.summary import Summary
from weightsurgery.residual.load import ResidualLike, load_finetune
from weightsurgery.residual.transfer import line_up

Kind = Literal["dense", "svft", "lora"]


def extract(
    *,
    base: CheckpointLike,
    tuned: ResidualLike,
    kind: Kind | None = None,
    off_diag: int = 2,
    **options: Unpack[Options],
) -> Summary:
    """tuned − base: exactly (`dense`), as bands in the base's singular bases (`svft`), or as factors (`lora`).

    The kind defaults to `dense`, or to `lora` if a rank, an energy or a PEFT adapter is asked for.
    """
    settings = Settings(**{"emit": "residual", **options})  # type: ignore[arg-type]
    one_of("emit", settings.emit, "residual", "peft")
    kind = kind or ("lora" if settings.rank or settings.energy or settings.emit == "peft" else "dense")
    one_of("kind", kind, *(("lora",) if settings.emit == "peft" else ("dense", "svft", "lora")))
    settings.only_if(kind == "lora", "--kind lora", "rank", "energy")
    if off_diag < 0:
        raise SurgeryError(f"--off-diag must be 0 or more, not {off_diag}.")
    source, finetune = settings.open(base, "base"), load_finetune(tuned)
    settings.check(finetune.names, source.tensors)
    transfer = line_up(finetune, source=source, target=source, selection=settings)
    details = {"kind": kind} | ({"off_diag": off_diag} if kind == "svft" else {})
    made = record(
        "extract", details | settings.recorded, {"source": source.identity, "finetune": finetune.origin.identity}
    )
    surgery = plan_move(transfer, source, source, "addition", 1.0, made)
    updates = dict(surgery.updates)
    for name, update in surgery.updates.items():
        original = surgery.base(name)
        if (
            settings.emit == "residual"
            and is_matrix(original.shape)
            and (kind != "dense" or isinstance(update, Deferred))
        ):
            plain = to_be_factored(update, original, settings) if kind == "lora" else Deferred.of(update)
            cost = plain.cost + (factoring(original) if kind == "svft" else Cost())
            updates[name] = Deferred(partial(_compress, plain, original, kind, off_diag, settings), cost)
    stem = f"{finetune.origin.stem}-{source.stem}"
    return perform([replace(surgery, updates=updates, stem=stem, spectral=kind == "svft")], settings)[0]


def _compress(update: Deferred, source: Tensor, kind: Kind, off_diag: int, settings: Settings, bench: Bench) -> Outcome:
    plain = update.compute(bench).update
    if kind == "svft":
        return to_band(plain, source, off_diag, bench)
    return Outcome(*to_low_rank(plain, settings, bench)) if kind == "lora" else Outcome(plain)
