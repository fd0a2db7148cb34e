import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from transformers.loss import loss_for_object_detection, loss_grounding_dino

import weightsurgery as ws
from tests.builders import assert_same, load
from tests.scenes import bert_tokenizer, draw_scenes, save_tiny
from trainers import loop
from trainers.abra import protocol
from trainers.abra.experts import train_class, train_domain
from trainers.data.images import decode
from trainers.data.open import open_dataset
from trainers.detectors.criterion import Target
from trainers.detectors.grounding_dino import GroundingDino
from trainers.detectors.registry import open_detector
from trainers.evaluation.evaluate import evaluate
from weightsurgery.nn import LiveBank

KINDS = ["grounding-dino", "mm-grounding-dino", "detr"]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("abra")
    return {"data": draw_scenes(folder / "day")} | {kind: save_tiny(kind, folder / kind) for kind in KINDS}


@pytest.fixture
def tasks(monkeypatch):
    """The tasks that get trained, to look into afterwards."""
    seen, train = [], loop.Run.train
    monkeypatch.setattr(loop.Run, "train", lambda run, task: seen.append(task) or train(run, task))
    return seen


def scores(detector, data, index=1):
    with torch.no_grad():
        return detector.scores([detector.stem(detector.pixels(decode(open_dataset(data).pictures[index])))])


@pytest.mark.parametrize("kind", KINDS)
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


def test_it_overfits_a_few_images_and_the_scores_are_pycocotools(made):
    data = draw_scenes("few", 3)
    settings = {
        "epochs": 150,
        "lr": 3e-3,
        "lr_drops": [120],
        "batch_size": 3,
        "labels": "real",
        "full": True,
        "clip": 1,
    }
    train_domain(made["grounding-dino"], data=data, out="fit", **settings)
    document = json.loads(data.read_text())
    document["annotations"][0]["iscrowd"] = 1
    data.write_text(json.dumps(document))
    before, after = evaluate(made["grounding-dino"], data=data), evaluate("fit", data=data, predictions="found.json")
    assert before.mean("AP50") < 20 and after.mean("AP50") > 70
    truth = COCO(data)
    for category, images, expected in ((None, None, after.as_json()), (7, [100], after.classes["Bus"]["holding"])):
        reference = COCOeval(truth, truth.loadRes("found.json"), "bbox")
        if category:
            reference.params.catIds, reference.params.imgIds = [category], images
        reference.evaluate(), reference.accumulate(), reference.summarize()
        assert [expected["AP"], expected["AP50"]] == pytest.approx(100 * reference.stats[:2])


TARGETS = [Target(torch.tensor([1, 0]), torch.tensor([[0.3, 0.4, 0.2, 0.3], [0.7, 0.5, 0.2, 0.6]]))] * 2


def test_grounding_dinos_losses_are_transformers_but_with_live_encoder_terms(made, monkeypatch):
    detector, pixels = open_detector(ws.open_model(made["grounding-dino"]), CPU), torch.randn(2, 3, 64, 96)
    detector.set_prompt(["St. Bernard", "bus"])
    ids = bert_tokenizer()(["st bernard. bus."] * 2, return_tensors="pt")["input_ids"]
    model, labels = detector.model, [{"class_labels": target.labels, "boxes": target.boxes} for target in TARGETS]
    model.config.auxiliary_loss = True
    weight = model.model.encoder.layers[0].deformable_layer.self_attn.value_proj.weight.requires_grad_()
    plain, criterion = model(pixels, ids, labels=labels), loss_grounding_dino.GroundingDinoForObjectDetectionLoss
    assert not any(plain.loss_dict[name].requires_grad for name in ("loss_ce_enc", "loss_bbox_enc"))
    best = plain.enc_outputs_class.amax(-1).topk(10).indices[..., None]
    live = (
        plain.enc_outputs_class.take_along_dim(best, 1),
        plain.enc_outputs_coord_logits.take_along_dim(best, 1).sigmoid(),
    )
    model.loss_function = lambda *given, **named: criterion(
        *given, **named | {"encoder_logits": live[0], "encoder_pred_boxes": live[1]}
    )
    theirs, ours = (
        model(pixels, ids, labels=labels).loss,
        sum(detector.losses(list(map(detector.stem, pixels)), TARGETS).values()),
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(loss, weight)[0] for loss in (ours, theirs)), rtol=1e-2, atol=1e-3)


