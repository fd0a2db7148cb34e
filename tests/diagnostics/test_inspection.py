"""`inspect`'s figures against float64 references, and its page in a browser."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.linalg import orthogonal_procrustes, subspace_angles

import weightsurgery as ws
from tests.builders import SHAPES, every_device, nudged, papers, save, trio, tuned_as, weights, with_spectrum


@every_device
@pytest.mark.parametrize("amount", [1e-4, 0.1, 3])
def test_a_pairs_figures_agree_with_float64_references(device, amount):
    source = weights() | {"ill": with_spectrum(50, 20, np.geomspace(1, 1e-6, 20)).float()}
    target = nudged(source, 1, amount)
    layers = ws.inspect(source, target, top=6, device=device).layers
    assert [layer.name for layer in layers] == [*SHAPES, "ill"]
    for layer in layers:
        old, new = papers.matrix(source[layer.name]), papers.matrix(target[layer.name])
        (u_s, s_s, v_s), (u_t, s_t, v_t) = papers.signed_svd(old), papers.signed_svd(new)
        for found, first, second in ((layer.angles_deg, u_s, u_t), (layer.right_angles_deg, v_s, v_t)):
            np.testing.assert_allclose(
                found[::-1], np.degrees(subspace_angles(first[:, :6], second[:, :6])), atol=0.001
            )
        rotation, shares = orthogonal_procrustes(u_t[:, :6], u_s[:, :6])[0], s_s / s_s.sum()
        expected = {
            layer.drift: np.linalg.norm(new - old) / np.linalg.norm(old),
            layer.cosine: np.sum(old * new) / np.linalg.norm(old) / np.linalg.norm(new),
            layer.procrustes_error: np.linalg.norm(u_s[:, :6] - u_t[:, :6] @ rotation) / 6**0.5,
            layer.spectrum_change: np.linalg.norm(s_t - s_s) / np.linalg.norm(s_s),
            layer.source.effective_rank: np.exp(-np.sum(shares * np.log(shares))),
            layer.source.stable_rank: np.sum(s_s**2) / s_s[0] ** 2,
            layer.source.condition_number: np.linalg.cond(old),
        }
        np.testing.assert_allclose(list(expected), list(expected.values()), rtol=1e-4, atol=1e-7)


def test_rank_and_repeats():
    (layer,) = ws.inspect({"w": with_spectrum(12, 8, [4, 3, 3, 3, 1]).float()}).layers
    assert (layer.source.rank, layer.source.near_repeated, layer.source.condition_number) == (5, 3, None)


@every_device
def test_what_the_methods_would_do_to_residuals(device):
    source = weights()
    target, tuned = nudged(source, 1, 0.2), [tuned_as("svft", source), nudged(source, 3)]
    residuals = [ws.extract(base=source, tuned=tuned[0], kind="svft").residual, tuned[1]]
    report = ws.inspect(source, target, residuals=residuals, device=device)
    for layer in report.layers:
        old, new = papers.matrix(source[layer.name]), papers.matrix(target[layer.name])
        u, _, v = papers.signed_svd(new)
        for effect, state in zip(layer.residuals, tuned, strict=True):
            update = papers.matrix(state[layer.name]) - old
            moved, reused = (
                papers.for_any_update(f, old, new, update) for f in (papers.algorithm_1, papers.equation_12)
            )
            banded = (u.T @ moved @ v)[papers.random_band(u.shape[1], 0) != 0]
            found = [
                effect.inside_target,
                effect.band_after_teleport,
                effect.teleport_vs_addition,
                effect.paramdelta_vs_addition,
            ]
            shares = [np.sum((u.T @ update @ v) ** 2) / np.sum(update**2), np.sum(banded**2) / np.sum(moved**2)]
            np.testing.assert_allclose(
                found, shares + [papers.relative_error(m, update) for m in (moved, reused)], atol=1e-4
            )
    distance = ws.teleport(residuals[0], source=source, target=target).distance_from_addition
    assert report.residuals[0].teleport_vs_addition == pytest.approx(distance, abs=1e-5)
    a, b = (torch.cat([(state[name] - source[name]).flatten() for name in source]) for state in tuned)
    (overlap,), products = report.overlaps, a * b
    expected = [
        torch.cosine_similarity(a, b, 0),
        products.abs().sum() / a.norm() / b.norm(),
        -products.clamp(max=0).sum() / products.abs().sum(),
    ]
    np.testing.assert_allclose([overlap.cosine, overlap.overlap, overlap.conflict], expected, atol=1e-4)


def test_the_verdict_and_the_next_command(cli):
    source, target, _ = trio()
    backbone = weights(9, {f"backbone.{index}": (30, 30) for index in range(20)})
    save("src.safetensors", source | backbone | {"gone": torch.ones(2)})
    for other, verdict, command in ((target, "related", "ws teleport"), (weights(7), "unrelated", "ws refine")):
        save("tgt.safetensors", other | backbone | {"tall.bias": torch.ones(3)})
        found = json.loads(cli("inspect src.safetensors tgt.safetensors --json").stdout)
        assert found["verdict"] == verdict and found["next_command"].startswith(command)
        assert {"name", "shape", "drift", "cosine", "max_angle_deg", "teleport_vs_addition"} <= found["layers"][
            0
        ].keys()
        assert {entry["name"] for entry in found["unmatched"]} == {"gone", "tall.bias"}
    lines = cli("inspect src.safetensors tgt.safetensors").stdout.splitlines()
    assert len(lines) <= 24 and "backbone" not in lines[2]


def test_a_residual_by_itself(cli):
    source, _, tuned = trio()
    cli("extract --base src.safetensors --tuned tuned.safetensors --rank 50 -o r.safetensors")
    found = json.loads(cli("inspect r.safetensors --json --html page.html").stdout)
    assert found["parent"]["name"] == "src" and found["bytes"] > 0
    norms = {name: pytest.approx(float((tuned[name] - source[name]).norm()), rel=1e-4) for name in source}
    assert {layer["name"]: layer["norm"] for layer in found["layers"]} == norms


@pytest.mark.parametrize(
    "line", ["a.safetensors", "a.safetensors b.safetensors", "a.safetensors b.safetensors --residual c.safetensors"]
)
def test_zero_constant_and_nan_layers_are_reported(cli, line):
    odd = {"zero": torch.zeros(6, 4), "constant": torch.full((6, 4), 2.0), "nan": torch.full((6, 4), torch.nan)}
    for seed, name in enumerate("abc"):
        save(f"{name}.safetensors", nudged(weights(), seed) | odd | ({"zero": odd["zero"] + 1} if name == "c" else {}))
    found = json.loads(cli(f"inspect {line} --json --html page.html").stdout)
    assert {layer["name"]: layer["status"] for layer in found["layers"] if layer["status"] != "ok"} == {
        name: name for name in odd
    }
    assert "NaN" in cli(f"inspect {line}").stdout


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_in_a_browser():
    from playwright.sync_api import sync_playwright

    trap = "<script>document.title='run'</script>\"><img src=x onerror=\"document.title='run'\">"
    shapes = {f"model.layers.{block}.{kind}.weight": (70, 40) for block in range(50) for kind in "abcdef"}
    source = weights(shapes={**shapes, trap: (9, 5)})
    ws.inspect(source, nudged(source, 1), residuals=[nudged(source, 2)], html="page.html")
    assert Path("page.html").stat().st_size < 10e6
    with sync_playwright() as driver:
        page, events = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: events.append(request.url.partition(":")[0]))
        page.on("pageerror", events.append)
        page.goto(Path("page.html").resolve().as_uri())
        assert set(events) <= {"file", "data"} and page.title() != "run" and trap in page.inner_text("body")
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 7 + 301
        assert page.locator(".heat td[title]").count() == 2 * 301
        table = page.locator("table.sortable").nth(1)
        for descending in (True, False):
            table.get_by_role("button", name="cosine").click()
            values = [float(text) for text in table.locator("td:nth-child(4)").all_inner_texts()]
            assert len(values) == 301 and values == sorted(values, reverse=descending)


@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_figures_hold_at_the_ends_of_float64s_range(cli, size):
    states = [{name: tensor.double() for name, tensor in state.items()} for state in (weights(), nudged(weights(), 1))]
    for name, state in zip("ab", states, strict=True):
        save(f"{name}.safetensors", {key: size * tensor for key, tensor in state.items()})
    found = json.loads(cli("inspect a.safetensors b.safetensors --json --html page.html").stdout)
    expected = {layer.name: layer for layer in ws.inspect(*states).layers}
    assert found["verdict"] == "related" and len(found["layers"]) == len(expected)
    for layer in found["layers"]:
        plain = expected[layer["name"]]
        np.testing.assert_allclose(
            [layer["drift"], layer["cosine"], layer["spectrum_change"], layer["source"]["norm"] / size],
            [plain.drift, plain.cosine, plain.spectrum_change, plain.source.norm],
        )


def test_an_update_of_weights_too_large_to_multiply_is_refused():
    source = {name: 1e200 * tensor.double() for name, tensor in weights().items()}
    with pytest.raises(ws.SurgeryError, match="too large"):
        ws.inspect(source, residuals=[{name: 1.1 * tensor for name, tensor in source.items()}])
