"""Switches a bank's residuals on and off inside a live model."""

import contextlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import torch

from weightsurgery.checkpoint.labels import labels_of
from weightsurgery.checkpoint.locate import PathLike
from weightsurgery.checkpoint.model import Checkpoint, config_of
from weightsurgery.checkpoint.precision import Values
from weightsurgery.checkpoint.selection import Selection
from weightsurgery.checkpoint.statedict import wrap
from weightsurgery.checkpoint.tensor import Tensor
from weightsurgery.errors import SurgeryError, some
from weightsurgery.nn.names import disk_names
from weightsurgery.residual.bank import Shelf
from weightsurgery.residual.transfer import line_up, require_related
from weightsurgery.residual.transport import Layer
from weightsurgery.residual.updates import LowRank
from weightsurgery.residual.variance import VarianceUpdate, is_variance

Factors = tuple[torch.Tensor, ...]
"""An update on the model's device: itself, or its two factors."""


class _Weight(Tensor):
    """A live tensor as it is with no residual on."""

    def __init__(self, name: str, live: torch.Tensor) -> None:
        super().__init__(f"{name} in the model", wrap(live.new_empty(0), name).dtype, tuple(live.shape))
        self.name, self.live, self.original = name, live, live

    def raw(self, start: int, stop: int) -> Values:
        return wrap(self.original.reshape(-1)[start:stop], self.label).raw(0, stop - start)

    def values(self, start: int, stop: int) -> Values:
        return wrap(self.original.reshape(-1)[start:stop], self.label).values(0, stop - start)


class LiveBank:
    """A bank attached to a model, which is the target: residuals are teleported to the weights that it has now.

    Attach it once the model is on its device and in its dtype. The `keep` residuals used last stay ready.
    """

    def __init__(self, model: torch.nn.Module, bank: PathLike, *, keep: int = 8, allow_unrelated: bool = False) -> None:
        self._model, self._folder, self._allow_unrelated = model, Path(bank), allow_unrelated
        self._source = Shelf.read(self._folder).checkpoint()
        state = model.state_dict()
        shared: dict[object, _Weight] = {}
        self._weights = {
            stored: shared.setdefault((state[name].data_ptr(), state[name].shape), _Weight(name, state[name]))
            for name, stored in disk_names(model).items()
        }
        config = getattr(model, "config", None)
        files = (
            {"config.json": config.to_json_string().encode()} if config and hasattr(config, "to_json_string") else {}
        )
        self._target = Checkpoint("the model", "model", "torch", self._weights, files={**self._source.files, **files})
        self._layers: dict[str, Layer] = {}
        self._prepared = lru_cache(keep)(self._prepare)
        self._changed: set[_Weight] = set()
        self._addresses = self._where()
        self.active: tuple[str, ...] = ()
        self._scale, self._config = 1.0, self._target.files.get("config.json", b"{}")

    def _where(self) -> list[int]:
        return [parameter.data_ptr() for parameter in self._model.parameters()]

    @property
    def labels(self) -> dict[int, str]:
        """The class of each row of the head, with the active residuals' own."""
        return labels_of(config_of({"config.json": self._config}, "the model"))

    def _prepare(self, name: str, config: bytes) -> tuple[dict[_Weight, Factors], bytes]:
        """A residual's teleported updates, and the config after it. That decides which class rows are still free."""
        residual = Shelf.read(self._folder).residual(name)
        files = {**self._target.files, "config.json": config}
        transfer = line_up(residual, source=self._source, target=self._target, selection=Selection(), files=files)
        bag = transfer.baggage
        if added := [*bag.whole, *bag.new_rows, *bag.untied]:
            raise SurgeryError(
                f"{name!r} adds or resizes {some(added)}, which a live model cannot do. Use `ws bank build`."
            )
        if not self._allow_unrelated:
            require_related(transfer, self._source, self._target)
        updates = {}
        for home, site in transfer.sites.items():
            update = (
                self._layers.setdefault(home, Layer(site.source, site.target)).move(site.update, "procrustes").update
            )
            update = site.reorder(VarianceUpdate(site.target, site.source, update, 1) if is_variance(home) else update)
            parts = update.parts if isinstance(update, LowRank) and update.is_compact else (update,)
            weight = self._weights[home]
            dtype = torch.promote_types(weight.live.dtype, torch.float32)
            updates[weight] = tuple(
                torch.tensor(part.matrix(), dtype=dtype, device=weight.live.device) for part in parts
            )
        return updates, bag.files["config.json"]

    @torch.no_grad()
    def activate(self, *names: str, scale: float = 1.0) -> None:
        """Have exactly these residuals on, summed. With none, the weights are their old selves, bit for bit."""
        if self._where() != self._addresses:
            raise SurgeryError("The model was moved or cast since the bank was attached. Do that first, then attach.")
        terms: dict[_Weight, list[Factors]] = {}
        config = self._target.files.get("config.json", b"{}")
        for name in dict.fromkeys(names):
            updates, config = self._prepared(name, config)
            for weight, factors in updates.items():
                terms.setdefault(weight, []).append(factors)
        for weight in self._changed - terms.keys():
            weight.live.copy_(weight.original)
            weight.original = weight.live
        for weight, own in terms.items():
            if weight.original is weight.live:
                weight.original = weight.live.clone()
            first, *rest = (factors[0] if len(factors) == 1 else factors[0] @ factors[1] for factors in own)
            if is_variance(weight.name):  # Ratios multiply, so a variance stays positive.
                ratios = [
                    1 + (each.view(weight.shape) / weight.original).nan_to_num(0, 0, 0) for each in (first, *rest)
                ]
                weight.live.copy_(weight.original * torch.stack(ratios).prod(0).clamp(min=1e-12) ** scale)
                continue
            torch.add(weight.original, sum(rest, first).view(weight.shape), alpha=scale, out=weight.live)
        self._changed, self.active, self._scale, self._config = set(terms), names, scale, config

    def deactivate(self) -> None:
        self.activate()

    @contextlib.contextmanager
    def using(self, *names: str, scale: float = 1.0) -> Iterator[torch.nn.Module]:
        """These residuals for a `with` block; then those that were on before."""
        before, old_scale = self.active, self._scale
        self.activate(*names, scale=scale)
        try:
            yield self._model
        finally:
            self.activate(*before, scale=old_scale)
