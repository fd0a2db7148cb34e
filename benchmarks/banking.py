"""BANKING77 tasks, trained and scored with transformers and PEFT alone, as a user would."""

import csv
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import transformers

from trainers.loop import grouped_by_size

STOP = "\n"


class Question(NamedTuple):
    text: str
    intent: str

    @property
    def prompt(self) -> str:
        return f"{self.text}\nIntent:"

    @property
    def answer(self) -> str:
        return f" {self.intent.replace('_', ' ')}{STOP}"


class Splits(NamedTuple):
    """The first three are disjoint parts of train.csv."""

    labelled: list[Question]
    unlabelled: list[Question]
    validation: list[Question]
    test: list[Question]


def read(folder: Path) -> Splits:
    def questions(name: str) -> list[Question]:
        with (folder / name).open(newline="", encoding="utf-8") as file:
            return [Question(row["text"].strip(), row["category"]) for row in csv.DictReader(file)]

    distinct = list({question.text: question for question in questions("train.csv")}.values())
    train = [distinct[index] for index in np.random.default_rng(0).permutation(len(distinct))]
    return Splits(train[:4000], train[4000:6048], train[6048:7048], questions("test.csv"))


def _bf16() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16)


def _fit(model: Any, questions: Sequence[Question], loss: Callable[..., torch.Tensor], lr: float, epochs: int) -> None:
    rng, lengths = np.random.default_rng(0), [len(question.prompt + question.answer) for question in questions]
    batches = [batch for _ in range(epochs) for batch in grouped_by_size(rng, 16, lengths, 16).reshape(-1, 16)]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr, weight_decay=0, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, 20, len(batches))
    model.train()
    for batch in batches:
        with _bf16():
            value = loss([questions[index] for index in batch])
        value.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()


def _sorted_batches(questions: Sequence[Question]) -> Iterator[list[Question]]:
    ordered = sorted(questions, key=lambda question: len(question.prompt + question.answer))
    return (ordered[start : start + 32] for start in range(0, len(ordered), 32))


def _answer_logits(model: Any, tokenizer: Any, batch: list[Question]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The logits at every place of an answer, and each answer's tokens."""
    prompts = tokenizer([question.prompt for question in batch]).input_ids
    answers = tokenizer([question.answer for question in batch], add_special_tokens=False).input_ids
    rows = [torch.tensor(prompt + answer[:-1]) for prompt, answer in zip(prompts, answers, strict=True)]
    states = model.model(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), use_cache=False).last_hidden_state
    chosen = [own[len(prompt) - 1 : len(row)] for own, prompt, row in zip(states, prompts, rows, strict=True)]
    return model.lm_head(torch.cat(chosen)).float(), list(map(torch.tensor, answers))


def train_lora(base: str, questions: Sequence[Question], out: Path) -> None:
    """A rank-8 LoRA on every linear layer, which writes the intent after the prompt."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))

    def loss(batch: list[Question]) -> torch.Tensor:
        logits, answers = _answer_logits(model, tokenizer, batch)
        return torch.nn.functional.cross_entropy(logits, torch.cat(answers))

    _fit(adapted, questions, loss, lr=1.5e-3, epochs=2)
    adapted.save_pretrained(out)


def exact_match(base: str, adapter: Path, questions: Sequence[Question]) -> float:
    """The percentage of questions for which greedy decoding writes the answer's tokens, with its stop text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model, right = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().bfloat16().eval(), 0
    with torch.inference_mode():
        for batch in _sorted_batches(questions):
            logits, answers = _answer_logits(model, tokenizer, batch)
            right += sum(map(torch.equal, logits.argmax(-1).split([len(answer) for answer in answers]), answers))
    return 100 * right / len(questions)


def _class_logits(model: Any, tokenizer: Any, batch: list[Question]) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = tokenizer([question.text for question in batch], padding=True, return_tensors="pt")
    return model(**inputs).logits.float(), torch.tensor([model.config.label2id[question.intent] for question in batch])


def train_classifier(base: str, questions: Sequence[Question], out: Path) -> None:
    """A full fine-tune with a new head."""
    torch.manual_seed(0)
    labels = dict(enumerate(sorted({question.intent for question in questions})))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, id2label=labels, label2id={intent: number for number, intent in labels.items()}
    )
    loss = torch.nn.functional.cross_entropy
    _fit(model, questions, lambda batch: loss(*_class_logits(model, tokenizer, batch)), lr=2e-4, epochs=5)
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


def accuracy(folder: Path, questions: Sequence[Question]) -> float:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    with torch.inference_mode(), _bf16():
        results = [_class_logits(model, tokenizer, batch) for batch in _sorted_batches(questions)]
    return 100 * sum(int((logits.argmax(-1) == wanted).sum()) for logits, wanted in results) / len(questions)
