"""One adapted layer: from PEFT's factors to an update, turned the way that the source's tensor is."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from weightsurgery.delta.dense import Dense
from weightsurgery.delta.low_rank import AdapterLayer, LowRank, TransposedFactor
from weightsurgery.delta.update import Update
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.peft.config import AdapterConfig
from weightsurgery.formats.peft.dora import Dora
from weightsurgery.model.families.transformers import loader_for
from weightsurgery.model.model import Model
from weightsurgery.model.weight import weights_in
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.rearrange import section, stacked
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Scaled


class _ExpertFactor(Tensor):
    """One expert's columns of PEFT's B, which has the experts along its fastest axis. `turned` is Bᵀ."""

    def __init__(self, turned: Tensor, expert: int, experts: int) -> None:
        super().__init__(turned.label, turned.dtype, (turned.shape[1], turned.shape[0] // experts))
        self._turned, self._expert, self._experts = turned, expert, experts

    @property
    def parts(self) -> tuple[Tensor, ...]:
        return (self._turned,)

    def values(self, start: int, stop: int) -> Values:
        rows = self._turned.shared().reshape(self._turned.shape)[self._expert :: self._experts]
        return rows.T.flatten()[start:stop]


@dataclass(frozen=True)
class Factors:
    """scale · B · A for one weight, or for each expert in it. As (outputs, inputs) unless it was `turned`."""

    module: str
    matrices: list[LowRank]
    is_parameter: bool = False
    """It was adapted as a parameter, so the layer's class does not decide its orientation."""
    magnitude: Tensor | None = None

    @classmethod
    def of_module(cls, module: str, parts: Mapping[str, Tensor], config: AdapterConfig, label: str) -> "Factors":
        is_embedding = "embedding_A" in parts
        down, up = (parts[f"embedding_{side}" if is_embedding else side] for side in "AB")
        rank = down.shape[0]
        if rank != config.rank(module) or up.size != up.shape[0] * rank:
            raise ValueError(f"its factors {up.shape} and {down.shape} do not have the config's rank")
        left = Scaled(section(up, 0, (up.shape[0], rank)), config.scale(module))
        right = section(down, 0, (rank, down.size // rank))
        matrix = LowRank(label, (up.shape[0], *down.shape[1:]), left, right, AdapterLayer(module, "linear"))
        if is_embedding:
            matrix = matrix.transposed(AdapterLayer(module, "embedding"))
        return cls(module, [matrix], magnitude=parts["magnitude_vector"] if config.settings.get("use_dora") else None)

    @classmethod
    def of_parameter(
        cls, module: str, setting: str, parts: Mapping[str, Tensor], config: AdapterConfig, label: str
    ) -> "Factors":
        """`setting` is the name under which the config's patterns know it."""
        down, up, rank = parts["A"], Scaled(parts["B"], config.scale(setting)), config.rank(setting)
        (count, inputs), outputs = down.shape, up.shape[0]
        if count % rank or up.shape != (outputs, count):
            raise ValueError(f"its factors {up.shape} and {down.shape} do not have the config's rank")
        experts, turned = count // rank, TransposedFactor(up)
        lefts = [_ExpertFactor(turned, expert, experts) for expert in range(experts)]
        rights = [section(down, expert * rank * inputs, (rank, inputs)) for expert in range(experts)]
        matrices = [LowRank(label, (outputs, inputs), *pair) for pair in zip(lefts, rights, strict=True)]
        magnitude = parts.get("magnitude_vector")
        return cls(module, matrices, is_parameter=True, magnitude=magnitude)

    @property
    def could_be_turned(self) -> bool:
        """Whether the file leaves open which of its two axes the inputs lie along."""
        first = self.matrices[0]
        return len(first.shape) == 2 and not (first.layer and first.layer.layout == "embedding")

    def turned(self) -> "Factors":
        layer = self.matrices[0].layer
        turned = [matrix.transposed(layer and replace(layer, layout="transposed")) for matrix in self.matrices]
        return replace(self, matrices=turned)

    def update(self, original: Tensor | None = None) -> Update:
        """Without the source's tensor, a DoRA's is that of its factors alone."""
        first = self.matrices[0]
        is_one_expert = self.is_parameter and original is not None and len(original.shape) == 3
        if len(self.matrices) > 1 or is_one_expert:
            return ExpertStack(self.matrices)
        if self.magnitude is None or original is None or original.shape != first.shape:
            return first
        by_column = first.layer is not None and first.layer.layout != "linear"
        if self.magnitude.size != first.shape[by_column]:
            raise SurgeryError(f"{self.magnitude.label} does not have one value per output feature. Save it again.")
        return Dense(Dora(original, first, self.magnitude, by_column=by_column))


class ExpertStack(Dense):
    """The low-rank updates of a mixture's experts, as one update of their fused tensor."""

    kind = LowRank.kind

    def __init__(self, matrices: list[LowRank]) -> None:
        super().__init__(stacked(matrices))
        self._matrices = matrices

    @property
    def stored_size(self) -> int:
        return sum(matrix.stored_size for matrix in self._matrices)

    def energy(self) -> float:
        return sum(matrix.energy() for matrix in self._matrices)


def oriented(
    layers: Mapping[str, Factors], originals: Mapping[str, Tensor], config: AdapterConfig, source: Model
) -> dict[str, Factors]:
    """The layers, each turned the way that its source tensor is. Shapes decide, except for square matrices.

    PEFT goes by a layer's class and saves one flag for the whole adapter, so the flag alone can be wrong.
    """
    doubtful = {name: layer for name, layer in layers.items() if layer.could_be_turned and name in originals}
    shapes = {name: layer.matrices[0].shape for name, layer in doubtful.items()}
    turned = {name: originals[name].shape[-2:] == shape[::-1] for name, shape in shapes.items() if shape[0] != shape[1]}
    of_modules = {is_turned for name, is_turned in turned.items() if not layers[name].is_parameter}
    for name in doubtful.keys() - turned.keys():
        layer = layers[name]
        if len(layer.matrices) > 1:
            siblings = [is_turned for other, is_turned in turned.items() if layers[other].module == layer.module]
            turned[name] = siblings[0] if siblings else _experts_are_turned(layer, originals[name], config, source)
        elif not layer.is_parameter:
            turned[name] = _square_is_turned(layer, of_modules, config, source)
    return {name: layer.turned() if turned.get(name) else layer for name, layer in layers.items()}


def _square_is_turned(layer: Factors, others: set[bool], config: AdapterConfig, source: Model) -> bool:
    """`others` says how the adapter's layers of other shapes are."""
    declared = bool(config.settings.get("fan_in_fan_out"))
    signs = others | {declared}
    is_gpt2_like = "n_embd" in source.config  # Such a model has Conv1D layers, which an adapter may not declare.
    is_unconfirmed = not others if True in signs else is_gpt2_like
    if (len(signs) > 1 or is_unconfirmed) and (loader := loader_for(source.config)):
        weight = loader.memory_name(f"{layer.module}.weight")
        if weight in loader:
            return loader.is_conv1d(weight.removesuffix(".weight"))
    if len(signs) > 1:
        raise SurgeryError(
            f"{layer.matrices[0].label} is square, among Linear and Conv1D layers, so its orientation is unknown. "
            "Name the source's folder, with transformers installed."
        )
    return declared


def _experts_are_turned(layer: Factors, original: Tensor, config: AdapterConfig, source: Model) -> bool:
    if config.swaps_expert_sides:
        return True
    if not any(weight.transposed for weight in weights_in(original)):
        return False
    loader = loader_for(source.config)
    if loader is None:
        raise SurgeryError(
            f"The experts of {layer.matrices[0].label} are square, so their orientation is unknown. "
            "Name the source's folder, with transformers installed."
        )
    return loader.transposes_experts(layer.module)
