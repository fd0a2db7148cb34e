"""Runs a detector's frozen stem once per image."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from trainers.data.dataset import Picture
from trainers.detectors.base import Detector, Features
from trainers.failures import writing
from trainers.runtime import Runtime
from weightsurgery import SurgeryError
from weightsurgery.toolkit import Destination, machine_memory


class FeatureCache:
    """Keeps features in up to a quarter of the memory, and in `folder` if given, where other runs find them too."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._kept: dict[str, Features] = {}
        self._room = machine_memory() // 4

    def __contains__(self, key: str) -> bool:
        return key in self._kept or (self.folder is not None and (self.folder / f"{key}.safetensors").exists())

    def get(self, key: str, compute: Callable[[], Features], processes: int) -> Features:
        """The features under `key`, computed if need be. So many `processes` share the memory."""
        if key in self._kept:
            return self._kept[key]
        file = self.folder / f"{key}.safetensors" if self.folder else None
        if file and file.exists():
            try:
                features = [tensor.clone() for _, tensor in sorted(load_file(file).items())]
            except SafetensorError:
                raise SurgeryError(f"The cached {file} is damaged. Delete it, and repeat the command.") from None
        else:
            features = [tensor.contiguous().cpu() for tensor in compute()]
            if file:
                remedy = "Free some space there or leave --cache out, then repeat the command."
                with writing(file, remedy), Destination(file, force=True).staged() as draft:
                    draft.write_bytes(save({str(level): tensor for level, tensor in enumerate(features)}))
        self._room -= processes * sum(tensor.nbytes for tensor in features)
        if self._room > 0:
            self._kept[key] = features
        return features


class CachedStem:
    """A detector's stem behind a cache. Keys cover the stem's weights, the image and all that is done to it."""

    def __init__(self, detector: Detector, runtime: Runtime, cache: FeatureCache | None) -> None:
        self._detector, self._runtime = detector, runtime
        modules = torch.nn.ModuleList(detector.stem_modules())
        self._frozen = not any(parameter.requires_grad for parameter in modules.parameters())
        self._cache = cache if self._frozen else None
        digest = hashlib.sha256(repr((detector.preprocessing, runtime.bf16)).encode())
        if self._cache is not None:
            for tensor in modules.state_dict().values():
                digest.update(tensor.cpu().contiguous().numpy().data)
        self._salt = digest.hexdigest()

    def key(self, picture: Picture, style: object = None) -> str:
        """The cache's key for a picture. `style` describes any restyling of it."""
        status = picture.path.stat()
        described = (
            self._salt,
            str(picture.path.resolve()),
            status.st_size,
            status.st_mtime_ns,
            picture.upright,
            style,
        )
        return hashlib.sha256(repr(described).encode()).hexdigest()[:32]

    def has(self, key: str | None) -> bool:
        return self._cache is not None and key is not None and key in self._cache

    def features(self, key: str | None, pixels: torch.Tensor | None) -> Features:
        """One image's features. `pixels` may be None if `has(key)`. An image that changes each time has no key."""

        def compute() -> Features:
            assert pixels is not None
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self._frozen):
                return self._detector.stem(pixels.to(self._runtime.device))

        if self._cache is None or key is None:
            return compute()
        return [level.to(self._runtime.device) for level in self._cache.get(key, compute, self._runtime.processes)]
