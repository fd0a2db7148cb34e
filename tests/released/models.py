"""The tiny models that the stored files and the recorded jobs start from.

In each family, `<family>` is the source, `<family>-target` is a related model, and the rest are fine-tunes of the
source. `MODELS` has them all, by the name that they get on disk.
"""

from dataclasses import replace

import torch

from tests.released.disk import Model
from tests.released.seeded import noise, trained, weights

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
WORDS = ["<unk>", "a", "bus", "car", "day", "fog", "in", "is", "on", "road", "the", "van"]


def with_tensors(model, tensors):
    return replace(model, tensors=model.tensors | tensors)


def without(model, unwanted):
    return replace(model, tensors={name: tensor for name, tensor in model.tensors.items() if name != unwanted})


def with_files(model, files):
    return replace(model, files=model.files | files)


def with_config(model, **settings):
    return with_files(model, {"config.json": model.files["config.json"] | settings})


def with_labels(model, *labels):
    id2label = {str(row): label for row, label in enumerate(labels)}
    return with_config(model, id2label=id2label, label2id={label: row for row, label in enumerate(labels)})


def renamed(model, rename):
    return replace(model, tensors={rename(name): tensor for name, tensor in model.tensors.items()})


def cast(model, dtype):
    return replace(model, tensors={name: tensor.to(dtype) for name, tensor in model.tensors.items()})


def family(name, source, suffix=""):
    """A source, a target and a fine-tune."""
    return {
        f"{name}{suffix}": source,
        f"{name}-target{suffix}": trained(source, "target", 0.3),
        f"{name}-tuned{suffix}": trained(source, "tuned"),
    }


def plain_networks():
    """Single files with tall, wide and square layers, in three blocks so that a gradient has a middle."""
    shapes = {
        "blocks.0.up.weight": (14, 6),
        "blocks.0.up.bias": (14,),
        "blocks.1.down.weight": (6, 14),
        "blocks.1.attn.weight": (6, 6),
        "blocks.2.up.weight": (14, 6),
        "out.weight": (3, 6),
    }
    source = Model(weights("net", shapes))
    found = family("net", source)
    target, tuned = found["net-target"], found["net-tuned"]
    # Fine-tunes of one model agree in part, and sign election and Model Stock measure that.
    found["net-second"] = trained(trained(source, "tuned", 0.05), "second")
    found["net-third"] = trained(trained(source, "tuned", 0.05), "third", only="*.up.*")
    for label, dtype in {"bf16": torch.bfloat16, "f16": torch.float16}.items():
        found |= family(label, cast(source, dtype))
    found["bf16-second"] = trained(found["bf16"], "second")
    found |= family("f64", Model({name: noise(name, shape) for name, shape in shapes.items()}))
    found["net-up-only"] = trained(source, "tuned", only="*.up.*")
    found["net-second-up-only"] = trained(source, "second", only="*.up.*")
    found["net-partial"] = without(tuned, "out.weight")
    found["net-wrapped"] = renamed(tuned, lambda name: f"module.{name}")
    found["net-wide-head"] = with_tensors(tuned, weights("wide", {"out.weight": (5, 6)}))
    found["net-extra-layer"] = with_tensors(tuned, weights("extra", {"extra.weight": (2, 6), "extra.bias": (2,)}))
    found["net-target-prefixed"] = renamed(target, lambda name: f"encoder.{name}")
    found["net-target-renamed"] = renamed(target, lambda name: name.replace("blocks.", "stages."))
    found["net-target-partial"] = without(target, "blocks.1.down.weight")
    return {f"{name}.safetensors": model for name, model in found.items()}


def large_layers():
    """A layer large enough that a small rank is found by iteration. Three directions dominate its update."""
    source = Model(weights("large", {"fc.weight": (200, 160)}))
    update = sum(size * noise(f"left {size}", (200, 1)) * noise(f"right {size}", (1, 160)) for size in (0.4, 0.2, 0.1))
    tuned = Model({"fc.weight": (source.tensors["fc.weight"] + update).float()})
    return {"large.safetensors": source, "large-tuned.safetensors": trained(tuned, "tuned", 0.001)}


