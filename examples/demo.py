"""ABRA in miniature, offline: a shape learnt by day is moved to a model that has only ever seen fog.

A small network classifies pictures that this script draws. Its two domain experts learn three common shapes, one
by day and one in fog. The day expert then learns a fourth shape, the cross, as an SVFT residual. No foggy cross is
ever trained on, yet `ws` gives the fog expert that class.
"""

import copy
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from weightsurgery.nn import SVFT

SIZE, COMMON, CROSS = 16, 3, 3
Pictures = tuple[torch.Tensor, torch.Tensor]


def draw(count: int, classes: int, *, fog: bool) -> Pictures:
    """Discs, frames, bars and crosses at random places. Fog brightens them, fades them and adds grain."""
    labels = torch.randint(classes, (count,))
    grid = torch.arange(SIZE) - (SIZE - 1) / 2
    y = (grid[:, None] - 5 * (torch.rand(count, 1, 1) - 0.5)).abs()
    x = (grid - 5 * (torch.rand(count, 1, 1) - 0.5)).abs()
    radius, reach = 3.5 + 1.5 * torch.rand(count, 1, 1), torch.maximum(x, y)
    shapes = [x.hypot(y) < radius, (reach < radius) & (reach > radius - 1.5), (x < radius) & (y < 1.3)]
    shapes.append((reach < radius) & (torch.minimum(x, y) < 1.1))
    images = torch.stack(shapes)[labels, torch.arange(count)].float()
    if fog:
        images = 0.55 + 0.45 * images + 0.1 * torch.randn_like(images)
    return (images + 0.05 * torch.randn_like(images))[:, None], labels


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(32, 48, 3, stride=2, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten()),
        *(nn.Linear(48, 96), nn.ReLU(), nn.Linear(96, CROSS + 1)),
    )


def train(
    model: nn.Module, parameters: Iterable[nn.Parameter], *, classes: int, fog: bool, steps: int, rate: float
) -> None:
    optimiser = torch.optim.Adam(parameters, rate)
    for _ in range(steps):
        images, labels = draw(64, classes, fog=fog)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images)[:, :classes], labels).backward()
        optimiser.step()


def report(title: str, path: Path, pictures: Pictures) -> None:
    model, (images, labels) = network(), pictures
    model.load_state_dict(load_file(path))
    right = (model(images).argmax(1) == labels).float()
    print(f"{title:<24}{right[labels == CROSS].mean():>10.1%}{right.mean():>13.1%}")


def main(folder: Path) -> None:
    torch.manual_seed(0)
    print("Training a base model, its day and fog experts, and the cross as a residual of the day expert.")
    base = network()
    train(base, base.parameters(), classes=COMMON, fog=False, steps=300, rate=2e-3)
    day, fog = copy.deepcopy(base), copy.deepcopy(base)
    for name, expert in (("day", day), ("fog", fog)):
        train(expert, expert[:3].parameters(), classes=COMMON, fog=name == "fog", steps=400, rate=2e-3)  # type: ignore[index]
        save_file(expert.state_dict(), folder / f"{name}.safetensors")
    svft = SVFT(day, exclude="0.weight")
    train(day, svft.parameters(), classes=CROSS + 1, fog=False, steps=400, rate=1e-2)
    svft.save(folder / "cross.safetensors")

    move = "--src day.safetensors --tgt fog.safetensors"
    commands = {method: f"{method} {move}" for method in ("teleport", "analogy", "paramdelta")}
    for name, command in {"apply": "apply --base day.safetensors", **commands}.items():
        arguments = f"{command} --residual cross.safetensors -o {name}.safetensors"
        print(f"\n$ ws {arguments}", flush=True)
        subprocess.run([sys.executable, "-m", "weightsurgery", *arguments.split()], cwd=folder, check=True)

    foggy = draw(4000, CROSS + 1, fog=True)
    print(f"\n{'Accuracy in fog':<24}{'crosses':>10}{'all shapes':>13}")
    for title, name in {
        "fog expert": "fog",
        "day expert + cross": "apply",
        **{name: name for name in commands},
    }.items():
        report(title, folder / f"{name}.safetensors", foggy)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
