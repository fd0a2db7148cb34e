"""The jobs of the sweep, and the weights that each should give."""

import dataclasses
from typing import Literal

from benchmarks.architectures.live import Weights
from benchmarks.architectures.toys import Toy

# Above the rank of every layer of every toy, so that an emitted adapter can be exact.
FULL_RANK = 4096


@dataclasses.dataclass(frozen=True)
class Job:
    """onto + Σ weight · (fine-tune − source), by one command. Models and adapters are named as in `Toy`."""

    command: Literal["analogy", "merge", "emit", "teleport"]
    finetunes: dict[str, float]
    onto: Literal["source", "target"]

    def expected(self, toy: Toy) -> Weights:
        """The reference in float64, from the weights of the live models."""
        source, result = toy.weights("source"), toy.weights(self.onto)
        for finetune, weight in self.finetunes.items():
            for name, tuned in toy.weights(finetune).items():
                if not tuned.equal(source[name]):
                    result[name] = result[name].double() + weight * (tuned.double() - source[name].double())
        return result


REQUIRED = {
    "full": Job("analogy", {"tuned": 1}, "target"),
    "lora": Job("analogy", {"lora": 1}, "target"),
    "head": Job("analogy", {"head": 1}, "target"),
    "merge": Job("merge", {"tuned": 0.7, "second": 0.4}, "source"),
    "emit": Job("emit", {"tuned": 1}, "target"),
}
# A teleport onto a copy of the source must give the tuned model. The copy is in float64, so it is another file.
OPTIONAL = {
    "teleport-full": Job("teleport", {"tuned": 1}, "source"),
    "teleport-lora": Job("teleport", {"lora": 1}, "source"),
    "teleport-head": Job("teleport", {"head": 1}, "source"),
}
JOBS = REQUIRED | OPTIONAL
