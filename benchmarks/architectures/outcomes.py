"""What can come of a job."""

import dataclasses
import enum


class Verdict(enum.StrEnum):
    RIGHT = "right"
    REFUSED = "refused"  # The tool said that it cannot do the job.
    CRASHED = "crashed"  # It raised another exception, hung or died.
    WRONG = "wrong"  # It returned normally, but the result differs from the reference or does not load.
    NOT_APPLICABLE = "not applicable"  # PEFT cannot make or reload the input.


@dataclasses.dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class Row:
    """One tool's outcomes on one architecture, by job."""

    class_name: str
    group: str
    outcomes: dict[str, Outcome]


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]
