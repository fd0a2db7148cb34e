"""The options that commands share. Each is declared here once, for the Python API and the command line alike."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypedDict

from weightsurgery.errors import SurgeryError, UnknownOptionError

if TYPE_CHECKING:
    from weightsurgery.engine.device import Device
    from weightsurgery.formats.checkpoint.reader import ModelLike

PathLike = str | os.PathLike[str]
Globs = str | Sequence[str]

DTYPES = ("float64", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Flag:
    """How an option appears on the command line. Without a `metavar` it is a switch."""

    help: str
    metavar: str = ""
    parse: type = str
    """`tuple` for a repeatable option, and `dict` for a repeatable KEY=VALUE."""
    recorded: bool = False
    """It shapes the result, so outputs record it."""


Rank = Annotated[int | None, Flag("The rank to keep in each layer.", "N", int, recorded=True)]
Dtype = Annotated[str | None, Flag("Of the output's floats.", "DTYPE", recorded=True)]
Over = Annotated["ModelLike | None", Flag("Fill in partial checkpoints from this one.", "CKPT")]


class Writing(TypedDict, total=False):
    out: Annotated[PathLike | None, Flag("The output. By default it is named after the inputs.", "PATH")]
    force: Annotated[bool, Flag("Replace an existing output.")]
    dry_run: Annotated[bool, Flag("Check everything and write nothing.")]


class Choosing(TypedDict, total=False):
    include: Annotated[Globs, Flag("Only these tensors take part. Repeatable.", "GLOB", tuple, recorded=True)]
    exclude: Annotated[Globs, Flag("These tensors do not take part. Repeatable.", "GLOB", tuple, recorded=True)]


class Matching(Choosing, total=False):
    copy: Annotated[
        Globs, Flag("Take these tensors whole from the fine-tune. Repeatable.", "GLOB", tuple, recorded=True)
    ]
    rename: Annotated[Mapping[str, str], Flag("Match names with OLD replaced by NEW.", "OLD=NEW", dict, recorded=True)]
    allow_unrelated: Annotated[bool, Flag("Go on although the models were trained separately.", recorded=True)]


class Running(TypedDict, total=False):
    device: Annotated[
        "str | Device", Flag("For linear algebra: auto (the default), cpu, cuda, cuda:N[,M...] or mps.", "DEVICE")
    ]
    workers: Annotated[int | None, Flag("Threads. By default one per core, up to 16.", "N", int)]
    progress: bool


class Emitting(TypedDict, total=False):
    emit: Annotated[
        str, Flag("What to write: by default a checkpoint, and for extract a residual.", "FORMAT", recorded=True)
    ]
    name: Annotated[str | None, Flag("The name of an emitted residual.", "TEXT")]
    dtype: Dtype
    rank: Rank
    energy: Annotated[float | None, Flag("The share of each layer's squared norm to keep.", "E", float, recorded=True)]
    lossy: Annotated[bool, Flag("Accept losing part of the update to compression or rounding.", recorded=True)]


class Options(Writing, Emitting, Matching, Running, total=False):
    """Of the commands that move, extract or merge fine-tunes. Each is the command-line option of the same name."""

    over: Over
    distributed: Annotated[
        bool, Flag("Share the work among a launcher's ranks. By default, when torchrun started this process.")
    ]


class DecomposeOptions(Writing, Choosing, Running, total=False):
    rank: Rank
    dtype: Dtype
    over: Over


class BankAddOptions(Matching, Running, total=False):
    pass


def flags_of(kind: type) -> dict[str, Flag]:
    """The options of one of the classes above that the command line has."""
    annotations = kind.__annotations__.items()
    return {name: hint.__metadata__[0] for name, hint in annotations if hasattr(hint, "__metadata__")}


def checked(given: Mapping[str, Any], kind: type, operation: str, **defaults: Any) -> Options:
    """The options that were given, over `defaults`. An unknown one, or a wrong value, is refused."""
    for name in given.keys() - kind.__annotations__.keys():
        raise UnknownOptionError(f"{operation} has no option {name!r}. It has: {', '.join(kind.__annotations__)}.")
    options: Any = defaults | {name: value for name, value in given.items() if value is not None}
    if "dtype" in options:
        one_of("dtype", options["dtype"], *DTYPES)
    if "rank" in options and "energy" in options:
        raise SurgeryError("--rank and --energy both choose the rank. Give one of them.")
    if not 0 < options.get("energy", 1) <= 1:
        raise SurgeryError(f"--energy is the share to keep, above 0 and at most 1, not {options['energy']}.")
    for name in ("rank", "workers"):
        if options.get(name, 1) < 1:
            raise SurgeryError(f"--{name} must be at least 1, not {options[name]}.")
    return options  # type: ignore[no-any-return]


def recorded(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were given and that shape the result."""
    return {name: options[name] for name, flag in flags_of(Options).items() if flag.recorded and options.get(name)}


def only_with(what: str, options: Mapping[str, Any], *names: str) -> None:
    """Refuse these options, which would have no effect without `what`."""
    for name in names:
        if options.get(name):
            raise SurgeryError(f"--{name} has an effect only with {what}.")


def one_of(option: str, value: object, *allowed: str) -> None:
    if value not in allowed:
        raise SurgeryError(f"--{option} must be one of {', '.join(allowed)}, not {value!r}.")


def finite_scale(scale: float) -> None:
    if not math.isfinite(scale):
        raise SurgeryError(f"--scale must be a finite number, not {scale}.")
    if scale == 0:
        raise SurgeryError("With --scale 0 the result would equal the target. Choose another scale.")
