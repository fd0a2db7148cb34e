"""Finds the detectors of this package, and opens a checkpoint as whichever of them it is."""

import importlib
import pkgutil
from functools import cache

import torch

import weightsurgery as ws
from trainers import detectors
from trainers.detectors.base import Detector
from weightsurgery import SurgeryError

DEFAULT_MODEL = "IDEA-Research/grounding-dino-tiny"


@cache
def all_detectors() -> dict[str, type[Detector]]:
    """By the `model_type` of their configs."""
    names = (each.name for each in pkgutil.iter_modules(detectors.__path__))
    modules = (importlib.import_module(f"{detectors.__name__}.{name}") for name in names)
    classes = [module.DETECTOR for module in modules if hasattr(module, "DETECTOR")]
    return {model_type: each for each in classes for model_type in each.model_types}


def is_detector(checkpoint: ws.Model) -> bool:
    """Whether `open_detector` knows its kind."""
    return str(checkpoint.config.get("model_type")) in all_detectors()


def open_detector(checkpoint: ws.Model, device: torch.device, image_size: int | None = None) -> Detector:
    """The checkpoint as a frozen detector on the device. `image_size` overrides the short side of its inputs."""
    kind = checkpoint.config.get("model_type")
    if not is_detector(checkpoint):
        found = f"is a {kind} model" if kind else "has no config.json (name the model's folder, or add --over BASE)"
        raise SurgeryError(f"{checkpoint.label} {found}. The detectors are: {', '.join(all_detectors())}.")
    detector = all_detectors()[str(kind)]
    return detector(detector.build_model(checkpoint).to(device), checkpoint, image_size)
