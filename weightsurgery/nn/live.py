"""Switches a bank's residuals on and off inside a live model."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch

from weightsurgery.delta.align import delta_on
from weightsurgery.delta.relatedness import require_related
from weightsurgery.delta.transport import PROCRUSTES
from weightsurgery.engine.run import run
from weightsurgery.engine.work import Workspace
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.bank import BankManifest
from weightsurgery.linalg.arrays import stay
from weightsurgery.model.configs import CONFIG, config_of, labels_of
from weightsurgery.model.model import Model
from weightsurgery.nn.live_sink import Block, Factors, LiveSink, LiveTensor
from weightsurgery.ops.moving import plan_move
from weightsurgery.options import PathLike
from weightsurgery.tensors.arrays import shared_memory


class LiveBank:
    """A bank attached to a model, which is the target: residuals are teleported to the weights that it has now.

    Attach it once the model is on its device and in its dtype. The `keep` residuals used last stay ready.
    """

    def __init__(self, model: torch.nn.Module, bank: PathLike, *, keep: int = 8, allow_unrelated: bool = False) -> None:
        self._model, self._folder, self._allow_unrelated = model, Path(bank), allow_unrelated
        self._source = BankManifest.read(self._folder).source_model()
        state = model.state_dict()
        aliases = shared_memory(state)
        own = {name: LiveTensor(name, tensor) for name, tensor in state.items() if name not in aliases}
        self._tensors = {name: own[aliases.get(name, name)] for name in state}
        config, files = getattr(model, "config", None), dict(self._source.files)
        if config is not None and hasattr(config, "to_json_string"):
            files[CONFIG] = config.to_json_string().encode()
        self._target = Model("the model", "model", "torch", self._tensors, aliases=aliases, files=files)
        self._workspace = Workspace(stay)  # Later residuals reuse each layer's alignment.
        self._prepared = lru_cache(keep)(self._prepare)
        self._changed: set[LiveTensor] = set()
        self._addresses = self._where()
        self.active: tuple[str, ...] = ()
        self._scale, self._config = 1.0, files.get(CONFIG)

    def _where(self) -> list[int]:
        return [parameter.data_ptr() for parameter in self._model.parameters()]

    @property
    def labels(self) -> dict[int, str]:
        """The class of each row of the head, with the active residuals' own."""
        return labels_of(config_of({CONFIG: self._config} if self._config else {}, "the model"))

    def _prepare(self, name: str, config: bytes | None) -> tuple[dict[Block, Factors], bytes | None]:
        """A residual's teleported updates, and the config after it. That decides which class rows are still free."""
        residual = BankManifest.read(self._folder).residual(name)
        files = {**self._target.files, CONFIG: config} if config else None
        delta = delta_on(self._target, residual, source=self._source, files=files)
        if not self._allow_unrelated:
            require_related(delta, self._source)
        plan = replace(plan_move(delta, self._source, {}, PROCRUSTES), name=name)
        sink = LiveSink(plan, self._tensors)
        run([sink], [None], lambda *_: None, {"device": "cpu"}, self._workspace)
        return sink.updates, plan.files.get(CONFIG)

    @torch.no_grad()
    def activate(self, *names: str, scale: float = 1.0) -> None:
        """Have exactly these residuals on, summed. With none, the weights are their old selves, bit for bit."""
        if self._where() != self._addresses:
            raise SurgeryError("The model was moved or cast since the bank was attached. Do that first, then attach.")
        terms: dict[Block, list[Factors]] = {}
        config = self._target.files.get(CONFIG)
        for name in dict.fromkeys(names):
            updates, config = self._prepared(name, config)
            for block, factors in updates.items():
                terms.setdefault(block, []).append(factors)
        changed = {block.tensor for block in terms}
        overwritten = {block.tensor for block in terms if block.is_whole}
        for tensor in self._changed - overwritten:
            tensor.reset()
        for tensor in changed:
            tensor.keep_original()
        for block, own in terms.items():
            block.add(own, scale)
        self._changed, self.active, self._scale, self._config = changed, names, scale, config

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
