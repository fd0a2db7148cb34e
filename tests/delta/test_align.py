"""Inputs that do not hold the same tensors."""

import os
from pathlib import Path

import pytest
import torch

import weightsurgery as ws
from tests.builders import MOVE, assert_same, load, nudged, save, save_folder, summed, trio, weights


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
