"""Emitted adapters, against what PEFT runs."""

import sys
from pathlib import Path

import peft
import pytest
import torch

import weightsurgery as ws
from tests.builders import (
    assert_same,
    load,
    model_trio,
    outputs,
    shaken,
    tied_llama,
    tiny_gpt2,
    tiny_llama,
    tiny_vit,
    train_adapter,
    with_adapter,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("build", [tiny_llama, tied_llama, tiny_gpt2, tiny_vit])
def test_an_emitted_adapter_loads_in_peft(build):
    source = build()
    source.save_pretrained("src"), shaken(source, 1).save_pretrained("tgt"), shaken(source, 2).save_pretrained("tuned")
    inputs = {"source": "src", "target": "tgt", "tuned": "tuned"}
    ws.teleport(**inputs, out="direct")
    assert ws.teleport(**inputs, emit="peft", rank=100, out="adapter").kept == pytest.approx(1)
    adapted = peft.PeftModel.from_pretrained(type(source).from_pretrained("tgt"), "adapter")
    torch.testing.assert_close(outputs(adapted), outputs(type(source).from_pretrained("direct")))
    ws.apply("adapter", base="tgt", out="again")
    assert_same(load("again"), load("direct"), 1e-5)
    kept = ws.teleport(**inputs, emit="peft", rank=2, out="small").kept
    ws.apply("small", base="tgt", out="lossy")
    lost, total = (
        sum(float((load("direct")[n] - t).square().sum()) for n, t in load(path).items()) for path in ("lossy", "tgt")
    )
    assert kept == pytest.approx(1 - lost / total, abs=1e-3)


def test_an_adapter_is_teleported_as_an_adapter():
    source = tiny_gpt2()
    source.save_pretrained("src"), shaken(source, 1).save_pretrained("tgt")
    train_adapter(source, peft.LoraConfig(r=3, target_modules=["c_attn", "c_proj"], rank_pattern={"c_attn": 5}))
    ws.teleport("adapter", source="src", target="tgt", out="direct")
    ws.teleport("adapter", source="src", target="tgt", emit="peft", out="moved")
    assert {n: t.shape for n, t in load("moved").items()} == {n: t.shape for n, t in load("adapter").items()}
    merged = peft.PeftModel.from_pretrained(type(source).from_pretrained("tgt"), "moved").merge_and_unload()
    assert_same(merged.state_dict(), type(source).from_pretrained("direct").state_dict(), 1e-5)


def test_an_adapter_on_multihead_attention_goes_out_again():
    torch.manual_seed(0)
    model, tokens = torch.nn.TransformerEncoderLayer(16, 2, 24).eval(), torch.randn(5, 2, 16)
    adapted = train_adapter(model, peft.LoraConfig(r=2, target_modules=["self_attn", "linear1"]))
    ws.apply("adapter", base=model.state_dict(), emit="peft", out="again")
    torch.testing.assert_close(with_adapter(model, "again")(tokens), adapted(tokens))


@pytest.mark.parametrize("gone", ["module", "function"])
def test_without_transformers_conversion_api_the_refusal_names_working_versions(monkeypatch, gone):
    model_trio(tiny_llama())
    if gone == "module":
        monkeypatch.setitem(sys.modules, "transformers.conversion_mapping", None)
    else:
        monkeypatch.delattr("transformers.core_model_loading.rename_source_key")
    with pytest.raises(ws.SurgeryError, match=r"pip install 'transformers>=[\d.]+,<\d+'"):
        ws.extract(base="src", tuned="tuned", emit="peft", rank=2, out="adapter")
    assert not Path("adapter").exists()
