"""Reads the class experts that the ABRA authors' code writes."""

from functools import partial, reduce

import numpy as np

from weightsurgery import documents
from weightsurgery.delta.band import Band, Probe
from weightsurgery.delta.dense import Dense
from weightsurgery.delta.finetune import Change, FineTune
from weightsurgery.delta.low_rank import LowRank
from weightsurgery.errors import SurgeryError
from weightsurgery.formats.format import Format
from weightsurgery.model.model import Model
from weightsurgery.tensors.precision import Values
from weightsurgery.tensors.tensor import MemoryTensor, Tensor

_SKETCHES = 8
# Their sketch is of the trained update, of which the band keeps all but rounding and a little leakage.
_SKETCH_TOLERANCE = 0.05


def recognises(file: Model) -> bool:
    endings = (".band", ".delta") if "abra" in file.metadata else ()
    return any(".svft_layer." in name or name.endswith((".sketch", *endings)) for name in file.tensors)


def read(file: Model) -> FineTune:
    try:
        return _read_factors(file) if any(".svft_layer." in name for name in file.tensors) else _read_compact(file)
    except (KeyError, ValueError, IndexError) as error:
        raise SurgeryError(f"{file.label} is an incomplete or corrupt ABRA class expert ({error!r}).") from None


def _read_factors(file: Model) -> FineTune:
    """τ = u s v, and the parent's weight is u s_pre v."""
    changes = {name: Change(tensor) for name, tensor in file.tensors.items() if ".svft_layer." not in name}
    layers = dict.fromkeys(name.partition(".svft_layer.")[0] for name in file.tensors if ".svft_layer." in name)
    for layer in layers:
        u, s_pre, s, v = (file.tensors[f"{layer}.svft_layer.{part}"] for part in ("u", "s_pre", "s", "v"))
        label, shape = f"{layer} in {file.label}", (u.shape[0], v.shape[1])
        update, parent = (
            LowRank(label, shape, u, MemoryTensor(label, _square(core) @ v.matrix())) for core in (s, s_pre)
        )
        changes[f"{layer}.weight"] = Change(update=update, parent=parent)
    return FineTune(file.stem, file, changes, spectral=True)


def _square(core: Tensor) -> Values:
    return np.diag(core.matrix()[:, 0]) if len(core.shape) == 1 else core.matrix()


def _read_compact(file: Model) -> FineTune:
    record = documents.parse(file.metadata.get("abra", "{}"), f"The abra metadata of {file.label}")
    changes = {}
    for name, tensor in file.tensors.items():
        layer, _, part = name.rpartition(".")
        if part == "delta":
            changes[f"{layer}.weight"] = Change(update=Dense(tensor))
        elif part == "band":
            off_diag, sketch = record["off_diag"], file.tensors[f"{layer}.sketch"].matrix().reshape(-1)
            if type(off_diag) is not int or off_diag < 0 or sketch.size != _SKETCHES:
                raise ValueError(f"off_diag or the sketch of {layer} is not valid")
            # The file does not give the layer's shape: binding takes the parent's.
            probe = Probe(sketch, partial(sketch_vectors, layer), _SKETCH_TOLERANCE)
            band = Band(tensor.label, (), tensor.matrix().reshape(-1), off_diag, probe)
            changes[f"{layer}.weight"] = Change(update=band)
        elif part != "sketch" or not {f"{layer}.band", f"{layer}.delta"} & file.tensors.keys():
            raise ValueError(f"{name} belongs to no band or delta")
    return FineTune(file.stem, file, changes, spectral=any(name.endswith(".band") for name in file.tensors))


def sketch_vectors(layer: str, rows: int, columns: int) -> tuple[Values, Values]:
    """The y and x of a layer's sketch yᵀ τ x: float64 normals from torch's generator, seeded by the name."""
    generator = np.random.RandomState(reduce(lambda seed, byte: (seed * 131 + byte) % (2**31 - 1), layer.encode(), 0))
    x = _torch_normals(generator, _SKETCHES * columns).reshape(_SKETCHES, columns)
    return _torch_normals(generator, _SKETCHES * rows).reshape(_SKETCHES, rows), x


def _torch_normals(generator: "np.random.RandomState", count: int) -> Values:
    """What torch.randn draws from the same Mersenne Twister: Box–Muller in groups of 16, the last group drawn anew."""

    def uniforms(size: int) -> Values:
        high, low = generator.randint(1 << 32, size=(size, 2), dtype=np.uint32).astype(np.uint64).T
        return ((high << 32 | low) & (2**53 - 1)) * 2.0**-53  # type: ignore[no-any-return]

    def transform(groups: Values) -> Values:
        radius, angle = np.sqrt(-2 * np.log(1 - groups[:, :8])), 2 * np.pi * groups[:, 8:]
        return np.hstack([radius * np.cos(angle), radius * np.sin(angle)]).reshape(-1)

    values = uniforms(count)
    full = count - count % 16
    values[:full] = transform(values[:full].reshape(-1, 16))
    if full < count:
        values[-16:] = transform(uniforms(16)[None])
    return values


FORMAT = Format("abra", recognises, read)
