"""What an adapter trains besides its factors."""

import peft
import pytest

import weightsurgery as ws
from tests.builders import assert_same_outputs, reloaded, tied_llama, tiny_llama, train_adapter, with_adapter


@pytest.mark.parametrize("make", [tiny_llama, tied_llama])
@pytest.mark.parametrize("saved", [["lm_head"], ["lm_head", "embed_tokens"], ["mlp"]])
def test_saved_modules_stay_whole_in_an_emitted_adapter(make, saved):
    make().save_pretrained("base")
    live = train_adapter(make(), peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=saved))
    ws.teleport("adapter", source="base", target="base", emit="peft", rank=2, out="moved")
    assert_same_outputs(with_adapter(make(), "moved"), live)
    ws.merge(["adapter", "adapter"], base="base", method="linear", emit="peft", out="merged")
    assert_same_outputs(with_adapter(make(), "merged"), live)


def test_a_tied_heads_lora_lies_on_top_of_trained_tokens():
    tied_llama().save_pretrained("base")
    live = train_adapter(tied_llama(), peft.LoraConfig(target_modules=["lm_head"], trainable_token_indices=[3, 5]))
    assert_same_outputs(reloaded(tied_llama(), ws.apply("adapter", base="base").out), live)


def test_an_untied_state_dict_comes_with_a_warning():
    live = train_adapter(tied_llama(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    model = tied_llama()
    with pytest.warns(UserWarning, match="assign=True"):
        result = ws.apply("adapter", base=model.state_dict())
    model.load_state_dict(result.state_dict, assign=True)
    assert_same_outputs(model, live)
