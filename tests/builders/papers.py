"""The ABRA paper's equations, written literally in float64 with SciPy. Each returns what is added to the target."""

import numpy as np
from scipy.linalg import orthogonal_procrustes, svd


def matrix(tensor):
    return np.asarray(tensor.double()).reshape(len(tensor), -1)


def signed_svd(weight):
    u, s, vt = svd(weight, full_matrices=False, lapack_driver="gesvd")
    signs = np.sign(u[np.abs(u).argmax(0), np.arange(len(s))])
    return u * signs, s, vt.T * signs


def random_band(k, seed, off_diag=2):
    index = np.arange(k)
    return np.random.default_rng(seed).normal(size=(k, k)) * (np.abs(index[:, None] - index) <= off_diag)


def equation_11(source, target, core):
    u_s, _, v_s = signed_svd(source)
    return u_s @ core @ v_s.T


def algorithm_1(source, target, core):
    (u_s, _, v_s), (u_t, _, v_t) = signed_svd(source), signed_svd(target)
    left, right = orthogonal_procrustes(u_t, u_s)[0], orthogonal_procrustes(v_t, v_s)[0]
    return u_t @ left @ core @ right.T @ v_t.T


def equation_9(source, target, core):
    (u_s, _, v_s), (u_t, _, v_t) = signed_svd(source), signed_svd(target)
    return u_t @ (u_t.T @ u_s @ core @ v_s.T @ v_t) @ v_t.T


def equation_12(source, target, core):
    (u_s, _, v_s), (u_t, _, v_t) = signed_svd(source), signed_svd(target)
    signs = np.where((u_t * u_s).sum(0) + (v_t * v_s).sum(0) >= 0, 1, -1)
    return (u_t * signs) @ core @ (v_t * signs).T


def for_any_update(equation, source, target, update):
    """The equation on the part of the update inside the source's spaces; the rest is carried unchanged."""
    u_s, _, v_s = signed_svd(source)
    core = u_s.T @ update @ v_s
    return equation(source, target, core) + update - u_s @ core @ v_s.T


METHODS = [
    ("teleport", {}, algorithm_1),
    ("teleport", {"align": "project"}, equation_9),
    ("analogy", {}, equation_11),
    ("paramdelta", {"space": "spectral"}, equation_12),
    ("paramdelta", {"space": "weight"}, equation_11),
]


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def teleported(source, target, tuned):
    """One weight after Algorithm 1, from float64 arrays. A vector's update is added as it is."""
    return target + (for_any_update(algorithm_1, source, target, tuned - source) if source.ndim > 1 else tuned - source)
