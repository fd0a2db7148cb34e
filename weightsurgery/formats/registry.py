"""Finds the formats of this package, and opens an input in whichever of them it is."""

import importlib
import pkgutil
from functools import cache

from weightsurgery import formats
from weightsurgery.delta.finetune import FineTune, TunedModel
from weightsurgery.delta.partial import fill_in
from weightsurgery.engine.sink import Sink
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.attached import with_its_adapter
from weightsurgery.formats.checkpoint.reader import ModelLike, open_weights
from weightsurgery.formats.format import Format
from weightsurgery.model.model import Model
from weightsurgery.model.names import Renames
from weightsurgery.options import one_of

FineTuneLike = ModelLike | FineTune

# These hold no fine-tunes, and the first imports a library that most commands do not need.
_NOT_FORMATS = ("yaml_file", "bank", "registry")


@cache
def all_formats() -> list[Format]:
    """A residual comes first: its tensors' names hold those of whatever it was made from."""
    names = sorted((each.name for each in pkgutil.iter_modules(formats.__path__)), key=lambda name: name != "residual")
    modules = (importlib.import_module(f"{formats.__name__}.{name}") for name in names if name not in _NOT_FORMATS)
    return [module.FORMAT for module in modules if isinstance(getattr(module, "FORMAT", None), Format)]


def sinks() -> dict[str, type[Sink]]:
    """By the values of `--emit`."""
    return {each.name: each.sink for each in sorted(all_formats(), key=lambda each: each.name) if each.sink}


def sink_for(emit: str) -> type[Sink]:
    one_of("emit", emit, *sinks())
    return sinks()[emit]


def as_finetune(file: Model) -> FineTune | None:
    """None if these weights are a model."""
    for each in all_formats():
        if each.recognises and each.read and each.recognises(file):
            return each.read(file)
    return None


def open_whole(what: ModelLike, role: str) -> Model:
    """Any weights, as their loader would have them."""
    return with_its_adapter(open_weights(what, role))


def open_model(
    what: ModelLike, role: str = "model", *, over: ModelLike | None = None, rename: Renames | None = None
) -> Model:
    """Open a model's weights, refusing a residual in their place. `over` fills in a partial checkpoint."""
    file = open_whole(what, role)
    if as_finetune(file):
        raise SurgeryError(
            f"{file.label} is a residual or adapter, but the {role} must be a model. "
            "Pass it as --residual, or make a model of it with `ws apply`."
        )
    return file if over is None else fill_in(file, open_model(over, "base"), rename)


def load_residual(what: FineTuneLike) -> FineTune:
    """Open a residual file, a PEFT adapter or an ABRA class expert."""
    if isinstance(what, FineTune):
        return what
    file = open_weights(what, "residual")
    finetune = as_finetune(file)
    if finetune is None:
        raise SurgeryError(
            f"{file.label} is a checkpoint, not a residual or adapter. If it is the fine-tune, use --tuned."
        )
    return finetune


def load_finetune(what: FineTuneLike, role: str = "tuned model") -> FineTune:
    """Open a tuned checkpoint, or any residual."""
    if isinstance(what, FineTune):
        return what
    file = open_whole(what, role)
    return as_finetune(file) or TunedModel.of(file)


def the_finetune(residual: FineTuneLike | None, tuned: ModelLike | None) -> FineTune:
    """Whichever of `--residual` and `--tuned` was given."""
    if residual is not None and tuned is None:
        return load_residual(residual)
    if tuned is not None and residual is None:
        return load_finetune(tuned)
    raise SurgeryError("Name the fine-tune once: either --residual or --tuned.")
