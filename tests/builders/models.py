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


# Weights this large let every layer show in the logits.
SMALL = {
    "vocab_size": 30,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SMALL_DECODER = SMALL | {"num_key_value_heads": 1, "head_dim": 8}


def tiny(architecture, **settings):
    """A model of the transformers class of this name."""
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    return kind(kind.config_class(**settings)).eval()


def tiny_bert(architecture="BertForMaskedLM", **settings):
    return tiny(architecture, **SMALL, max_position_embeddings=20, **settings)


def tiny_bart():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    stacks = {f"{stack}_{key}": size for stack in ("encoder", "decoder") for key, size in sizes.items()}
    return tiny("BartForConditionalGeneration", vocab_size=30, d_model=16, max_position_embeddings=20, **stacks)


def tiny_t5():
    return tiny("T5ForConditionalGeneration", vocab_size=30, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2)


def tiny_mixture(family, width=12):
    """Three experts of this width in a model of width 16. Llama 4 and gpt-oss hold them as (inputs, outputs)."""
    architecture, own = {
        "qwen3": ("Qwen3MoeForCausalLM", {"num_experts": 3, "moe_intermediate_size": width}),
        "mixtral": ("MixtralForCausalLM", {"num_local_experts": 3}),
        "granite": ("GraniteMoeForCausalLM", {"num_local_experts": 3}),
        "llama4": ("Llama4ForCausalLM", {"num_local_experts": 3, "intermediate_size_mlp": 24}),
        "gpt-oss": ("GptOssForCausalLM", {"num_local_experts": 3}),
    }[family]
    return tiny(architecture, **SMALL_DECODER | own | {"intermediate_size": width, "num_experts_per_tok": 2})


def tiny_multimodal(family):
    """Its vision tower has layers of the same names and shapes as its language model's."""
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 16, "patch_size": 8}
    if family == "gemma3":
        return tiny(
            "Gemma3ForConditionalGeneration",
            text_config=dict(SMALL_DECODER),
            vision_config=vision,
            mm_tokens_per_image=4,
        )
    return tiny("LlavaForConditionalGeneration", text_config=dict(SMALL_DECODER), vision_config=vision)


def language_model_of(multimodal):
    text = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(multimodal.config.text_config))
    text.model.load_state_dict(multimodal.model.language_model.state_dict())
    text.lm_head.load_state_dict(multimodal.lm_head.state_dict())
    return text.eval()


def with_state(model, state):
    """A copy of a model with these tensors in place of its own."""
    model = copy.deepcopy(model)
    model.load_state_dict(model.state_dict() | state)
    return model


def model_trio(source):
    """Saves a model as `src`, with relatives as `tgt` and `tuned`, and returns all three."""
    models = source, shaken(source, 1), shaken(source, 2)
    for folder, model in zip(("src", "tgt", "tuned"), models, strict=True):
        model.save_pretrained(folder)
    return models
