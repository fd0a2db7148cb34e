"""What `refine` starts from, when it stops, and what it refuses."""

from pathlib import Path

import peft
import pytest
import torch
import transformers

import weightsurgery as ws
from tests.builders import load
from tests.trainers.refine.builders import BRIEFLY, PROMPTS, tiny
from trainers.refine.language import LanguageDistiller
from trainers.refine.run import refine


def test_it_stops_early_and_never_returns_less_than_its_start(language):
    Path("samples.txt").write_text("\n".join(f"{prompt}" for prompt in PROMPTS))
    inputs = {"source": language / "src", "target": language / "src", "samples": "samples.txt", "stop": ["."]}
    result = refine(language / "adapter", **inputs, out="out", lr=3.0, precision="fp32")
    assert result.details["agreement_after"] == result.details["agreement_before"] == 1 and result.run.steps == 64
    ws.apply(language / "adapter", base=language / "src", out="start")
    torch.testing.assert_close(load("out"), load("start"))


def test_an_adapter_holds_the_teleported_experts_as_peft_loads_them():
    tiny("mixtral", "src", num_key_value_heads=2, num_local_experts=2)
    assert refine(**BRIEFLY, target="src", emit="peft", max_new_tokens=2).details["start"] == "teleport"
    assert any("expert" in name for name in load("out"))
    ws.apply("out", base="src", out="applied")
    load_model, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.tensor([[7, 8, 9]])
    adapted = peft.PeftModel.from_pretrained(load_model("src"), "out")
    torch.testing.assert_close(adapted(ids).logits, load_model("applied")(ids).logits, atol=1e-4, rtol=0)


def test_an_unfit_student_is_refused_before_the_teacher_is_asked(monkeypatch):
    tiny("llama", "src"), tiny("llama", "tgt", seed=1, max_position_embeddings=8)
    monkeypatch.setattr(LanguageDistiller, "run_teacher", None)
    with pytest.raises(ws.SurgeryError, match="8 positions of tgt"):
        refine(**BRIEFLY, target="tgt")


def test_an_option_for_another_kind_of_model_is_refused():
    tiny("llama", "src")
    with pytest.raises(ws.SurgeryError, match="--image-size would have no effect"):
        refine(**BRIEFLY, target="src", image_size=64)