def test_detrs_outputs_and_losses_are_transformers_and_padding_changes_nothing(made):
    detector, pixels = open_detector(ws.open_model(made["detr"]), CPU), torch.randn(2, 3, 64, 96)
    detector.set_prompt(["car", "person"])
    features, plain = list(map(detector.stem, pixels)), detector.model(pixels, output_hidden_states=True)
    torch.testing.assert_close(detector.scores(features), (plain.logits.softmax(-1)[..., [2, 1]], plain.pred_boxes))
    padded = detector.scores([features[0], detector.stem(torch.randn(3, 96, 64))])
    torch.testing.assert_close(padded[1][0], plain.pred_boxes[0], atol=1e-4, rtol=0)
    model, labels = detector.model, [{"class_labels": 2 - target.labels, "boxes": target.boxes} for target in TARGETS]
    layers = [model.model.decoder.layernorm(plain.decoder_hidden_states[1]), plain.last_hidden_state]
    criterion = loss_for_object_detection.ForObjectDetectionLoss
    theirs = sum(
        criterion(model.class_labels_classifier(h), labels, CPU, model.bbox_predictor(h).sigmoid(), model.config)[0]
        for h in layers
    )
    torch.testing.assert_close(sum(detector.losses(features, TARGETS).values()), theirs)


def test_prompts_that_cannot_work_are_refused(made):
    detector = open_detector(ws.open_model(made["grounding-dino"]), CPU)
    with pytest.raises(ws.SurgeryError, match="no tokens of its own"):
        detector.set_prompt(["bus", "Bus."])
    with pytest.raises(ws.SurgeryError, match="reads 20"):
        detector.set_prompt(["bus " * 30])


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


def test_frozen_parts_run_once_and_caching_changes_nothing(made, monkeypatch):
    calls, stem = [], GroundingDino.stem
    monkeypatch.setattr(GroundingDino, "stem", lambda *given: calls.append(1) or stem(*given))
    for out in ("first", "second"):
        train_domain(made["grounding-dino"], data=made["data"], out=out, epochs=2, cache="features")
    assert len(calls) == 12
    assert_same(load("first"), load("second"))


def command(made, *more):
    return [
        "-m",
        "weightsurgery",
        "train",
        "domain",
        "--model",
        str(made["detr"]),
        "--data",
        str(made["data"]),
        "-q",
        *more,
    ]


def test_a_killed_run_resumes_to_the_same_weights(cli, made):
    Path("config.yml").write_text("save_every: 0\nepochs: 8\naugment: true\n")
    line = command(made, "--config", "config.yml", "-o")
    run = subprocess.Popen(
        [sys.executable, *line, "killed"], env=os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    )
    while run.poll() is None and not (
        Path("killed.resume").exists() and Path("killed.metrics.jsonl").read_text().count("\n") > 8
    ):
        time.sleep(0.005)
    run.kill(), run.wait()
    assert "other inputs or settings" in cli("", *line[2:], "killed", "--seed", "1", fails=True)
    assert json.loads(cli("", *line[2:], "killed", "--json").stdout)["resumed_from"] > 0
    cli("", *line[2:], "whole")
    assert_same(load("killed"), load("whole"))
    assert (
        Path("killed.metrics.jsonl").read_text() == Path("whole.metrics.jsonl").read_text()
        and not Path("killed.resume").exists()
    )


def test_two_processes_train_what_one_does_with_accumulation(cli, made):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    subprocess.run(
        [*launch, *command(made, "--max-steps", "4", "--device", "cpu", "-o", "two")], check=True, timeout=200
    )
    cli("", *command(made, "--max-steps", "4", "--device", "cpu", "--accumulate", "2", "-o", "one")[2:])
    matrices = [{name: tensor for name, tensor in load(out).items() if tensor.ndim == 2} for out in ("one", "two")]
    assert_same(*matrices, 2e-5)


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


@pytest.mark.parametrize("recipe", ["cityscapes_foggy", "sdgod"])
def test_the_example_recipes_run(made, recipe):
    stated = protocol.Recipe.resolve(Path(__file__).parents[1] / "examples" / f"{recipe}.yml")
    spec, short = protocol.DataSpec(data=made["data"]), {"max_steps": 1}
    small = {
        "model": str(made["detr"]),
        "source": spec,
        "classes": ["Bus"],
        "seeds": [0],
        "prompts": {},
        "shots": stated.shots[:1],
    }
    small |= {"targets": {"fog": protocol.Domain(train=spec, test=spec)}, "domain_expert": short, "class_expert": short}
    table = protocol.run(stated.model_copy(update=small), Path(), Path("work"))
    assert (
        "| Teleport, then FDA |" in table
        and protocol.run(stated.model_copy(update=small), Path(), Path("work")) == table
    )
