"""Training bands inside a live model."""

import copy

import pytest
import torch
from torch import nn

import weightsurgery as ws
from tests.builders import assert_same, load, tiny_llama, tiny_vit
from weightsurgery.nn import SVFT


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.attention = nn.Conv2d(3, 8, 3), nn.MultiheadAttention(8, 2, batch_first=True)
        self.zero, self.head = nn.Linear(8, 12), nn.Linear(12, 3)
        nn.init.zeros_(self.zero.weight)

    def forward(self, images):
        tokens = self.conv(images).flatten(2).mT
        return self.head(self.zero(self.attention(tokens, tokens, tokens)[0]).tanh())


def test_training_starts_at_zero_and_the_file_reproduces_the_model():
    torch.manual_seed(0)
    model, images = Mixed(), torch.randn(4, 3, 6, 6)
    plain = copy.deepcopy(model)
    svft = SVFT(model)
    assert torch.equal(model(images), plain(images)) and "attention.in_proj_weight" in svft.layers
    assert {id(p) for p in model.parameters() if p.requires_grad} == {id(p) for p in svft.parameters()}
    optimiser = torch.optim.Adam(svft.parameters(), 0.05)
    for _ in range(3):
        optimiser.zero_grad(), model(images).square().sum().backward(), optimiser.step()
    assert all(band.any() for band in svft.parameters())
    svft.save("r.safetensors")
    assert {"band/conv.weight", "dense/zero.weight"} <= load("r.safetensors").keys()
    before = copy.deepcopy(plain.state_dict())
    plain.load_state_dict(ws.apply("r.safetensors", base=before).state_dict)
    torch.testing.assert_close(plain(images), model(images))
    svft.remove()
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("build", [tiny_vit, lambda: tiny_llama(tie_word_embeddings=True)])
def test_a_transformers_model_is_saved_under_its_names_on_disk(build):
    build().save_pretrained("base")
    model = type(build()).from_pretrained("base")
    svft = SVFT(model)
    for band in svft.parameters():
        band.data.normal_(std=0.01)
    svft.save("r.safetensors")
    assert {name.removeprefix("band/") for name in load("r.safetensors")} - {"lm_head.weight"} <= load("base").keys()
    ws.apply("r.safetensors", base="base", out="out")
    svft.remove(merge=True)
    with pytest.raises(ws.SurgeryError, match="Save before"):
        svft.save("late.safetensors")
    assert_same(type(model).from_pretrained("out").state_dict(), model.state_dict(), 1e-6)
