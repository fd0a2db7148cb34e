import json
import random
from pathlib import Path

import peft
import pytest
import torch
import transformers

import weightsurgery as ws
from tests.builders import load, nudged, save, shaken, tiny_llama, word_tokenizer
from tests.scenes import draw_scenes, save_tiny
from tests.test_samo import SMALL
from trainers.abra.experts import train_class
from trainers.refine.language import LanguageDistiller
from trainers.refine.run import refine
from trainers.refine.settings import RefineSettings
from trainers.runtime import Runtime
from trainers.samo.source import train_source

WORDS = ["<unk>", "<s>", "</s>", "says", ".", "yes", "no", *(f"w{index}" for index in range(23))]
TEMPLATE = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
PROMPTS = [" ".join(random.Random(seed).choices(WORDS[7:], k=2 + seed % 3)) for seed in range(400)]


def answer(prompt):
    return "yes" if int(prompt.split()[-1][1:]) % 2 else "no"


def fit(model, loss, steps=90):
    optimiser = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-2)
    for step in range(steps):
        optimiser.zero_grad(), loss(PROMPTS[step % 3 :: 3][:64]).backward(), optimiser.step()
    return model.eval()


@pytest.fixture(scope="module")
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


def completions(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer.encode(f"{prompt}") for prompt in PROMPTS[1:300:3]])
    return tokenizer.batch_decode(model.generate(ids, max_new_tokens=2, do_sample=False)[:, -2:])


@pytest.mark.parametrize(
    ("target", "emit", "line"),
    [
        ("related", "peft", lambda prompt: json.dumps({"prompt": f"{prompt}"})),
        ("unrelated", "residual", lambda prompt: f"{prompt}"),
        ("other", "checkpoint", lambda prompt: json.dumps({"messages": [{"role": "user", "content": prompt}]})),
    ],
)
def test_a_language_model_moves_to_any_base(cli, language, target, emit, line):
    Path("samples").write_text("\r\n".join(map(line, PROMPTS)))
    out, base = "out.safetensors" if emit == "residual" else "out", language / target
    inputs = ["--src", language / "src", "--tgt", base, "--residual", language / "adapter"]
    found = json.loads(
        cli(
            f"refine --samples samples --stop . --max-new-tokens 5 --lr 1e-2 --emit {emit} -o {out} --json", *inputs
        ).stdout
    )
    assert found["start"] == ("teleport" if target == "related" else "zero")
    assert found["agreement_before"] < 0.8 < found["agreement_after"]
    if emit == "residual":
        ws.apply(out, base=base, out="out")
    model = transformers.AutoModelForCausalLM.from_pretrained(base if emit == "peft" else "out")
    ours = completions(peft.PeftModel.from_pretrained(model, "out") if emit == "peft" else model, base)
    teacher = peft.PeftModel.from_pretrained(type(model).from_pretrained(language / "src"), language / "adapter")
    assert sum(map(str.__eq__, ours, completions(teacher, language / "src"))) > 90


def test_it_stops_early_and_never_returns_less_than_its_start(language):
    Path("samples.txt").write_text("\n".join(f"{prompt}" for prompt in PROMPTS))
    inputs = {"source": language / "src", "target": language / "src", "samples": "samples.txt", "stop": ["."]}
    result = refine(language / "adapter", **inputs, out="out", lr=3.0, precision="fp32")
    assert result.details["agreement_after"] == result.details["agreement_before"] == 1 and result.run.steps == 64
    ws.apply(language / "adapter", base=language / "src", out="start")
    torch.testing.assert_close(load("out"), load("start"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "0 different samples"),
        ("w1 w2\n" * 40, "1 different samples"),
        ('{"prompt": "w1"}\n{"prompt": \n', "Line 2"),
        ('{"question": "w1"}', "`prompt`"),
        ('{"prompt": " "}', "empty"),
    ],
)
def test_bad_samples_get_a_clear_message(language, content, words):
    Path("samples").write_text(content)
    with pytest.raises(ws.SurgeryError, match=words):
        refine(language / "adapter", source=language / "src", target=language / "related", samples="samples", out="out")


def test_a_text_classifier_moves_between_encoders_with_its_labels():
    torch.manual_seed(0)
    tokenizer = word_tokenizer(WORDS, pad_token="<unk>", model_input_names=["input_ids", "attention_mask"])
    small = {"vocab_size": 30, "num_attention_heads": 2, "num_hidden_layers": 1, "initializer_range": 0.2}
    config = transformers.BertConfig(hidden_size=32, intermediate_size=32, id2label={0: "no", 1: "yes"}, **small)
    tuned = transformers.BertForSequenceClassification(config)
    tuned.bert.save_pretrained("src")
    transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(dim=48, hidden_dim=48, **small)).save_pretrained(
        "tgt"
    )

    def labels(prompts):
        return torch.tensor([answer(prompt.split()[0]) == "yes" for prompt in prompts]).long()

    fit(
        tuned, lambda prompts: tuned(**tokenizer(prompts, return_tensors="pt"), labels=labels(prompts)).loss
    ).save_pretrained("tuned")
    for folder in ("src", "tgt", "tuned"):
        tokenizer.save_pretrained(folder)
    Path("samples.txt").write_text("\n".join(PROMPTS[:300]))
    refine(source="src", target="tgt", tuned="tuned", samples="samples.txt", out="out", lr=1e-2)
    found = transformers.pipeline("text-classification", "out")(PROMPTS[300:])
    assert (
        sum(each["label"] == answer(prompt.split()[0]) for each, prompt in zip(found, PROMPTS[300:], strict=True)) > 85
    )


