"""Training speed against direct implementations: python -m benchmarks.throughput {abra,samo} DATA

Both sides get the same images, model, batch size, epochs and precision, in one process.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from benchmarks.samo import STAGE_1
from trainers.abra.experts import train_class
from trainers.data.dataset import Dataset
from trainers.data.images import decode
from trainers.data.open import open_dataset
from trainers.samo.adapt import SamoSettings, samo_task, train_samo
from trainers.samo.gate import dice_loss, gate_targets
from trainers.samo.network import grid_of
from trainers.samo.source import train_source
from weightsurgery import open_model

DETR, SIZE, EPOCHS = "facebook/detr-resnet-50", 320, 12


class NaiveSVFT(nn.Module):
    """Rebuilds U (Σ + masked C) Vᵀ on every call, from a dense C."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.u, self.s, self.vt = torch.linalg.svd(layer.weight.detach(), full_matrices=False)
        index = torch.arange(len(self.s))
        self.mask, self.bias = (index[:, None] - index).abs() <= 2, layer.bias
        self.core = nn.Parameter(torch.zeros(len(index), len(index)))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(inputs, self.u @ (self.s.diag() + self.core * self.mask) @ self.vt, self.bias)


def plain_svft_loop(data: Dataset, bf16: bool) -> float:
    model = transformers.DetrForObjectDetection.from_pretrained(DETR, auxiliary_loss=True).eval().requires_grad_(False)
    processor = transformers.AutoImageProcessor.from_pretrained(
        DETR, size={"shortest_edge": SIZE, "longest_edge": SIZE * 1333 // 800}
    )
    for name, layer in list(model.model.encoder.named_modules()):
        if isinstance(layer, nn.Linear):
            model.model.encoder.set_submodule(name, NaiveSVFT(layer))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser, notes, start = (
        torch.optim.AdamW(trained, 1e-2, weight_decay=0),
        data.as_coco()["annotations"],
        time.monotonic(),
    )
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(data.pictures)).split(4):
            pictures = [data.pictures[index] for index in batch]
            boxes = [
                {"image_id": p.id, "annotations": [n | {"category_id": 3} for n in notes if n["image_id"] == p.id]}
                for p in pictures
            ]
            with torch.autocast("cpu", enabled=bf16):
                loss = model(**processor(list(map(decode, pictures)), boxes, return_tensors="pt")).loss
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(trained, 0.1)
            optimiser.step()
    return EPOCHS * len(data.pictures) / (time.monotonic() - start)


def abra(data: Dataset, folder: Path, precision: str) -> tuple[float, float]:
    """On landscape images only, so that neither side pads more than the other."""
    cars = data.relabelled({"car": "car"}).with_targets()
    cars = replace(
        cars, pictures=[picture for picture in cars.pictures if (picture.width, picture.height) == (480, 270)][:8]
    )
    ours = train_class(
        DETR,
        data=cars,
        classes="car",
        out=folder / "car.safetensors",
        image_size=SIZE,
        precision=precision,
        device="cpu",
    )
    return ours.run.examples_per_second, plain_svft_loop(cars, precision == "bf16")


def direct_samo_loop(base: Path, data: Dataset, settings: SamoSettings) -> float:
    """One phase after another, each running the base detector and the shared layers for itself.

    The teacher labels once.
    """
    task: Any = samo_task(open_model(base), data.pictures, settings, torch.device("cpu"))
    student, teacher, rng = task.student, task.teacher, np.random.default_rng(0)
    first = [*student.backbone.parameters(), *student.rpn.parameters(), *student.roi_heads.parameters()]
    owners = [[*first, *student.experts[0].parameters()], student.experts[1].parameters(), student.gate.parameters()]
    optimisers, start = [torch.optim.Adam(own, 1e-4, weight_decay=1e-4) for own in owners], time.monotonic()
    for _ in range(settings.epochs):
        for indices in rng.permutation(task.count).reshape(-1, 2):
            views = task.load(indices.tolist(), rng)
            for phase, optimiser in enumerate(optimisers):
                with torch.autocast("cpu", enabled=settings.precision == "bf16"):
                    with torch.no_grad():
                        spectra = task.base([view.weak for view in views])
                        if phase == 0:
                            found = teacher([view.weak for view in views])
                    images, shared = student.shared([view.strong for view in views])
                    if phase < 2:
                        labels = [
                            {key: each[key][each["scores"] >= task.scores[phase]] for key in ("boxes", "labels")}
                            for each in found
                        ]
                        loss = torch.stack(
                            [*student.losses(images, student.experts[phase](shared), labels).values()]
                        ).sum()
                    else:
                        intervals, grid = settings.units().intervals, grid_of(images)
                        targets = torch.stack(
                            [gate_targets(each["boxes"], each["scores"], intervals, grid) for each in spectra]
                        )
                        loss = dice_loss(student.gate(shared.detach(), grid), targets)
                student.zero_grad()
                loss.backward()
                optimiser.step()
            task.after_step(0, 10_000)
    return float(settings.epochs * task.count / (time.monotonic() - start))


def samo(data: Dataset, folder: Path, precision: str) -> tuple[float, float]:
    """With a low threshold, every image has pseudo-labels, and neither side can skip one."""
    data = replace(data, pictures=data.pictures[:6])
    base = train_source(data=data, out=folder / "base.safetensors", **STAGE_1 | {"max_steps": 2}).out  # type: ignore[arg-type]
    settings: dict[str, Any] = {"scores": (0.02, 0.01), "precision": precision, "device": "cpu", "ema": 0.999}
    images = [picture.path for picture in data.pictures]
    # Both sides use the same kernels, which are compiled on first use. Neither should pay for that.
    train_samo(base, images=images, out=folder / "warm-up.safetensors", epochs=1, **settings)
    ours = train_samo(base, images=images, out=folder / "samo.safetensors", **settings)
    return ours.run.examples_per_second, direct_samo_loop(base, data, SamoSettings(**settings))


def main() -> None:
    cases: dict[str, Callable[[Dataset, Path, str], tuple[float, float]]] = {"abra": abra, "samo": samo}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=list(cases))
    parser.add_argument("data", type=Path, help="DhakaAI for abra, BCCD for samo")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours, direct = cases[given.case](open_dataset(given.data), Path(folder), given.precision)
    print(f"{given.case}, {given.precision}: {ours:.1f} images a second against {direct:.1f}, {ours / direct:.2f}×")


if __name__ == "__main__":
    main()
