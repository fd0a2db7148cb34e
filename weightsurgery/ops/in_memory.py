"""Models and moved fine-tunes that stay in memory, to be run or trained and not written."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from weightsurgery.delta.finetune import FineTune
from weightsurgery.formats import registry
from weightsurgery.formats.checkpoint.reader import ModelLike
from weightsurgery.formats.registry import FineTuneLike
from weightsurgery.model.configs import Files
from weightsurgery.model.model import Model
from weightsurgery.ops.extract import extract
from weightsurgery.ops.move import apply
from weightsurgery.ops.moving import deltas_on
from weightsurgery.ops.summary import Summary
from weightsurgery.tensors.arrays import wrap_all

Method = Callable[..., Summary]
"""`teleport`, `analogy` or `paramdelta`."""


def open_model(model: ModelLike, *, over: ModelLike | None = None, residual: FineTuneLike | None = None) -> Model:
    """Open a checkpoint, reading only its headers and side files. A single file takes the config beside it.

    `over` fills in a partial checkpoint. A `residual` is applied in memory, in float32.
    """
    opened = registry.open_model(model, over=over)
    opened = replace(opened, files=opened.files or opened.nearby)
    if residual is None:
        return opened
    return _model_from(apply(residual, base=_unwritten(opened), dtype="float32", device="cpu"), opened)


def moved_model(method: Method, finetune: FineTuneLike, *, source: ModelLike, target: Model, **options: Any) -> Model:
    """The target with a fine-tune moved onto it. `options` are the method's."""
    return _model_from(method(finetune, source=source, target=_unwritten(target), **options), target)


def moved_residual(
    method: Method, finetune: FineTuneLike, *, source: ModelLike, target: Model, **options: Any
) -> FineTune:
    """A fine-tune of the source as a residual of the target. `options` are the method's."""
    return _residual_from(method(finetune, source=source, target=_unwritten(target), emit="residual", **options))


def moved_side_files(finetune: FineTune, *, source: Model, target: Model) -> Files:
    """The side files that a move would give the target, without doing it. It refuses what the move would refuse."""
    (delta,) = deltas_on(target, [finetune], source, {})
    return delta.files


def low_rank_residual(residual: FineTune, *, base: Model, rank: int, device: str = "auto") -> FineTune:
    """The residual with each matrix's update cut to this rank."""
    return _residual_from(extract(base=_unwritten(base), tuned=residual, rank=rank, device=device))


def _unwritten(model: Model) -> Model:
    """As a target, this makes an operation return its result."""
    return replace(model, form="torch", shards={}, indexes=())


def _model_from(summary: Summary, target: Model) -> Model:
    assert summary.state_dict is not None and summary.side_files is not None
    tensors, _ = wrap_all(summary.state_dict, target.label)
    return replace(_unwritten(target), tensors=tensors, files=summary.side_files)


def _residual_from(summary: Summary) -> FineTune:
    assert summary.residual is not None
    return summary.residual
