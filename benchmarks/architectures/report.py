"""Prints the counts of a sweep, and its failures."""

from collections import Counter
from collections.abc import Iterable

from benchmarks.architectures.catalogue import GROUPS
from benchmarks.architectures.outcomes import Outcome, Row, Verdict

_FAILURES = (Verdict.REFUSED, Verdict.CRASHED, Verdict.WRONG)


def print_failures(tool: str, rows: dict[str, Row]) -> None:
    """One line for each job that was not right."""
    for verdict in (Verdict.NOT_APPLICABLE, *_FAILURES):
        for model_type, row in rows.items():
            for job, outcome in row.outcomes.items():
                if outcome.verdict == verdict:
                    print(f"{tool} | {verdict} | {model_type} | {job} | {outcome.reason}")


def print_counts(tool: str, rows: dict[str, Row]) -> None:
    """A table of jobs, and a table of architectures, each counted under the worst verdict on its jobs."""
    jobs = dict.fromkeys(job for row in rows.values() for job in row.outcomes)
    by_job = {job: [row.outcomes[job].verdict for row in rows.values()] for job in jobs}
    by_job["all jobs"] = [verdict for verdicts in by_job.values() for verdict in verdicts]
    _print_table(f"{tool}, by job", by_job)
    by_group = {
        group: [_worst(row.outcomes.values()) for row in rows.values() if row.group == group] for group in GROUPS
    }
    worst = [verdict for verdicts in by_group.values() for verdict in verdicts]
    _print_table(f"{tool}, architectures", by_group | {"all groups": worst})
    applicable = len(worst) - worst.count(Verdict.NOT_APPLICABLE)
    print(f"\n{tool}: {worst.count(Verdict.RIGHT)} of {applicable} architectures are right on every applicable job.")


def _worst(outcomes: Iterable[Outcome]) -> Verdict:
    rising = [Verdict.NOT_APPLICABLE, Verdict.RIGHT, *_FAILURES]
    return max((outcome.verdict for outcome in outcomes), key=rising.index)


def _print_table(title: str, lines: dict[str, list[Verdict]]) -> None:
    print(f"\n{title:<24}" + "".join(f"{verdict:>16}" for verdict in Verdict) + f"{'share right':>16}")
    for label, verdicts in lines.items():
        counts = Counter(verdicts)
        applicable = len(verdicts) - counts[Verdict.NOT_APPLICABLE]
        if applicable:
            share = counts[Verdict.RIGHT] / applicable
            print(f"{label:<24}" + "".join(f"{counts[verdict]:>16}" for verdict in Verdict) + f"{share:>16.1%}")
