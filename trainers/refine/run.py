"""The `refine` call."""

import gc
import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import weightsurgery as ws
from trainers import saving
from trainers.loop import FREE_SETTINGS, Run
from trainers.models import in_memory, open_checkpoint, result_of
from trainers.refine.classifier import ClassifierLesson
from trainers.refine.detection import DetectionLesson
from trainers.refine.distil import Distillation
from trainers.refine.language import LanguageLesson
from trainers.refine.lesson import Lesson
from trainers.refine.lora import Lora
from trainers.refine.settings import RefineSettings
from trainers.runtime import Runtime
from trainers.saving import Training
from weightsurgery.model.families import samo
from weightsurgery.model.families.transformers import blueprint
from weightsurgery.formats.checkpoint.reader import CheckpointLike, PathLike
from weightsurgery.model.model import Checkpoint, record
from weightsurgery.model.names import match
from weightsurgery.model.selection import Selection
from weightsurgery.model.side_files import changes
from weightsurgery.tensors.arrays import wrap
from weightsurgery.tensors.tensor import Tensor
from weightsurgery.tensors.views import Sum
from weightsurgery.errors import SurgeryError
from weightsurgery.ops.move import the_finetune
from weightsurgery.options import Emit, one_of
from weightsurgery.formats.destination import destination
from weightsurgery.nn.names import disk_names
from weightsurgery.formats.registry import ResidualLike
from weightsurgery.delta.finetune import Residual
from weightsurgery.delta.align import Transfer, line_up, require_related
from weightsurgery.delta.transport import Layer
from weightsurgery.delta.update import LowRank

_FEWEST_SAMPLES = 16


def refine(
    residual: ResidualLike | None = None,
    *,
    source: CheckpointLike,
    target: CheckpointLike,
    samples: PathLike,
    out: PathLike,
    tuned: CheckpointLike | None = None,
    emit: Emit | None = None,
    config: PathLike | None = None,
    force: bool = False,
    **flags: Any,
) -> Training:
    """Teach the target what the tuned source does on the samples. `flags` are `RefineSettings`.

    `emit` defaults to a residual if `out` ends in .safetensors, and to a checkpoint otherwise.
    """
    settings, finetune, out = RefineSettings.resolve(config, **flags), the_finetune(residual, tuned), Path(out)
    emit = emit or ("residual" if out.suffix == ".safetensors" else "checkpoint")
    one_of("emit", emit, "checkpoint", "residual", "peft")
    old, new = open_checkpoint(source), open_checkpoint(target)
    is_folder = emit == "peft" or (emit == "checkpoint" and new.form == "folder")
    destination(
        out, "", new, (*old.paths, *new.paths, *finetune.origin.paths, Path(samples)), is_folder=is_folder, force=force
    )
    if not Path(samples).exists():
        raise SurgeryError(f"{samples}: no such file or folder.")
    runtime = Runtime(settings)
    device = str(runtime.device)
    if device == "cuda":  # To a surgery that would mean every GPU.
        device += f":{torch.cuda.current_device()}"
    teacher = result_of(ws.analogy(finetune, source=old, target=in_memory(old), dtype="float32", device=device), old)
    lesson = _lesson_for(teacher, Path(samples), settings, runtime, finetune)
    if len(lesson.samples) < _FEWEST_SAMPLES:
        raise SurgeryError(
            f"{samples} has {len(lesson.samples)} different samples. It takes {_FEWEST_SAMPLES}, and hundreds "
            "work far better."
        )
    settings = settings.sized_for(len(lesson.samples))
    listing = repr([sample.path.name if hasattr(sample, "path") else sample for sample in lesson.samples])
    inputs = {"source": old.identity, "target": new.identity, "finetune": finetune.origin.identity}
    inputs["samples"] = {
        "name": Path(samples).name,
        "fingerprint": hashlib.sha256(os.fsencode(listing)).hexdigest()[:16],
    }
    run = Run(out, settings, runtime, {**inputs, "emit": emit}, force=force)
    transfer = _transfer(finetune, old, new, emit)
    lesson.admit(new if transfer is None else replace(new, files=transfer.baggage.files))
    with torch.no_grad(), runtime.autocast():
        lesson.ask_teacher(teacher)
    del teacher
    gc.collect()

    start = None
    if transfer:
        start = ws.teleport(finetune, source=old, target=in_memory(new), emit="residual", device=device).residual
    if start and emit == "peft" and start.kind != "lora":  # The student must be what the adapter will hold.
        start = ws.extract(base=in_memory(new), tuned=start, rank=4 * settings.rank, device=device).residual
    student = new if start is None else open_checkpoint(new, residual=start)
    torch.manual_seed(settings.seed)
    lesson.enrol(student)
    student = replace(student, tensors={})  # The model has its own copy.
    stored = disk_names(lesson.model)  # A layer that transformers splits off on loading could not be written back.
    lora = Lora({name: layer for name, layer in lesson.layers().items() if name in stored}, settings.rank)
    task = Distillation(lesson, lora)
    trained = run.train(task)
    task.keep_best()
    if start is None and not lora.updates():
        run.finish()
        raise SurgeryError(
            "The student never came closer to the teacher, so there is nothing to write. Try more samples or "
            "another --lr."
        )
    if runtime.rank == 0:
        options = settings.model_dump(mode="json", exclude=FREE_SETTINGS) | lesson.recorded()
        result = _result(lesson, lora, start or Residual(finetune.name, new), new, student)
        saving.write(result, new, record("refine", options, inputs), out=out, emit=emit, force=force)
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
    teacher: Checkpoint, samples: Path, settings: RefineSettings, runtime: Runtime, finetune: Residual
) -> Lesson:
    kind = " ".join(teacher.config.get("architectures") or ())
    if samo.KEY in teacher.metadata or "ObjectDetection" in kind:
        return DetectionLesson(samples, settings, runtime, finetune)
    if "ImageClassification" in kind:
        return ClassifierLesson(samples, settings, runtime, of_images=True)
    # An adapter brings its head, but leaves the base's class in the config.
    if "SequenceClassification" in kind or any(name.startswith(("classifier.", "score.")) for name in teacher.tensors):
        return ClassifierLesson(samples, settings, runtime, of_images=samples.is_dir())
    if "CausalLM" in kind or "LMHead" in kind:
        return LanguageLesson(samples, settings, runtime)
    raise SurgeryError(
        f"{teacher.label} is {'a ' + kind if kind else 'of no known class'}. `ws refine` moves causal language models, "
        "text and image classifiers, and detectors, each as a folder with its config."
    )


