"""SAMO's Table 1 on the BCCD blood cell images: python -m benchmarks.samo {choose,table} DATA WORK

`choose` compares shifts and settings on val.json. `table` uses the choices below, and reports on test.json. The
source and the target train on disjoint halves of train.json. Both resume.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from benchmarks.abra import shifted
from trainers.recipes import DataSpec, Workspace
from trainers.samo import protocol
from trainers.samo.protocol import Domain, Experiment, Recipe

SHIFT = "night-0.5"
STAGE_1 = {"backbone": "resnet18", "image_size": 224, "rois": 32, "roi_size": 7, "anchors": [20, 40, 64, 100]}
STAGE_1 |= {"epochs": 10, "lr_drops": [8], "lr": 3e-4, "warmup_steps": 30}
# A detector trained this briefly scores almost nothing above 0.9, so the paper's thresholds are scaled down.
STAGE_2: dict[str, Any] = {"scores": [0.4, 0.15], "intervals": [[0.5, 1.1], [0.05, 0.5]], "uncertain": 0.03}
STAGE_2 |= {"epochs": 4, "lr": 3e-5}


def recipe(data: Path, test: str, shift: str, work: Path, **changes: Any) -> Recipe:
    halves = [DataSpec(data=data / "train.json", half=half) for half in (0, 1)]
    target = Domain(
        train=[DataSpec(data=shifted(halves[1].open(work), shift, work / f"{shift}-train"))],
        test=DataSpec(data=shifted(data / f"{test}.json", shift, work / f"{shift}-{test}")),
    )
    source = Domain(train=halves[:1], test=DataSpec(data=data / f"{test}.json"))
    settings: dict[str, Any] = {
        "everywhere": {"precision": "bf16"},
        "stage_1": STAGE_1,
        "stage_2": STAGE_2,
        "margins": [-0.3, 0, 0.3],
    }
    return Recipe(source=source, target=target, classes=["RBC", "WBC", "Platelets"], **settings | changes)


def choose(data: Path, work: Path, shifts: list[str], trials: list[str]) -> None:
    base = None
    for shift in shifts:
        experiment = Experiment(
            recipe(data, "val", shift, work, stage_2={}), work, Workspace(work / f"choose-{shift}"), 0
        )
        base = base or experiment.supervised("base", experiment.source)
        print(shift, "source only:", experiment.score("Source only", base), flush=True)
        for trial in trials:
            model = experiment.adapted(trial, base, **STAGE_2 | json.loads(trial))
            for row, settings in {"SAMO": {}, "expert 1": {"expert": 1}}.items():
                print(shift, trial, row, experiment.score(f"{trial} {row}", model, **settings), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["choose", "table"])
    parser.add_argument("data", type=Path, help="the folder with train.json, val.json, test.json and images/")
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2], help="processes may share the seeds out")
    parser.add_argument("--shifts", nargs="*", default=[SHIFT])
    parser.add_argument("--trials", nargs="*", default=["{}"], help="stage 2 settings to compare, each as JSON")
    given = parser.parse_args()
    data, work = given.data.resolve(), given.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    if given.stage == "choose":
        choose(data, work, given.shifts, given.trials)
    else:
        print(protocol.run(recipe(data, "test", SHIFT, work, seeds=given.seeds), work, work / "table"))


if __name__ == "__main__":
    main()
