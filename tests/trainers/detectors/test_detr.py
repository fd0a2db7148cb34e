"""DETR's outputs and losses against transformers'."""

import torch
from transformers.loss import loss_for_object_detection

import weightsurgery as ws
from tests.trainers.builders import CPU, TARGETS
from trainers.detectors.registry import open_detector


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
