"""The ABRA paper's experiments, from a recipe: python -m trainers.abra.protocol RECIPE --root DATA -o WORK"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

import weightsurgery as ws
from trainers.abra.experts import train_class, train_domain
from trainers.config import Config
from trainers.data.dataset import OBJECT
from trainers.detectors.registry import DEFAULT_MODEL
from trainers.evaluation.evaluate import evaluate
from trainers.recipes import DataSpec, Workspace, command_for, markdown, mean_and_std
from trainers.refine.run import refine
from trainers.refine.settings import RefineSettings
from weightsurgery import SurgeryError
from weightsurgery.toolkit import Destination, Document, moved_model

_REFINE_IMAGES = 256


class Domain(Config, frozen=True):
    train: DataSpec
    test: DataSpec


class Recipe(Config, frozen=True):
    model: str = DEFAULT_MODEL
    source: DataSpec
    targets: dict[str, Domain]
    classes: list[str]
    """Those that are moved. No label of theirs in a target is used, except by the rows that say so."""
    seeds: list[int] = Field(default_factory=lambda: [0, 1, 2])
    prompts: dict[str, str] = Field(default_factory=dict)
    zero_shot_prompts: dict[str, str] = Field(default_factory=dict)
    """For classes that the pretrained model has no name for."""
    everywhere: Document = Field(default_factory=dict)
    """Settings for all training and evaluation: image_size, precision, device, cache."""
    domain_expert: Document = Field(default_factory=dict)
    class_expert: Document = Field(default_factory=dict)
    fda: Document = Field(default_factory=dict)
    """How the class expert's settings differ when it trains on, after teleporting."""
    refine: Document | None = None
    """Settings for a row made by `ws refine` from 256 of the target's images. Without them there is none."""
    shots: list[int] = Field(default_factory=list)
    """Few-shot rows, from the pretrained and from the teleported model."""
    full_fine_tuning: bool = False
    """Rows that fine-tune everything on the target's labels, likewise from both."""


