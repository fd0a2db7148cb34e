"""The SAMO paper's experiments, from a recipe: python -m trainers.samo.protocol RECIPE --root DATA -o WORK"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from pydantic import Field

import weightsurgery as ws
from trainers.config import Config
from trainers.data.dataset import Dataset
from trainers.evaluation.evaluate import evaluate
from trainers.recipes import DataSpec, Workspace, command_for, markdown, mean_and_std
from trainers.samo.adapt import SamoSettings, train_samo
from trainers.samo.source import train_source
from weightsurgery.toolkit import Document

ORACLE = "Trained on the target's labels"


class Domain(Config, frozen=True):
    train: list[DataSpec]
    test: DataSpec


class Recipe(Config, frozen=True):
    source: Domain
    target: Domain
    classes: list[str]
    seeds: list[int] = Field(default_factory=lambda: [0, 1, 2])
    margins: list[float] = Field(default_factory=lambda: [-0.3, 0.0, 0.3, 0.9])
    everywhere: Document = Field(default_factory=dict)
    """Settings for all training and evaluation: precision, device."""
    stage_1: Document = Field(default_factory=dict)
    stage_2: Document = Field(default_factory=dict)


class Experiment:
    def __init__(self, recipe: Recipe, root: Path, work: Workspace, seed: int) -> None:
        work.require_settings("recipe", recipe.model_dump(mode="json", exclude={"seeds", "margins"}))
        self.recipe, self.work, self.seed = recipe, work, seed
        self.source, self.target = (self._joined(domain.train, root) for domain in (recipe.source, recipe.target))
        self.tests = {"source": recipe.source.test.open(root), "target": recipe.target.test.open(root)}

    def _joined(self, specs: list[DataSpec], root: Path) -> Dataset:
        parts = [spec.open(root) for spec in specs]
        parts = [
            part.relabelled(dict(zip(part.find(self.recipe.classes), self.recipe.classes, strict=True)))
            for part in parts
        ]
        return replace(parts[0], pictures=[picture for part in parts for picture in part.pictures])

    def _model(self, name: str, make: Any, *given: Any, **settings: Any) -> Path:
        make = partial(make, *given, seed=self.seed, **self.recipe.everywhere, **settings)
        return self.work.model(f"seed-{self.seed}/{name}.safetensors", make)

    def supervised(self, name: str, data: Dataset) -> Path:
        return self._model(name, train_source, data=data, **self.recipe.stage_1)

    def adapted(self, name: str, base: Path, **changes: Any) -> Path:
        images = [picture.path for picture in self.target.pictures]
        return self._model(name, train_samo, base, images=images, **self.recipe.stage_2 | changes)

    def rows(self) -> Iterator[tuple[str, Path, Document]]:
        base = self.supervised("base", self.source)
        yield "Source only", base, {}
        samo = self.adapted("samo", base)
        yield "SAMO", samo, {}
        yield from (
            (f"Expert {index}", samo, {"expert": index}) for index in range(self.recipe.stage_2.get("experts", 2))
        )
        yield (
            "Merged experts",
            self.work.model(f"seed-{self.seed}/merged.safetensors", partial(ws.merge_experts, samo)),
            {},
        )
        yield from ((f"SAMO, gate margin {margin:g}", samo, {"gate_margin": margin}) for margin in self.recipe.margins)
        # The baseline gets the first expert's threshold and the last one's, since either may suit it better.
        scores = SamoSettings.resolve(**self.recipe.stage_2).lowest_scores()
        for row, name, score in (
            ("Mean teacher", "mean-teacher", scores[0]),
            ("Mean teacher, lowest score", "eager-teacher", scores[-1]),
        ):
            yield row, self.adapted(name, base, experts=1, scores=[score], intervals=[(0.0, 1.1)]), {}
        yield ORACLE, self.supervised("labelled", self.target), {}

    def score(self, row: str, model: Path, **settings: Any) -> dict[str, float]:
        """AP50 on each domain."""

        def measure(data: Dataset) -> Document:
            return evaluate(
                model, data=data, classes=self.recipe.classes, **self.recipe.everywhere, **settings
            ).as_json()

        place = f"seed-{self.seed}/scores/{row}"
        return {
            domain: self.work.score(f"{place} - {domain}", partial(measure, data))["AP50"]
            for domain, data in self.tests.items()
        }


def run(recipe: Recipe, root: Path, folder: Path) -> str:
    """Run whatever is not done yet, and return the table in Markdown."""
    experiments = (Experiment(recipe, root, Workspace(folder), seed) for seed in recipe.seeds)
    seeds = [{row: each.score(row, model, **settings) for row, model, settings in each.rows()} for each in experiments]
    floor, ceiling = (mean(seed[row]["target"] for seed in seeds) for row in ("Source only", ORACLE))

    def cells(row: str) -> list[str]:
        closed = (
            f"{(mean(seed[row]['target'] for seed in seeds) - floor) / (ceiling - floor):.0%}"
            if ceiling > floor
            else "-"
        )
        return [row, *(mean_and_std(seed[row][domain] for seed in seeds) for domain in ("source", "target")), closed]

    return markdown(["AP50", "Source", "Target", "Gap closed"], map(cells, seeds[0]))


if __name__ == "__main__":
    command_for(Recipe, run, __doc__)()
