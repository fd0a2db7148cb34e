"""Turns several surgeries on one target into one, as a recipe says."""

import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from weightsurgery.checkpoint import ties
from weightsurgery.checkpoint.model import is_weight
from weightsurgery.checkpoint.names import block_of
from weightsurgery.checkpoint.selection import Selection
from weightsurgery.checkpoint.tensor import Tensor, is_matrix
from weightsurgery.checkpoint.views import Scaled, Sum, Zeros
from weightsurgery.engine.cost import Cost, factoring, total
from weightsurgery.engine.stream import Tally
from weightsurgery.errors import SurgeryError
from weightsurgery.methods.merge import combine, sparsify
from weightsurgery.methods.merge.baggage import merged_baggage
from weightsurgery.methods.merge.combine import Elected, Mapped, Weighted
from weightsurgery.methods.merge.recipe import INTERPOLATING, METHODS, PER_INPUT, Recipe
from weightsurgery.methods.plan import Bench, Deferred, Outcome, Surgery
from weightsurgery.residual.class_rows import is_class_head
from weightsurgery.residual.updates import LowRank, scaled
from weightsurgery.residual.variance import is_variance


@dataclass(frozen=True)
class Mix:
    """One tensor's merge, with its parameters worked out."""

    name: str
    method: str
    base: Tensor
    shared: Mapping[str, float]
    own: Sequence[Mapping[str, float]]
    seeds: tuple[int, int]
    """The recipe's and the tensor's."""
    spectral: bool

    def weights(self) -> list[float]:
        weights = [each.get("weight", 1.0) for each in self.own]
        if self.shared.get("normalize") and not self.elects:
            if abs(sum(weights)) >= 1e-8:
                return [weight / sum(weights) for weight in weights]
            if self.method == "linear":
                raise SurgeryError(
                    f"The weights for {self.name} sum to zero, and cannot be normalised. Set normalize to false."
                )
        return weights

    @property
    def elects(self) -> bool:
        return self.method in ("ties", "dare_ties", "della", "breadcrumbs_ties")

    @property
    def excess(self) -> float:
        """How much more than one base the result holds: linear weights need not sum to one."""
        excess = sum(self.weights()) - 1 if self.method == "linear" else 0
        return excess if abs(excess) > 1e-12 else 0

    def combined(self, updates: Sequence[Tensor], bench: Bench | None = None) -> Tensor:
        if is_variance(self.name) and self.method not in INTERPOLATING:  # Merged as ratios, a variance stays positive.
            logs = [Mapped(_log_ratio, update, self.base) for update in updates]
            return Mapped(lambda _, log, base: base * np.expm1(log), replace(self, name="").combined(logs), self.base)
        if self.method == "slerp":
            first, second = combine.slerp_weights(
                Sum(self.base, updates[0]), Sum(self.base, updates[1]), self.shared["t"]
            )
            return _sum([*updates, self.base], [first, second, first + second - 1])
        if self.method == "model_stock":
            return combine.model_stock(updates, filter_wise=bool(self.shared["filter_wise"]))
        weights, factor = self.weights(), self.shared.get("lambda", 1.0)
        if self.method in ("tsv", "iso_c"):
            if not self.spectral or bench is None:
                return _sum(updates, [factor * weight / len(updates) for weight in weights])
            if self.method == "iso_c":
                return Scaled(combine.isotropic(_sum(updates, weights), bench.put), factor)
            return Scaled(combine.task_singular_vectors(list(map(Scaled, updates, weights)), bench.put), factor)
        sparse = [self._sparse(index, update) for index, update in enumerate(updates)]
        if self.elects:
            return _sum([Elected(sparse, weights, normalize=bool(self.shared["normalize"]))], [factor])
        return _sum([*sparse, self.base], [*(factor * weight for weight in weights), self.excess])

    def _sparse(self, index: int, update: Tensor) -> Tensor:
        own, seed = self.own[index], [self.seeds[0], index, self.seeds[1]]
        density = own.get("density", 1)
        if density >= 1 or isinstance(update, Zeros):
            return update
        if self.method == "ties":
            mask = sparsify.largest(update, max(1, int(density * update.size)) if density else 0)
        elif self.method.startswith("breadcrumbs"):
            mask = sparsify.without_outliers(update, density, own["gamma"])
        elif self.method.startswith("dare"):
            mask = sparsify.at_random(density, seed)
        else:
            mask = sparsify.by_rank(update, density, own["epsilon"], seed)
        return sparsify.masked(update, mask, rescale=bool(self.shared["rescale"]))


def _log_ratio(_: int, update: np.ndarray, base: np.ndarray) -> np.ndarray:
    return np.log1p(np.divide(update, base, out=np.zeros_like(base), where=base > 0).clip(-1 + 1e-7))  # type: ignore[no-any-return]


