"""LoRA adapters of the tiny models, laid out as PEFT saves them. `ADAPTERS` has them by their folders' names."""

from tests.released.disk import Model
from tests.released.seeded import weights

PREFIX = "base_model.model."


def factors(module, *, outputs, inputs, rank=2):
    """The shapes of a linear layer's factors."""
    return {f"{module}.lora_A.weight": (rank, inputs), f"{module}.lora_B.weight": (outputs, rank)}


def adapter(seed, shapes, **settings):
    tensors = {PREFIX + name: tensor / 4 for name, tensor in weights(seed, shapes).items()}
    # DoRA's magnitudes are the norms of a layer's rows, and so positive.
    tensors |= {name: tensor + 1.5 for name, tensor in tensors.items() if name.endswith("magnitude_vector")}
    modules = sorted({name.partition(".lora_")[0] for name in shapes if ".lora_" in name})
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": modules, **settings}
    return Model(tensors, {"adapter_config.json": config})


UP = factors("blocks.0.up", outputs=14, inputs=6)
DOWN = factors("blocks.1.down", outputs=6, inputs=14)
SQUARE = factors("blocks.1.attn", outputs=6, inputs=6)
CONV1D = {
    **factors("h.0.attn.c_attn", outputs=18, inputs=6),
    **factors("h.0.attn.c_proj", outputs=6, inputs=6),
    **factors("h.0.mlp.c_proj", outputs=6, inputs=24),
}

ADAPTERS = {
    "net-lora": adapter("lora", UP | DOWN | SQUARE),
    "net-second-lora": adapter("second", UP | DOWN),
    "net-rslora": adapter("rslora", UP | DOWN, use_rslora=True),
    "net-patterns": adapter(
        "patterns",
        UP | SQUARE | factors("blocks.1.down", outputs=6, inputs=14, rank=3),
        rank_pattern={"down": 3},
        alpha_pattern={r"blocks\.0\.up": 8},
    ),
    "net-dora": adapter(
        "dora",
        UP | DOWN | {"blocks.0.up.lora_magnitude_vector": (14,), "blocks.1.down.lora_magnitude_vector": (6,)},
        use_dora=True,
    ),
    "net-trained-bias": adapter("bias", UP | {"blocks.0.up.base_layer.bias": (14,)}, bias="lora_only"),
    "net-lora-bias": adapter("lora bias", UP | {"blocks.0.up.lora_B.bias": (14,)}, lora_bias=True),
    "gpt-lora": adapter("gpt", CONV1D, fan_in_fan_out=True),
    "cnn-lora": adapter("cnn", {"conv1.lora_A.weight": (2, 2, 3, 3), "conv1.lora_B.weight": (4, 2, 1, 1)}),
    "llama-lora": adapter(
        "llama",
        {
            "model.embed_tokens.lora_embedding_A": (2, 12),
            "model.embed_tokens.lora_embedding_B": (8, 2),
            **factors("model.layers.0.mlp.up_proj", outputs=14, inputs=8),
        },
    ),
}
