"""Loads the result of a job as a user would, and compares it with the reference."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.architectures import live
from benchmarks.architectures.jobs import Job
from benchmarks.architectures.outcomes import Outcome, Verdict, one_line
from benchmarks.architectures.toys import Toy, config_of

# The largest error of a tensor, as a share of the norm of its update.
TOLERANCE = 1e-3
# The same for a model's outputs, which amplify rounding.
OUTPUT_TOLERANCE = 1e-2
_ROUNDING = 2 * torch.finfo(torch.float32).eps
_BOOKKEEPING = {"_name_or_path", "transformers_version"}


def judge(toy: Toy, job: Job, out: Path) -> Outcome:
    is_adapter = job.command == "emit"
    try:
        model = live.load_adapter(toy.load(job.onto), out) if is_adapter else live.load_model(toy.class_name, out)
        found = live.effective_weights(model)
    except Exception as error:  # Whatever stops the user's loader makes the result wrong.
        return Outcome(Verdict.WRONG, f"does not load: {one_line(error)}")
    expected = job.expected(toy)
    faults = list(_weight_faults(found, expected, toy.weights(job.onto)))
    if faults:
        return Outcome(Verdict.WRONG, f"{len(faults)} of {len(expected)} tensors differ: {faults[0]}")
    fault = _output_fault(toy, job, model) if is_adapter else _config_fault(toy, job, model, out, expected)
    return Outcome(Verdict.WRONG, fault) if fault else Outcome(Verdict.RIGHT)


def _weight_faults(found: live.Weights, expected: live.Weights, before: live.Weights) -> Iterator[str]:
    for name in found.keys() - expected.keys():
        yield f"{name} is not a weight of the architecture"
    for name, wanted in expected.items():
        if name not in found or found[name].shape != wanted.shape:
            yield f"{name} is missing or has another shape"
        elif wanted.equal(before[name]):
            if not found[name].to(wanted.dtype).equal(wanted):
                yield f"{name} should be unchanged"
        else:
            error, update = (found[name] - wanted).norm(), (wanted - before[name]).norm()
            # Written so that NaN fails. The second term matters only for a scalar whose update happens to be tiny.
            if not error <= TOLERANCE * update + _ROUNDING * wanted.norm():
                yield f"{name} is off by {error / update:.1%} of its update"


def _config_fault(toy: Toy, job: Job, model: Any, out: Path, expected: live.Weights) -> str | None:
    """How the result's class or settings differ from those of the model that it was put onto."""
    classes = json.loads((out / "config.json").read_text()).get("architectures")
    if classes != [toy.class_name]:
        return f"the config names the class {classes}"
    ignored = _BOOKKEEPING | _changed_by_tuning(toy)
    if job.command == "teleport":
        ignored.add("dtype")
    if _ties(expected) != _ties(toy.weights(job.onto)):
        ignored.add("tie_word_embeddings")
    found, wanted = _flat(config_of(model), ignored), _flat(toy.configs[job.onto], ignored)
    for key in sorted(found.keys() | wanted.keys()):
        if found.get(key) != wanted.get(key):
            return f"the config's {key} is {found.get(key)!r}, not {wanted.get(key)!r}"
    return None


def _changed_by_tuning(toy: Toy) -> set[str]:
    """The settings that a model rewrites whenever it is built. They count as the fine-tune's, and may travel."""
    source, tuned = (json.loads((toy.folder / name / "config.json").read_text()) for name in ("source", "tuned"))
    return {key for key, value in source.items() if not isinstance(value, dict) and tuned.get(key) != value}


def _ties(weights: live.Weights) -> int:
    """The number of matrices that repeat another. Only tied ones do, since a toy's weights are random."""
    starts = [tuple(tensor.flatten()[:8].tolist()) for tensor in weights.values() if tensor.ndim == 2]
    return len(starts) - len(set(starts))


def _flat(settings: dict[str, Any], ignored: set[str]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": each for inner, each in _flat(value, ignored).items()}
        elif key not in ignored:
            flat[key] = value
    return flat


def _output_fault(toy: Toy, job: Job, adapted: Any) -> str | None:
    """Whether an adapter with the right weights computes something else, for toys that run on plain inputs.

    That happens where a model reads a layer's weight without calling the layer, and so goes round its LoRA.
    """
    reference = toy.load(job.onto)
    try:
        before = live.outputs(reference)
        # These are the adapter's own weights, so its rounding cannot flip a router's choice.
        live.assign_weights(reference, live.effective_weights(adapted))
        wanted = live.outputs(reference)
    except Exception:  # The toy needs special inputs, or its shrunk sizes do not fit each other.
        return None
    effect = wanted - before if wanted.shape == before.shape else wanted  # Tuning can change the length of a sound.
    try:
        share = (live.outputs(adapted) - wanted).norm() / effect.norm()
    except Exception as error:
        return f"the weights are right, but the adapter does not run: {one_line(error)}"
    if share > OUTPUT_TOLERANCE:
        return f"the weights are right, but the outputs are off by {share:.1%} of the fine-tune's effect"
    return None