def convolutional_networks():
    shapes = {"conv1.weight": (4, 2, 3, 3), "conv2.weight": (10, 4, 1, 1)}
    tensors = weights("cnn", shapes | {f"bn.{part}": (4,) for part in ("weight", "bias", "running_mean")})
    tensors["bn.running_var"] = (1.5 + noise("variance", (4,))).float()
    tensors["bn.num_batches_tracked"] = torch.tensor(100)
    source = Model(tensors)
    return family("cnn", source, ".safetensors") | {"cnn-second.safetensors": trained(source, "second")}


def tokenizer(words, added=()):
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": row, "content": token, **flags} for row, token in enumerate(added, len(words))],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: row for row, word in enumerate(words)}, "unk_token": "<unk>"},
    }


def llama():
    """One block, with an output head of its own."""
    shapes = {EMBEDDING: (12, 8), HEAD: (12, 8), "model.norm.weight": (8,)}
    block = {
        "self_attn.q_proj": (8, 8),
        "self_attn.k_proj": (4, 8),
        "self_attn.v_proj": (4, 8),
        "self_attn.o_proj": (8, 8),
        "mlp.gate_proj": (14, 8),
        "mlp.up_proj": (14, 8),
        "mlp.down_proj": (8, 14),
        "input_layernorm": (8,),
        "post_attention_layernorm": (8,),
    }
    shapes |= {f"model.layers.0.{module}.weight": shape for module, shape in block.items()}
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 8,
        "intermediate_size": 14,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": 64,
        "vocab_size": 12,
        "tie_word_embeddings": False,
        "dtype": "float32",
    }
    files = {"config.json": config, "tokenizer.json": tokenizer(WORDS), "tokenizer_config.json": {"unk_token": "<unk>"}}
    return Model(weights("llama", shapes), files)


def with_more_rows(model, seed, count):
    """The model with a longer embedding and head, and the same tokenizer."""
    rows = weights(seed, {EMBEDDING: (count, 8), HEAD: (count, 8)})
    grown = {name: torch.cat([model.tensors[name], new]) for name, new in rows.items() if name in model.tensors}
    return with_config(with_tensors(model, grown), vocab_size=len(WORDS) + count)


def with_added_tokens(model, seed, *tokens):
    return with_files(with_more_rows(model, seed, len(tokens)), {"tokenizer.json": tokenizer(WORDS, tokens)})


def with_rotated_tokens(model):
    """The same model, with every token but the first at another id."""
    order = [0, *range(4, 12), 1, 2, 3]
    moved = with_tensors(model, {name: model.tensors[name][order] for name in (EMBEDDING, HEAD)})
    return with_files(moved, {"tokenizer.json": tokenizer([WORDS[row] for row in order])})


def as_classifier(model, seed):
    model = with_tensors(without(model, HEAD), weights(seed, {"score.weight": (3, 8)}))
    return with_config(with_labels(model, "bad", "fair", "good"), architectures=["LlamaForSequenceClassification"])


def language_models():
    found = family("llama", llama())
    source, target, tuned = found.values()
    chat = with_config(with_added_tokens(tuned, "chat", "<user>", "<end>"), eos_token_id=13)
    chat_files = {
        "tokenizer_config.json": {"unk_token": "<unk>", "eos_token": "<end>"},
        "chat_template.jinja": "<user> {{ messages[0].content }} <end>",
    }
    long = trained(source, "long", only="*_proj.weight")
    return found | {
        "llama-chat": with_files(chat, chat_files),
        "llama-tools": with_added_tokens(trained(source, "tools"), "tools", "<tool>", "<end>"),
        "llama-long": with_config(long, max_position_embeddings=256, rms_norm_eps=0.001),
        "llama-classifier": as_classifier(tuned, "classifier"),
        "llama-second-classifier": as_classifier(trained(source, "second"), "second"),
        "llama-tuned-shards": replace(tuned, shards=2),
        "llama-target-shards": replace(target, shards=3),
        "llama-target-long": with_config(target, max_position_embeddings=128, attention_dropout=0.1),
        "llama-target-tools": with_added_tokens(target, "target", "<tool>", "<end>"),
        "llama-target-padded": with_more_rows(target, "padding", 4),
        "llama-target-reordered": with_rotated_tokens(target),
    }


