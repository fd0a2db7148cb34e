"""Text and image classifiers: the student learns the teacher's probabilities, with a head of its own."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

import weightsurgery as ws
from trainers.data.images import decode, unlabelled
from trainers.models import build, configuration, positions, preprocessor
from trainers.refine.lesson import Lesson
from trainers.refine.samples import read_samples
from trainers.refine.settings import RefineSettings
from trainers.runtime import Runtime
from weightsurgery import SurgeryError
from weightsurgery.toolkit import Files, documents, progress_bar, with_labels_of


class ClassifierLesson(Lesson):
    agreement_means = "samples with the teacher's answer"

    def __init__(self, samples: Path, settings: RefineSettings, runtime: Runtime, *, of_images: bool) -> None:
        super().__init__(samples, settings, runtime)
        self._of_images = of_images
        self.samples = unlabelled([samples]) if of_images else read_samples(samples)
        if any(isinstance(sample, list) for sample in self.samples):
            raise SurgeryError(f"{samples} has `messages`, but a classifier reads one text. Give each sample a `text`.")
        images = transformers.AutoImageProcessor, transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        texts = transformers.AutoTokenizer, transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        self._readers, self._models = images if of_images else texts

    def admit(self, student: ws.Model) -> None:
        configuration(student, self._models)
        preprocessor(student, self._readers)

    def _load(self, checkpoint: ws.Model, *, new_head: bool) -> Any:
        self._reader, self._borrows_pad = preprocessor(checkpoint, self._readers), False
        model = build(checkpoint, self._models, new_head=new_head)
        if not self._of_images:
            self._fit_tokenizer(model.config)
        return model.to(self.runtime.device).eval().requires_grad_(False)

    def _fit_tokenizer(self, config: Any) -> None:
        """So that any texts can be padded into a batch, and are cut to what the model reads."""
        reader = self._reader
        if reader.pad_token is None:
            reader.pad_token, self._borrows_pad = reader.eos_token, True
        if config.pad_token_id is None:
            config.pad_token_id = reader.pad_token_id
        if reader.model_max_length > positions(config):
            reader.model_max_length = positions(config) - 2  # RoBERTa's kin number their positions from 2.

    def length(self, index: int) -> int:
        return 0 if self._of_images else len(self.samples[index])

    def _logits(self, model: Any, indices: Sequence[int]) -> Tensor:
        chosen = [self.samples[index] for index in indices]
        if self._of_images:
            inputs = self._reader(list(map(decode, chosen)), return_tensors="pt")
        else:
            inputs = self._reader(chosen, padding=True, truncation=True, return_tensors="pt")
        with nullcontext() if self._of_images else self.runtime.attention(inputs["input_ids"].shape[1]):
            return model(**inputs.to(model.device)).logits.float()  # type: ignore[no-any-return]

    def ask_teacher(self, teacher: ws.Model) -> None:
        model = self._load(teacher, new_head=False)
        self._task, self._answers = model.config.to_dict(), torch.empty(len(self.samples), model.config.num_labels)
        self._exclusive = model.config.num_labels > 1 and model.config.problem_type in (
            None,
            "single_label_classification",
        )
        with progress_bar(len(self.samples), self.runtime.progress, "sample") as advance:
            for batch in self.batches(range(len(self.samples)), 32):
                self._answers[batch] = self._logits(model, batch).cpu()
                advance(len(batch))

    def side_files(self) -> Files:
        config = documents.parse(self._files["config.json"], "config.json") | {
            "architectures": [type(self.model).__name__]
        }
        config |= {} if self._of_images else {"pad_token_id": self.model.config.pad_token_id}
        files = {**self._files, "config.json": documents.readable(config)}
        if self._borrows_pad:  # Without it the output could not read a batch.
            name = "tokenizer_config.json"
            settings = documents.parse(files.get(name, b"{}"), name)
            files[name] = documents.readable(settings | {"pad_token": self._reader.pad_token})
        return files

    def enrol(self, student: ws.Model) -> None:
        config = documents.readable(with_labels_of(student.config, self._task))
        self._files = {**student.files, "config.json": config}
        self.model = self._load(replace(student, files=self._files), new_head=True)

    def head_parameters(self) -> list[torch.nn.Parameter]:
        inside = set(self.model.base_model.parameters())
        named = self.model.named_parameters()
        return [parameter.requires_grad_() for name, parameter in named if parameter not in inside or "pooler." in name]

    def _loss(self, found: Tensor, wanted: Tensor) -> Tensor:
        if self._exclusive:
            return functional.kl_div(
                found.log_softmax(-1), wanted.log_softmax(-1), reduction="batchmean", log_target=True
            )
        return functional.mse_loss(found, wanted)

    def losses(self, indices: Sequence[int]) -> Mapping[str, Tensor]:
        return {
            "divergence": self._loss(
                self._logits(self.model, indices), self._answers[list(indices)].to(self.model.device)
            )
        }

    def mark(self, indices: Sequence[int]) -> tuple[float, float]:
        batches = self.batches(indices, 32)
        found = torch.cat([self._logits(self.model, batch).cpu() for batch in batches])
        wanted = self._answers[[index for batch in batches for index in batch]]
        if self._exclusive:
            agreed = found.argmax(-1) == wanted.argmax(-1)
        elif self._task.get("problem_type") == "multi_label_classification":
            agreed = ((found > 0) == (wanted > 0)).all(-1)
        else:  # A score counts as the teacher's within a quarter of the scores' spread.
            agreed = ((found - wanted).abs() < wanted.std(0) / 4).all(-1)
        return float(agreed.float().mean()), float(self._loss(found, wanted))
