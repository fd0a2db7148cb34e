"""The `refine` call."""

import gc
import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import weightsurgery as ws
from trainers.detectors.registry import is_detector
from trainers.loop import RUNTIME_ONLY_SETTINGS, Run
from trainers.refine.classifier import ClassifierDistiller
from trainers.refine.detection import DetectionDistiller
from trainers.refine.distiller import Distiller
from trainers.refine.language import LanguageDistiller
from trainers.refine.lora import Lora
from trainers.refine.settings import RefineSettings
from trainers.refine.task import DistillationTask
from trainers.result import TrainingResult
from trainers.runtime import Runtime
from weightsurgery import SurgeryError
from weightsurgery.toolkit import (
    Document,
    Files,
    ModelLike,
    PathLike,
    ResidualLike,
    low_rank_residual,
    model_destination,
    moved_model,
    moved_residual,
    moved_side_files,
    one_of,
    record,
    the_finetune,
)
from weightsurgery.toolkit.samo import is_samo

_FEWEST_SAMPLES = 16


def refine(
    residual: ResidualLike | None = None,
    *,
    source: ModelLike,
    target: ModelLike,
    samples: PathLike,
    out: PathLike,
    tuned: ModelLike | None = None,
    emit: str | None = None,
    config: PathLike | None = None,
    force: bool = False,
    **flags: Any,
) -> TrainingResult:
    """Teach the target what the tuned source does on the samples. `flags` are `RefineSettings`.

    `emit` defaults to a residual if `out` ends in .safetensors, and to a checkpoint otherwise.
    """
    settings, finetune = RefineSettings.resolve(config, **flags), the_finetune(residual, tuned)
    out, samples = Path(out), Path(samples)
    emit = emit or ("residual" if out.suffix == ".safetensors" else "checkpoint")
    one_of("emit", emit, "checkpoint", "residual", "peft")
    old, new = ws.open_model(source), ws.open_model(target)
    is_folder = emit == "peft" or (emit == "checkpoint" and new.form == "folder")
    model_destination(out, (*old.paths, *new.paths, *finetune.origin.paths, samples), is_folder=is_folder, force=force)
    if not samples.exists():
        raise SurgeryError(f"{samples}: no such file or folder.")
    runtime = Runtime(settings)

    teacher = moved_model(ws.analogy, finetune, source=old, target=old, dtype="float32", device=runtime.device_name)
    distiller = _distiller_for(teacher, samples, settings, runtime, finetune)
    _refuse_idle_settings(settings, distiller, teacher)
    if len(distiller.samples) < _FEWEST_SAMPLES:
        raise SurgeryError(
            f"{samples} has {len(distiller.samples)} different samples. It takes {_FEWEST_SAMPLES}, and hundreds "
            "work far better."
        )
    settings = settings.sized_for(len(distiller.samples))
    inputs = {"source": old.identity, "target": new.identity, "finetune": finetune.origin.identity}
    inputs["samples"] = _samples_identity(samples, distiller)
    run = Run(out, settings, runtime, {**inputs, "emit": emit}, force=force)
    teleported_files = _teleported_side_files(finetune, old, new)
    distiller.check_student(replace(new, files=teleported_files or new.files))
    with torch.no_grad(), runtime.autocast():
        distiller.run_teacher(teacher)
    del teacher
    gc.collect()

    start = None
    if teleported_files is not None:
        start = moved_residual(ws.teleport, finetune, source=old, target=new, device=runtime.device_name)
        if emit == "peft" and start.kind != "lora":  # The student must be what the adapter will hold.
            start = low_rank_residual(start, base=new, rank=4 * settings.rank, device=runtime.device_name)
    torch.manual_seed(settings.seed)
    distiller.load_student(ws.open_model(new, residual=start))
    lora = Lora(distiller.student, distiller.layers(), settings.rank)
    options = settings.model_dump(mode="json", exclude=RUNTIME_ONLY_SETTINGS) | distiller.recorded()

    def write(path: Path) -> ws.Summary:
        with lora.as_residual() as adapter:
            return ws.save_trained(
                new,
                start=start,
                residual=adapter,
                tensors=distiller.head(),
                files=distiller.side_files(),
                name=finetune.name,
                record=record("refine", options, inputs),
                out=path,
                emit=emit,
                force=force,
            )

    run.try_writing([*lora.parameters(), *distiller.head_parameters()], write)
    task = DistillationTask(distiller, lora)
    trained = run.train(task)
    task.restore_best()
    if start is None and not lora.changed_layers():
        run.discard_state()
        raise SurgeryError(
            "The student never came closer to the teacher, so there is nothing to write. Try more samples or "
            "another --lr."
        )
    written = run.finish(write)
    details = {
        "start": "zero" if start is None else "teleport",
        "held_out": len(task.held_out),
        "agreement_before": round(task.agreement_before, 4),
        "agreement_after": round(task.best_agreement, 4),
        "agreement_means": distiller.agreement_means,
    }
    return TrainingResult(out, trained, details, (*distiller.notes, *(written.notes if written else ())))


def _distiller_for(
    teacher: ws.Model, samples: Path, settings: RefineSettings, runtime: Runtime, finetune: ws.Residual
) -> Distiller:
    kind = " ".join(teacher.config.get("architectures") or ())
    if is_samo(teacher) or is_detector(teacher) or "ObjectDetection" in kind:
        return DetectionDistiller(samples, settings, runtime, finetune)
    if "ImageClassification" in kind:
        return ClassifierDistiller(samples, settings, runtime, of_images=True)
    # An adapter brings its head, but leaves the base's class in the config.
    has_class_head = any(name.startswith(("classifier.", "score.")) for name in teacher.tensors)
    if "SequenceClassification" in kind or has_class_head:
        return ClassifierDistiller(samples, settings, runtime, of_images=samples.is_dir())
    if "CausalLM" in kind or "LMHead" in kind:
        return LanguageDistiller(samples, settings, runtime)
    raise SurgeryError(
        f"{teacher.label} is {'a ' + kind if kind else 'of no known class'}. `ws refine` moves causal language models, "
        "text and image classifiers, and detectors, each as a folder with its config."
    )


def _refuse_idle_settings(settings: RefineSettings, distiller: Distiller, teacher: ws.Model) -> None:
    """Refuse a setting that only another kind of model would follow."""
    specific = {*DetectionDistiller.own_settings, *LanguageDistiller.own_settings}
    if idle := sorted((specific - set(distiller.own_settings)) & settings.model_fields_set):
        flags = ", ".join("--class" if name == "classes" else f"--{name.replace('_', '-')}" for name in idle)
        raise SurgeryError(f"{flags} would have no effect on a model like {teacher.label}. Leave that out.")


def _samples_identity(path: Path, distiller: Distiller) -> Document:
    """The samples' name and a fingerprint of their texts, or of their images' file names."""
    listing = repr([sample.path.name if hasattr(sample, "path") else sample for sample in distiller.samples])
    return {"name": path.name, "fingerprint": hashlib.sha256(os.fsencode(listing)).hexdigest()[:16]}


def _teleported_side_files(finetune: ws.Residual, source: ws.Model, target: ws.Model) -> Files | None:
    """The target's side files after a teleport. None if there can be none: the models are unrelated, or do not fit."""
    try:
        return moved_side_files(finetune, source=source, target=target)
    except SurgeryError:
        return None
