"""Grounding DINO's losses against transformers', and its prompts."""

import pytest
import torch
from transformers.loss import loss_grounding_dino

import weightsurgery as ws
from tests.trainers.builders import CPU, TARGETS
from tests.trainers.scenes import bert_tokenizer
from trainers.detectors.registry import open_detector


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


def test_prompts_that_cannot_work_are_refused(made):
    detector = open_detector(ws.open_model(made["grounding-dino"]), CPU)
    with pytest.raises(ws.SurgeryError, match="no tokens of its own"):
        detector.set_prompt(["bus", "Bus."])
    with pytest.raises(ws.SurgeryError, match="reads 20"):
        detector.set_prompt(["bus " * 30])


@pytest.mark.parametrize("kind", ["grounding-dino", "mm-grounding-dino"])
def test_bfloat16_leaves_the_sampling_points_where_float32_has_them(made, kind):
    detector, points = open_detector(ws.open_model(made[kind]), CPU), []
    detector.set_prompt(["bus"])
    sampler = detector.model.model.encoder.layers[0].deformable_layer.self_attn.attn
    sampler.register_forward_pre_hook(lambda _, given: points.append(given[4].float()))
    features = detector.stem(torch.randn(3, 64, 1333, generator=torch.Generator().manual_seed(0)))
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            detector.scores([features])
    assert 1333 * (points[0] - points[1])[..., 0].abs().max() < 0.5


def test_an_image_too_small_for_the_queries_is_refused(made):
    detector = open_detector(ws.open_model(made["grounding-dino"]), CPU)
    detector.set_prompt(["bus"])
    with pytest.raises(ws.SurgeryError, match="7 positions for the 10 queries"):
        detector.scores([detector.stem(torch.randn(3, 16, 16))])
