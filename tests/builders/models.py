"""Tiny transformers models with random weights."""

import copy

import torch
import transformers


def tiny_llama(seed=0, **settings):
    torch.manual_seed(seed)
    shape = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**{**shape, "num_key_value_heads": 1, "vocab_size": 30, **settings})
    ).eval()


def shaken(model, seed, amount=0.004):
    """A copy of a model with every parameter moved a little."""
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += amount * torch.randn(parameter.shape, generator=generator)
    return model


def tiny_gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_embd=16, n_layer=2, n_head=2, vocab_size=30, n_positions=20, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def tied_llama():
    return tiny_llama(tie_word_embeddings=True)


def tiny_vit():
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24, image_size=16
    )
    return transformers.ViTForImageClassification(config)
