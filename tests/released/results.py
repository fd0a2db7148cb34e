"""Runs a job, and describes its result in a few values per tensor.

A description is flat, with keys such as `tensor out.weight`, `file config.json` and `summary changed`. A tensor is
`unchanged` from the target, or has its dtype and shape and then either a digest of its bytes or, in a job with a
tolerance, the norm and three fixed random projections of its change.
"""

import hashlib
import math
from pathlib import Path

import torch

import weightsurgery as ws
from tests.released.disk import Model, read_model, residual_entries
from tests.released.equations import adapter_contents
from tests.released.seeded import noise

RECORD = Path(__file__).resolve().with_name("record.json")
SUMMARY_COUNTS = ("changed", "copied", "added")
SUMMARY_SHARES = ("distance_from_addition", "kept")


def run_job(job, scratch):
    """Run the job with its output under the empty folder `scratch`, and return the description."""
    outcome = job.function(**job.arguments, out=scratch / "out")
    if isinstance(outcome, ws.Summary):
        return _describe_output(job, outcome, scratch)
    return {
        f"{key} in {summary.out.name}": value
        for summary in outcome
        for key, value in _describe_output(job, summary, scratch).items()
    }


def _describe_output(job, summary, scratch):
    found = {f"summary {key}": getattr(summary, key) for key in SUMMARY_COUNTS}
    for key in SUMMARY_SHARES:
        if getattr(summary, key) is not None:
            found[f"summary {key}"] = round(getattr(summary, key), 5)
    target = read_model(job.target) if job.target else Model({})
    emit = job.arguments.get("emit", "residual" if job.function is ws.extract else "checkpoint")
    if emit == "peft":
        return found | _describe_adapter(read_model(summary.out), target, job.tolerance)
    if emit == "residual":
        # Factors are not unique, so a residual is described by the model that it makes.
        found["kinds"] = sorted({entry["kind"] for entry in residual_entries(summary.out).values()})
        summary = ws.apply(summary.out, base=job.target, out=scratch / "applied")
    return found | _describe_model(read_model(summary.out), target, job.tolerance)


def _describe_model(model, target, tolerance):
    found = {}
    for name, content in model.files.items():
        found[f"file {name}"] = "unchanged" if content == target.files.get(name) else content
    for name, tensor in sorted(model.tensors.items()):
        found[f"tensor {name}"] = _describe_tensor(tensor, target.tensors.get(name), tolerance)
    return found


def _describe_adapter(adapter, target, tolerance):
    updates, ranks, whole = adapter_contents(adapter)
    found = {"ranks": dict(sorted(ranks.items()))}
    for name, update in sorted(updates.items()):
        found[f"update {name}"] = _describe_tensor(update, None, tolerance)
    return found | _describe_model(Model(whole), target, tolerance)


def _describe_tensor(tensor, before, tolerance):
    if before is not None and (_form(tensor), _digest(tensor)) == (_form(before), _digest(before)):
        return "unchanged"
    if not tolerance or not tensor.is_floating_point():
        return f"{_form(tensor)} {_digest(tensor)}"
    change = tensor.double()
    if before is not None and before.shape == tensor.shape:
        change = change - before.double()
    # With entries of variance 1, a projection sees an error at about the size of the error's norm.
    directions = math.sqrt(3) * noise("projections", (3, change.numel()))
    figures = [change.norm(), *(directions @ change.flatten())]
    digits = 3 - math.floor(math.log10(tolerance))
    return [_form(tensor), *(float(f"{figure:.{digits}g}") for figure in figures)]


def _form(tensor):
    return str(tensor.dtype).removeprefix("torch.") + str(list(tensor.shape)).replace(" ", "")


def _digest(tensor):
    return hashlib.sha256(tensor.reshape(-1).view(torch.uint8).numpy().tobytes()).hexdigest()[:12]


def differences(found, recorded, tolerance):
    """One line for each key in which two descriptions disagree."""
    return [
        f"{key}: is {found.get(key, 'missing')}, was {recorded.get(key, 'missing')}"
        for key in sorted(found.keys() | recorded.keys())
        if not _agree(key, found.get(key), recorded.get(key), tolerance)
    ]


def _agree(key, found, recorded, tolerance):
    if isinstance(found, float) and isinstance(recorded, float):
        return abs(found - recorded) <= max(tolerance, 1e-3)
    if key.startswith(("tensor ", "update ")) and isinstance(found, list) and isinstance(recorded, list):
        (form, *figures), (recorded_form, *recorded_figures) = found, recorded
        allowed = tolerance * recorded_figures[0]
        return form == recorded_form and all(
            abs(new - old) <= allowed for new, old in zip(figures, recorded_figures, strict=True)
        )
    return found == recorded
