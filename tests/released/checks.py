"""Compares an output on disk with the model that it should be."""

import torch

from tests.released.disk import read_model


def assert_model(path, tensors, files=None, *, tolerance=0.0):
    """The output has just these tensors, in their dtypes, and just these side files."""
    found = read_model(path)
    assert sorted(found.tensors) == sorted(tensors)
    for name, expected in tensors.items():
        torch.testing.assert_close(
            found.tensors[name], expected, rtol=0, atol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
        )
    assert found.files == (files or {})
