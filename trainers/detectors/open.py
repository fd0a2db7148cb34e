"""Chooses the adapter for a checkpoint."""

import torch
import transformers

import weightsurgery as ws
from trainers.detectors.base import Detector
from trainers.detectors.detr import Detr
from trainers.detectors.grounding_dino import GroundingDino
from trainers.models import build
from weightsurgery import SurgeryError

DEFAULT_MODEL = "IDEA-Research/grounding-dino-tiny"


def open_detector(checkpoint: ws.Model, device: torch.device, image_size: int | None = None) -> Detector:
    kind = checkpoint.config.get("model_type")
    if kind == "detr":
        return Detr(
            build(checkpoint, transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING).to(device), checkpoint, image_size
        )
    if kind in ("grounding-dino", "mm-grounding-dino"):
        model = build(checkpoint, transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING)
        return GroundingDino(model.to(device), checkpoint, image_size)
    found = f"is a {kind} model" if kind else "has no config.json (name the model's folder, or add --over BASE)"
    raise SurgeryError(f"{checkpoint.label} {found}. The detectors are Grounding DINO, MM-Grounding-DINO and DETR.")
