"""What can be known of the weights that an adapter was made on: from a sketch in the file, or from the named base."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from weightsurgery import documents
from weightsurgery.delta.relatedness import matching_matrices
from weightsurgery.errors import SurgeryError
from weightsurgery.formats import hub
from weightsurgery.formats.checkpoint.reader import open_weights
from weightsurgery.model.model import Model
from weightsurgery.model.names import ending_of
from weightsurgery.model.weight import Weight
from weightsurgery.tensors import compare
from weightsurgery.tensors.precision import Values

SKETCH_KEY = "weightsurgery.base"
_MATRICES, _SIGNS = 16, 512


def sketch(base: Model) -> str:
    """The signs of a few values of a few matrices, which related models share and others do not."""
    matrices = [weight for weight in base.structure.weights.values() if weight.is_matrix and weight.is_trainable]
    return documents.compact(
        {
            weight.name: {"shape": weight.shape, "signs": np.packbits(_signs(weight)).tobytes().hex()}
            for weight in compare.spread(matrices, _MATRICES)
        }
    )


def _signs(weight: Weight) -> Values:
    return compare.sample(weight, _SIGNS) > 0


def likeness(metadata: Mapping[str, str], base_name: str | None, source: Model) -> float | None:
    """The median cosine between the source and the adapter's own base. None if nothing is known of that."""
    if SKETCH_KEY in metadata:
        return _to_sketch(documents.parse(metadata[SKETCH_KEY], "The sketch of the adapter's base"), source)
    if not base_name or not isinstance(base_name, str) or base_name == source.label:
        return None
    try:
        place = Path(base_name) if os.path.isdir(base_name) else hub.cached(base_name)  # noqa: PTH112
        if place is None or (source.paths and place.samefile(source.paths[0])):
            return None
        return compare.median_cosine(matching_matrices(open_weights(place, "base"), source))
    except (SurgeryError, OSError):  # A quantized or incomplete copy is no evidence.
        return None


def _to_sketch(entries: documents.Document, source: Model) -> float | None:
    by_ending: dict[tuple[str, ...], list[Weight]] = {}
    for name, weight in source.structure.named.items():
        by_ending.setdefault(ending_of(name), []).append(weight)
    cosines = []
    for name, entry in entries.items():
        same = [own for own in by_ending.get(ending_of(name), ()) if name.endswith(own.name) or own.name.endswith(name)]
        same = [own for own in same if own.name == name] or same
        try:
            if len(same) == 1 and list(same[0].shape) == entry["shape"]:
                signs = _signs(same[0])
                stated = np.unpackbits(np.frombuffer(bytes.fromhex(entry["signs"]), np.uint8), count=signs.size)
                # For normally distributed weights, the angle between two matrices is π times the share that disagree.
                cosines.append(float(np.cos(np.pi * np.mean(signs != stated))))
        except (KeyError, TypeError, ValueError):
            raise SurgeryError("The sketch of the adapter's base is corrupt. Fetch or make it again.") from None
    return compare.median(cosines)
