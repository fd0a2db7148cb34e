"""ABRA's Table 1 with pretrained DETR on DhakaAI street scenes: python -m benchmarks.abra {choose,table} DATA WORK

`choose` compares shifts and settings on recordings held out of train.json. `table` trains on all of train.json with
the choices below, and reports on val.json. Both resume.
"""

import argparse
import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainers.abra import protocol
from trainers.abra.protocol import Domain, Experiment, Recipe
from trainers.data.dataset import Dataset
from trainers.data.open import open_dataset
from trainers.data.shift import shift
from trainers.evaluation.sweep import sweep
from trainers.recipes import DataSpec, Workspace
from weightsurgery.toolkit import documents

CLASSES = ["three_wheeler", "motorbike", "van"]
HELD_OUT = ("seq13",)
SHIFTS = ["fog-0.7", "fog-1.0", "night-0.9", "night-1.2"]
SHIFT, DOMAIN_RATE = "night-1.2", 1e-4
TRIALS = ["{}", '{"lr": 0.003}', '{"batch_size": 2, "head_lr": 0.01}']


def schedule(epochs: int) -> dict[str, Any]:
    return {"epochs": epochs, "lr_drops": [epochs - 1]}


def shifted(data: Path | Dataset, name: str, folder: Path) -> Path:
    kind: Any
    kind, strength = name.split("-")
    return next(folder.glob("*.json"), None) or shift(data, kind, strength=float(strength), out=folder)


def recipe(train: Path, test: Path, shifts: list[str], work: Path, **changes: Any) -> Recipe:
    targets = {
        name: Domain(
            train=DataSpec(data=shifted(DataSpec(data=train, half=1).open(work), name, work / f"{name}-{train.stem}")),
            test=DataSpec(data=shifted(test, name, work / f"{name}-{test.stem}")),
        )
        for name in shifts
    }
    settings: dict[str, Any] = {
        "model": "facebook/detr-resnet-50",
        "classes": CLASSES,
        "prompts": {"motorbike": "motorcycle"},
        "zero_shot_prompts": {"three_wheeler": "car", "van": "car"},
        "everywhere": {"image_size": 320, "precision": "bf16", "cache": str(work / "features")},
        "domain_expert": schedule(4),
        "class_expert": schedule(4),
        "fda": {"epochs": 1, "lr_drops": [], "lr": 3e-3},
        "refine": {"epochs": 3},
    }
    return Recipe(source=DataSpec(data=train, half=0), targets=targets, **settings | changes)


def held_out(data: Path, work: Path) -> list[Path]:
    """train.json as two files: the recordings to train on, and those to choose on."""
    whole, paths = open_dataset(data / "train.json"), [work / "fit.json", work / "held.json"]
    for path, held in zip(paths, (False, True), strict=True):
        part = replace(whole, pictures=[p for p in whole.pictures if (p.extra["sequence"] in HELD_OUT) == held])
        path.write_text(documents.compact(part.as_coco([str(picture.path) for picture in part.pictures])))
    return paths


def trial(data: Path, work: Path, name: str, rate: float) -> Experiment:
    fit, held = held_out(data, work)
    chosen = recipe(fit, held, [name], work, domain_expert={**schedule(4), "lr": rate})
    return Experiment(chosen, work, Workspace(work / f"choose-{rate}"), name, 0)


def choose_shift(experiment: Experiment) -> str:
    experiment.domain_expert(of_target=True)
    source, own = experiment.domain_gap()
    return f'AP50 on "object" {source:.1f} for the source domain expert, {own:.1f} for its own'


def choose_class_settings(experiment: Experiment, settings: str) -> str:
    """By the first class."""
    source, target = (experiment.domain_expert(of_target=own) for own in (False, True))
    expert = experiment.expert(settings, lambda: source, CLASSES[:1], **json.loads(settings))
    result = sweep(
        expert,
        source=source,
        target=target,
        data=experiment.test_data,
        methods=["teleport"],
        scales=[0.75, 1],
        **experiment.recipe.everywhere,
    )
    return "; ".join(f"{each['method']} ×{each['scale']} {each['AP50']:.1f}" for each in result.candidates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["choose", "table"])
    parser.add_argument("data", type=Path, help="the folder with train.json, val.json and images/")
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2], help="processes may share the seeds out")
    parser.add_argument("--shifts", nargs="*", default=SHIFTS)
    parser.add_argument("--domain-rates", type=float, nargs="*", default=[1e-4, 3e-4])
    parser.add_argument("--trials", nargs="*", default=TRIALS, help="class expert settings to compare, each as JSON")
    given = parser.parse_args()
    data, work = given.data.resolve(), given.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    if given.stage == "choose":
        for name, rate in itertools.product(given.shifts, given.domain_rates):
            print(f"{name}, domain lr {rate}: {choose_shift(trial(data, work, name, rate))}", flush=True)
        for settings in given.trials:
            print(f"{settings}: {choose_class_settings(trial(data, work, SHIFT, DOMAIN_RATE), settings)}", flush=True)
    else:
        chosen = recipe(data / "train.json", data / "val.json", [SHIFT], work, seeds=given.seeds)
        print(protocol.run(chosen, work, work / "table"))


if __name__ == "__main__":
    main()
