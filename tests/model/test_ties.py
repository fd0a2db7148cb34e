"""Tied weights change once, and equal tensors that are not tied stay independent."""

import pytest

import weightsurgery as ws
from tests.builders import (
    assert_same,
    both_ways,
    load,
    move,
    nudged,
    save_folder,
    shaken,
    summed,
    tiny_llama,
    trio,
    weights,
)

TIED = {"model_type": "made-up", "vocab_size": 50, "tie_word_embeddings": True}

STORINGS = [["shared.weight"], ["shared.weight", "lm_head.weight"], ["decoder.embed_tokens.weight"]]


@pytest.mark.parametrize("as_folders", [True, False])
@pytest.mark.parametrize("source_names", STORINGS)
@pytest.mark.parametrize("target_names", STORINGS)
@pytest.mark.parametrize("tuned_names", STORINGS)
def test_tied_weights_are_changed_once(as_folders, source_names, target_names, tuned_names):
    states = trio(weights(shapes={"table": (50, 8), "a.weight": (8, 8), "b.weight": (8, 8)}))

    def stored(state, aliases):
        return {name: state[name] for name in ("a.weight", "b.weight")} | {
            alias: state["table"].clone() for alias in aliases
        }

    inputs = [stored(*both) for both in zip(states, (source_names, target_names, tuned_names), strict=True)]
    if as_folders:
        inputs = [save_folder(f"in{index}", state, files={"config.json": TIED}) for index, state in enumerate(inputs)]
    summary = ws.analogy(source=inputs[0], target=inputs[1], tuned=inputs[2])
    assert_same(summary.state_dict or load(summary.out), stored(summed(*states), target_names))


def test_a_fine_tune_that_untied_its_head_stays_untied():
    source = tiny_llama(tie_word_embeddings=True)
    tuned = tiny_llama(tie_word_embeddings=False)
    tuned.load_state_dict(source.state_dict())
    models = {"src": source, "tgt": shaken(source, 1), "tuned": shaken(tuned, 2)}
    for name, model in models.items():
        model.save_pretrained(name)
    ws.extract(base="src", tuned="tuned", out="r.safetensors")
    ws.analogy(source="src", target="tgt", tuned="tuned", out="direct")
    ws.analogy("r.safetensors", source="src", target="tgt", out="indirect")
    for out in ("direct", "indirect"):
        assert_same(
            type(source).from_pretrained(out).state_dict(), summed(*(model.state_dict() for model in models.values()))
        )


def test_clones_are_not_ties():
    layer = weights(shapes={"weight": (8, 8)})
    source = {f"{copy}layers.{index}.weight": layer["weight"].clone() for copy in ("", "ema.") for index in range(2)}
    tuned = nudged({"layers.0.weight": layer["weight"]}, 1)
    assert_same(ws.analogy(source=source, target=source, tuned=tuned).state_dict, source | tuned)
    assert_same(
        ws.analogy(source={"layers.0.weight": layer["weight"]}, target=source, tuned=tuned).state_dict, source | tuned
    )


def towers(*, with_tables):
    """A retriever whose two towers start as clones. Each may have a token embedding, and a head that is tied to it."""
    tower = weights(
        shapes={"layers.0.fc.weight": (24, 8), "layers.1.fc.weight": (24, 8), "embed_tokens.weight": (50, 8)}
    )
    table = tower.pop("embed_tokens.weight")
    tower |= {"embed_tokens.weight": table, "lm_head.weight": table} if with_tables else {}
    return {f"{side}.{name}": tensor.clone() for side in ("query", "document") for name, tensor in tower.items()}


def with_tower_trained(state, side, seed):
    trained = nudged(state, seed, only=[name for name in state if name.startswith(side)])
    if f"{side}.lm_head.weight" in state:
        trained[f"{side}.lm_head.weight"] = trained[f"{side}.embed_tokens.weight"]
    return trained


@both_ways
@pytest.mark.parametrize("partial", [False, True], ids=["whole", "one tower saved"])
@pytest.mark.parametrize(
    ("with_tables", "config"), [(False, None), (True, None), (True, TIED)], ids=["layers", "tables", "config"]
)
def test_cloned_towers_stay_independent(with_tables, config, partial, way):
    source = towers(with_tables=with_tables)
    target, tuned = with_tower_trained(source, "document", 1), with_tower_trained(source, "query", 2)
    saved = {name: tensor for name, tensor in tuned.items() if name.startswith("query") or not partial}
    for folder, state in {"src": source, "tgt": target, "tuned": saved}.items():
        save_folder(folder, state, files=config and {"config.json": config})
    move(way)
    assert_same(load("out"), summed(source, target, tuned), 1e-6)
    ws.apply(ws.extract(base="src", tuned="tuned", out="query.safetensors").out, base="src", out="applied")
    assert_same(load("applied"), tuned)
    ws.merge(["tgt", "tuned"], method="task_arithmetic", base="src", out="merged")
    assert_same(load("merged"), summed(source, target, tuned), 1e-6)
