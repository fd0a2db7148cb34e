"""Settings and helpers that the trainers' tests share."""

import sys
from pathlib import Path

import torch

import weightsurgery as ws
from trainers.detectors.criterion import Target
from trainers.samo.files import load_network

CPU = torch.device("cpu")
EXAMPLES = Path(__file__).parents[2] / "examples"
DETECTOR_KINDS = ["grounding-dino", "mm-grounding-dino", "detr"]
TARGETS = [Target(torch.tensor([1, 0]), torch.tensor([[0.3, 0.4, 0.2, 0.3], [0.7, 0.5, 0.2, 0.6]]))] * 2
SMALL = {"backbone": "resnet18", "weights": "none", "image_size": 64, "rois": 8, "roi_size": 4, "max_steps": 2}
"""Settings for a quick `train_source`."""
EAGER = {"scores": (0.02, 0.01), "max_steps": 2, "ema": 0.5}
"""Settings for a quick `train_samo`, which gets pseudo-labels from a detector that is hardly trained."""


def network_of(path):
    return load_network(ws.open_model(path), CPU)


def torchrun(processes):
    """The start of a command line that runs so many processes on this machine."""
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(processes), *rendezvous]
