"""The ABRA authors' files."""

import numpy as np
import pytest
import torch

import weightsurgery as ws
from tests.builders import assert_same, nudged, papers, save, weights
from weightsurgery.formats.abra import sketch_vectors

ORIGINAL = {
    f"transformer.encoder.{theirs}": f"model.encoder.layers.{ours}"
    for theirs, ours in (
        ("fusion_layers.0.attn.values_l_proj", "0.fusion_layer.attn.values_text_proj"),
        ("layers.1.self_attn.value_proj", "1.deformable_layer.self_attn.value_proj"),
        ("text_layers.2.self_attn.out_proj", "2.text_enhancer_layer.self_attn.out_proj"),
    )
}


def torch_sketch_vectors(layer, rows, columns):
    seed = 0
    for byte in layer.encode():
        seed = (131 * seed + byte) % 2147483647
    generator = torch.Generator().manual_seed(seed)
    x, y = (torch.randn(8, length, generator=generator, dtype=torch.float64).numpy() for length in (columns, rows))
    return y, x


@pytest.mark.parametrize("shape", [(256, 1024), (7, 5)])
def test_sketch_vectors_are_torchs(shape):
    for found, expected in zip(sketch_vectors("a.b", *shape), torch_sketch_vectors("a.b", *shape), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize("form", ["pth", "band", "delta"])
@pytest.mark.parametrize("converted", [False, True])
def test_the_abra_authors_class_experts(form, converted):
    parent, stored, updates = weights(shapes={f"{layer}.weight": (24, 9) for layer in ORIGINAL}), {}, {}
    for seed, layer in enumerate(ORIGINAL):
        (u, s, v), core = papers.signed_svd(papers.matrix(parent[f"{layer}.weight"])), papers.random_band(9, seed, 1)
        updates[layer], (y, x) = u @ core @ v.T, torch_sketch_vectors(layer, 24, 9)
        parts = {"band": core[core != 0]} if form == "band" else {"delta": updates[layer]}
        parts["sketch"] = (y @ updates[layer] * x).sum(1)
        if form == "pth":
            parts = {"svft_layer.u": u, "svft_layer.s_pre": np.diag(s), "svft_layer.s": core, "svft_layer.v": v.T}
        stored |= {f"{layer}.{part}": torch.tensor(values).float() for part, values in parts.items()}
    path = "bus.pth" if form == "pth" else save("bus.safetensors", stored, {"abra": '{"off_diag": 1}'})
    if form == "pth":
        torch.save({"model": {f"module.{name}": tensor for name, tensor in stored.items()}}, path)
    spelt = {layer: f"{ORIGINAL[layer] if converted else layer}.weight" for layer in ORIGINAL}
    source = {spelt[layer]: parent[f"{layer}.weight"] for layer in ORIGINAL}
    expected = {spelt[layer]: source[spelt[layer]] + torch.tensor(updates[layer]).float() for layer in ORIGINAL}
    assert_same(ws.apply(path, base=source).state_dict, expected, 1e-5)
    if form != "delta":
        with pytest.raises(ws.SurgeryError, match=r"values_l_proj.*another source"):
            ws.apply(path, base=nudged(source, 1))


def test_an_original_domain_expert_fills_in_a_transformers_model():
    prefix, packed = "model.encoder.layers.0.text_enhancer_layer.self_attn", torch.randn(12, 4)
    base = weights(shapes={f"{prefix}.{part}.weight": (4, 4) for part in ("query", "key", "value")})
    base |= weights(shapes={"model.encoder.layers.0.fusion_layer.attn.text_proj.weight": (8, 4)})
    expert = {"transformer.encoder.text_layers.0.self_attn.in_proj_weight": packed}
    result = ws.analogy(source=base, target=expert, over=base, tuned=nudged(base, 1, only=list(base)[3:])).state_dict
    assert torch.equal(torch.cat([result[name] for name in list(base)[:3]]), packed)
