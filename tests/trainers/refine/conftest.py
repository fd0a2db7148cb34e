"""A language model's adapter and its bases, made once."""

import peft
import pytest
import torch

from tests.builders import shaken, tiny_llama, word_tokenizer
from tests.trainers.refine.builders import WORDS, answer, fit

TEMPLATE = "{% for turn in messages %}{{ turn.content }}{% endfor %}"


@pytest.fixture(scope="package")
def language(tmp_path_factory):
    """A LoRA that answers by the last word's parity, and three bases to move it to."""
    folder, shape = tmp_path_factory.mktemp("refine"), {"hidden_size": 32, "initializer_range": 0.2}
    source = tiny_llama(**shape)
    bases = {"src": source, "related": shaken(source, 1, 0.1), "unrelated": tiny_llama(5, **shape)}
    bases["other"] = tiny_llama(6, **shape | {"hidden_size": 48, "num_hidden_layers": 3})
    for name, model in bases.items():
        tokenizer = word_tokenizer([*WORDS[:3], *reversed(WORDS[3:])] if name == "other" else WORDS, eos_token="</s>")
        tokenizer.chat_template = TEMPLATE
        model.save_pretrained(folder / name), tokenizer.save_pretrained(folder / name)
    tokenizer, model = word_tokenizer(WORDS), peft.get_peft_model(source, peft.LoraConfig(target_modules="all-linear"))

    def loss(prompts):
        ids = torch.tensor([tokenizer.encode(f"{prompt} {answer(prompt)} .") for prompt in prompts])
        return torch.nn.functional.cross_entropy(model(ids).logits[:, -3:-1].mT, ids[:, -2:])

    fit(model, loss).save_pretrained(folder / "adapter")
    return folder
