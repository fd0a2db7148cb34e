"""The report as one HTML page that needs nothing else. Users' names appear only as escaped text, never in a picture."""

import base64
import io
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import matplotlib
import matplotlib.image
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from weightsurgery.diagnostics import tables
from weightsurgery.diagnostics.report import LayerReport, Report, UpdateReport
from weightsurgery.model.names import block_of

_MOST_PLOTS = 24
_MOST_IMAGES = 600
_MOST_BLOCKS = 200


class Tile(NamedTuple):
    colour: str
    tip: str


class HeatMap(NamedTuple):
    title: str
    legend: list[Tile]
    stacks: dict[str, tuple[list[int], dict[str, dict[int, Tile]]]]
    """For each stack: its blocks, and each layer type's tiles."""


def render(report: Report) -> str:
    kinds: dict[str, list[LayerReport]] = {}
    for layer in sorted(report.layers, key=lambda layer: _place(layer.name)[1]):
        if layer.source.singular_values is not None:
            stack, _, kind = _place(layer.name)
            kinds.setdefault(f"{stack}*.{kind}" if block_of(layer.name) else layer.name, []).append(layer)
    kinds = {kind: own for kind, own in kinds.items() if any(layer.drift for layer in own)} or kinds
    largest = sorted(kinds, key=lambda kind: -len(kinds[kind]))[:_MOST_PLOTS]
    pictured = [layer for layer in report.worst_first() if layer.alignment is not None and layer.drift]
    details = (tables.side_files(report), tables.layers(report), tables.effects(report))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        report=report,
        overview=tables.overview(report),
        details=[table for table in details if table.rows],
        maps=_heat_maps(report),
        plots={kind: _curves(kinds[kind]) for kind in largest},
        unplotted=len(kinds) - len(largest),
        alignments=[(layer, _alignment(layer)) for layer in pictured[:_MOST_IMAGES]],
    )


def _place(name: str) -> tuple[str, int, str]:
    stack, block, kind = block_of(name) or ("", 0, name)
    return stack, block, kind.removeprefix(".").removesuffix(".weight")


def _heat_maps(report: Report) -> list[HeatMap]:
    if report.subject == "residual":
        return [_heat_map("Norm of the update", report.updates, lambda update: update.norm, ".3g")]
    if report.subject == "checkpoint":
        return [_heat_map("Stable rank", report.layers, lambda layer: layer.source.stable_rank, ".1f")]
    touched = [layer for layer in report.layers if layer.residuals]
    moved = {_place(layer.name)[0] for layer in report.layers if layer.drift != 0}
    shown = [layer for layer in report.layers if _place(layer.name)[0] in moved]
    maps = [
        _heat_map("Teleport's distance from plain addition", touched, lambda layer: layer.teleport_vs_addition, ".1%"),
        _heat_map("Drift, ‖B − A‖ / ‖A‖", shown, lambda layer: layer.drift, ".1%"),
    ]
    return [each for each in maps if each.stacks]


def _heat_map(
    title: str, items: Sequence[LayerReport | UpdateReport], figure: Callable[[Any], float | None], form: str
) -> HeatMap:
    peak, colours = max((figure(item) or 0 for item in items), default=0) or 1, matplotlib.colormaps["YlOrRd"]
    stacks: dict[str, dict[str, dict[int, Tile]]] = {}
    for item in items:
        (stack, block, kind), value = _place(item.name), figure(item)
        colour, text = ("#889", item.status) if value is None else (to_hex(colours(value / peak)), format(value, form))
        stacks.setdefault(stack, {}).setdefault(kind, {})[block] = Tile(colour, f"{item.name}: {text}")
    legend = [Tile(to_hex(colours(share)), format(share * peak, form)) for share in (0.0, 0.25, 0.5, 0.75, 1.0)]
    blocks = {
        stack: sorted({b for tiles in kinds.values() for b in tiles})[:_MOST_BLOCKS] for stack, kinds in stacks.items()
    }
    return HeatMap(title, legend, {stack: (blocks[stack], stacks[stack]) for stack in sorted(stacks, reverse=True)})


def _curves(layers: Sequence[LayerReport]) -> str:
    """The spectra and, for a pair, the angles of one layer type, coloured from the first block to the last."""
    paired = layers[0].target is not None
    figure = Figure(figsize=(5.6 if paired else 3, 2.2), dpi=110)
    spectra, *angles = figure.subplots(1, 1 + paired, squeeze=False)[0]
    figure.subplots_adjust(0.1 if paired else 0.19, 0.19, 0.98, 0.97, wspace=0.28)
    for index, layer in enumerate(layers):
        style: dict[str, Any] = {
            "color": matplotlib.colormaps["viridis"](0.9 * index / max(1, len(layers) - 1)),
            "linewidth": 0.8,
        }
        for spectrum, dashes in ((layer.source, "-"), (layer.target, ":")):
            if spectrum and spectrum.singular_values is not None:
                spectra.plot(spectrum.singular_values[: spectrum.rank], dashes, **style)
        if layer.angles_deg is not None:
            angles[0].plot(np.arange(1, layer.angles_deg.size + 1), layer.angles_deg, **style)
    spectra.set_yscale("log")
    spectra.minorticks_off()
    for axes, labels in zip(
        (spectra, *angles), (("index", "singular value"), ("principal angle", "degrees")), strict=False
    ):
        axes.set_xlabel(labels[0], fontsize=8)
        axes.set_ylabel(labels[1], fontsize=8)
        axes.tick_params(labelsize=7)
        axes.spines[["top", "right"]].set_visible(False)
    return _data_url(lambda buffer: figure.savefig(buffer, format="png"))


def _alignment(layer: LayerReport) -> str:
    assert layer.alignment is not None
    values = layer.alignment
    return _data_url(lambda buffer: matplotlib.image.imsave(buffer, values, 0, 1, "magma", "png"))


def _data_url(save: Callable[[io.BytesIO], object]) -> str:
    buffer = io.BytesIO()
    save(buffer)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
