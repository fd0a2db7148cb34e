"""Surgery on SAMO's expert units: list, expand, split, join and merge them, on files alone."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from weightsurgery.documents import Document
from weightsurgery.engine.staging import Destination
from weightsurgery.errors import SurgeryError, refuse_all, some
from weightsurgery.formats.checkpoint.reader import ModelLike, open_weights
from weightsurgery.formats.destination import destination
from weightsurgery.formats.registry import open_model
from weightsurgery.formats.samo import write_detector
from weightsurgery.model.families import samo
from weightsurgery.model.families.samo import Architecture, Units, architecture_of, unit_name
from weightsurgery.model.model import Model
from weightsurgery.model.record import record
from weightsurgery.ops.merge.run import merge
from weightsurgery.ops.summary import Summary
from weightsurgery.options import PathLike
from weightsurgery.tensors.compare import same_values
from weightsurgery.tensors.matrices import energy_of
from weightsurgery.tensors.tensor import MemoryTensor, Tensor, is_matrix
from weightsurgery.tensors.views import Difference

GATE = "gate.safetensors"


def _with_units(what: ModelLike) -> tuple[Model, Architecture, Units]:
    model = open_model(what, "checkpoint")
    architecture = architecture_of(model)
    if architecture.units is None:
        raise SurgeryError(f"{model.label} is a plain detector. Give it expert units with `ws experts expand`.")
    return model, architecture, architecture.units


def _part(model: Model, prefix: str) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in model.tensors.items() if name.startswith(prefix)}


def _shared(model: Model) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in model.tensors.items() if not name.startswith(("experts.", "gate."))}


def _standalone(model: Model, architecture: Architecture, units: Units) -> list[Model]:
    """Each expert as a plain detector."""
    found = [
        {f"backbone.{name.split('.', 2)[2]}": tensor for name, tensor in _part(model, f"experts.{index}.").items()}
        for index in range(units.count)
    ]
    if (
        not found[0]
        or any(unit.keys() != found[0].keys() for unit in found)
        or sum(map(len, found)) != len(_part(model, "experts."))
    ):
        raise SurgeryError(f"{model.label} does not hold the {units.count} whole expert units that it describes.")
    metadata = architecture.plain.metadata()
    return [replace(model, form="file", tensors=_shared(model) | unit, metadata=metadata, paths=()) for unit in found]


def _place(out: PathLike | None, stem: str, inputs: Sequence[Model], force: bool) -> Destination:
    paths = [path for each in inputs for path in each.paths]
    return destination(f"{stem}.safetensors" if out is None else out, paths, force=force)


def list_experts(checkpoint: ModelLike) -> Document:
    """The sizes of the parts, each expert's interval, and ‖B − A‖ / ‖A‖ over the matrices of each pair of units."""
    model, architecture, units = _with_units(checkpoint)
    plain = _standalone(model, architecture, units)
    names = [name for name, tensor in plain[0].tensors.items() if units.owns(name) and is_matrix(tensor.shape)]

    def drift(first: Model, second: Model) -> float:
        moved = sum(energy_of(Difference(second.tensors[name], first.tensors[name])) for name in names)
        return math.sqrt(moved / (sum(energy_of(first.tensors[name]) for name in names) or 1))

    def size(tensors: Mapping[str, Tensor]) -> Document:
        return {
            "values": sum(tensor.size for tensor in tensors.values()),
            "bytes": sum(tensor.nbytes for tensor in tensors.values()),
        }

    return {
        "backbone": architecture.backbone,
        "classes": architecture.classes,
        "stages": units.stages,
        "gate_margin": units.margin,
        "shared": size(_shared(model)),
        "gate": size(_part(model, "gate.")),
        "experts": [
            {"index": i, "interval": own, **size(_part(model, f"experts.{i}."))}
            for i, own in enumerate(units.intervals)
        ],
        "drift": [
            {"first": a, "second": b, "drift": drift(plain[a], plain[b])}
            for a, b in combinations(range(units.count), 2)
        ],
    }


def expanded(model: Model, units: Units, seed: int = 0) -> Model:
    """Copies of a plain detector's later stages, and an untrained gate, which sends everything to expert 0."""
    architecture = architecture_of(model)
    if architecture.units is not None:
        raise SurgeryError(
            f"{model.label} already has expert units. Make a plain detector of it with `ws experts merge` or `split`."
        )
    owned = {name: tensor for name, tensor in model.tensors.items() if units.owns(name)}
    entry = min((name for name, tensor in owned.items() if len(tensor.shape) == 4), default=None)
    if entry is None:
        raise SurgeryError(f"{model.label} lacks the backbone's {units.split}.")
    tensors = {name: tensor for name, tensor in model.tensors.items() if name not in owned}
    tensors |= {unit_name(index, name): tensor for index in range(units.count) for name, tensor in owned.items()}
    rng = np.random.default_rng(seed)
    for layer, (outputs, inputs, kernel) in (
        samo.gate_layers(owned[entry].shape[1], units.count).items() if units.count > 1 else ()
    ):
        spread = 0 if layer == "classifier" else math.sqrt(2 / (inputs * kernel**2))
        weight, bias = rng.normal(0, spread, (outputs, inputs, kernel, kernel)), np.zeros(outputs)
        tensors |= {
            f"gate.{layer}.{part}": MemoryTensor(layer, values.astype(np.float32))
            for part, values in (("weight", weight), ("bias", bias))
        }
    return replace(model, tensors=tensors, metadata=replace(architecture, units=units).metadata())


