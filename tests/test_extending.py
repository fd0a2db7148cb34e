"""A new merge method or format is one file, which the API and the command line both find."""

import sys

import pytest
import torch

import weightsurgery as ws
from tests.builders import MOVE, assert_same, load, save, summed, trio
from weightsurgery import formats
from weightsurgery.formats.registry import all_formats
from weightsurgery.ops.merge import methods
from weightsurgery.ops.merge.method import all_methods

METHOD = """
import numpy as np

from weightsurgery.ops.merge.method import MergeMethod
from weightsurgery.tensors.tensor import MemoryTensor


def largest(merge, updates):
    values = np.max([update.values(0, update.size) for update in updates], axis=0)
    return MemoryTensor(merge.name, merge.shared["gain"] * values.reshape(merge.base.shape))


METHODS = [MergeMethod("largest", largest, {"gain": 1.0})]
"""

FORMAT = """
from functools import partial

from safetensors.numpy import save_file

from weightsurgery.delta.dense import Dense
from weightsurgery.delta.finetune import Change, FineTune
from weightsurgery.engine.sink import Job, Sink, StepResult
from weightsurgery.engine.stream import Tally
from weightsurgery.formats.format import Format


def recognises(file):
    return all(name.endswith(".patch") for name in file.tensors)


def read(file):
    changes = {name.removesuffix(".patch"): Change(update=Dense(tensor)) for name, tensor in file.tensors.items()}
    return FineTune(file.stem, file, changes)


class PatchSink(Sink):
    def open(self, stack, draft, *, guest=False):
        self.draft, self.patches = draft, {}

    def jobs(self):
        changed = {name: output for name, output in self.plan.outputs.items() if output.update}
        return [Job(name, each.original, each.update, partial(self.keep, name)) for name, each in changed.items()]

    def keep(self, name, outcome, workspace):
        update = outcome.update
        self.patches[f"{name}.patch"] = update.values(0, update.size).reshape(update.shape)
        return StepResult(Tally(update=update.energy()))

    def close(self):
        save_file(self.patches, self.draft)
        return {}


FORMAT = Format("patch", recognises, read, PatchSink)
"""


@pytest.fixture
def drop_in(monkeypatch, tmp_path):
    """Makes a text the module `extra` of a package, until the test ends."""
    packages = []

    def add(package, text):
        (tmp_path / "plugin").mkdir()
        (tmp_path / "plugin/extra.py").write_text(text)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / "plugin")])
        packages.append(package)
        all_formats.cache_clear(), all_methods.cache_clear()

    yield add
    for package in packages:
        sys.modules.pop(f"{package.__name__}.extra", None)
    all_formats.cache_clear(), all_methods.cache_clear()


def test_a_new_merge_method(drop_in, cli):
    drop_in(methods, METHOD)
    base, first, second = trio()
    expected = {name: old + 2 * (torch.maximum(first[name], second[name]) - old) for name, old in base.items()}
    assert_same(
        ws.merge([first, second], method="largest", base=base, parameters={"gain": 2}).state_dict, expected, 1e-6
    )
    cli("merge --method largest --set gain=2 --base src.safetensors tgt.safetensors tuned.safetensors")
    assert_same(load("src+tgt+tuned.safetensors"), expected, 1e-6)
    assert "largest" in cli("merge --help").stdout


def test_a_new_format(drop_in, cli):
    drop_in(formats, FORMAT)
    source, target, tuned = trio()
    patches = {f"{name}.patch": tuned[name] - old for name, old in source.items()}
    found = ws.analogy(save("bus.safetensors", patches), source=source, target=target).state_dict
    assert_same(found, summed(source, target, tuned), 1e-6)
    cli("apply --base src.safetensors --residual bus.safetensors -o applied.safetensors")
    assert_same(load("applied.safetensors"), tuned, 1e-6)
    assert_same(load(ws.extract(base=source, tuned=tuned, emit="patch", out="own.safetensors").out), patches)
    cli(f"analogy {MOVE} --emit patch")
    assert_same(load("out.safetensors"), patches)
