"""Writes every input of the jobs and the stored files into one folder."""

from tests.released.adapters import ADAPTERS
from tests.released.disk import write_model
from tests.released.models import MODELS

RECIPE = """\
merge_method: ties
base_model: net.safetensors
dtype: bfloat16
parameters: {normalize: false, lambda: 0.8}
models:
  - model: net-tuned.safetensors
    parameters: {weight: [0.2, 1], density: 0.6}
  - model: net-second.safetensors
    parameters:
      density: [0.9, 0.3]
      weight: [{filter: attn, value: 0.1}, {value: 0.7}]
"""


def write_inputs(folder):
    for name, model in (MODELS | ADAPTERS).items():
        write_model(folder / name, model)
    (folder / "recipe.yml").write_text(RECIPE)