def _transfer(finetune: Residual, source: Checkpoint, target: Checkpoint, emit: Emit) -> Transfer | None:
    """None if teleporting gives no start: it does not fit, the models are unrelated, or an adapter cannot hold it."""
    try:
        transfer = line_up(finetune, source=source, target=target, selection=Selection())
        require_related(transfer, source, target)
    except SurgeryError:
        return None
    plan = blueprint(target.config) if emit == "peft" else None
    return None if plan and plan.converted(transfer.sites) else transfer


def _result(lesson: Lesson, lora: Lora, start: Residual, target: Checkpoint, student: Checkpoint) -> Residual:
    """The start and what was learnt on top of it, as one residual of the target."""
    on_disk, learnt, head = disk_names(lesson.model), lora.updates(), lesson.head()
    matching = match(
        [on_disk[name] for name in (*learnt, *head)], replace(target, tensors={**target.tensors, **start.whole})
    )
    homes = {name: matching.pairs.get(on_disk[name]) or matching.spell(on_disk[name]) for name in (*learnt, *head)}
    updates, whole = dict(start.updates), dict(start.whole)
    for name, update in learnt.items():
        home = homes[name]
        earlier: Tensor | None = None
        if home in updates:
            earlier = Layer(target.tensors[home], target.tensors[home]).move(updates[home], "addition").update
        if isinstance(earlier, LowRank) and (earlier.is_compact or earlier.layer):
            updates[home] = LowRank.stacked([earlier, update])
        else:
            updates[home] = update if earlier is None else Sum(earlier, update)
    for name, tensor in head.items():
        updates.pop(homes[name], None)
        whole[homes[name]] = wrap(tensor, name)
    resized = {
        name for name, tensor in whole.items() if name in target.tensors and tensor.shape != target.tensors[name].shape
    }
    side = changes(target.files, lesson.side_files(student))
    return replace(start, updates=updates, whole=whole, replaced=start.replaced | resized, side=side, spectral=False)
