"""Merges against their equations, written densely in float64."""

import numpy as np
import pytest
import torch
from scipy.linalg import polar

import weightsurgery as ws
from tests.builders import assert_same, every_device, load, nudged, save, weights

WEIGHTS = np.array([0.7, 0.2, 1.1])


def weigh(updates):
    return np.einsum("i,i...->i...", WEIGHTS, updates)


def band_of_magnitudes(update, skipped, kept):
    order = np.argsort(-np.abs(update), axis=None)[int(skipped * update.size) :][: int(kept * update.size)]
    return np.where(np.isin(np.arange(update.size), order).reshape(update.shape), update, 0)


def elect(updates, normalize):
    terms = weigh(updates)
    agree = np.sign(terms) == np.where(terms.sum(0) >= 0, 1, -1)
    divisor = weigh(agree).sum(0)
    return (terms * agree).sum(0) / (np.where(divisor, divisor, 1) if normalize else 1)


def stock(updates, axis):
    unit = updates / np.sqrt(np.sum(updates**2, axis, keepdims=True))
    cosine = (np.sum(unit.sum(0, keepdims=True) ** 2, axis, keepdims=True)[0] - 3) / 6
    return 3 * cosine / (1 + 2 * cosine) * updates.mean(0)


def spectral(merge):
    return lambda base, updates: (
        weigh(updates).mean(0)
        if base.ndim == 1
        else merge(weigh(updates).reshape(3, len(base), -1)).reshape(base.shape)
    )


def tsv(updates):
    u, s, vt = np.linalg.svd(updates, full_matrices=False)
    keep = s.shape[1] // 3
    return polar(np.hstack(u[..., :keep]))[0] * s[:, :keep].ravel() @ polar(np.vstack(vt[:, :keep]))[0]


def iso_c(updates):
    u, s, vt = np.linalg.svd(updates.sum(0), full_matrices=False)
    return s.mean() * u @ vt


def trimmed(updates, skipped, kept):
    return np.stack([band_of_magnitudes(update, skipped, kept) for update in updates])


@every_device
@pytest.mark.parametrize(
    ("method", "parameters", "equation"),
    [
        ("linear", {}, lambda base, updates: weigh(updates).sum(0) / 2),
        ("linear", {"normalize": False}, lambda base, updates: weigh(base + updates).sum(0) - base),
        ("task_arithmetic", {"lambda": 0.5}, lambda base, updates: 0.5 * weigh(updates).sum(0)),
        ("ties", {"density": 0.3}, lambda base, updates: elect(trimmed(updates, 0, 0.3), True)),
        ("breadcrumbs", {"density": 0.5, "gamma": 0.1}, lambda base, updates: weigh(trimmed(updates, 0.1, 0.5)).sum(0)),
        (
            "breadcrumbs_ties",
            {"density": 0.5, "gamma": 0.1},
            lambda base, updates: elect(trimmed(updates, 0.1, 0.5), False),
        ),
        ("dare_ties", {}, lambda base, updates: elect(updates, False)),
        ("model_stock", {}, lambda base, updates: stock(updates, tuple(range(1, updates.ndim)))),
        ("model_stock", {"filter_wise": True}, lambda base, updates: stock(updates, -1)),
        ("tsv", {}, spectral(tsv)),
        ("iso_c", {}, spectral(iso_c)),
    ],
)
def test_methods_are_their_equations(device, method, parameters, equation):
    base = weights()
    tuned = [nudged(nudged(base, 9), seed, 0.05) for seed in (1, 2, 3)]
    inputs = [tuned[0], ws.extract(base=base, tuned=tuned[1]).residual, tuned[2]]
    own = () if method == "model_stock" else WEIGHTS.tolist()
    result = ws.merge(inputs, method=method, base=base, weights=own, parameters=parameters, device=device).state_dict
    for name, tensor in base.items():
        old = tensor.double().numpy()
        np.testing.assert_allclose(
            result[name], old + equation(old, np.stack([state[name].numpy() - old for state in tuned])), atol=2e-5
        )


@pytest.mark.parametrize("amount", [0.001, 0.5])
def test_slerp(amount):
    first = weights()
    second = nudged(first, 1, amount)
    for arguments in ({"inputs": [first, second]}, {"inputs": [second], "base": first}):
        for name, found in ws.merge(method="slerp", parameters={"t": 0.3}, **arguments).state_dict.items():
            a, b = first[name].double(), second[name].double()
            angle = torch.cosine_similarity(a.flatten(), b.flatten(), 0).acos()
            torch.testing.assert_close(
                found, (((0.7 * angle).sin() * a + (0.3 * angle).sin() * b) / angle.sin()).float()
            )


@pytest.mark.parametrize("order", [["base", "other"], ["other", "base"], ["other"]], ids="+".join)
def test_slerp_leads_away_from_a_base_given_as_a_state_dict_or_a_path(order):
    states = {"base": weights(), "other": nudged(weights(), 1, 0.5)}
    paths = {name: save(f"{name}.safetensors", state) for name, state in states.items()}
    slerp = {"method": "slerp", "parameters": {"t": 0.3}}
    expected = ws.merge(list(states.values()), **slerp).state_dict
    assert_same(load(ws.merge([paths[name] for name in order], base=paths["base"], **slerp).out), expected)
    for inputs in (states, paths):
        assert_same(ws.merge([inputs[name] for name in order], base=weights(), **slerp).state_dict, expected)
