"""Inputs that name, tie or hold their tensors differently."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers

import weightsurgery as ws
from tests.builders import MOVE, assert_same, load, nudged, save, save_folder, shaken, summed, tiny_llama, trio, weights
from weightsurgery.model.families import transformers as family


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "prefix", ["module.", "model.", "_orig_mod.", "base_model.model.", "transformer.", "module.bert."]
)
@pytest.mark.parametrize("side", ["source", "target", "tuned"])
def test_a_prefix_on_one_side(prefix, side):
    states = dict(zip(("source", "target", "tuned"), trio(), strict=True))
    summary = ws.analogy(**states | {side: prefixed(prefix, states[side])})
    assert_same(summary.state_dict, prefixed(prefix if side == "target" else "", summed(**states)))
    assert prefix in summary.notes[0]


def test_a_different_prefix_on_every_side():
    source, target, tuned = trio()
    result = ws.analogy(
        source=prefixed("model.", source), target=prefixed("transformer.", target), tuned=prefixed("module.", tuned)
    )
    assert_same(result.state_dict, prefixed("transformer.", summed(source, target, tuned)))


def test_a_prefix_is_never_guessed():
    both = prefixed("encoder.", weights()) | prefixed("decoder.", weights(1))
    with pytest.raises(ws.SurgeryError, match="equally well"):
        ws.extract(base=both, tuned=nudged(weights(), 2))
    with pytest.raises(ws.SurgeryError, match="No tensor"):
        ws.extract(base=prefixed("decoder.", weights()), tuned=prefixed("encoder.", nudged(weights(), 2)))


def tiny_vit():
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24, image_size=16
    )
    return transformers.ViTForImageClassification(config)


def test_names_that_transformers_changes_in_memory(monkeypatch):
    source = tiny_vit()
    target, tuned = shaken(source, 1), shaken(source, 2)
    source.save_pretrained("src"), target.save_pretrained("tgt")
    assert load("src").keys() != tuned.state_dict().keys()
    ws.analogy(source="src", target="tgt", tuned=tuned.state_dict(), out="out")
    assert load("out").keys() == load("tgt").keys()
    expected = summed(source.state_dict(), target.state_dict(), tuned.state_dict())
    assert_same(type(source).from_pretrained("out").state_dict(), expected)
    monkeypatch.setattr(family, "is_installed", lambda: False)
    with pytest.raises(ws.SurgeryError, match="--rename"):
        ws.analogy(source="src", target="tgt", tuned=tuned.state_dict(), out="without")


def test_rename(cli):
    source, target, tuned = trio()
    save("tuned.safetensors", {name.replace("wide.", "broad."): tensor for name, tensor in tuned.items()})
    assert "seems to be wide.weight" in cli(f"analogy {MOVE}", fails=True)
    assert "changes nothing" in cli(f"analogy {MOVE} --rename braod=wide", fails=True)
    cli(f"analogy {MOVE} --rename broad=wide")
    assert_same(load("out.safetensors"), summed(source, target, tuned))


def test_no_match_no_home_and_no_change_are_errors(cli):
    source, target, tuned = trio()
    save("tgt.safetensors", {name.replace("wide", "wider"): tensor for name, tensor in target.items()})
    assert "nearest: wider.weight" in cli(f"analogy {MOVE}", fails=True)
    save("tuned.safetensors", {name.replace(".", "_"): tensor for name, tensor in tuned.items()})
    assert "nearest are" in cli(f"analogy {MOVE}", fails=True)
    for same in (source, {name: tensor.bfloat16() for name, tensor in source.items()}):
        save("tuned.safetensors", same)
        assert "would equal the target" in cli(f"analogy {MOVE}", fails=True)


TIED = {"model_type": "made-up", "vocab_size": 50, "tie_word_embeddings": True}
STORINGS = [["shared.weight"], ["shared.weight", "lm_head.weight"], ["decoder.embed_tokens.weight"]]


@pytest.mark.parametrize("as_folders", [True, False])
@pytest.mark.parametrize("source_names", STORINGS)
@pytest.mark.parametrize("target_names", STORINGS)
@pytest.mark.parametrize("tuned_names", STORINGS)
def test_tied_weights_are_changed_once(as_folders, source_names, target_names, tuned_names):
    states = trio(weights(shapes={"table": (50, 8), "a.weight": (8, 8), "b.weight": (8, 8)}))

    def stored(state, aliases):
        return {name: state[name] for name in ("a.weight", "b.weight")} | {
            alias: state["table"].clone() for alias in aliases
        }

    inputs = [stored(*both) for both in zip(states, (source_names, target_names, tuned_names), strict=True)]
    if as_folders:
        inputs = [save_folder(f"in{index}", state, files={"config.json": TIED}) for index, state in enumerate(inputs)]
    summary = ws.analogy(source=inputs[0], target=inputs[1], tuned=inputs[2])
    assert_same(summary.state_dict or load(summary.out), stored(summed(*states), target_names))


def test_a_fine_tune_that_untied_its_head_stays_untied():
    source = tiny_llama(tie_word_embeddings=True)
    tuned = tiny_llama(tie_word_embeddings=False)
    tuned.load_state_dict(source.state_dict())
    models = {"src": source, "tgt": shaken(source, 1), "tuned": shaken(tuned, 2)}
    for name, model in models.items():
        model.save_pretrained(name)
    ws.extract(base="src", tuned="tuned", out="r.safetensors")
    ws.analogy(source="src", target="tgt", tuned="tuned", out="direct")
    ws.analogy("r.safetensors", source="src", target="tgt", out="indirect")
    for out in ("direct", "indirect"):
        assert_same(
            type(source).from_pretrained(out).state_dict(), summed(*(model.state_dict() for model in models.values()))
        )


def test_clones_are_not_ties():
    layer = weights(shapes={"weight": (8, 8)})
    source = {f"{copy}layers.{index}.weight": layer["weight"].clone() for copy in ("", "ema.") for index in range(2)}
    tuned = nudged({"layers.0.weight": layer["weight"]}, 1)
    assert_same(ws.analogy(source=source, target=source, tuned=tuned).state_dict, source | tuned)
    assert_same(
        ws.analogy(source={"layers.0.weight": layer["weight"]}, target=source, tuned=tuned).state_dict, source | tuned
    )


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


def test_tensors_that_only_the_target_has_or_the_fine_tune_dropped_are_kept():
    source, target, tuned = trio()
    expected = summed(source, target, tuned) | {"own": torch.ones(3), "tall.bias": target["tall.bias"]}
    del tuned["tall.bias"]
    summary = ws.analogy(source=source, target=target | {"own": torch.ones(3)}, tuned=tuned)
    assert_same(summary.state_dict, expected)
    assert (summary.changed, summary.copied) == (4, 2)


def test_both_added_a_tensor_of_one_name(cli):
    _, target, tuned = trio()
    (
        save("tgt.safetensors", target | {"head": torch.zeros(3)}),
        save("tuned.safetensors", tuned | {"head": torch.ones(5)}),
    )
    message = cli(f"analogy {MOVE}", fails=True)
    assert "--exclude 'head'" in message and "--copy 'head'" in message
    for option, expected in (("--exclude", torch.zeros(3)), ("--copy", torch.ones(5))):
        cli(f"analogy {MOVE} --force {option} head")
        assert torch.equal(load("out.safetensors")["head"], expected)


@pytest.mark.parametrize("side", ["tgt", "tuned"])
def test_all_shape_mismatches_are_reported_together(cli, side):
    source, _, _ = trio()
    save(
        f"{side}.safetensors", nudged(source, 3) | {"tall.weight": torch.ones(1, 12), "wide.weight": torch.ones(36, 10)}
    )
    message = cli(f"analogy {MOVE}", fails=True)
    assert all(shape in message for shape in ("(40, 12)", "(1, 12)", "(10, 36)", "(36, 10)"))


def test_buffers_keep_the_targets_bytes_and_variances_move_by_ratio():
    def buffers(step, variance):
        masks = {"attn.bias": torch.full((1, 1, 2, 2), float(step)), "causal_mask": torch.tensor([step, -torch.inf])}
        return masks | {
            "steps": torch.tensor(step),
            "on": torch.tensor([step > 1]),
            "bn.running_var": torch.tensor(variance),
        }

    source, target, tuned = buffers(1, [4.0, 0, 2]), buffers(2, [1.0, 1, 3]), buffers(7, [1.0, 0.5, 2])
    for finetune in ({"tuned": tuned}, {"residual": ws.extract(base=source, tuned=tuned).residual}):
        result = ws.teleport(source=source, target=target, **finetune).state_dict
        assert_same(result, target | {"bn.running_var": torch.tensor([0.25, 1.5, 3])})


def test_partial_checkpoints(cli):
    base, trained = weights(), ["tall.weight", "tall.bias"]
    whole = [nudged(base, seed, only=trained) for seed in (1, 2, 3)]
    for name, state in zip(("src", "tgt", "tuned"), whole, strict=True):
        save(f"{name}.safetensors", {key: state[key] for key in trained})
    save_folder("base", base, 2, {"config.json": {}})
    cli(f"analogy {MOVE}")
    assert_same(load("out.safetensors"), {name: summed(*whole)[name] for name in trained})
    cli(f"analogy {MOVE.removesuffix('.safetensors')} --over base")
    assert_same(load("out"), summed(*whole))
    assert Path("out/config.json").exists()


def test_unrelated_bases_are_refused_whatever_backbone_they_share(cli):
    backbone = weights(9, {f"backbone.{index}": (30, 30) for index in range(20)})
    source, _, tuned = trio()
    for name, state in (("src", source), ("tgt", weights(7)), ("tuned", tuned)):
        save(f"{name}.safetensors", state | backbone)
    message = cli(f"teleport {MOVE}", fails=True)
    assert "unrelated" in message and "ws refine" in message
    cli(f"teleport {MOVE} --allow-unrelated")
    with pytest.raises(ws.SurgeryError, match="not its fine-tune"):
        ws.analogy(source=source, target=tuned, tuned=weights(7))


def test_a_renamed_constant_is_not_taken_for_a_new_tensor():
    source = weights() | {"norm.gamma": torch.ones(16)}
    with pytest.raises(ws.SurgeryError, match=r"seems to be norm\.gamma"):
        ws.extract(base=source, tuned=nudged(weights() | {"norm.weight": torch.ones(16)}, 1))


def test_copy_takes_an_unchanged_tensor_through_a_residual_too():
    source, target, _ = trio()
    residual = ws.extract(base=source, tuned=nudged(source, 2, only=["tall.bias"])).residual
    assert torch.equal(
        ws.analogy(residual, source=source, target=target, copy="wide.*").state_dict["wide.weight"],
        source["wide.weight"],
    )
    with pytest.raises(ws.SurgeryError, match="not its fine-tune"):
        ws.analogy(ws.extract(base=source, tuned=weights(7)).residual, source=source, target=target)


def test_planning_reads_in_proportion_to_the_number_of_tensors(monkeypatch):
    reads, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: reads.append(1) or read(*given))

    def planned(count):
        source = weights(shapes={f"expert.{index}.weight": (12, 8) for index in range(2 * count)})
        trio(source)
        save("partial.safetensors", dict(list(nudged(source, 3).items())[:count]))
        save("target.safetensors", dict(list(nudged(source, 4).items())[:count]))
        reads.clear()
        for tuned, target in (("tuned", "tgt"), ("partial", "tgt"), ("partial", "target")):
            paths = {"source": "src", "target": target, "tuned": tuned}
            ws.analogy(**{role: f"{stem}.safetensors" for role, stem in paths.items()}, out="out", dry_run=True)
        return len(reads)

    assert planned(400) < 4.2 * planned(100)
