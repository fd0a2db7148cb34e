import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import papers
from tests.builders import with_spectrum
from weightsurgery.linalg import bands, lowrank, procrustes
from weightsurgery.linalg.arrays import energy, to_numpy
from weightsurgery.linalg.svd import gauge_fixed_svd

CUDA = pytest.param(
    lambda a: torch.tensor(a).cuda(),
    id="cuda",
    marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
)
every_library = pytest.mark.parametrize(
    "put", [pytest.param(np.array, id="numpy"), pytest.param(torch.tensor, id="torch"), CUDA]
)


@every_library
@pytest.mark.parametrize("shape", [(50, 20), (20, 50), (20, 20)])
@pytest.mark.parametrize("condition", [10, 1e3, 1e6])
def test_svd_has_the_gauge_of_an_independent_one(put, shape, condition):
    matrix = with_spectrum(*shape, np.geomspace(1, 1 / condition, 20)).numpy()
    basis, (u, s, v) = gauge_fixed_svd(put(matrix)), papers.signed_svd(matrix)
    assert basis.reproducible
    for found, expected in ((basis.u, u), (basis.s, s), (basis.vt, v.T)):
        np.testing.assert_allclose(to_numpy(found), expected, atol=1e-7)


@every_library
def test_svd_knows_when_it_has_no_gauge(put):
    for spectrum in ([3, 2, 2, 1], [3, 2, 1, 0], [0, 0, 0, 0]):
        assert not gauge_fixed_svd(put(with_spectrum(9, 4, spectrum).numpy())).distinct
    tied = gauge_fixed_svd(put(np.array([[2.0, 1], [-2, 1], [0, 0]])))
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
    rng = np.random.default_rng(0)
    source = with_spectrum(150, 70, np.geomspace(1, 1 / condition, 70)).float().numpy()
    target = (source + drift * rng.normal(size=source.shape) / 20).astype(np.float32)
    wide = source.astype(float), target.astype(float)
    u, _, v = papers.signed_svd(wide[0])
    core = papers.random_band(70, 1)
    update, expected = u @ core @ v.T, (papers.equation_9 if project else papers.algorithm_1)(*wide, core)
    change = procrustes.align(put(source), put(target), project=project).correction(put(update.astype(np.float32)))
    assert papers.relative_error(update + to_numpy(change), expected) < 2e-5
    carried = procrustes.carry_basis(put(u), put(target), project=project)
    assert papers.relative_error(to_numpy(carried) @ core @ v.T, expected) < 2e-5


@every_library
@pytest.mark.parametrize("ranks", [(5, 5), (5, 8), (8, 5), (0, 8), (8, 0)])
def test_directions_beyond_the_rank_are_carried_unchanged(put, ranks):
    source, target = (
        with_spectrum(30, 8, np.arange(8) < rank, seed).float().numpy() for seed, rank in enumerate(ranks)
    )
    moved = np.eye(30) + to_numpy(procrustes.align(put(source), put(target)).correction(put(np.eye(30))))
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
    left, right = map(to_numpy, lowrank.factorize(put(matrix), lowrank.Budget(rank=8)))
    assert energy(matrix) - energy(matrix - left @ right) > 0.99 * np.sum(spectrum[:8] ** 2)


def test_energy_chooses_the_least_rank():
    matrix = with_spectrum(20, 10, np.sqrt([5, 3, 1.5, 0.5])).numpy()
    assert [lowrank.factorize(matrix, lowrank.Budget(energy=e))[0].shape[1] for e in (0.4, 0.79, 0.81, 0.96)] == [
        1,
        2,
        3,
        4,
    ]