class Experiment:
    """One seed, from the source to one target."""

    def __init__(self, recipe: Recipe, root: Path, work: Workspace, target: str, seed: int) -> None:
        work.require_settings(
            "recipe",
            recipe.model_dump(
                mode="json", exclude_none=True, exclude={"seeds", "targets", "shots", "full_fine_tuning", "refine"}
            ),
        )
        work.require_settings(f"target-{target}", recipe.targets[target].model_dump(mode="json", exclude_none=True))
        if recipe.refine is not None:
            work.require_settings("refine", recipe.refine)
        self.recipe, self.work, self.seed = recipe, work, seed
        self.seed_folder, self.target_folder = f"seed-{seed}", f"seed-{seed}/{target}"
        self.pretrained = ws.open_model(recipe.model)
        specs = recipe.source, recipe.targets[target].train, recipe.targets[target].test
        self.source_data, self.target_data, self.test_data = (spec.open(root) for spec in specs)
        if leaked := set(self.target_data.commonest_classes()) & set(self.target_data.find(recipe.classes)):
            raise SurgeryError(f"{', '.join(leaked)} is among the classes that the {target} domain expert trains on.")

    def domain_expert(self, *, of_target: bool) -> Path:
        """The target's domain expert or the source's, trained if it is not there yet."""
        folder, data = (self.target_folder, self.target_data) if of_target else (self.seed_folder, self.source_data)
        settings = {**self.recipe.everywhere, **self.recipe.domain_expert, "seed": self.seed}
        return self.work.model(f"{folder}/domain", partial(train_domain, self.pretrained, data=data, **settings))

    def expert(self, name: str, model: Callable[[], Any], classes: list[str], **settings: Any) -> Path:
        """A class expert of `model()`, trained if it is not there yet."""
        recipe = self.recipe
        prompts = {name: recipe.prompts[name] for name in classes if name in recipe.prompts}
        settings = {"data": self.source_data, **recipe.everywhere, **recipe.class_expert, **settings}
        return self.work.model(
            f"{name}-{'+'.join(classes)}.safetensors",
            lambda out: train_class(model(), classes=classes, out=out, prompts=prompts, seed=self.seed, **settings),
        )

    def source_expert(self, classes: list[str]) -> Path:
        return self.expert(f"{self.seed_folder}/class", partial(self.domain_expert, of_target=False), classes)

    def moved(self, method: Callable[..., ws.Summary], classes: list[str]) -> ws.Model:
        """The target's domain expert, with the source's class expert moved onto it."""
        source, target = self.domain_expert(of_target=False), ws.open_model(self.domain_expert(of_target=True))
        return moved_model(method, self.source_expert(classes), source=source, target=target)

    def refined(self, name: str) -> ws.Model:
        """The teacher is the source's domain expert with the class's residual."""
        source, target = (self.domain_expert(of_target=own) for own in (False, True))
        settings = {key: value for key, value in self.recipe.everywhere.items() if key in RefineSettings.model_fields}
        settings |= {"seed": self.seed, **(self.recipe.refine or {})}
        images = self.work.model(f"{self.target_folder}/unlabelled", self._link_unlabelled)
        make = partial(refine, self.source_expert([name]), source=source, target=target, samples=images, **settings)
        return ws.open_model(target, residual=self.work.model(f"{self.target_folder}/refined-{name}.safetensors", make))

    def _link_unlabelled(self, out: Path) -> None:
        pictures = self.target_data.pictures
        with Destination(out, is_folder=True).staged() as draft:
            for index in np.random.default_rng(self.seed).permutation(len(pictures))[:_REFINE_IMAGES]:
                (draft / f"{index}{pictures[index].path.suffix}").symlink_to(pictures[index].path.resolve())

    def trained_on(self, name: str, model: Callable[[], Any], classes: list[str], **settings: Any) -> ws.Model:
        """`model()` with a class expert that was trained on it."""
        model = cache(model)
        return ws.open_model(model(), residual=self.expert(name, model, classes, **settings))

    def rows(self, name: str) -> Iterator[tuple[str, Callable[[], ws.Model]]]:
        """Each row's model for one class."""
        own, classes, labelled = self.target_folder, [name], {"data": self.target_data}
        pretrained, teleported = (lambda: self.pretrained), partial(self.moved, ws.teleport, classes)
        restyled = {**self.recipe.fda, "fda": [picture.path for picture in self.target_data.pictures]}
        yield "Zero-shot", pretrained
        yield (
            "Source (SVFT on the pretrained model)",
            partial(self.trained_on, f"{self.seed_folder}/plain", pretrained, classes),
        )
        yield (
            "Source expert + residual",
            lambda: ws.open_model(self.domain_expert(of_target=False), residual=self.source_expert(classes)),
        )
        yield "Analogy", partial(self.moved, ws.analogy, classes)
        yield "ParamΔ", partial(self.moved, ws.paramdelta, classes)
        yield "Teleport", teleported
        yield "Teleport, then FDA", partial(self.trained_on, f"{own}/fda", teleported, classes, **restyled)
        if self.recipe.refine is not None:
            yield "Refine", partial(self.refined, name)
        yield "One merged expert, teleported", partial(self.moved, ws.teleport, self.recipe.classes)
        on_target = partial(self.domain_expert, of_target=True)
        yield (
            "Target-trained (SVFT on the target expert)",
            partial(self.trained_on, f"{own}/class", on_target, classes, **labelled),
        )
        variants: dict[str, Document] = {f"{count} shots": {"shots": count} for count in self.recipe.shots}
        if self.recipe.full_fine_tuning:
            variants["Full fine-tuning"] = {"full": True}
        for title, settings in variants.items():
            for start, model in (("pretrained", pretrained), ("teleported", teleported)):
                yield (
                    f"{title}, from {start}",
                    partial(self.trained_on, f"{own}/{title} {start}", model, classes, **labelled, **settings),
                )

    def score(self, row: str, name: str, model: Callable[[], Any]) -> Document:
        recipe = self.recipe
        prompts = recipe.prompts | (recipe.zero_shot_prompts if row == "Zero-shot" else {})
        asked: Document = {"classes": [name], "prompts": {name: prompts[name]} if name in prompts else {}}
        return self.work.score(
            f"{self.target_folder}/scores/{row} - {name}",
            lambda: evaluate(model(), data=self.test_data, **asked, **recipe.everywhere).as_json(),
        )

    def domain_gap(self) -> list[float]:
        """AP50 on "object" in the target, of the source's domain expert and of the target's own."""
        data = self.test_data.relabelled(
            dict.fromkeys(self.test_data.find(self.target_data.commonest_classes()), OBJECT)
        )

        def measure(of_target: bool) -> Document:
            return evaluate(self.domain_expert(of_target=of_target), data=data, **self.recipe.everywhere).as_json()

        rows = {"Source domain": False, "Target domain": True}
        return [
            self.work.score(f"{self.target_folder}/scores/{row}", partial(measure, own))["AP50"]
            for row, own in rows.items()
        ]

    def results(self) -> dict[str, list[Document]]:
        table: dict[str, list[Document]] = {}
        for name in self.recipe.classes:
            for row, model in self.rows(name):
                table.setdefault(row, []).append(self.score(row, name, model))
        return table


def run(recipe: Recipe, root: Path, folder: Path) -> str:
    """Run whatever is not done yet, and return the tables in Markdown."""
    work, report = Workspace(folder), []
    for target in recipe.targets:
        experiments = [Experiment(recipe, root, work, target, seed) for seed in recipe.seeds]
        seeds = [experiment.results() for experiment in experiments]
        gaps = [mean_and_std(scores) for scores in zip(*(each.domain_gap() for each in experiments), strict=True)]
        header = [target, *recipe.classes, "Mean AP50", "Mean AP", "Mean AP50, images holding the class"]
        report.append(markdown(header, ([row, *_cells([seed[row] for seed in seeds])] for row in seeds[0])))
        report.append(f'AP50 on "object" in {target}: {gaps[0]} for the source domain expert, {gaps[1]} for its own.')
    return "\n\n".join(report)


def _cells(seeds: list[list[Document]]) -> list[str]:
    per_class = [mean_and_std(score["AP50"] for score in scores) for scores in zip(*seeds, strict=True)]
    picks: list[Callable[[Document], float]] = [lambda s: s["AP50"], lambda s: s["AP"], lambda s: s["holding"]["AP50"]]
    return per_class + [mean_and_std(sum(map(pick, scores)) / len(scores) for scores in seeds) for pick in picks]


if __name__ == "__main__":
    command_for(Recipe, run, __doc__)()
