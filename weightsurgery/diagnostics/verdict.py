"""What a report's figures come to: a summary and, for a pair, whether the models are related and what to run next."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from weightsurgery.diagnostics.report import LayerReport, Report
from weightsurgery.model.model import Model
from weightsurgery.tensors import compare
from weightsurgery.tensors.tensor import is_matrix


def _faults(report: Report) -> str:
    counts = Counter(layer.status for layer in report.worst_first())
    words = {"nan": "with NaN or Inf", "zero": "zero", "constant": "constant"}
    listed = [f"{counts[status]} {word}" for status, word in words.items() if counts[status]]  # type: ignore[index]
    return f" Layers to look at: {', '.join(listed)}." if listed else ""


def census(report: Report, checkpoint: Model) -> str:
    """The summary of one checkpoint."""
    values = sum(tensor.size for tensor in checkpoint.tensors.values())
    return (
        f"{checkpoint.name} has {len(checkpoint.tensors)} tensors with {values:,} values; {len(report.layers)} "
        f"matrices were measured.{_faults(report)}"
    )


def _voters(report: Report) -> list[LayerReport]:
    """The matrices that a residual touches; without one, those that differ, unless that is only a new head.

    Vectors never vote: the gains of norm layers are alike in any two models.
    """
    compared = [layer for layer in report.layers if layer.cosine is not None]
    touched = [layer for layer in compared if layer.residuals]
    differing = [layer for layer in compared if layer.drift != 0]
    return touched or (differing if len(differing) > 2 else compared)


def _reshaped(report: Report) -> int:
    """How many matrices both models have, in different shapes."""
    shapes = ((entry["source_shape"], entry["target_shape"]) for entry in report.unmatched)
    return sum(1 for old, new in shapes if old and new and is_matrix(old))


def judged(report: Report, inputs: Sequence[Model], *, selected: bool) -> Report:
    """A pair's report with its verdict. `selected` says that globs chose which tensors were compared."""
    voters, reshaped = _voters(report), _reshaped(report)
    cosine = compare.median(layer.cosine for layer in voters)
    source, target, *residuals = (shlex.quote(each.label) for each in inputs)
    both = f"{report.inputs[0]} and {report.inputs[1]}"
    arguments = f"--src {source} --tgt {target} " + (f"--residual {residuals[0]}" if residuals else "--tuned FINETUNE")
    refine = f"ws refine {arguments} --samples SAMPLES -o OUT"
    if cosine is None or reshaped > len(report.layers):
        summary = f"No verdict on {both}: {_lack_of_evidence(report, selected=selected)}{_faults(report)}"
        return replace(report, summary=summary, next_command=refine if reshaped and not selected else None)
    if cosine < compare.RELATED:
        summary = (
            f"{both} are unrelated: the median cosine of their layers is {cosine:.3f}. No weight arithmetic will move "
            f"a fine-tune between them, but distillation on a few unlabelled samples can.{_faults(report)}"
        )
        return replace(report, verdict="unrelated", median_cosine=cosine, summary=summary, next_command=refine)
    drift = compare.median(layer.drift for layer in voters) or 0
    differing = sum(layer.drift != 0 for layer in report.layers)
    summary = (
        f"{both} are related: {differing} of {len(report.layers)} matrices differ, with a median cosine of "
        f"{cosine:.4f} and a median drift of {drift:.1%}."
    )
    if reshaped:
        summary += f" Another {reshaped} could not be compared, since their shapes differ."
    distance = max((effect.teleport_vs_addition or 0 for effect in report.residuals), default=None)
    if distance is not None:
        summary += f" Teleporting differs from plain addition by {distance:.1%} of the update."
    command = f"ws {'analogy' if distance is not None and distance < 0.01 else 'teleport'} {arguments}"
    return replace(
        report, verdict="related", median_cosine=cosine, summary=summary + _faults(report), next_command=command
    )


def _lack_of_evidence(report: Report, *, selected: bool) -> str:
    matrices = "selected matrices" if selected else "matrices"
    remedy = " Select more with --include, or exclude less." if selected else ""
    if reshaped := _reshaped(report):
        return f"{reshaped} of the {reshaped + len(report.layers)} {matrices} that both have differ in shape.{remedy}"
    if report.layers:
        return f"the {matrices} that both have are zero or not finite.{remedy}"
    remedy = remedy or " If only their names differ, match them with --rename."
    return f"they have no {matrices} in common, and vectors say nothing about a common origin.{remedy}"
