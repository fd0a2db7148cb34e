"""SVFT as a weight parametrization: W + U C Vᵀ, with only a band of C trained."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn.utils import parametrize

from weightsurgery.delta.band import Band
from weightsurgery.delta.dense import Dense
from weightsurgery.delta.finetune import Change, FineTune
from weightsurgery.engine.staging import Destination
from weightsurgery.errors import SurgeryError, some
from weightsurgery.formats.checkpoint.reader import open_weights
from weightsurgery.formats.residual.encoding import save_updates
from weightsurgery.linalg import bands
from weightsurgery.linalg.svd import gauge_fixed_svd
from weightsurgery.model.record import record
from weightsurgery.model.selection import Selection
from weightsurgery.model.side_files import SideChange
from weightsurgery.nn.names import disk_names
from weightsurgery.options import Globs, PathLike
from weightsurgery.tensors.arrays import wrap
from weightsurgery.tensors.compare import sampled_digest
from weightsurgery.tensors.matrices import upright
from weightsurgery.tensors.tensor import MemoryTensor, is_matrix

_LAYERS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d, torch.nn.MultiheadAttention)


class BandUpdate(torch.nn.Module):
    """Adds U C Vᵀ to a weight. C starts at zero, so the model starts as it was."""

    u: torch.Tensor
    vt: torch.Tensor
    places: torch.Tensor

    def __init__(self, weight: torch.Tensor, off_diag: int) -> None:
        super().__init__()
        basis = gauge_fixed_svd(upright(wrap(weight, "A weight")))
        u, v = basis.sides
        self.off_diag, k = off_diag, len(basis.s)
        dtype = torch.promote_types(weight.dtype, torch.float32)
        rows, columns = bands.band_indices(k, off_diag)
        self.register_buffer("places", torch.tensor(rows * k + columns, device=weight.device), persistent=False)
        for name, factor in (("u", u.whole()), ("vt", v.whole().T)):
            self.register_buffer(
                name, torch.tensor(factor, dtype=dtype, device=weight.device).contiguous(), persistent=False
            )
        self.band = torch.nn.Parameter(torch.zeros(len(rows), dtype=dtype, device=weight.device))

    def update(self) -> torch.Tensor:
        k = self.u.shape[1]
        core = self.band.new_zeros(k * k).index_copy(0, self.places, self.band).view(k, k)
        return self.u @ (core @ self.vt) if self.u.shape[0] > k else (self.u @ core) @ self.vt

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return (weight + self.update().view(weight.shape)).to(weight.dtype)


class SVFT:
    """Freezes a model, and gives each chosen matrix a trainable band in its own singular basis.

    By default the weights of linear, convolution and attention layers are chosen. `include` chooses any matrices,
    by their names in memory or on disk. A tied weight has one band, which all its users share.
    """

    def __init__(self, model: torch.nn.Module, *, include: Globs = (), exclude: Globs = (), off_diag: int = 2) -> None:
        if off_diag < 0:
            raise SurgeryError(f"off_diag must be 0 or more, not {off_diag}.")
        self.model, selection = model, Selection(include=include, exclude=exclude)
        if any(isinstance(module, BandUpdate) for module in model.modules()):
            raise SurgeryError("This model already has SVFT on it. Call remove() on that first.")
        every = dict(model.named_parameters(remove_duplicate=False))
        usual = [n for n, p in every.items() if is_matrix(tuple(p.shape)) and (include or _is_layer(self._owner(n)[0]))]
        on_disk = disk_names(model)
        selection.check(every, on_disk.values())
        chosen = {id(every[name]) for name in usual if selection.keeps(name, on_disk.get(name, name))}
        self._weights = {name: weight for name, weight in every.items() if id(weight) in chosen}
        if not self._weights:
            raise SurgeryError("No matrix of the model was chosen for SVFT. Check `include` and `exclude`.")
        if fused := [name for name in self._weights if name not in on_disk]:
            raise SurgeryError(f"transformers stores {some(fused)} in another shape than in memory. Use `exclude`.")
        self._disk, self._merged = on_disk, False
        self._trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        shared = {id(w): BandUpdate(w, off_diag) for w in {id(w): w for w in self._weights.values()}.values()}
        model.requires_grad_(False)
        self.layers = {name: shared[id(weight)] for name, weight in self._weights.items()}
        for name, layer in self.layers.items():
            parametrize.register_parametrization(*self._owner(name), layer)

    def _owner(self, name: str) -> tuple[torch.nn.Module, str]:
        module, _, leaf = name.rpartition(".")
        return self.model.get_submodule(module), leaf

    def parameters(self) -> Iterator[torch.nn.Parameter]:
        """The bands, for an optimiser."""
        return (layer.band for layer in dict.fromkeys(self.layers.values()))

    def residual(self, name: str = "svft") -> FineTune:
        """What has been learnt so far. A layer that does not determine its singular vectors is stored densely."""
        if self._merged:
            raise SurgeryError(
                "The bands were merged into the weights that they belong to. Save before remove(merge=True)."
            )
        changes = {}
        for own, layer in self.layers.items():
            stored, source = self._disk[own], wrap(self._weights[own], own)
            entries = wrap(layer.band, f"The band of {own}").matrix().reshape(-1)
            basis = gauge_fixed_svd(upright(source))
            if basis.reproducible:
                changes[stored] = Change(update=Band.of(source, basis, entries, layer.off_diag))
            else:
                values = MemoryTensor(own, wrap(layer.update(), own).matrix().reshape(source.shape))
                changes[stored] = Change(update=Dense(values), parent=sampled_digest(source))
        source_model = open_weights({self._disk[own]: weight for own, weight in self._weights.items()}, "source")
        made = record(
            "svft", {"off_diag": next(iter(self.layers.values())).off_diag}, {"source": source_model.identity}
        )
        return FineTune(name, source_model, changes, side=SideChange(), spectral=True, record=made)

    def save(self, path: PathLike, *, name: str | None = None, force: bool = False) -> None:
        """Write the residual file."""
        destination = Destination(Path(path), force=force, precious=True).check()
        save_updates(self.residual(name or Path(path).stem), destination)

    def remove(self, *, merge: bool = False) -> None:
        """Give the model back its plain weights: as they were, or with `merge` as they were trained."""
        with torch.no_grad():
            tuned = {name: layer(self._weights[name]) for name, layer in self.layers.items()} if merge else {}
            for name in self.layers:
                parametrize.remove_parametrizations(*self._owner(name), leave_parametrized=False)
            for name, values in tuned.items():
                self._weights[name].copy_(values)
        self._merged = merge
        for parameter in self._trainable:
            parameter.requires_grad_(True)


def _is_layer(module: torch.nn.Module) -> bool:
    return isinstance(module, _LAYERS) or type(module).__name__ == "Conv1D"
