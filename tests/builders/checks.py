"""Comparisons that many tests make."""

from pathlib import Path

import torch

from tests.builders.files import snapshot


def assert_same(found, expected, tolerance=0.0):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        torch.testing.assert_close(found[name], tensor, rtol=0, atol=tolerance, msg=lambda text, n=name: f"{n}: {text}")


def refused(cli, line, *words):
    before = snapshot()
    message = cli(line, fails=True)
    assert all(word in message for word in words), message
    assert snapshot() == before and not list(Path().glob(".ws-*"))


@torch.no_grad()
def outputs(model, tokens=None):
    """A model's logits for a fixed input. That of a language model holds every token, or the first `tokens`."""
    if model.config.model_type == "vit":
        return model.eval()(torch.linspace(-1, 1, 3 * 16 * 16).view(1, 3, 16, 16)).logits
    ids = (torch.arange(48) % (tokens or model.config.get_text_config().vocab_size)).view(3, 16)
    decoder_inputs = {"decoder_input_ids": ids.flip(0)} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=ids, **decoder_inputs).logits[..., :tokens]


def assert_same_outputs(found, expected, tokens=None):
    torch.testing.assert_close(outputs(found, tokens), outputs(expected, tokens), rtol=1e-4, atol=1e-5)


def reloaded(like, folder):
    """A folder as `from_pretrained` loads it into the class of `like`. Every tensor must have come from the files."""
    model, report = type(like).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return model
