"""An adapter is refused on a model that is unrelated to its own base."""

from pathlib import Path

import peft
import pytest

import weightsurgery as ws
from tests.builders import edit_json, refused, shaken, tiny_llama, train_adapter


@pytest.fixture(params=["emitted", "named"])
def adapter(request):
    base = tiny_llama()
    base.save_pretrained("base"), shaken(base, 1).save_pretrained("sibling"), tiny_llama(5).save_pretrained("other")
    if request.param == "emitted":
        ws.extract(base="base", tuned="sibling", emit="peft", rank=2, out="adapter")
    else:
        train_adapter(base, peft.LoraConfig(target_modules=["q_proj"]))
        edit_json("adapter/adapter_config.json", base_model_name_or_path=str(Path("base").absolute()))


@pytest.mark.usefixtures("adapter")
def test_only_an_unrelated_base_is_refused(cli):
    refused(cli, "apply --base other --residual adapter", "unrelated", "--allow-unrelated")
    refused(cli, "merge --method task_arithmetic --base other adapter", "unrelated")
    cli("apply --base other --residual adapter --allow-unrelated")
    cli("apply --base sibling --residual adapter")


def test_another_name_alone_is_fine():
    base = tiny_llama()
    base.save_pretrained("base")
    train_adapter(base, peft.LoraConfig(target_modules=["q_proj"]))
    settings = {"base_model_name_or_path": "owner/base-bnb-4bit", "runtime_config": {"ephemeral_gpu_offload": False}}
    edit_json("adapter/adapter_config.json", **settings)
    assert ws.apply("adapter", base="base").changed == 2