def tied_models():
    """`tied` stores the embedding once, and `twice` under the head's name as well."""
    once = family("tied", with_config(without(llama(), HEAD), tie_word_embeddings=True))
    once["tied-second"] = trained(once["tied"], "second")
    twice = {
        name.replace("tied", "twice"): with_tensors(model, {HEAD: model.tensors[EMBEDDING]})
        for name, model in once.items()
    }
    untied = with_config(trained(twice["twice-tuned"], "untied", only=HEAD), tie_word_embeddings=False)
    return {
        **once,
        **twice,
        "tied-untied": untied,
        "tied-chat": with_added_tokens(once["tied-tuned"], "chat", "<user>", "<end>"),
    }


def mixtures():
    """The expert layers of a Qwen3 mixture: `fused` as (experts, out, in), and `split` with a matrix per expert."""
    config = {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "hidden_size": 8,
        "moe_intermediate_size": 5,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "vocab_size": 12,
    }
    fused = {"gate.weight": (3, 8), "experts.gate_up_proj": (3, 10, 8), "experts.down_proj": (3, 8, 5)}
    split = {"gate.weight": (3, 8)}
    for expert in range(3):
        for module, shape in {"gate_proj": (5, 8), "up_proj": (5, 8), "down_proj": (8, 5)}.items():
            split[f"experts.{expert}.{module}.weight"] = shape
    found = {}
    for name, shapes in {"fused": fused, "split": split}.items():
        tensors = weights(name, {f"model.layers.0.mlp.{ending}": shape for ending, shape in shapes.items()})
        found |= family(name, Model(tensors, {"config.json": config}))
    return found


def with_class(detector, label):
    """A fine-tune that has claimed row 2 of the class head, which was unused."""
    model = trained(detector, label, only="model.*")
    for name in ("class_labels_classifier.weight", "class_labels_classifier.bias"):
        model.tensors[name] = detector.tensors[name].clone()
        model.tensors[name][2] = noise(f"{label} {name}", model.tensors[name].shape[1:])
    return with_config(with_labels(model, "person", "car", label, "N/A"), learnt_rows=[2])


def detectors():
    shapes = {
        "model.encoder.layers.0.fc1.weight": (12, 6),
        "class_labels_classifier.weight": (5, 6),
        "class_labels_classifier.bias": (5,),
    }
    source = Model(weights("detr", shapes), {"config.json": {"model_type": "detr", "d_model": 6}})
    source = with_labels(source, "person", "car", "N/A", "N/A")
    return {
        "detr": source,
        "detr-target": trained(source, "target", 0.3),
        "detr-bus": with_class(source, "bus"),
        "detr-van": with_class(source, "van"),
    }


def sentence_encoders():
    shapes = {
        "encoder.layer.0.output.dense.weight": (6, 12),
        "2_Dense/linear.weight": (4, 6),
        "2_Dense/linear.bias": (4,),
    }
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    files = {
        "config.json": {"model_type": "bert", "hidden_size": 6},
        "modules.json": [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(modules.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 6, "pooling_mode_mean_tokens": True},
        "2_Dense/config.json": {"in_features": 6, "out_features": 4, "bias": True},
    }
    return family("sentences", Model(weights("sentences", shapes), files))


def transposed_networks():
    """GPT-2's Conv1D layers, which store their weights as (in, out)."""
    shapes = {"h.0.attn.c_attn.weight": (6, 18), "h.0.attn.c_proj.weight": (6, 6), "h.0.mlp.c_proj.weight": (24, 6)}
    return family("gpt", Model(weights("gpt", shapes)), ".safetensors")


MODELS = {
    **plain_networks(),
    **large_layers(),
    **convolutional_networks(),
    **language_models(),
    **tied_models(),
    **mixtures(),
    **detectors(),
    **sentence_encoders(),
    **transposed_networks(),
}
