"""A model's structure: its weights, which of their names are tied, and how they are stored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from weightsurgery.documents import Document
from weightsurgery.model import fusion
from weightsurgery.model.names import common_modules
from weightsurgery.model.roles import Roles
from weightsurgery.model.weight import Weight, weights_in
from weightsurgery.tensors.rearrange import substitute
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import as_complex, as_real


@dataclass(frozen=True)
class Structure:
    label: str
    config: Document
    layout: Mapping[str, Tensor]
    """Each stored tensor as a view over weights. Most are one weight."""
    unstored: Mapping[str, Tensor] = field(default_factory=dict)
    """The same for names that are not stored because they are tied, as far as those are known."""
    on_disk: bool = True
    """Otherwise its names and layout may be those that a library gives it in memory."""
    knows_all_ties: bool = False

    @classmethod
    def of(
        cls, label: str, tensors: Mapping[str, Tensor], config: Document, *, split: bool, on_disk: bool
    ) -> "Structure":
        """Without any ties. Unless `split`, each tensor is one weight, fused or not."""
        roles, layout = Roles(config), {}
        for name, tensor in tensors.items():
            role = roles.of(name, tensor)
            fused = fusion.split(name, role, tensors) if split and tensor.dtype != "C64" else None
            layout[name] = fused or Weight(name, as_real(tensor), role, is_complex=tensor.dtype == "C64")
        return cls(label, config, layout, on_disk=on_disk)

    @cached_property
    def named(self) -> dict[str, Weight]:
        """Every weight, under each of its names."""
        views = (*self.layout.values(), *self.unstored.values())
        return {weight.name: weight for view in views for weight in weights_in(view)}

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Every weight once."""
        return {name: weight for name, weight in self.named.items() if weight.tied_to is None}

    @cached_property
    def tie_groups(self) -> dict[str, list[str]]:
        """All names of each weight that has several, the root's first."""
        groups: dict[str, list[str]] = {}
        for name, weight in self.named.items():
            if weight.tied_to is not None:
                groups.setdefault(weight.tied_to, [weight.tied_to]).append(name)
        return groups

    def tied_names(self, name: str) -> list[str]:
        """All names of a weight, this one included."""
        return self.tie_groups.get(self.named[name].root, [name])

    def spellings(self, name: str) -> list[str]:
        """The names by which a user may refer to a weight: its own, and that of the tensor that holds it."""
        return list(dict.fromkeys([name, self.named[name].stored_as]))

    @property
    def all_names(self) -> list[str]:
        return list(dict.fromkeys([*self.layout, *self.named]))

    def with_ties(self, ties: Mapping[str, Tensor]) -> "Structure":
        """With each of these names, stored or not, as another name for a view over this structure's weights."""
        if not ties:
            return self
        layout, unstored = dict(self.layout), dict(self.unstored)
        for alias, view in ties.items():
            (layout if alias in layout else unstored)[alias] = substitute(view, _aliasing(alias, view))
        return replace(self, layout=layout, unstored=unstored)


def _aliasing(alias: str, view: Tensor) -> Callable[[Tensor], Tensor]:
    """Gives each weight of a view the name that it has as a part of `alias`."""

    def aliased(weight: Tensor) -> Tensor:
        assert isinstance(weight, Weight)
        if weight is view:
            return weight.alias(alias, alias)
        shared = len(common_modules(weight.stored_as, weight.name))
        ending = weight.stored_as[shared:]
        if ending and alias.endswith(ending):
            return weight.alias(alias.removesuffix(ending) + weight.name[shared:], alias)
        return weight.alias(f"{alias}[{weight.name}]", alias)

    return aliased


def as_stored(view: Tensor, values: Callable[[Weight], Tensor]) -> Tensor:
    """The tensor to store for a view of a layout, given the values of its weights."""
    tensor = substitute(view, lambda leaf: values(leaf) if isinstance(leaf, Weight) else leaf)
    return as_complex(tensor) if isinstance(view, Weight) and view.is_complex else tensor
