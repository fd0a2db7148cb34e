"""Causal language models: the teacher completes each prompt, and the student learns the completions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import weightsurgery as ws
from trainers.models import build, configuration, max_positions, preprocessor
from trainers.refine.completion import Completion, complete, padded
from trainers.refine.distiller import Distiller
from trainers.refine.samples import Sample, read_samples
from trainers.refine.settings import RefineSettings
from trainers.runtime import Runtime
from weightsurgery import SurgeryError
from weightsurgery.toolkit import json_side_file, progress_bar

_TOKENS_AT_ONCE = 8192


class LanguageDistiller(Distiller):
    agreement_means = "stretches of up to 16 tokens that the student would write as the teacher did"
    own_settings = ("stop", "max_new_tokens")

    def __init__(self, samples: Path, settings: RefineSettings, runtime: Runtime) -> None:
        super().__init__(samples, settings, runtime)
        self.samples = read_samples(samples)

    def check_student(self, student: ws.Model) -> None:
        self._tokenize_prompts(student)

    def _tokenize_prompts(self, checkpoint: ws.Model) -> Any:
        """Put the prompts into this model's tokens, check that they fit, and return its tokenizer."""
        room = max_positions(configuration(checkpoint, transformers.MODEL_FOR_CAUSAL_LM_MAPPING))
        tokenizer = preprocessor(checkpoint, transformers.AutoTokenizer)
        self._prompts = [_encoded(sample, tokenizer, checkpoint.label) for sample in self.samples]
        if (longest := max(map(len, self._prompts))) + self.settings.max_new_tokens > room:
            raise SurgeryError(
                f"A prompt of {longest} tokens and --max-new-tokens {self.settings.max_new_tokens} do not fit in the "
                f"{room} positions of {checkpoint.label}. Shorten one of them."
            )
        return tokenizer

    def _load(self, checkpoint: ws.Model) -> tuple[Any, Any]:
        tokenizer = self._tokenize_prompts(checkpoint)
        return self.runtime.frozen(build(checkpoint, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)), tokenizer

    def length(self, index: int) -> int:
        return len(self._prompts[index])

    def run_teacher(self, teacher: ws.Model) -> None:
        model, self._teacher_tokenizer = self._load(teacher)
        self._teacher_end_tokens = _end_tokens(teacher, self._teacher_tokenizer)
        self._completions: dict[int, Completion] = {}
        size = max(1, _TOKENS_AT_ONCE // (max(map(len, self._prompts)) + self.settings.max_new_tokens))
        with progress_bar(len(self.samples), self.runtime.progress, "prompt") as advance:
            for batch in self.batches(range(len(self.samples)), max(size, 4)):
                prompts = [self._prompts[index] for index in batch]
                completions = complete(model, prompts, self.settings.max_new_tokens, self._is_finished)
                self._completions |= zip(batch, completions, strict=True)
                advance(len(batch))
        cut = sum(not self._is_finished(completion.tokens) for completion in self._completions.values())
        if cut > len(self.samples) / 2:
            self.notes.append(
                f"{cut} completions ran into --max-new-tokens. If an answer ends in a known text, pass --stop."
            )

    def _is_finished(self, tokens: list[int]) -> bool:
        text = self._teacher_tokenizer.decode(tokens[-64:]) if self.settings.stop else ""
        return tokens[-1] in self._teacher_end_tokens or any(stop in text for stop in self.settings.stop)

    def load_student(self, student: ws.Model) -> None:
        teacher_prompts = self._prompts
        self.student, tokenizer = self._load(student)
        same_vocabulary = tokenizer.get_vocab() == self._teacher_tokenizer.get_vocab()
        head_rows = self.student.get_output_embeddings().weight.shape[0]
        end_tokens = _end_tokens(student, tokenizer)
        for index, completion in self._completions.items():
            last = completion.tokens[-1]
            has_ended = last in self._teacher_end_tokens
            ends_differently = has_ended and bool(end_tokens) and last not in end_tokens
            if same_vocabulary and max(completion.tokens) < head_rows and not ends_differently:
                in_head = completion.top_tokens < head_rows
                self._completions[index] = completion._replace(
                    top_tokens=completion.top_tokens * in_head, top_probs=completion.top_probs * in_head
                )
                continue
            text = self._text_of(teacher_prompts[index], completion.tokens[:-1] if has_ended else completion.tokens)
            tokens = _continuation(tokenizer, self._prompts[index], text)
            self._completions[index] = _one_hot(tokens + end_tokens[:1] if has_ended else tokens)
        if not same_vocabulary:
            self.notes.append(
                "The tokenizers differ, so the student learnt from the teacher's text, not its probabilities."
            )

    def _text_of(self, prompt: list[int], written: list[int]) -> str:
        """The text of the teacher's tokens. Decoding them alone would lose a leading space with some tokenizers."""
        return str(self._teacher_tokenizer.decode(prompt + written)[len(self._teacher_tokenizer.decode(prompt)) :])

    def _forward(self, indices: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """The loss, and for each sample which of its tokens the student would have written."""
        completions, device = [self._completions[index] for index in indices], self.student.device
        rows = [(self._prompts[index] + self._completions[index].tokens)[:-1] for index in indices]
        ids, mask, places = padded(rows, device)
        counts = [len(completion.tokens) for completion in completions]
        # Only the completions' places go through the output head, which is a third of a small model.
        with self.runtime.attention(ids.shape[1]):
            output = self.student(
                ids, attention_mask=mask, position_ids=places, use_cache=False, logits_to_keep=max(counts)
            )
        answered = torch.arange(max(counts), 0, -1, device=device) <= torch.tensor(counts, device=device)[:, None]
        log_probs = output.logits[answered].float().log_softmax(-1)
        top_tokens = pad_sequence([row for each in completions for row in each.top_tokens], batch_first=True).to(device)
        top_probs = pad_sequence([row for each in completions for row in each.top_probs], batch_first=True).to(device)
        loss = _divergence(top_probs, log_probs.gather(1, top_tokens)) / max(1, len(log_probs))
        return loss, list((log_probs.argmax(-1) == top_tokens[:, 0]).split(counts))

    def losses(self, indices: Sequence[int]) -> Mapping[str, Tensor]:
        return {"divergence": self._forward(indices)[0]}

    def evaluate(self, indices: Sequence[int]) -> tuple[float, float]:
        results = [self._forward(batch) for batch in self.batches(indices, 4 * self.settings.batch_size)]
        written = [tokens for _, own in results for tokens in own]
        # Long completions are never repeated whole, so each stretch of 16 tokens counts as one.
        agreed = [bool(stretch.all()) for tokens in written for stretch in tokens.split(16)]
        return sum(agreed) / len(agreed), sum(float(loss) * len(own) for loss, own in results) / len(written)


def _one_hot(tokens: list[int]) -> Completion:
    """A completion that is sure of each of its tokens."""
    return Completion(tokens, torch.tensor(tokens, dtype=torch.long)[:, None], torch.ones(len(tokens), 1))


def _divergence(top_probs: Tensor, log_probs: Tensor) -> Tensor:
    """Σ KL(teacher ‖ student) over the teacher's candidates and one class for all other tokens; (n, k) each."""
    rest, own_rest = ((1 - each.sum(1)).clamp(min=1e-6) for each in (top_probs, log_probs.exp() * (top_probs > 0)))
    return (torch.xlogy(top_probs, top_probs) - top_probs * log_probs).sum() + (rest * (rest / own_rest).log()).sum()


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
    """The tokens at which the model's own `generate` stops."""
    generation = json_side_file(checkpoint, "generation_config.json")
    stated = generation.get("eos_token_id", checkpoint.config.get("eos_token_id"))
    if stated is None:
        stated = tokenizer.eos_token_id
    if isinstance(stated, list):
        return list(stated)
    return [] if stated is None else [stated]
