"""Classifier heads, whose rows follow their labels."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import weightsurgery as ws
from tests.builders import load, shaken
from weightsurgery.model.families import transformers as family


@pytest.mark.parametrize("through_residual", [False, True])
def test_a_head_travels_with_its_labels(through_residual, monkeypatch):
    torch.manual_seed(0)
    shape = {"dim": 32, "hidden_dim": 48, "n_layers": 1, "n_heads": 2, "vocab_size": 40}
    source = shaken(transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**shape)), 3)
    labels = {0: "cold", 1: "mild", 2: "hot"}
    tuned = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**shape, id2label=labels))
    tuned.distilbert = source.distilbert
    tuned = shaken(tuned, 2)
    source.save_pretrained("src"), shaken(source, 1).save_pretrained("tgt"), tuned.save_pretrained("tuned")
    monkeypatch.setattr(family, "knows", None)  # A plain head is no reason to import transformers.
    finetune = {"residual": ws.extract(base="src", tuned="tuned").out} if through_residual else {"tuned": "tuned"}
    summary = ws.teleport(source="src", target="tgt", out="out", **finetune)
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained("out", output_loading_info=True)
    assert model.config.id2label == labels and model.config.architectures == [type(tuned).__name__]
    assert torch.equal(model.classifier.weight, tuned.classifier.weight) and not report["missing_keys"]
    assert summary.added == 4 and torch.equal(
        load("out")["vocab_transform.weight"], load("tgt")["vocab_transform.weight"]
    )
    ws.teleport(source="src", target="tgt", out="headless", exclude="*classifier.*", **finetune)
    assert "id2label" not in json.loads(Path("headless/config.json").read_text())
