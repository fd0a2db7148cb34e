"""Training domain and class experts, and moving, combining and scoring them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import weightsurgery as ws
from tests.builders import load, save
from tests.trainers.builders import CPU, DETECTOR_KINDS
from tests.trainers.scenes import bert_tokenizer, draw_scenes
from trainers import loop
from trainers.abra.experts import train_class, train_domain
from trainers.data.images import decode
from trainers.data.open import open_dataset
from trainers.detectors.registry import open_detector
from trainers.evaluation.evaluate import evaluate
from weightsurgery.nn import LiveBank


@pytest.fixture
def tasks(monkeypatch):
    """The tasks that get trained, to look into afterwards."""
    seen, train = [], loop.Run.train
    monkeypatch.setattr(loop.Run, "train", lambda run, task: seen.append(task) or train(run, task))
    return seen


def scores(detector, data, index=1):
    with torch.no_grad():
        pixels = detector.pixels(decode(open_dataset(data).pictures[index])).to(detector.model.device)
        return [part.cpu() for part in detector.scores([detector.stem(pixels)])]


@pytest.mark.parametrize("kind", DETECTOR_KINDS)
def test_domain_class_teleport_and_eval(cli, made, tasks, kind):
    data, before = made["data"], load(made[kind])
    cli("data shift --fog -o fog", data)
    cli("train domain --max-steps 3 -o day --model", made[kind], "--data", data)
    cli("train domain --max-steps 3 -o foggy --data fog --model", made[kind])
    changed = {name for name, tensor in load("day").items() if not torch.equal(tensor, before[name])}
    modules = ("self_attn", "fc1", "fc2") if kind == "detr" else (".self_attn.", "fusion_layer.attn.")
    encoder = {n for n in before if n.startswith("model.encoder.") and any(m in n for m in modules) and "norm" not in n}
    matrices = {name for name in encoder if before[name].ndim == 2}
    head = {name for name in before if "class_labels" in name}
    assert matrices | head <= changed <= encoder | head and len(matrices) == (12 if kind == "detr" else 28)

    cli("train class --model day --class bus --max-steps 3 -o bus.safetensors --data", data)
    bands = {
        name.removeprefix("band/"): band for name, band in load("bus.safetensors").items() if name.startswith("band/")
    }
    assert bands.keys() == matrices and all(band.any() for band in bands.values())
    cli("apply --base day --residual bus.safetensors")
    applied = open_detector(ws.open_model("day+bus"), CPU)
    assert applied.set_prompt(["bus"]) == []
    torch.testing.assert_close(scores(applied, data), scores(tasks[-1]._detector, data), atol=1e-4, rtol=0)

    cli("teleport --src day --tgt foggy --residual bus.safetensors")
    found = json.loads(cli("eval --model foggy+bus --data fog --class BUS --json").stdout)
    assert found["classes"]["Bus"]["images"] == 3 and found["AP50"] <= found["holding"]["AP50"]
    cli("detect --model foggy+bus --class bus --threshold 0 fog/images")
    assert len(json.loads(Path("detections/detections.json").read_text())["0.png"]) == 10
    swept = json.loads(
        cli(
            "sweep --src day --tgt foggy --residual bus.safetensors --data fog --method teleport --scale 1 "
            "--json -o best"
        ).stdout
    )
    by_method = {each["method"]: each["AP50"] for each in swept["candidates"]}
    assert by_method.keys() == {"source", "teleport"} and by_method["teleport"] == pytest.approx(found["AP50"])
    assert evaluate("best", data="fog", classes=["bus"]).mean("AP50") == pytest.approx(max(by_method.values()))


def test_combined_detr_experts_never_share_a_row(made):
    train_domain(made["detr"], data=made["data"], out="day", max_steps=1)
    bank, rows = ws.Bank.init("bank", base="day"), {}
    for name in ("Bus", "sign"):
        bank.add(train_class("day", data=made["data"], classes=name, out=f"{name}.safetensors", max_steps=2).out)
        alone = ws.open_model("day", residual=f"{name}.safetensors")
        assert alone.config["id2label"]["3"] == name
        rows[name] = torch.tensor(alone.tensors["class_labels_classifier.weight"].matrix()[3])
    ws.merge(
        ["Bus.safetensors", "sign.safetensors"], method="ties", base="day", parameters={"density": 0.2}, out="merged"
    )
    bank.build(target="day", out="built")
    ws.analogy("sign.safetensors", source="day", target=ws.apply("Bus.safetensors", base="day").out, out="stacked")
    model = transformers.DetrForObjectDetection.from_pretrained("day")
    live = LiveBank(model, "bank")
    live.activate("Bus", "sign")
    models = [type(model).from_pretrained(folder) for folder in ("merged", "built", "stacked")]
    for each, labels in [(model, live.labels), *((each, each.config.id2label) for each in models)]:
        assert [labels[row] for row in (0, 3, 4)] == ["object", "Bus", "sign"]
        torch.testing.assert_close(each.class_labels_classifier.weight[3:5], torch.stack(list(rows.values())))


def test_the_other_experiments_are_options(cli, made, tasks):
    model, data = made["grounding-dino"], made["data"]
    cli("data shift --night -o night", data)
    Path("config.yml").write_text("max-steps: 5\nlr: 1e-3\npartial: true\n")
    assert (
        json.loads(
            cli("train domain --config config.yml --max-steps 2 -o part --json --model", model, "--data", data).stdout
        )["steps"]
        == 2
    )
    assert all(name.startswith("model.encoder.") for name in load("part"))
    assert "--over" in cli("eval --model part --data", data, fails=True)
    line = (
        "train class --model part --class bus --class sign --shots 1 --fda night/images --augment --full "
        "--epochs 1 -o r.safetensors"
    )
    cli(line, "--over", model, "--data", data)
    assert tasks[-1].count <= 2 and any(name.startswith("dense/model.backbone.") for name in load("r.safetensors"))
    assert list(evaluate("part", over=model, residual="r.safetensors", data=data).classes) == ["Bus", "sign"]
    assert "Nearest: Bus" in cli("train class --class buss -o x.safetensors --model", model, "--data", data, fails=True)
    Path("config.yml").write_text("epoch: 5")
    assert "nearest valid one is epochs" in cli(
        "train domain --config config.yml -o x --model", model, "--data", data, fails=True
    )


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
)
def test_bfloat16_trains(made, device):
    result = train_class(
        made["grounding-dino"],
        data=made["data"],
        classes="car",
        out="r.safetensors",
        max_steps=2,
        precision="bf16",
        device=device,
    )
    assert all(tensor.any() for tensor in load(result.out).values())


def test_the_full_size_model_takes_a_step_and_its_expert_is_small():
    model = transformers.GroundingDinoForObjectDetection(transformers.GroundingDinoConfig(num_queries=100))
    with torch.no_grad():
        for weight in model.model.encoder.parameters():
            if weight.ndim == 2 and not weight.any():
                weight.normal_(std=0.02)
    model.save_pretrained("full"), bert_tokenizer().save_pretrained("full")
    train_class("full", data=draw_scenes("data", 1), classes="bus", out="bus.safetensors", image_size=128, max_steps=1)
    bands = [band for name, band in load("bus.safetensors").items() if name.startswith("band/")]
    assert (len(bands), sum(map(len, bands))) == (84, 103_176) and Path("bus.safetensors").stat().st_size < 500_000


@pytest.mark.parametrize("kind", ["grounding-dino", "mm-grounding-dino"])
def test_a_full_run_on_the_published_layout_is_saved(made, tasks, kind):
    published = {name: tensor for name, tensor in load(made[kind]).items() if "swin.layernorm" not in name}
    assert len(published) == len(load(made[kind])) - 2
    save(shutil.copytree(made[kind], Path("base")) / "model.safetensors", published)
    train_domain("base", data=made["data"], out="out", full=True, max_steps=1)
    assert load("out").keys() == published.keys()
    reloaded = transformers.AutoModelForZeroShotObjectDetection.from_pretrained("out")
    torch.testing.assert_close(reloaded.state_dict(), tasks[0]._detector.model.state_dict())


def test_what_would_stop_the_save_is_found_before_training(made, tasks, monkeypatch):
    def refuse(*_, **__):
        raise ws.SurgeryError("It does not fit.")

    monkeypatch.setattr(ws, "save_trained", refuse)
    with pytest.raises(ws.SurgeryError, match="does not fit"):
        train_domain(made["detr"], data=made["data"], out="out", max_steps=1)
    assert not tasks and not list(Path().iterdir())
