"""The tables of a report, which the terminal and the page both show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from weightsurgery.diagnostics.report import Report


class Cell(NamedTuple):
    text: str
    value: float | None = None
    """What it sorts by, if not by its text."""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]


Column = tuple[str, Callable[[Any], Any], str]


def _columns(*specs: str) -> list[Column]:
    """From `heading|attribute|format`."""
    return [(heading, attrgetter(attribute), form) for heading, attribute, form in (spec.split("|") for spec in specs)]


_NAME = _columns("layer|name|", "shape|shape|")
_STATUS = _columns("status|status|")
_SPECTRUM = _columns(
    *("norm|source.norm|.3g", "eff. rank|source.effective_rank|.1f", "stable rank|source.stable_rank|.1f"),
    *("condition|source.condition_number|.3g", "repeats|source.near_repeated|d"),
)
_DRIFT = _columns(
    *("drift|drift|.1%", "cosine|cosine|.4f", "left °|max_angle_deg|.1f", "right °|right_max_angle_deg|.1f"),
    *("Procrustes|procrustes_error|.3f", "spectrum|spectrum_change|.1%"),
)
_EFFECT = _columns(
    *("residual|residual|", "norm|norm|.3g", "inside target|inside_target|.1%", "in band|band_after_teleport|.1%"),
    *("teleport vs +|teleport_vs_addition|.1%", "ParamΔ vs +|paramdelta_vs_addition|.1%"),
)
_OVERLAP = _columns(
    *("residual|first|", "and|second|", "shared tensors|shared_tensors|d"),
    *("cosine|cosine|.3f", "overlap|overlap|.1%", "conflict|conflict|.1%"),
)
_UPDATE = _columns("kind|kind|", "rank|rank|d", "values|values|,", "norm|norm|.3g")
_UNMATCHED: list[Column] = [
    (heading, lambda entry, key=key: entry[key], "")  # type: ignore[misc]
    for heading, key in (("tensor", "name"), ("in the source", "source_shape"), ("in the target", "target_shape"))
]


def _cell(value: Any, form: str) -> Cell:
    if value is None:
        return Cell("-")
    if isinstance(value, tuple):
        return Cell("×".join(map(str, value)))
    return Cell("NaN/Inf" if value == "nan" else format(value, form), float(value) if form else None)


def _table(title: str, columns: Sequence[Column], items: Sequence[Any]) -> Table:
    return Table(
        title,
        [column[0] for column in columns],
        [[_cell(get(item), form) for _, get, form in columns] for item in items],
    )


def overview(report: Report) -> list[Table]:
    tables = [
        _table("Residuals", _EFFECT, report.residuals),
        _table("Residuals against each other", _OVERLAP, report.overlaps),
        _table("Tensors that do not match", _UNMATCHED, report.unmatched),
    ]
    return [table for table in tables if table.rows]


def layers(report: Report) -> Table:
    if report.subject == "residual":
        updates = sorted(report.updates, key=lambda update: (update.status == "ok", -(update.norm or 0)))
        return _table("Tensors, largest update first", [*_NAME, *_UPDATE, *_STATUS], updates)
    figures = _DRIFT + (_EFFECT[4:5] if report.residuals else []) if report.subject == "pair" else _SPECTRUM
    worst = report.worst_first()
    status = _STATUS if any(layer.status != "ok" for layer in worst) else []
    return _table("Layers, worst first", [*_NAME, *figures, *status], worst)


def side_files(report: Report) -> Table:
    return _table("Side files", _columns("file|name|", "held by|holder|"), report.side_files)


def effects(report: Report) -> Table:
    pairs = [(layer, effect) for layer in report.worst_first() for effect in layer.residuals]
    table = _table("What the methods do to each layer's update", _EFFECT, [effect for _, effect in pairs])
    rows = [[Cell(layer.name), *row] for (layer, _), row in zip(pairs, table.rows, strict=True)]
    return Table(table.title, ["layer", *table.header], rows)
