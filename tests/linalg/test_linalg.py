"""Decompositions and alignment against SciPy, whole and in panels."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.builders import papers, shrink_panels, with_spectrum
from weightsurgery.delta.band import Band
from weightsurgery.delta.layer import Layer
from weightsurgery.delta.transport import ALIGNMENTS
from weightsurgery.linalg import bands, lowrank, procrustes, subspaces
from weightsurgery.linalg.arrays import energy, to_numpy
from weightsurgery.linalg.panels import Panels
from weightsurgery.linalg.svd import gauge_fixed_svd
from weightsurgery.tensors.tensor import MemoryTensor

CUDA = pytest.param(
    lambda a: torch.tensor(a).cuda(),
    id="cuda",
    marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
)

every_library = pytest.mark.parametrize(
    "put", [pytest.param(np.array, id="numpy"), pytest.param(torch.tensor, id="torch"), CUDA]
)


@pytest.fixture(autouse=True, params=["whole", "in panels"])
def panel_size(request, monkeypatch):
    if request.param == "in panels":
        shrink_panels(monkeypatch)


def svd_of(matrix, **options):
    return gauge_fixed_svd(Panels.upright(matrix), **options)


def correction(source, target, columns, **options):
    return to_numpy(procrustes.align(Panels.of(source), Panels.of(target), **options).correction(Panels.of(columns)))


@every_library
@pytest.mark.parametrize("shape", [(50, 20), (20, 50), (20, 20)])
@pytest.mark.parametrize("condition", [10, 1e3, 1e6])
def test_svd_has_the_gauge_of_an_independent_one(put, shape, condition):
    matrix = with_spectrum(*shape, np.geomspace(1, 1 / condition, 20)).numpy()
    basis, (u, s, v) = svd_of(put(matrix)), papers.signed_svd(matrix)
    assert basis.reproducible
    for found, expected in zip((basis.s, *(side.whole() for side in basis.sides)), (s, u, v), strict=True):
        np.testing.assert_allclose(to_numpy(found), expected, atol=1e-7)


@every_library
def test_svd_knows_when_it_has_no_gauge(put):
    for spectrum in ([3, 2, 2, 1], [3, 2, 1, 0], [0, 0, 0, 0]):
        assert not svd_of(put(with_spectrum(9, 4, spectrum).numpy())).distinct
    tied = svd_of(put(np.array([[2.0, 1], [-2, 1], [0, 0]])))
    assert tied.distinct and not tied.reproducible


@given(st.integers(1, 12), st.integers(0, 14))
def test_bands_are_row_major(k, off_diag):
    core = papers.random_band(k, 0, off_diag)
    band = bands.from_matrix(core, off_diag)
    np.testing.assert_array_equal(band, core[core != 0])
    np.testing.assert_array_equal(bands.to_matrix(band, k, off_diag), core)
    assert band.size == bands.band_size(k, off_diag)


@every_library
@pytest.mark.parametrize("project", [False, True])
@pytest.mark.parametrize(
    ("condition", "drift"), [(3, 0.01), (15, 0.02), (3, 1), (300, 0.001), (1e4, 0.01), (1e6, 1e-7), (1e6, 0.1)]
)
def test_every_route_of_alignment_is_the_paper(put, project, condition, drift):
    rng = np.random.default_rng(1)  # With the source's own seed, the drift would stay inside its column space.
    source = with_spectrum(150, 70, np.geomspace(1, 1 / condition, 70)).float().numpy()
    target = (source + drift * rng.normal(size=source.shape) / 20).astype(np.float32)
    wide = source.astype(float), target.astype(float)
    u, _, v = papers.signed_svd(wide[0])
    core = papers.random_band(70, 1)
    update, expected = u @ core @ v.T, (papers.equation_9 if project else papers.algorithm_1)(*wide, core)
    change = correction(put(source), put(target), put(update.astype(np.float32)), project=project)
    assert papers.relative_error(update + change, expected) < 2e-5
    layer = Layer(MemoryTensor("source", source), MemoryTensor("target", target), put)
    band = Band.of(layer.source, layer.source_basis, bands.from_matrix(core, 2), 2)
    moved = ALIGNMENTS["project" if project else "procrustes"].move(band, layer)
    assert papers.relative_error(moved.update.matrix(), expected) < 2e-5
    assert moved.departure**0.5 == pytest.approx(np.linalg.norm(expected - update), rel=0.03, abs=2e-4)


@every_library
@pytest.mark.parametrize("ranks", [(5, 5), (5, 8), (8, 5), (0, 8), (8, 0)])
def test_directions_beyond_the_rank_are_carried_unchanged(put, ranks):
    source, target = (
        with_spectrum(30, 8, np.arange(8) < rank, seed).float().numpy() for seed, rank in enumerate(ranks)
    )
    moved = np.eye(30) + correction(put(source), put(target), put(np.eye(30)))
    beyond = np.linalg.svd(source)[0][:, ranks[0] :]
    np.testing.assert_allclose(moved @ beyond, beyond, atol=1e-5)
    assert np.isclose(np.linalg.norm(moved), np.sqrt(30), atol=1e-4)


@every_library
@pytest.mark.parametrize("shape", [(400, 300), (300, 400), (30, 20)])
@pytest.mark.parametrize("decay", [0, 0.5, None])
def test_factors_keep_what_an_exact_svd_keeps(put, shape, decay):
    k = min(shape)
    spectrum = np.arange(k) < 3 if decay is None else np.linspace(1, 0.1, k) / np.arange(1, k + 1) ** decay
    matrix = with_spectrum(*shape, spectrum).float().numpy()
    left, right = map(to_numpy, lowrank.factorize(Panels.upright(put(matrix)), lowrank.Budget(rank=8)))
    assert energy(matrix) - energy(matrix - left @ right) > 0.99 * np.sum(spectrum[:8] ** 2)


@pytest.mark.parametrize("kind", ["noise", "sparse", "zero"])
def test_iteration_goes_on_until_the_spectrum_is_found(kind):
    matrix = np.random.default_rng(0).standard_normal((3000, 1200), dtype=np.float32)
    if kind != "noise":
        matrix[:, 3 if kind == "sparse" else 0 :] = 0
    left, right = lowrank.factorize(Panels.of(matrix), lowrank.Budget(rank=8))
    np.testing.assert_allclose(right @ right.T, np.eye(8), atol=1e-4)
    assert energy(left) >= 0.997 * np.linalg.eigvalsh(matrix.T @ matrix)[-8:].sum()


def test_energy_chooses_the_least_rank():
    matrix = with_spectrum(20, 10, np.sqrt([5, 3, 1.5, 0.5])).numpy()
    assert [
        lowrank.factorize(Panels.of(matrix), lowrank.Budget(energy=e))[0].shape[1] for e in (0.4, 0.79, 0.81, 0.96)
    ] == [
        1,
        2,
        3,
        4,
    ]


@every_library
@pytest.mark.parametrize("shape", [(120, 60), (60, 120), (60, 60)])
@pytest.mark.parametrize("condition", [3, 1e3, 3e6])
def test_a_float32_basis_has_the_gauge_of_a_float64_one(put, shape, condition):
    matrix = with_spectrum(*shape, np.geomspace(1, 1 / condition, 60)).float().numpy()
    basis, (u, _, v) = svd_of(put(matrix), prototype=put(matrix[:0])), papers.signed_svd(matrix.astype(float))
    for side, expected in zip(basis.sides, (u, v), strict=True):
        assert to_numpy(side.whole()).dtype == np.float32
        np.testing.assert_allclose(to_numpy(side.whole()), expected, atol=3e-6)


@pytest.mark.parametrize("lead", [2e-9, -2e-9])
def test_a_sign_that_float32_cannot_tell_is_taken_from_float64(lead):
    rng = np.random.default_rng(0)
    u = np.linalg.qr(np.c_[[2 + lead, -2, *rng.uniform(-0.2, 0.2, 38)], rng.normal(size=(40, 3))])[0]
    matrix = u * [4, 3, 2, 1] @ np.linalg.qr(rng.normal(size=(4, 4)))[0]
    found = svd_of(matrix, prototype=np.zeros(0, np.float32)).sides[0].whole()
    assert np.sign(found[0, 0]) == np.sign(lead)


@every_library
@pytest.mark.parametrize("shape", [(90, 40), (40, 90)])
@pytest.mark.parametrize("rank", [3, 25, 40])
def test_leading_subspaces_of_ill_conditioned_and_deficient_matrices(put, shape, rank):
    matrix = with_spectrum(*shape, np.geomspace(1, 1e-6, rank).tolist() + [0] * (40 - rank)).numpy()
    found, (u, s, vt) = subspaces.leading(Panels.upright(put(matrix)), 8), np.linalg.svd(matrix)
    np.testing.assert_allclose(to_numpy(found.s), s, rtol=1e-6, atol=1e-12)
    for own, other in ((found.u, u), (found.v, vt.T)):
        np.testing.assert_allclose(abs(to_numpy(own).T @ other[:, : min(rank, 8)]), np.eye(min(rank, 8)), atol=1e-6)
