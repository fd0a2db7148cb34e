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
from trainers.loop import FREE_SETTINGS, Run
from trainers.refine.classifier import ClassifierLesson
from trainers.refine.detection import DetectionLesson
from trainers.refine.distil import Distillation
from trainers.refine.language import LanguageLesson
from trainers.refine.lesson import Lesson
from trainers.refine.lora import Lora
from trainers.refine.settings import RefineSettings
from trainers.result import Training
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
) -> Training:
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
    lesson = _lesson_for(teacher, samples, settings, runtime, finetune)
    if len(lesson.samples) < _FEWEST_SAMPLES:
        raise SurgeryError(
            f"{samples} has {len(lesson.samples)} different samples. It takes {_FEWEST_SAMPLES}, and hundreds "
            "work far better."
        )
    settings = settings.sized_for(len(lesson.samples))
    inputs = {"source": old.identity, "target": new.identity, "finetune": finetune.origin.identity}
    inputs["samples"] = _samples_identity(samples, lesson)
    run = Run(out, settings, runtime, {**inputs, "emit": emit}, force=force)
    teleported_files = _teleported_side_files(finetune, old, new)
    lesson.admit(replace(new, files=teleported_files or new.files))
    with torch.no_grad(), runtime.autocast():
        lesson.ask_teacher(teacher)
    del teacher
    gc.collect()

    start = None
    if teleported_files is not None:
        start = moved_residual(ws.teleport, finetune, source=old, target=new, device=runtime.device_name)
        if emit == "peft" and start.kind != "lora":  # The student must be what the adapter will hold.
            start = low_rank_residual(start, base=new, rank=4 * settings.rank, device=runtime.device_name)
    torch.manual_seed(settings.seed)
    lesson.enrol(ws.open_model(new, residual=start))
    lora = Lora(lesson.model, lesson.layers(), settings.rank)
    task = Distillation(lesson, lora)
    trained = run.train(task)
    task.keep_best()
    if start is None and not lora.changed_layers():
        run.finish()
        raise SurgeryError(
            "The student never came closer to the teacher, so there is nothing to write. Try more samples or "
            "another --lr."
        )

    if runtime.rank == 0:
        options = settings.model_dump(mode="json", exclude=FREE_SETTINGS) | lesson.recorded()
        with lora.as_residual() as adapter:
            ws.save_trained(
                new,
                start=start,
                residual=adapter,
                tensors=lesson.head(),
                files=lesson.side_files(),
                name=finetune.name,
                record=record("refine", options, inputs),
                out=out,
                emit=emit,
                force=force,
            )
    run.finish()
    details = {
        "start": "zero" if start is None else "teleport",
        "held_out": len(task.held),
        "agreement_before": round(task.before, 4),
        "agreement_after": round(task.after, 4),
        "agreement_means": lesson.agreement_means,
    }
    return Training(out, trained, details, tuple(lesson.notes))


def _lesson_for(
    teacher: ws.Model, samples: Path, settings: RefineSettings, runtime: Runtime, finetune: ws.Residual
) -> Lesson:
    kind = " ".join(teacher.config.get("architectures") or ())
    if is_samo(teacher) or is_detector(teacher) or "ObjectDetection" in kind:
        return DetectionLesson(samples, settings, runtime, finetune)
    if "ImageClassification" in kind:
        return ClassifierLesson(samples, settings, runtime, of_images=True)
    # An adapter brings its head, but leaves the base's class in the config.
    has_class_head = any(name.startswith(("classifier.", "score.")) for name in teacher.tensors)
    if "SequenceClassification" in kind or has_class_head:
        return ClassifierLesson(samples, settings, runtime, of_images=samples.is_dir())
    if "CausalLM" in kind or "LMHead" in kind:
        return LanguageLesson(samples, settings, runtime)
    raise SurgeryError(
        f"{teacher.label} is {'a ' + kind if kind else 'of no known class'}. `ws refine` moves causal language models, "
        "text and image classifiers, and detectors, each as a folder with its config."
    )


def _samples_identity(path: Path, lesson: Lesson) -> Document:
    """The samples' name and a fingerprint of their texts, or of their images' file names."""
    listing = repr([sample.path.name if hasattr(sample, "path") else sample for sample in lesson.samples])
    return {"name": path.name, "fingerprint": hashlib.sha256(os.fsencode(listing)).hexdigest()[:16]}


def _teleported_side_files(finetune: ws.Residual, source: ws.Model, target: ws.Model) -> Files | None:
    """The target's side files after a teleport. None if there can be none: the models are unrelated, or do not fit."""
    try:
        return moved_side_files(finetune, source=source, target=target)
    except SurgeryError:
        return None
