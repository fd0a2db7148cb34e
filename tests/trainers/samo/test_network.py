"""The network against torchvision's, and its routing among experts."""

import json
from dataclasses import replace

import pytest
import torch
from PIL import Image

from tests.trainers.builders import network_of
from trainers.evaluation.detect import detect
from trainers.samo.files import as_input
from trainers.samo.network import Network, plain_detector
from weightsurgery.model.families.samo import Architecture


def test_an_expert_without_a_region_is_skipped(cli, made):
    cli("experts expand -n 3 -o three.safetensors", made["base"])
    network, ran, image = network_of("three.safetensors"), [], torch.rand(3, 64, 64)
    for index, expert in enumerate(network.experts):
        expert.register_forward_hook(lambda *_, index=index: ran.append(index))
    torch.testing.assert_close(network([image]), network_of(made["base"])([image]))
    network([image], margin=-1)
    assert ran == [0, 2]
    listed = json.loads(cli("experts list three.safetensors --json").stdout)
    assert [each["interval"] for each in listed["experts"]] == [[0.95, 1.1], [0.48, 0.95], [0.01, 0.48]]
    assert [each["drift"] for each in listed["drift"]] == [0, 0, 0]
    cli("detect --model three.safetensors --masks --gate-margin -1", made["data"].parent / "images/0.png")
    assert "no expert 3" in cli("eval --model three.safetensors --expert 3 --data", made["data"], fails=True)


@pytest.mark.parametrize(("backbone", "side"), [("resnet50", 14), ("vgg16", 7)])
def test_the_other_backbones_give_torchvisions_losses(backbone, side):
    architecture = Architecture(backbone, ("a",), 64, 4, side, (16, 32))
    network, images = Network(architecture), [torch.rand(3, 64, 96)]
    with torch.device("meta"):
        detector = plain_detector(architecture)
    detector.load_state_dict(network.state_dict(), assign=True)
    detector.transform.eval()  # In training it draws a size, which would shift the random sampling that follows.
    detector.rpn.anchor_generator = network.rpn.anchor_generator
    targets = [{"boxes": torch.tensor([[5.0, 5, 40, 30]]), "labels": torch.tensor([1])}]
    with torch.no_grad():
        ours = torch.manual_seed(0) and network.losses(*network.shared(images), targets)
        torch.testing.assert_close(ours, torch.manual_seed(0) and detector(images, targets), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("size", [32, 128])
def test_another_image_size_gives_the_boxes_of_torchvision_at_that_size(made, size):
    network, file = network_of(made["base"]), made["data"].parent / "images/1.png"
    reference = plain_detector(replace(network.architecture, image_size=size)).eval()
    reference.load_state_dict(network.state_dict())
    with torch.no_grad():
        expected = reference([as_input(Image.open(file), size)])[0]["boxes"] * 64 / size
    found = detect(made["base"], [file], image_size=size, threshold=0)["1.png"]
    torch.testing.assert_close(torch.tensor([each["box"] for each in found]), expected, atol=0.05, rtol=0)