def expand_experts(
    checkpoint: ModelLike,
    *,
    experts: int = 2,
    split: str = "layer2",
    out: PathLike | None = None,
    force: bool = False,
) -> Summary:
    model = open_model(checkpoint, "checkpoint")
    result, place = expanded(model, Units.usual(experts, split)), _place(out, f"{model.stem}+experts", [model], force)
    made = record("experts expand", {"experts": experts, "split": split}, {"checkpoint": model.identity})
    with place.staged() as draft:
        write_detector(draft, result.tensors, architecture_of(result), made)
    copied = len(_shared(result))
    return Summary("experts expand", place.path, copied=copied, added=len(result.tensors) - copied)


def split_experts(checkpoint: ModelLike, *, out: PathLike | None = None, force: bool = False) -> Summary:
    """Write `expert-0.safetensors` and so on, each a plain detector, and `gate.safetensors`."""
    model, architecture, units = _with_units(checkpoint)
    plain, made = _standalone(model, architecture, units), record("experts split", {}, {"checkpoint": model.identity})
    path = Path(f"{model.stem}-experts" if out is None else out)
    place = Destination(path, is_folder=True, force=force, stale=r"expert-\d+\.safetensors").check(model.paths)
    # A file needs a tensor, and one expert has no gate.
    gate = _part(model, "gate.") or {"gate": MemoryTensor("gate", np.zeros(0, np.float32))}
    with place.staged() as draft:
        for index, expert in enumerate(plain):
            write_detector(draft / f"expert-{index}.safetensors", expert.tensors, architecture.plain, made)
        write_detector(draft / GATE, gate, architecture, made)
    return Summary("experts split", path, copied=len(model.tensors))


def join_experts(folder: PathLike, *, out: PathLike | None = None, force: bool = False) -> Summary:
    """The inverse of `split_experts`. The experts may have been changed since, but only in their own units."""
    folder = Path(folder)
    gate = open_weights(folder / GATE, "gate")
    _, architecture, units = _with_units(gate)
    numbers = sorted(
        int(found[1]) for file in folder.iterdir() if (found := re.fullmatch(r"expert-(\d+)\.safetensors", file.name))
    )
    if numbers != list(range(units.count)):
        raise SurgeryError(
            f"{gate.label} is a gate for {units.count} experts, numbered from 0, but {folder} has {len(numbers)}: "
            f"{some(map(str, numbers), 8) or 'none'}. A gate cannot choose among another number of experts."
        )
    first, *_ = experts = [open_model(folder / f"expert-{number}.safetensors", "expert") for number in numbers]
    shapes, problems = {name: tensor.shape for name, tensor in first.tensors.items()}, []
    for expert in experts:
        if architecture_of(expert) != architecture.plain or {n: t.shape for n, t in expert.tensors.items()} != shapes:
            problems.append(f"{expert.label} is another kind of detector than the gate and {first.label} belong to.")
        elif differing := [
            n for n, t in first.tensors.items() if not units.owns(n) and not same_values(t, expert.tensors[n])
        ]:
            problems.append(
                f"{expert.label} and {first.label} have different shared modules ({some(differing)}), of which a SAMO "
                f"model has one set. Change only an expert's own stages: --include 'backbone.{units.split}.*' "
                "and later."
            )
    refuse_all(problems)
    tensors = {name: tensor for name, tensor in first.tensors.items() if not units.owns(name)} | _part(gate, "gate.")
    tensors |= {
        unit_name(i, n): t for i, expert in enumerate(experts) for n, t in expert.tensors.items() if units.owns(n)
    }
    place = _place(out, f"{folder.resolve().name}-joined", [gate, *experts], force)
    with place.staged() as draft:
        write_detector(
            draft,
            tensors,
            architecture,
            record("experts join", {}, {each.name: each.identity for each in (gate, *experts)}),
        )
    return Summary("experts join", place.path, copied=len(tensors))


def merge_experts(
    checkpoint: ModelLike,
    *,
    method: str = "linear",
    base: ModelLike | None = None,
    out: PathLike | None = None,
    force: bool = False,
    **options: Any,
) -> Summary:
    """One plain detector, with the units merged by any of `merge`'s methods and the shared modules as they are.

    Methods that work on updates take them against `base`, the detector that SAMO started from, or else expert 0.
    """
    model, architecture, units = _with_units(checkpoint)
    plain, inputs = _standalone(model, architecture, units), [model]
    origin = replace(plain[0])  # A copy, or the merge would take its base for one of the inputs and drop that one.
    if base is not None:
        inputs.append(open_model(base, "base"))
        if architecture_of(inputs[1]) != architecture.plain:
            raise SurgeryError(f"{inputs[1].label} is not the plain detector that {model.label} was adapted from.")
        origin = replace(
            origin, tensors={**origin.tensors, **{n: t for n, t in inputs[1].tensors.items() if units.owns(n)}}
        )
    place = _place(out, f"{model.stem}-merged", inputs, force)
    stages = [f"backbone.{stage}.*" for stage in units.stages]
    return merge(plain, method=method, base=origin, include=stages, out=place.path, force=force, **options)
