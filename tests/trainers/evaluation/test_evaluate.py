"""Scores against pycocotools'."""

import json

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.trainers.scenes import draw_scenes
from trainers.abra.experts import train_domain
from trainers.evaluation.evaluate import evaluate


def test_object_means_the_classes_that_the_expert_learnt(made):
    train_domain(made["detr"], data=made["data"], out="day", max_steps=1)
    data = draw_scenes("val", 3)
    document = json.loads(data.read_text())
    learnt = [note for note in document["annotations"] if note["category_id"] in (1, 3, 5)]
    document["annotations"] += [learnt[0] | {"category_id": 7}] * 9
    data.write_text(json.dumps(document))
    assert evaluate("day", data=data, classes=["object"]).classes["object"]["boxes"] == len(learnt)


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
