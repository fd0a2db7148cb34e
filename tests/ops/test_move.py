"""Teleport, analogy and ParamΔ against the papers' equations."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import weightsurgery as ws
from tests.builders import (
    MOVE,
    SHAPES,
    assert_same,
    every_device,
    load,
    nudged,
    papers,
    save,
    save_folder,
    summed,
    trio,
    tuned_as,
    weights,
    with_spectrum,
)

every_kind = pytest.mark.parametrize("kind", ["dense", "svft", "lora"])


@every_device
@every_kind
@pytest.mark.parametrize(("command", "options", "equation"), papers.METHODS)
def test_methods_are_the_papers_equations(device, kind, command, options, equation):
    source = weights()
    target, tuned = nudged(source, 1, 0.2), tuned_as(kind, source)
    residual = ws.extract(base=source, tuned=tuned, kind=kind, device=device).residual
    summary = getattr(ws, command)(residual, source=source, target=target, scale=0.7, device=device, **options)
    plain, departure = 0.49 * float((tuned["tall.bias"] - source["tall.bias"]).square().sum()), 0.0
    for name in SHAPES:
        old, new, update = (
            papers.matrix(tensor) for tensor in (source[name], target[name], tuned[name] - source[name])
        )
        expected = 0.7 * papers.for_any_update(equation, old, new, update)
        assert papers.relative_error(papers.matrix(summary.state_dict[name]) - new, expected) < 2e-5
        plain, departure = plain + np.sum((0.7 * update) ** 2), departure + np.sum((expected - 0.7 * update) ** 2)
    assert summary.distance_from_addition == pytest.approx(np.sqrt(departure / plain), abs=1e-4)
    assert torch.equal(
        summary.state_dict["tall.bias"], target["tall.bias"] + 0.7 * (tuned["tall.bias"] - source["tall.bias"])
    )


@every_kind
@pytest.mark.parametrize("command", [ws.teleport, ws.analogy, ws.paramdelta])
@pytest.mark.parametrize("as_float64", [False, True])
def test_moving_onto_the_source_itself_gives_the_tuned_model(kind, command, as_float64):
    source = weights() | {
        "deficient": with_spectrum(20, 8, [3, 2, 1]).float(),
        "repeated": torch.eye(6, 14),
        "zero": torch.zeros(12, 5),
    }
    tuned = (
        source | tuned_as(kind, weights()) | {name: source[name] + 0.1 for name in ("deficient", "repeated", "zero")}
    )
    ws.extract(base=source, tuned=tuned, kind=kind, out="r.safetensors")
    # A target in another dtype is not known to be the source, so all the linear algebra runs.
    target, tuned = ({name: t.double() if as_float64 else t for name, t in state.items()} for state in (source, tuned))
    assert_same(command("r.safetensors", source=source, target=target).state_dict, tuned, 1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_arithmetic_is_rounded_once_and_dense_extraction_is_exact(dtype):
    source = {name: tensor.to(dtype) for name, tensor in weights(shapes={"big": (700, 900), "still": (5, 5)}).items()}
    target, tuned = nudged(source, 1), nudged(source, 2, only=["big"])
    tuned["big"][0, :5] = 1e-7
    work = torch.promote_types(dtype, torch.float32)
    expected = (target["big"].to(work) + (tuned["big"].to(work) - source["big"].to(work))).to(dtype)
    assert_same(ws.analogy(source=source, target=target, tuned=tuned).state_dict, target | {"big": expected})
    summary = ws.extract(base=source, tuned=tuned, out="r.safetensors")
    assert (summary.kept, summary.changed) == (1, 1) and not any("still" in name for name in load("r.safetensors"))
    assert_same(ws.apply("r.safetensors", base=source).state_dict, tuned)


def test_a_float32_update_too_small_for_the_sources_dtype_is_still_an_update():
    source, tuned = {"norm": torch.ones(8).bfloat16()}, {"norm": torch.full((8,), 1.001)}
    assert_same(ws.analogy(source=source, target={"norm": torch.ones(8)}, tuned=tuned).state_dict, tuned)


@every_kind
@pytest.mark.parametrize("command", [ws.teleport, ws.analogy, ws.paramdelta])
def test_an_emitted_residual_applies_to_the_target(kind, command):
    source = weights()
    target, residual = nudged(source, 1), ws.extract(base=source, tuned=tuned_as(kind, source), kind=kind).residual
    command(residual, source=source, target=target, scale=0.5, emit="residual", out="moved.safetensors")
    direct = command(residual, source=source, target=target, scale=0.5).state_dict
    assert_same(ws.apply("moved.safetensors", base=target).state_dict, direct, 1e-5)
    expected = "left" if kind == "lora" else "band" if (kind, command) == ("svft", ws.paramdelta) else "dense"
    assert f"{expected}/tall.weight" in load("moved.safetensors")


def test_paramdelta_defaults_to_the_space_of_the_residual():
    source = weights()
    for kind, space in (("svft", "spectral"), ("lora", "weight"), ("dense", "weight")):
        residual = ws.extract(base=source, tuned=tuned_as(kind, source), kind=kind).residual
        assert ws.paramdelta(residual, source=source, target=nudged(source, 1)).options["space"] == space


def test_the_output_has_the_targets_form_whatever_the_other_shardings(cli):
    source = weights()
    target, tuned = nudged(source, 1), nudged(source, 2, only=["wide.weight"])
    save_folder("src", source, 3), save("tuned.safetensors", tuned)
    save_folder("tgt", target, 2, {"config.json": '{"a":  1}', "LICENSE": "free", "pytorch_model.bin": "old"})
    result = cli("analogy --src src --tgt tgt --tuned tuned.safetensors --json")
    assert [json.loads(result.stdout)[key] for key in ("out", "changed", "copied", "added")] == ["tgt+tuned", 1, 4, 0]
    assert {p.name for p in Path("tgt+tuned").iterdir()} == {p.name for p in Path("tgt").iterdir()} - {
        "pytorch_model.bin"
    }
    assert Path("tgt+tuned/config.json").read_text() == '{"a":  1}'
    for shard in Path("tgt").glob("*.safetensors"):
        assert load("tgt+tuned" / Path(shard.name)).keys() == load(shard).keys()
    assert_same(load("tgt+tuned"), summed(source, target, tuned))


@pytest.mark.parametrize(
    "line",
    [
        f"teleport {MOVE}",
        f"teleport {MOVE} --emit residual",
        "extract --base src.safetensors --tuned tuned.safetensors -o out.safetensors",
    ],
)
def test_one_worker_writes_the_bytes_of_eight(cli, line):
    trio(weights(shapes={"huge": (2100, 2100), **{f"layer.{index}": (300, 90) for index in range(9)}}))
    cli(f"{line} --workers 1")
    first = Path("out.safetensors").read_bytes()
    cli(f"{line} --workers 8 --force")
    assert Path("out.safetensors").read_bytes() == first


def test_outputs_record_their_making_without_local_paths(tmp_path):
    trio()
    paths = {
        role: tmp_path / f"{name}.safetensors"
        for role, name in (("source", "src"), ("target", "tgt"), ("tuned", "tuned"))
    }
    text = safe_open(ws.teleport(**paths, scale=2).out, "pt").metadata()["weightsurgery"]
    record = json.loads(text)
    assert (record["operation"], record["options"]["scale"], record["version"]) == ("teleport", 2, ws.__version__)
    assert len({each["fingerprint"] for each in record["inputs"].values()}) == 3 and str(tmp_path) not in text


def test_numpy_state_dicts_come_back_as_numpy_and_inputs_are_left_alone():
    source = {"w": np.arange(12, dtype=np.float32).reshape(4, 3).T}
    result = ws.analogy(
        source=source, target={"w": source["w"] + 1}, tuned={"w": source["w"] + 2}, dtype="bfloat16"
    ).state_dict
    assert (
        result["w"].dtype.name == "bfloat16" and np.array_equal(result["w"], source["w"] + 3) and source["w"][0, 0] == 0
    )


def test_globs_choose_tensors_and_a_dry_run_writes_nothing(cli):
    source, target, tuned = trio()
    assert "1 changed" in cli(f"analogy {MOVE} --include tall.* --exclude *.bias --dry-run").stdout
    assert not Path("out.safetensors").exists()
    assert cli(f"analogy {MOVE} --include tall.* --exclude *.bias --quiet").output == ""
    assert_same(load("out.safetensors"), target | {"tall.weight": summed(source, target, tuned)["tall.weight"]})
    assert "tall.weight" in cli(f"analogy {MOVE} --force --exclude tal.weight", fails=True)
