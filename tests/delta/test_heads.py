"""Classifier heads, whose rows follow their labels."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import weightsurgery as ws
from tests.builders import (
    assert_same,
    both_ways,
    load,
    move,
    papers,
    prefixed,
    shaken,
    summed,
    tiny_bert,
    weights,
    with_state,
)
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


def write_classifier(folder, seed, labels, *, afresh=False):
    """Saves a relative of one classifier, in which a label has much the same row wherever it stands."""
    model = tiny_bert("BertForSequenceClassification", id2label=dict(enumerate(labels)))
    body = tiny_bert("BertModel").state_dict()
    rows = torch.stack([weights(ord(label) + 100 * afresh, {"row": (17,)})["row"] for label in labels])
    head = {"classifier.weight": rows[:, :16], "classifier.bias": rows[:, 16]}
    shaken(with_state(model, prefixed("bert.", body) | head), seed).save_pretrained(folder)
    return read_classifier(folder)


def read_classifier(folder):
    """The weights and bias of each label, in the order of the head, as transformers loads them."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    rows = torch.cat([model.classifier.weight, model.classifier.bias[:, None]], 1).detach()
    assert model.config.label2id in (None, {label: row for row, label in model.config.id2label.items()})
    return {label: rows[row] for row, label in sorted(model.config.id2label.items())}


def classifiers(source, target, tuned, *, afresh=False):
    return (
        write_classifier("src", 3, source),
        write_classifier("tgt", 1, target),
        write_classifier("tuned", 2, tuned, afresh=afresh),
    )


@both_ways
@pytest.mark.parametrize(("target", "tuned"), [("abcd", "cadb"), ("dbac", "abcd"), ("dbac", "cadb")])
def test_rows_follow_reordered_labels(target, tuned, way):
    heads = classifiers("abcd", target, tuned)
    move(way)
    assert "".join(read_classifier("out")) == target
    assert_same(read_classifier("out"), summed(*heads), 1e-6)


def test_a_teleport_and_a_merge_follow_reordered_labels_too():
    heads = classifiers("abcd", "dbac", "cadb")
    ws.merge(["tgt", "tuned"], method="task_arithmetic", base="src", out="merged")
    assert_same(read_classifier("merged"), summed(*heads), 1e-6)
    move("tuned", ws.teleport)
    found, *inputs = (
        torch.stack([head[label][:16] for label in "abcd"]).double().numpy()
        for head in (read_classifier("out"), *heads)
    )
    np.testing.assert_allclose(found, papers.teleported(*inputs), atol=1e-5)


@both_ways
@pytest.mark.parametrize("labels", ["wxyz", "xyz"])
def test_a_head_retrained_for_other_labels_is_taken_whole(labels, way):
    _, _, trained = classifiers("abcd", "abcd", labels, afresh=True)
    move(way)
    assert "".join(read_classifier("out")) == labels
    assert_same(read_classifier("out"), trained, 1e-6)


@both_ways
def test_an_added_label_brings_its_row_and_the_others_move(way):
    old, new, trained = classifiers("abc", "abc", "abxc")
    move(way)
    assert_same(read_classifier("out"), trained | summed(old, new, trained), 1e-6)


@pytest.mark.parametrize("labels", ["wxyz", "xyz"])
def test_a_target_with_other_labels_is_refused_until_the_head_is_left_out(labels):
    _, own, _ = classifiers("abcd", labels, "abcd")
    with pytest.raises(ws.SurgeryError, match=r"(?s)classifier.*--exclude"):
        move("tuned")
    ws.analogy(source="src", target="tgt", tuned="tuned", exclude="classifier.*", out="out")
    assert_same(read_classifier("out"), own)
