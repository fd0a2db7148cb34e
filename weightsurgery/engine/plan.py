"""A plan: every tensor and side file of one output, known and checked before any of it is computed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from weightsurgery.delta.finetune import NewRows
from weightsurgery.delta.low_rank import AdapterLayer
from weightsurgery.delta.parents import Claim
from weightsurgery.delta.relayout import as_update
from weightsurgery.delta.update import Update
from weightsurgery.documents import Document
from weightsurgery.engine.work import PlannedUpdate
from weightsurgery.engine.writer import Slot
from weightsurgery.model.configs import Files
from weightsurgery.model.model import Model
from weightsurgery.model.side_files import SideChange
from weightsurgery.model.weight import Weight, weights_in
from weightsurgery.tensors.files import OpenFile
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.rearrange import Stitched, substitute
from weightsurgery.tensors.rows import pick_rows
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Zeros


@dataclass(frozen=True)
class Output:
    """One weight of the result: base + update."""

    base: Tensor
    original: Weight | None = None
    """The target's weight that the base comes from. None if the base is new, or replaces that weight."""
    update: PlannedUpdate | None = None
    """In the original's order of rows."""
    rows: Values | None = None
    """The original's row for each of the base's, or −1, where the tokens changed."""
    new_rows: NewRows | None = None
    """The rows of the base that the fine-tune brought."""
    exact: bool = False
    """The update was made on the original itself, so the tuned values can be had without rounding."""
    layer: AdapterLayer | None = None
    """How the adapter that the update came from knows this weight."""

    @property
    def is_changed(self) -> bool:
        return self.update is not None or self.original is None or self.new_rows is not None

    def in_order(self, update: Update) -> Tensor:
        """The update in the base's order of rows."""
        return update.unwrapped if self.rows is None else pick_rows((update, self.rows))


@dataclass(frozen=True)
class Plan:
    target: Model
    """The model whose form the output has."""
    outputs: Mapping[str, Output]
    """By the weights' names. A tied name has one of its own only if it is `untied`."""
    layout: Mapping[str, Tensor]
    """Each tensor to store, as a view over weights that stand for their outputs."""
    record: Document
    stem: str
    """The output's file name without a suffix, if the user gives none."""
    files: Files = field(default_factory=dict)
    """The output's side files."""
    side: SideChange = field(default_factory=SideChange)
    """What the fine-tune changes in the target's side files, apart from what follows from the tensors."""
    untied: Mapping[str, str] = field(default_factory=dict)
    """The tied names that came apart, each with the weight that the target ties it to."""
    saved_whole: frozenset[str] = frozenset()
    """The weights that came whole from an adapter, and stay whole in one."""
    name: str = ""
    """What to call a residual that holds this plan."""
    inputs: tuple[Path, ...] = ()
    """The files that it reads, which the output must never replace."""
    opened: tuple[OpenFile, ...] = ()
    """The files that its tensors come from, which must not change before it is done."""
    claims: tuple[Claim, ...] = ()
    """What must hold of the source for the result to be right."""
    notes: tuple[str, ...] = ()
    spectral: bool = False
    """Whether the updates are coefficients in the target's singular bases."""
    guarded: bool = True
    """Whether it is an error if the update is zero, or is mostly lost to rounding."""
    moves: bool = False
    """Whether the updates come from another model, so that their distance from plain addition is of interest."""
    compresses: bool = False
    """Whether the updates may be approximations, so that the share which they keep is of interest."""
    precious: bool = False
    """The result was trained, and cannot be recomputed."""

    def output(self, weight: Tensor) -> Output:
        """That of a weight in the layout."""
        assert isinstance(weight, Weight)
        return self.outputs.get(weight.name) or self.outputs[weight.root]

    def outputs_in(self, view: Tensor) -> list[Output]:
        return [self.output(weight) for weight in weights_in(view)]

    def base(self, view: Tensor) -> Tensor:
        """The values of a view over the layout's weights, before their updates."""
        return substitute(view, lambda weight: self.output(weight).base)

    def update(self, view: Tensor) -> PlannedUpdate | None:
        """What is added to those values."""
        planned = {weight: update for weight in weights_in(view) if (update := self.output(weight).update)}
        if not planned:
            return None
        if isinstance(view, Weight) and self.output(view).rows is None:
            return planned[view]

        def arranged(updates: list[Update]) -> Update:
            found: dict[Tensor, Update] = dict(zip(planned, updates, strict=True))
            return as_update(
                substitute(view, lambda own: self.output(own).in_order(found[own]) if own in found else Zeros(own))
            )

        return PlannedUpdate.viewing(list(planned.values()), arranged)

    def slot(self, stored: str) -> Slot:
        """The dtype and shape of a tensor to store."""
        view = self.layout[stored]
        if not isinstance(view, Weight):
            return Slot(view.dtype, view.shape)
        base = self.output(view).base
        return Slot("C64", base.shape[:-1]) if view.is_complex else Slot(base.dtype, base.shape)

    def blocks(self, stored: str) -> Iterator[tuple[int, Tensor]]:
        """The stretches of a tensor to store that can be computed apart, as its experts can: each start and view."""
        view = self.layout[stored]
        if isinstance(view, Stitched) and all(run.length == run.tensor.size for run in view.runs):
            return zip(view.starts, (run.tensor for run in view.runs), strict=False)
        return iter([(0, view)])
