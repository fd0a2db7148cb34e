"""Refining text and image classifiers."""

from pathlib import Path

import pytest
import torch
import transformers

from tests.builders import shaken, word_tokenizer
from tests.trainers.refine.builders import BRIEFLY, PROMPTS, WORDS, answer, fit, tiny
from tests.trainers.scenes import draw_scenes
from trainers.refine.run import refine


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


@pytest.mark.parametrize("kind", ["nomic_bert", "llama"])
def test_a_classifier_takes_long_texts_fused_layers_and_a_tokenizer_without_padding(kind):
    tiny("bert", "src", classes=transformers.AutoModelForSequenceClassification, max_position_embeddings=16)
    tiny(kind, "tgt", classes=transformers.AutoModel)
    Path("samples.txt").write_text("\n".join([*PROMPTS[:40], "w1 " * 50]))
    refine(**BRIEFLY, target="tgt")
    assert len(transformers.pipeline("text-classification", "out")(PROMPTS[:4], batch_size=4)) == 4
