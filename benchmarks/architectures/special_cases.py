"""Settings, by model type, for the architectures that the general rules of shrinking do not reach."""

from typing import Any

_MIXTURE = {"n_routed_experts": 12, "n_shared_experts": 1, "num_experts_per_tok": 2}
_VOCABULARY = {"vocab_size": 1000}
_FORECAST = {"prediction_length": 4}
_IMAGE_TOKENIZER = {"base_channels": 32, "channel_multiplier": [1, 2], "num_res_blocks": 1}
_MIMI = {"num_filters": 4, "upsample_groups": 1}
_HYBRID_LAYERS = ["linear_attention", "hybrid", "linear_attention", "hybrid"]

# Added to a default config that is incomplete.
BEFORE_SHRINKING: dict[str, dict[str, Any]] = {
    "autoformer": _FORECAST,
    "chameleon": {"vocabulary_map": {"<image>": 5}},
    "emu3": {"vocabulary_map": {"<image>": 5, "<|extra_200|>": 6}},
    "esm": _VOCABULARY | {"pad_token_id": 1, "mask_token_id": 3},
    "informer": _FORECAST,
    "time_series_transformer": _FORECAST,
    "wav2vec2-bert": _VOCABULARY,
    "wav2vec2-conformer": _VOCABULARY,
}

# Set in a shrunk config or sub-config.
AFTER_SHRINKING: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
    "dots1": _MIXTURE | {"first_k_dense_replace": 1},
    "emu3_vqgan": _IMAGE_TOKENIZER,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "janus_vqgan": _IMAGE_TOKENIZER,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"hidden_size": 32},
    "mimi": _MIMI,
    "mimi_decoder": _MIMI,
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "timm_backbone": {"backbone": "test_resnet"},
    "timm_wrapper": {"architecture": "test_resnet"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": _HYBRID_LAYERS},
    "zamba2": {"num_hidden_layers": 4, "layers_block_type": _HYBRID_LAYERS},
}
