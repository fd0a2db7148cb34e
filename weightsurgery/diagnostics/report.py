"""The result of an inspection. docs/inspect.md defines every figure; one that is not defined for a layer is None."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

import numpy as np

from weightsurgery.documents import Document
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import Shape

Status = Literal["ok", "zero", "constant", "nan"]


@dataclass(frozen=True)
class Spectrum:
    status: Status
    norm: float | None = None
    rank: int | None = None
    effective_rank: float | None = None
    stable_rank: float | None = None
    condition_number: float | None = None
    near_repeated: int | None = None
    singular_values: Values | None = None


@dataclass(frozen=True)
class Effect:
    """What the methods would do to one residual's update of one layer."""

    residual: str
    norm: float
    inside_target: float | None = None
    band_after_teleport: float | None = None
    teleport_vs_addition: float | None = None
    paramdelta_vs_addition: float | None = None


@dataclass(frozen=True)
class LayerReport:
    name: str
    shape: Shape
    status: Status
    source: Spectrum
    target: Spectrum | None = None
    drift: float | None = None
    cosine: float | None = None
    max_angle_deg: float | None = None
    right_max_angle_deg: float | None = None
    procrustes_error: float | None = None
    spectrum_change: float | None = None
    teleport_vs_addition: float | None = None
    angles_deg: Values | None = None
    right_angles_deg: Values | None = None
    residuals: tuple[Effect, ...] = ()
    alignment: Values | None = field(default=None, repr=False)
    """|U_Tᵀ U_S|, for the page."""


@dataclass(frozen=True)
class UpdateReport:
    name: str
    shape: Shape
    kind: str
    values: int
    norm: float | None
    rank: int | None = None
    status: Status = "ok"


@dataclass(frozen=True)
class Overlap:
    first: str
    second: str
    shared_tensors: int
    cosine: float | None
    overlap: float | None
    conflict: float | None


@dataclass(frozen=True)
class SideFile:
    name: str
    holder: str
    """The residual that it is in, or a bank's source."""


@dataclass(frozen=True)
class Report:
    subject: Literal["checkpoint", "pair", "residual", "bank"]
    inputs: tuple[str, ...]
    summary: str
    verdict: Literal["related", "unrelated"] | None = None
    median_cosine: float | None = None
    next_command: str | None = None
    top: int | None = None
    layers: tuple[LayerReport, ...] = ()
    vectors: tuple[LayerReport, ...] = ()
    unmatched: tuple[Document, ...] = ()
    residuals: tuple[Effect, ...] = ()
    """Each residual's figures over all its layers."""
    overlaps: tuple[Overlap, ...] = ()
    updates: tuple[UpdateReport, ...] = ()
    side_files: tuple[SideFile, ...] = ()
    about: Document = field(default_factory=dict)

    def as_json(self) -> Document:
        document: Document = _plain(self)
        updates = document.pop("updates")
        del document["about"], document["side_files"]
        if self.subject == "residual":
            document["layers"] = updates
        if self.subject in ("residual", "bank"):
            document["side_files"] = sorted({file.name for file in self.side_files})
        return document | self.about

    def worst_first(self) -> list[LayerReport]:
        def badness(layer: LayerReport) -> tuple[bool, float, float]:
            single = layer.source.condition_number or np.inf
            return (
                layer.status != "ok",
                layer.teleport_vs_addition or 0,
                single if layer.target is None else layer.drift or 0,
            )

        return sorted(
            [*self.layers, *(each for each in self.vectors if each.status == "nan")], key=badness, reverse=True
        )


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {item.name: _plain(getattr(value, item.name)) for item in fields(value) if item.repr}
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [_plain(each) for each in value] if isinstance(value, tuple) else value
