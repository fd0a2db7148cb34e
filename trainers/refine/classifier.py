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
from trainers.data.images import decode, find_pictures
from trainers.models import build, configuration, max_positions, preprocessor
from trainers.refine.distiller import Distiller
from trainers.refine.samples import read_samples
from trainers.refine.settings import RefineSettings
from trainers.runtime import Runtime
from weightsurgery import SurgeryError
from weightsurgery.toolkit import Files, documents, progress_bar, with_labels_of


class ClassifierDistiller(Distiller):
    agreement_means = "samples with the teacher's answer"

    def __init__(self, samples: Path, settings: RefineSettings, runtime: Runtime, *, of_images: bool) -> None:
        super().__init__(samples, settings, runtime)
        self._of_images = of_images
        self.samples = find_pictures([samples]) if of_images else read_samples(samples)
        if any(isinstance(sample, list) for sample in self.samples):
            raise SurgeryError(f"{samples} has `messages`, but a classifier reads one text. Give each sample a `text`.")
        images = transformers.AutoImageProcessor, transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        texts = transformers.AutoTokenizer, transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        self._preprocessor_class, self._model_classes = images if of_images else texts

    def check_student(self, student: ws.Model) -> None:
        configuration(student, self._model_classes)
        preprocessor(student, self._preprocessor_class)

    def _load(self, checkpoint: ws.Model, *, new_head: bool) -> Any:
        self._preprocessor, self._pads_with_eos = preprocessor(checkpoint, self._preprocessor_class), False
        model = build(checkpoint, self._model_classes, new_head=new_head)
        if not self._of_images:
            self._fit_tokenizer(model.config)
        return model.to(self.runtime.device).eval().requires_grad_(False)

    def _fit_tokenizer(self, config: Any) -> None:
        """Give the tokenizer a padding token if it has none, and have it cut texts to what the model reads."""
        tokenizer = self._preprocessor
        if tokenizer.pad_token is None:
            tokenizer.pad_token, self._pads_with_eos = tokenizer.eos_token, True
        if config.pad_token_id is None:
            config.pad_token_id = tokenizer.pad_token_id
        if tokenizer.model_max_length > max_positions(config):
            tokenizer.model_max_length = max_positions(config) - 2  # RoBERTa's kin number their positions from 2.

    def length(self, index: int) -> int:
        return 0 if self._of_images else len(self.samples[index])

    def _logits(self, model: Any, indices: Sequence[int]) -> Tensor:
        chosen = [self.samples[index] for index in indices]
        if self._of_images:
            inputs = self._preprocessor(list(map(decode, chosen)), return_tensors="pt")
        else:
            inputs = self._preprocessor(chosen, padding=True, truncation=True, return_tensors="pt")
        with nullcontext() if self._of_images else self.runtime.attention(inputs["input_ids"].shape[1]):
            return model(**inputs.to(model.device)).logits.float()  # type: ignore[no-any-return]

    def run_teacher(self, teacher: ws.Model) -> None:
        model = self._load(teacher, new_head=False)
        config = model.config
        self._teacher_config = config.to_dict()
        self._teacher_logits = torch.empty(len(self.samples), config.num_labels)
        self._is_single_label = config.num_labels > 1 and config.problem_type in (None, "single_label_classification")
        with progress_bar(len(self.samples), self.runtime.progress, "sample") as advance:
            for batch in self.batches(range(len(self.samples)), 32):
                self._teacher_logits[batch] = self._logits(model, batch).cpu()
                advance(len(batch))

    def side_files(self) -> Files:
        config = documents.parse(self._files["config.json"], "config.json") | {
            "architectures": [type(self.student).__name__]
        }
        if not self._of_images:
            config["pad_token_id"] = self.student.config.pad_token_id
        files = {**self._files, "config.json": documents.readable(config)}
        if self._pads_with_eos:  # Without it the output could not read a batch.
            name = "tokenizer_config.json"
            settings = documents.parse(files.get(name, b"{}"), name)
            files[name] = documents.readable(settings | {"pad_token": self._preprocessor.pad_token})
        return files

    def load_student(self, student: ws.Model) -> None:
        config = documents.readable(with_labels_of(student.config, self._teacher_config))
        self._files = {**student.files, "config.json": config}
        self.student = self._load(replace(student, files=self._files), new_head=True)

    def head_parameters(self) -> list[torch.nn.Parameter]:
        inside = set(self.student.base_model.parameters())
        named = self.student.named_parameters()
        return [parameter.requires_grad_() for name, parameter in named if parameter not in inside or "pooler." in name]

    def _loss(self, found: Tensor, wanted: Tensor) -> Tensor:
        if self._is_single_label:
            return functional.kl_div(
                found.log_softmax(-1), wanted.log_softmax(-1), reduction="batchmean", log_target=True
            )
        return functional.mse_loss(found, wanted)

    def losses(self, indices: Sequence[int]) -> Mapping[str, Tensor]:
        wanted = self._teacher_logits[list(indices)].to(self.student.device)
        return {"divergence": self._loss(self._logits(self.student, indices), wanted)}

    def evaluate(self, indices: Sequence[int]) -> tuple[float, float]:
        batches = self.batches(indices, 32)
        found = torch.cat([self._logits(self.student, batch).cpu() for batch in batches])
        wanted = self._teacher_logits[[index for batch in batches for index in batch]]
        if self._is_single_label:
            agreed = found.argmax(-1) == wanted.argmax(-1)
        elif self._teacher_config.get("problem_type") == "multi_label_classification":
            agreed = ((found > 0) == (wanted > 0)).all(-1)
        else:  # A score counts as the teacher's within a quarter of the scores' spread.
            agreed = ((found - wanted).abs() < wanted.std(0) / 4).all(-1)
        return float(agreed.float().mean()), float(self._loss(found, wanted))