def _sum(parts: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Σ wᵢ xᵢ. A sum of adapters stays low-rank."""
    terms = [
        (part, weight) for part, weight in zip(parts, weights, strict=True) if weight and not isinstance(part, Zeros)
    ]
    if not terms:
        return Zeros(parts[0])
    factored = [
        scaled(part, weight) for part, weight in terms if isinstance(part, LowRank) and (part.is_compact or part.layer)
    ]
    if len(factored) == len(terms):
        return LowRank.stacked(factored)  # type: ignore[arg-type]
    return Weighted([part for part, _ in terms], [weight for _, weight in terms])


def _by_class(updates: Sequence[Tensor], base: Tensor) -> Tensor:
    """Each class keeps its row whole, whatever the method; experts of one class share theirs."""
    touching = sum((update.matrix() != 0).any(1).astype(int) for update in updates)
    width = base.size // base.shape[0]
    return Mapped(
        lambda start, total: total / np.maximum(touching, 1)[np.arange(start, start + total.size) // width],
        Weighted(updates, [1] * len(updates)),
    )


def depths(names: Sequence[str]) -> tuple[dict[str, float], int]:
    """Where each tensor's block lies in its stack, from 0 to 1, and the most blocks of a stack.

    Outside stacks it is 0.
    """
    places = {name: place for name in names if (place := block_of(name))}
    last: dict[str, int] = {}
    for stack, block, _ in places.values():
        last[stack] = max(last.get(stack, 0), block)
    found = {name: block / last[stack] if last[stack] else 1.0 for name, (stack, block, _) in places.items()}
    return dict.fromkeys(names, 0.0) | found, max(last.values(), default=-1) + 1


def merged(surgeries: Sequence[Surgery], recipe: Recipe, seed: int, selection: Selection) -> Surgery:
    """One surgery for each of the recipe's inputs, in its order. The last one's side files must cover them all."""
    first, method = surgeries[0], recipe.method
    target, baggage = first.target, merged_baggage(surgeries, recipe)
    whole = replace(first, baggage=baggage)
    names = [*target.tensors, *baggage.untied]
    depth, blocks = depths(names)
    if any(stated != [0, blocks] for stated in recipe.layer_ranges):
        raise SurgeryError(
            f"The recipe uses layer slicing, which is not supported: each layer_range must be [0, {blocks}]."
        )
    scopes = (recipe.parameters, *(each.parameters for each in recipe.inputs))
    filters = {text for scope in scopes for setting in scope.values() for text, _ in setting} - {"*"}
    idle = [
        f"The filter {text!r} fits no tensor." for text in sorted(filters) if not any(text in name for name in names)
    ]
    idle += [f"{name} has no effect where it is given, with {method}." for name in recipe.idle_parameters()]
    updates: dict[str, Tensor | Deferred] = {}
    for name in names:
        base = whole.base(name)
        # An input that left a tensor tied changed its alias just as much.
        parts = [
            each.updates.get(name if name in each.baggage.untied else baggage.untied.get(name, name))
            for each in surgeries
        ]
        if (
            not is_weight(name, base)
            or not base.size
            or name in baggage.whole
            or not (any(parts) or method == "linear")
        ):
            continue
        value = partial(recipe.value, tensor=name, depth=depth[name])
        shared = {key: value(key) for key in METHODS[method] if key not in PER_INPUT}
        own = [{key: value(key, owner=each) for key in METHODS[method] if key in PER_INPUT} for each in recipe.inputs]
        spectral = (
            method in ("tsv", "iso_c") and is_matrix(base.shape) and not ties.is_token_table(name, base, target.config)
        )
        # The names of a tied tensor must draw the same random mask, or they would come apart.
        draws = method.startswith(("dare", "della")) and name in target.tensors
        tied = min([name, *ties.twins(target, name)]) if draws else name
        mix = Mix(name, method, base, shared, own, (seed, zlib.crc32(os.fsencode(tied))), spectral)
        filled = [part or Zeros(base) for part in parts]
        by_class = (
            is_class_head(name)
            and b"learnt_rows" in baggage.files.get("config.json", b"")
            and method not in INTERPOLATING
        )
        streams = [part for part in filled if isinstance(part, Tensor)]
        if not any(parts) and not (mix.excess and selection.keeps(name)):
            continue
        if method in ("linear", "task_arithmetic") and len(streams) == len(filled) and not by_class:
            updates[name] = mix.combined(streams)
        else:
            cost = total(Deferred.of(part).cost for part in filled) + Cost(base.size)
            cost += factoring(base, 2 * len(filled)) if spectral else Cost()
            updates[name] = Deferred(partial(_compute, mix, filled, by_class), cost)
    return replace(
        whole,
        updates=updates,
        baggage=replace(baggage, notes=(*baggage.notes, *idle)),
        stem="+".join(
            [target.stem, *(each.stem.removeprefix(f"{target.stem}+") for each in surgeries if each.updates)]
        )[:120],
        name="+".join(each.name for each in surgeries),
        inputs=tuple(path for each in surgeries for path in each.inputs),
        own_source=frozenset(),
        adapter_layers={name: layer for each in surgeries for name, layer in each.adapter_layers.items()},
        spectral=False,
        reports_distance=False,
        # An average of two 16-bit models often lies halfway between neighbours, and one may equal the first.
        guarded=method not in INTERPOLATING,
    )


def _compute(mix: Mix, parts: Sequence[Tensor | Deferred], by_class: bool, bench: Bench) -> Outcome:
    outcomes = [Deferred.of(part).compute(bench) for part in parts]
    updates = [outcome.update for outcome in outcomes]
    tally = Tally(unrotated=max(outcome.tally.unrotated for outcome in outcomes))
    return Outcome(_by_class(updates, mix.base) if by_class else mix.combined(updates, bench), tally)
