"""A toy language, and tiny models that read it."""

import random
from pathlib import Path

import torch
import transformers

from tests.builders import shaken, word_tokenizer

WORDS = ["<unk>", "<s>", "</s>", "says", ".", "yes", "no", *(f"w{index}" for index in range(23))]
PROMPTS = [" ".join(random.Random(seed).choices(WORDS[7:], k=2 + seed % 3)) for seed in range(400)]
BRIEFLY = {"source": "src", "tuned": "src-tuned", "samples": "samples.txt", "out": "out", "max_steps": 8, "lr": 1e-2}


def answer(prompt):
    return "yes" if int(prompt.split()[-1][1:]) % 2 else "no"


def fit(model, loss, steps=90):
    optimiser = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-2)
    for step in range(steps):
        optimiser.zero_grad(), loss(PROMPTS[step % 3 :: 3][:64]).backward(), optimiser.step()
    return model.eval()


def tiny(kind, name, seed=0, classes=transformers.AutoModelForCausalLM, **settings):
    """Saves a model, and a fine-tune of it as `<name>-tuned`."""
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=30, initializer_range=0.2, pad_token_id=0, bos_token_id=1, eos_token_id=2, **shape | settings
    )
    model, names = classes.from_config(config), ["input_ids", "attention_mask"]
    for folder, each in {name: model, f"{name}-tuned": shaken(model, 1, 0.1)}.items():
        (
            each.save_pretrained(folder),
            word_tokenizer(WORDS, eos_token="</s>", model_input_names=names).save_pretrained(folder),
        )
    Path("samples.txt").write_text("\n".join(PROMPTS[:40]))
