"""What a training command reports."""

from dataclasses import dataclass
from pathlib import Path

from trainers.loop import TrainingStats
from weightsurgery.toolkit import Document


@dataclass(frozen=True)
class TrainingResult:
    """The output's path, the loop's figures, and whatever else the command has to say."""

    out: Path
    run: TrainingStats
    details: Document
    notes: tuple[str, ...] = ()

    def as_json(self) -> Document:
        return {"out": str(self.out), **vars(self.run), **self.details, "notes": self.notes}
