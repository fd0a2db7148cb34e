"""Causal language models: the teacher completes each prompt, and the student learns the completions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import weightsurgery as ws
from trainers.models import build, configuration, positions, preprocessor
from trainers.refine.completion import Answer, complete, padded
from trainers.refine.lesson import Lesson
from trainers.refine.samples import Sample, read_samples
from trainers.refine.settings import RefineSettings
from trainers.runtime import Runtime
from weightsurgery import SurgeryError
from weightsurgery.toolkit import documents, progress_bar

_TOKENS_AT_ONCE = 8192


class LanguageLesson(Lesson):
    agreement_means = "stretches of up to 16 tokens that the student would write as the teacher did"

    def __init__(self, samples: Path, settings: RefineSettings, runtime: Runtime) -> None:
        super().__init__(samples, settings, runtime)
        self.samples = read_samples(samples)

    def admit(self, student: ws.Model) -> None:
        self._read(student)

    def _read(self, checkpoint: ws.Model) -> Any:
        """The model's tokenizer. The prompts are now in its tokens."""
        room = positions(configuration(checkpoint, transformers.MODEL_FOR_CAUSAL_LM_MAPPING))
        tokenizer = preprocessor(checkpoint, transformers.AutoTokenizer)
        self._prompts = [_encoded(sample, tokenizer, checkpoint.label) for sample in self.samples]
        if (longest := max(map(len, self._prompts))) + self.settings.max_new_tokens > room:
            raise SurgeryError(
                f"A prompt of {longest} tokens and --max-new-tokens {self.settings.max_new_tokens} do not fit in the "
                f"{room} positions of {checkpoint.label}. Shorten one of them."
            )
        return tokenizer

    def _load(self, checkpoint: ws.Model) -> tuple[Any, Any]:
        tokenizer = self._read(checkpoint)
        return self.runtime.frozen(build(checkpoint, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)), tokenizer

    def length(self, index: int) -> int:
        return len(self._prompts[index])

    def ask_teacher(self, teacher: ws.Model) -> None:
        model, self._teachers = self._load(teacher)
        self._ends = _end_tokens(teacher, self._teachers)
        self._answers: dict[int, Answer] = {}
        size = max(1, _TOKENS_AT_ONCE // (max(map(len, self._prompts)) + self.settings.max_new_tokens))
        with progress_bar(len(self.samples), self.runtime.progress, "prompt") as advance:
            for batch in self.batches(range(len(self.samples)), max(size, 4)):
                prompts = [self._prompts[index] for index in batch]
                answers = complete(model, prompts, self.settings.max_new_tokens, self._is_finished)
                self._answers |= zip(batch, answers, strict=True)
                advance(len(batch))
        cut = sum(not self._is_finished(answer.tokens) for answer in self._answers.values())
        if 2 * cut > len(self.samples):
            self.notes.append(
                f"{cut} completions ran into --max-new-tokens. If an answer ends in a known text, pass --stop."
            )

    def _is_finished(self, tokens: list[int]) -> bool:
        text = self._teachers.decode(tokens[-64:]) if self.settings.stop else ""
        return tokens[-1] in self._ends or any(stop in text for stop in self.settings.stop)

    def enrol(self, student: ws.Model) -> None:
        teachers_prompts = self._prompts
        self.model, tokenizer = self._load(student)
        same, rows = (
            tokenizer.get_vocab() == self._teachers.get_vocab(),
            self.model.get_output_embeddings().weight.shape[0],
        )
        ends = _end_tokens(student, tokenizer)
        for index, answer in self._answers.items():
            ended = answer.tokens[-1] in self._ends
            if same and max(answer.tokens) < rows and not (ended and ends and answer.tokens[-1] not in ends):
                known = answer.choices < rows
                self._answers[index] = answer._replace(choices=answer.choices * known, odds=answer.odds * known)
                continue
            # Decoding the completion alone would lose its leading space with some tokenizers.
            prompt, written = teachers_prompts[index], answer.tokens[: len(answer.tokens) - ended]
            text = self._teachers.decode(prompt + written)[len(self._teachers.decode(prompt)) :]
            tokens = _continuation(tokenizer, self._prompts[index], text) + (ends[:1] if ended else [])
            self._answers[index] = Answer(
                tokens, torch.tensor(tokens, dtype=torch.long)[:, None], torch.ones(len(tokens), 1)
            )
        if not same:
            self.notes.append(
                "The tokenizers differ, so the student learnt from the teacher's text, not its probabilities."
            )

    def _forward(self, indices: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """The loss, and for each sample which of its tokens the student would have written."""
        answers, device = [self._answers[index] for index in indices], self.model.device
        rows = [(self._prompts[index] + answer.tokens)[:-1] for index, answer in zip(indices, answers, strict=True)]
        ids, mask, places = padded(rows, device)
        counts = [len(answer.tokens) for answer in answers]
        # Only the completions' places go through the output head, which is a third of a small model.
        with self.runtime.attention(ids.shape[1]):
            output = self.model(
                ids, attention_mask=mask, position_ids=places, use_cache=False, logits_to_keep=max(counts)
            )
        answered = torch.arange(max(counts), 0, -1, device=device) <= torch.tensor(counts, device=device)[:, None]
        logs = output.logits[answered].float().log_softmax(-1)
        choices = pad_sequence([row for answer in answers for row in answer.choices], batch_first=True).to(device)
        odds = pad_sequence([row for answer in answers for row in answer.odds], batch_first=True).to(device)
        loss = _divergence(odds, logs.gather(1, choices)) / max(1, len(logs))
        return loss, list((logs.argmax(-1) == choices[:, 0]).split(counts))

    def losses(self, indices: Sequence[int]) -> Mapping[str, Tensor]:
        return {"divergence": self._forward(indices)[0]}

    def mark(self, indices: Sequence[int]) -> tuple[float, float]:
        results = [self._forward(batch) for batch in self.batches(indices, 4 * self.settings.batch_size)]
        written = [tokens for _, own in results for tokens in own]
        # Long completions are never repeated whole, so each stretch of 16 tokens counts as one.
        agreed = [bool(stretch.all()) for tokens in written for stretch in tokens.split(16)]
        return sum(agreed) / len(agreed), sum(float(loss) * len(own) for loss, own in results) / len(written)


def _divergence(odds: Tensor, logs: Tensor) -> Tensor:
    """Σ KL(teacher ‖ student) over the teacher's candidates and one class for all other tokens; (n, kept) each."""
    rest, own_rest = ((1 - each.sum(1)).clamp(min=1e-6) for each in (odds, logs.exp() * (odds > 0)))
    return (torch.xlogy(odds, odds) - odds * logs).sum() + (rest * (rest / own_rest).log()).sum()


def _encoded(sample: Sample, tokenizer: Any, label: str) -> list[int]:
    if isinstance(sample, str):
        return list(tokenizer.encode(sample))
    if not tokenizer.chat_template:
        raise SurgeryError(f"The samples have `messages`, but {label} has no chat template. Give each a `prompt`.")
    return list(tokenizer.apply_chat_template(sample, add_generation_prompt=True, return_dict=False))


def _continuation(tokenizer: Any, prompt: list[int], text: str) -> list[int]:
    """The tokens of `text` as they would follow the prompt."""
    start = tokenizer.decode(prompt)
    before, whole = (tokenizer.encode(each, add_special_tokens=False) for each in (start, start + text))
    return list(
        whole[len(before) :] if whole[: len(before)] == before else tokenizer.encode(text, add_special_tokens=False)
    )


def _end_tokens(checkpoint: ws.Model, tokenizer: Any) -> list[int]:
    """Those at which the model's own `generate` stops."""
    generation = documents.parse(checkpoint.files.get("generation_config.json", b"{}"), "generation_config.json")
    stated = generation.get("eos_token_id", checkpoint.config.get("eos_token_id"))
    stated = tokenizer.eos_token_id if stated is None else stated
    return [] if stated is None else list(stated) if isinstance(stated, list) else [stated]
