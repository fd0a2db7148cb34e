"""The routes that a fine-tune can take from the folders `src` and `tuned` to `tgt`, ending in `out`."""

import pytest

import weightsurgery as ws

both_ways = pytest.mark.parametrize("way", ["tuned", "extracted", "emitted"])


def move(way, operation=ws.analogy):
    finetune = {"residual": ws.extract(base="src", tuned="tuned").out} if way == "extracted" else {"tuned": "tuned"}
    if way != "emitted":
        return operation(source="src", target="tgt", out="out", **finetune)
    summary = operation(source="src", target="tgt", emit="residual", out="moved.safetensors", **finetune)
    ws.apply("moved.safetensors", base="tgt", out="out")
    return summary
