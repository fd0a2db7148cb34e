"""The ways in which linear algebra can run."""

import pytest
import torch

from weightsurgery.engine.device import Device


def shrink_panels(monkeypatch):
    """Makes small matrices take the path of huge ones: read in panels, multiplied in tiles, and never kept."""
    for name, size in {"PANEL_ROWS": 16, "PANEL_SIZE": 1, "TILE": 13, "KEPT_SIZE": 0}.items():
        monkeypatch.setattr(f"weightsurgery.linalg.panels.{name}", size)
    monkeypatch.setattr("weightsurgery.tensors.matrices.PANEL_SIZE", 1)


CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))

every_device = pytest.mark.parametrize("device", ["cpu", Device("cpu"), CUDA], ids=["numpy", "torch", "cuda"])