def test_an_image_classifier_moves_from_a_transformer_to_a_resnet():
    torch.manual_seed(0)
    draw_scenes("data", 40)
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24, image_size=32, num_labels=3
    )
    source = transformers.ViTForImageClassification(config)
    target = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=7)
    )
    for name, model in {"src": source, "tuned": shaken(source, 1, 0.02), "tgt": target}.items():
        (
            model.save_pretrained(name),
            transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(name),
        )
    result = refine(source="src", target="tgt", tuned="tuned", samples="data/images", out="out", lr=1e-2)
    assert result.details["agreement_after"] >= max(0.5, result.details["agreement_before"])
    assert transformers.AutoModelForImageClassification.from_pretrained("out").classifier[1].out_features == 3


@pytest.mark.parametrize("kind", ["detr", "grounding-dino", "faster-rcnn"])
def test_a_detector_learns_its_teachers_boxes(cli, kind):
    data = draw_scenes("data", 16)
    if kind == "faster-rcnn":
        source = train_source(data=data, out="src.safetensors", **SMALL).out
        finetune = {"tuned": train_source(data=data, out="tuned.safetensors", **SMALL | {"max_steps": 4}).out}
        target = train_source(data=data, out="tgt.safetensors", seed=1, **SMALL).out
    else:
        source, target = save_tiny(kind, "src"), save_tiny(kind, "tgt")
        save(
            "tgt/model.safetensors",
            nudged(load("tgt"), 1, 0.02, [n for n in load("tgt") if n.startswith("model.encoder.")]),
        )
        finetune = {"residual": train_class(source, data=data, classes="bus", out="bus.safetensors", max_steps=2).out}
    result = refine(
        source=source,
        target=target,
        **finetune,
        samples="data/images",
        out="out.safetensors",
        threshold=0.05,
        lr=3e-3,
        epochs=6,
        precision="fp32",
    )
    losses = [json.loads(line)["loss"] for line in Path("out.safetensors.metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] and result.details["agreement_after"] >= result.details["agreement_before"]
    assert "AP50" in cli(f"eval --model {target} --residual out.safetensors --data data").stdout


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


BRIEFLY = {"source": "src", "tuned": "src-tuned", "samples": "samples.txt", "out": "out", "max_steps": 8, "lr": 1e-2}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("mamba", {}), ("lfm2", {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]})],
)
def test_the_teachers_batched_completions_are_generates(kind, settings):
    tiny(kind, "src", **settings)
    settings = RefineSettings(stop=tuple(WORDS[20:]), max_new_tokens=8, precision="fp32", device="cpu")
    distiller = LanguageDistiller(Path("samples.txt"), settings, Runtime(settings))
    distiller.run_teacher(ws.open_model("src"))
    model, lengths = transformers.AutoModelForCausalLM.from_pretrained("src"), set()
    for index, prompt in enumerate(distiller._prompts):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, eos_token_id=[2, *range(20, 30)])[
            0, len(prompt) :
        ]
        assert distiller._completions[index].tokens == expected.tolist()
        lengths.add(len(expected))
    assert len(lengths) > 1


def test_an_adapter_holds_the_teleported_experts_as_peft_loads_them():
    tiny("mixtral", "src", num_key_value_heads=2, num_local_experts=2)
    assert refine(**BRIEFLY, target="src", emit="peft", max_new_tokens=2).details["start"] == "teleport"
    assert any("expert" in name for name in load("out"))
    ws.apply("out", base="src", out="applied")
    load_model, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[7, 8, 9]])
    adapted = peft.PeftModel.from_pretrained(load_model("src"), "out")
    torch.testing.assert_close(adapted(ids).logits, load_model("applied")(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["nomic_bert", "llama"])
def test_a_classifier_takes_long_texts_fused_layers_and_a_tokenizer_without_padding(kind):
    tiny("bert", "src", classes=transformers.AutoModelForSequenceClassification, max_position_embeddings=16)
    tiny(kind, "tgt", classes=transformers.AutoModel)
    Path("samples.txt").write_text("\n".join([*PROMPTS[:40], "w1 " * 50]))
    refine(**BRIEFLY, target="tgt")
    assert len(transformers.pipeline("text-classification", "out")(PROMPTS[:4], batch_size=4)) == 4


def test_an_unfit_student_is_refused_before_the_teacher_is_asked(monkeypatch):
    tiny("llama", "src"), tiny("llama", "tgt", seed=1, max_position_embeddings=8)
    monkeypatch.setattr(LanguageDistiller, "run_teacher", None)
    with pytest.raises(ws.SurgeryError, match="8 positions of tgt"):
        refine(**BRIEFLY, target="tgt")
