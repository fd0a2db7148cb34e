"""`ws refine` against weight arithmetic and retraining, on BANKING77: python -m benchmarks.refine DATA WORK

It resumes. With --trial, it passes further options to `ws refine` and scores on validation questions, not the test's.
"""

import argparse
import fnmatch
import json
import shlex
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import banking
from benchmarks.timing import WS, measure, remove
from trainers.recipes import Workspace, markdown

SOURCE = "HuggingFaceTB/SmolLM2-135M"
RELATED, UNRELATED, LARGER = f"{SOURCE}-Instruct", "HuggingFaceTB/SmolLM-135M", "HuggingFaceTB/SmolLM2-360M"
ENCODER, OTHER_ENCODER = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"
_ORIGINAL, _AGAIN = "source, 4,000 labels", "retrained, 4,000 labels"


class Row(NamedTuple):
    model: str
    method: str
    make: Callable[[Path], object]

    @property
    def name(self) -> str:
        return f"{self.model.split('/')[1]}/{self.method}"


class Benchmark:
    def __init__(self, data: Path, work: Path, trial: str | None) -> None:
        self.splits, self.work, self.trial = banking.read(data), Workspace(work), trial
        self.lora = Row(SOURCE, _ORIGINAL, partial(banking.train_lora, SOURCE, self.splits.labelled))
        self.classifier = Row(ENCODER, _ORIGINAL, partial(banking.train_classifier, ENCODER, self.splits.labelled))

    def made(self, row: Row) -> tuple[Path, float]:
        """The row's model, and the seconds that it took to make."""
        out = self.work.folder / row.name

        def timed() -> dict[str, float]:
            remove(out)
            remove(out.with_name(f"{out.name}.resume"))  # A resumed run would show only the rest of its time.
            start = time.perf_counter()
            row.make(out)
            return {"seconds": time.perf_counter() - start}

        return out, self.work.score(f"{row.name} cost", timed)["seconds"]

    def move(self, command: str, target: str, options: list[str | Path], out: Path) -> None:
        finetune: list[str | Path] = ["--src", SOURCE, "--emit", "peft", "--residual"]
        if target == OTHER_ENCODER:
            finetune = ["--src", ENCODER, "--tuned"]
        original, _ = self.made(self.classifier if target == OTHER_ENCODER else self.lora)
        measure([*WS, command, *finetune, original, "--tgt", target, *options, "-o", out])

    def refined(self, target: str, count: int) -> Row:
        key = "text" if target == OTHER_ENCODER else "prompt"
        samples = self.work.folder / f"{count} {key}s.jsonl"
        lines = (json.dumps({key: getattr(question, key)}) + "\n" for question in self.splits.unlabelled[:count])
        if not samples.exists():
            samples.write_text("".join(lines))
        options: list[str | Path] = ["--samples", samples, *shlex.split(self.trial or "")]
        options += ["--stop", banking.STOP] if key == "prompt" else []
        method = f"refine, {count:,} samples" + ("" if self.trial is None else f", trial {self.trial}")
        return Row(target, method, partial(self.move, "refine", target, options))

    def rows(self) -> Iterator[Row]:
        yield self.lora
        for target in (RELATED, UNRELATED):
            yield Row(target, "plain addition", partial(self.move, "analogy", target, ["--allow-unrelated"]))
            yield Row(target, "teleport", partial(self.move, "teleport", target, ["--allow-unrelated"]))
            yield from (self.refined(target, count) for count in (128, 512, 2048))
            yield Row(target, _AGAIN, partial(banking.train_lora, target, self.splits.labelled))
        yield self.refined(LARGER, 2048)
        yield Row(LARGER, _AGAIN, partial(banking.train_lora, LARGER, self.splits.labelled))
        yield self.classifier
        yield self.refined(OTHER_ENCODER, 2048)
        yield Row(OTHER_ENCODER, _AGAIN, partial(banking.train_classifier, OTHER_ENCODER, self.splits.labelled))

    def accuracy(self, row: Row) -> float:
        split = "test" if self.trial is None else "validation"
        score = banking.accuracy if row.model in (ENCODER, OTHER_ENCODER) else partial(banking.exact_match, row.model)
        measured = self.work.score(
            f"{row.name} {split}", lambda: {"accuracy": score(self.made(row)[0], getattr(self.splits, split))}
        )
        return float(measured["accuracy"])

    def cells(self, row: Row) -> list[str]:
        original = self.accuracy(self.classifier if row.model in (ENCODER, OTHER_ENCODER) else self.lora)
        own = self.accuracy(row)
        return [*row.name.split("/"), f"{own:.1f}", f"{own / original:.1%}", f"{self.made(row)[1]:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with train.csv and test.csv")
    parser.add_argument("work", type=Path)
    parser.add_argument(
        "--only",
        default="*",
        help="a glob on model/method; once the sources are made, processes may share the rows out",
    )
    parser.add_argument("--trial", metavar="OPTIONS")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(given.data, given.work, given.trial)
    rows = [benchmark.cells(row) for row in benchmark.rows() if fnmatch.fnmatch(row.name, given.only)]
    print(markdown(["Model", "Method", "Accuracy", "Of the source's", "Seconds"], rows))


if __name__ == "__main__":
    main()
