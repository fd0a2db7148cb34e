"""The jobs whose results are in `record.json`. They run in the folder that `write_inputs` fills."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import weightsurgery as ws
from tests.released.disk import stored_residual


@dataclass(frozen=True)
class Job:
    """A call of the public API, without its `out`."""

    function: Callable
    arguments: dict
    tolerance: float
    """As a share of each tensor's change. With 0, the output must match bit for bit."""

    @property
    def target(self):
        """The model that the job changes, or None if its output is not a changed model."""
        return self.arguments.get("target") or self.arguments.get("base")


def exact(function, **arguments):
    """A job of element-wise arithmetic, which every machine rounds alike."""
    return Job(function, arguments, 0)


def close(function, *, tolerance=1e-4, **arguments):
    """A job with matrix products, long sums or logarithms, whose last bits depend on the machine."""
    return Job(function, arguments, tolerance)


def folders(family, *, tuned="tuned", target="target"):
    """The three models of a move within one family of `MODELS`."""
    return {"source": family, "target": f"{family}-{target}", "tuned": f"{family}-{tuned}"}


def files(family, **members):
    """`folders`, for a family of single files."""
    return {role: f"{name}.safetensors" for role, name in folders(family, **members).items()}


def merging(base, *members, suffix=".safetensors"):
    return {"base": base + suffix, "inputs": [f"{base}-{member}{suffix}" for member in members]}


def build_from_new_bank(*, source, residuals, out, **arguments):
    bank = ws.Bank.init(Path(out).with_name("bank"), base=source)
    bank.add(residuals)
    return bank.build(out=out, **arguments)


def merge_by_recipe(*, config, base, out):
    """The recipe names the base itself. Here it only says what the result is measured against."""
    return ws.merge(config=config, out=out)


NET = "net.safetensors"
MOVE = {"source": NET, "target": "net-target.safetensors"}
EXTRACT = {"base": NET, "tuned": "net-tuned.safetensors"}
TWO, THREE = merging("net", "tuned", "second"), merging("net", "tuned", "second", "third")
BANK = MOVE | {"residuals": [stored_residual("band"), "net-lora", "net-second.safetensors"]}
BY_NAME = [{"filter": "attn", "value": 0.1}, {"filter": "up", "value": [0, 1]}, {"value": 0.6}]

METHODS = {
    "teleport": close(ws.teleport, **files("net")),
    "teleport-project": close(ws.teleport, **files("net"), align="project"),
    "teleport-band": close(ws.teleport, **MOVE, residual=stored_residual("band")),
    "teleport-lowrank-scaled": close(ws.teleport, **MOVE, residual=stored_residual("lowrank"), scale=-0.7),
    "teleport-convolutions": close(ws.teleport, **files("cnn"), scale=0.7),
    "teleport-split-experts": close(ws.teleport, **folders("split")),
    "teleport-tied-twice": close(ws.teleport, **folders("twice")),
    "teleport-added-tokens": close(ws.teleport, **folders("llama", tuned="chat", target="target-reordered")),
    "analogy": exact(ws.analogy, **files("net")),
    "analogy-scaled": exact(ws.analogy, **files("net"), scale=0.3),
    "analogy-batchnorm": exact(ws.analogy, **files("cnn")),
    "paramdelta-weight": exact(ws.paramdelta, **files("net"), scale=1.5),
    "paramdelta-spectral": close(ws.paramdelta, **files("net"), space="spectral"),
    "paramdelta-band": close(ws.paramdelta, **MOVE, residual=stored_residual("band")),
    "paramdelta-band-in-weight-space": close(ws.paramdelta, **MOVE, residual=stored_residual("band"), space="weight"),
    "apply-scaled": exact(ws.apply, base=NET, residual=stored_residual("dense"), scale=0.3),
    "extract-dense": exact(ws.extract, **EXTRACT),
    "extract-rank": close(ws.extract, **EXTRACT, rank=2),
    "extract-energy": close(ws.extract, **EXTRACT, energy=0.8),
    "extract-by-iteration": close(ws.extract, base="large.safetensors", tuned="large-tuned.safetensors", rank=3),
    "extract-svft": close(ws.extract, **EXTRACT, kind="svft", lossy=True),
    "extract-split-experts": close(ws.extract, base="split", tuned="split-tuned", rank=1),
    "decompose": close(ws.decompose, checkpoint=NET, include="blocks.[01].*"),
    "decompose-rank": close(ws.decompose, checkpoint="cnn.safetensors", rank=2),
}

DTYPES = {
    "analogy-bf16": exact(ws.analogy, **files("bf16"), scale=0.7),
    "analogy-f16": exact(ws.analogy, **files("f16"), scale=0.7),
    "analogy-f64": exact(ws.analogy, **files("f64"), scale=0.7),
    "analogy-onto-bf16": exact(ws.analogy, **files("net") | {"target": "bf16-target.safetensors"}),
    "analogy-to-bf16": exact(ws.analogy, **folders("llama"), dtype="bfloat16", include="*.mlp.*"),
    "analogy-to-f16": exact(ws.analogy, **files("cnn"), dtype="float16"),
    # The last bit of a float32 product can move a bfloat16 value by a whole step.
    "teleport-bf16": close(ws.teleport, **files("bf16"), tolerance=0.02),
    "teleport-bf16-to-f32": close(ws.teleport, **files("bf16"), dtype="float32"),
    "teleport-f64": close(ws.teleport, **files("f64"), tolerance=1e-9),
}

NAMES = {
    "include-and-exclude": exact(ws.analogy, **files("net"), include="blocks.*", exclude=["*.bias", "*.attn.*"]),
    "copy": exact(ws.analogy, **files("net", tuned="wide-head"), copy="out.*", scale=0.5),
    "rename": exact(ws.analogy, **files("net", target="target-renamed"), rename={"blocks.": "stages."}),
    "over": exact(ws.analogy, **files("net", target="target-partial"), over=NET),
    "partial-fine-tune": exact(ws.analogy, **files("net", tuned="partial")),
    "prefixes": exact(ws.analogy, **files("net", tuned="wrapped", target="target-prefixed")),
    "tied-once": exact(ws.analogy, **folders("tied")),
    "tied-once-onto-twice": exact(ws.analogy, **folders("tied") | {"target": "twice-target"}),
    "tied-twice-onto-once": exact(ws.analogy, **folders("twice") | {"target": "tied-target"}),
    "untied": exact(ws.analogy, **folders("tied", tuned="untied")),
}

FOLDERS = {
    "added-tokens": exact(ws.analogy, **folders("llama", tuned="chat"), scale=0.5),
    "added-tokens-tied": exact(ws.analogy, **folders("tied", tuned="chat")),
    "added-tokens-on-both-sides": exact(ws.analogy, **folders("llama", tuned="chat", target="target-tools")),
    "added-tokens-into-padding": exact(ws.analogy, **folders("llama", tuned="chat", target="target-padded")),
    "reordered-tokens": exact(ws.analogy, **folders("llama", target="target-reordered")),
    "new-head-with-labels": exact(ws.analogy, **folders("llama", tuned="classifier"), scale=0.5),
    "config-changed-on-both-sides": exact(ws.analogy, **folders("llama", tuned="long", target="target-long")),
    "shards": exact(ws.analogy, **folders("llama", tuned="tuned-shards", target="target-shards")),
    "shards-with-new-head": exact(ws.analogy, **folders("llama", tuned="classifier", target="target-shards")),
    "sentence-transformers": close(ws.teleport, **folders("sentences")),
}

ADAPTERS = {
    "lora": close(ws.teleport, **MOVE, residual="net-lora"),
    "rslora": close(ws.apply, base=NET, residual="net-rslora"),
    "lora-patterns": close(ws.apply, base=NET, residual="net-patterns"),
    "dora": close(ws.analogy, **MOVE, residual="net-dora"),
    "lora-trained-bias": close(ws.apply, base=NET, residual="net-trained-bias"),
    "lora-own-bias": close(ws.analogy, **MOVE, residual="net-lora-bias", scale=0.5),
    "lora-conv1d": close(ws.apply, base="gpt.safetensors", residual="gpt-lora"),
    "lora-convolution": close(ws.apply, base="cnn.safetensors", residual="cnn-lora"),
    "lora-embedding": close(ws.teleport, source="llama", target="llama-target", residual="llama-lora"),
}

EMITTED = {
    "emit-residual-of-band": close(ws.teleport, **MOVE, residual=stored_residual("band"), emit="residual"),
    "emit-residual-with-tokens": exact(ws.analogy, **folders("llama", tuned="chat"), emit="residual"),
    "emit-peft-of-lora": close(ws.teleport, **MOVE, residual="net-patterns", emit="peft"),
    "emit-peft-of-conv1d": close(
        ws.teleport, source="gpt.safetensors", target="gpt-target.safetensors", residual="gpt-lora", emit="peft"
    ),
    "emit-peft-of-convolutions": close(ws.teleport, **files("cnn"), include="conv*", emit="peft", energy=0.9),
    "emit-peft-by-extraction": close(ws.extract, base="llama", tuned="llama-tuned", emit="peft", rank=3),
    "emit-peft-of-merge": close(
        ws.merge, base=NET, inputs=["net-lora", "net-second-lora"], method="linear", weights=[1, 3], emit="peft"
    ),
}

MERGES = {
    "linear-without-base": exact(ws.merge, inputs=THREE["inputs"], method="linear", weights=[0.2, 0.3, 0.9]),
    "linear-unnormalised": exact(ws.merge, **TWO, method="linear", weights=[0.3, 0.9], parameters={"normalize": False}),
    "linear-batchnorm": exact(ws.merge, **merging("cnn", "tuned", "second"), method="linear", weights=[1, 2]),
    "slerp": close(ws.merge, **merging("net", "target"), method="slerp", parameters={"t": BY_NAME}),
    "task-arithmetic": exact(
        ws.merge, **THREE, method="task_arithmetic", weights=[[0, 1, 0.3], BY_NAME, -0.5], parameters={"lambda": 0.7}
    ),
    "task-arithmetic-batchnorm": close(ws.merge, **merging("cnn", "tuned", "second"), method="task_arithmetic"),
    "ties": exact(ws.merge, **THREE, method="ties", weights=[1, 0.5, 2], parameters={"density": 0.5}),
    "ties-bf16": exact(ws.merge, **merging("bf16", "tuned", "second"), method="ties", parameters={"density": 0.3}),
    "ties-by-recipe": exact(merge_by_recipe, config="recipe.yml", base=NET),
    "dare-linear": close(ws.merge, **THREE, method="dare_linear", parameters={"density": 0.5}),
    "dare-ties": close(ws.merge, **THREE, method="dare_ties", parameters={"density": [0.3, 0.9]}, seed=7),
    "dare-tied-twice": exact(
        ws.merge,
        **merging("twice", "tuned", "second", suffix=""),
        method="dare_linear",
        parameters={"density": 0.5, "rescale": False},
        seed=3,
    ),
    "della": close(ws.merge, **THREE, method="della", parameters={"density": 0.6}, seed=1),
    "della-linear": close(ws.merge, **TWO, method="della_linear", parameters={"density": 0.5, "epsilon": 0.3}),
    "breadcrumbs": exact(ws.merge, **TWO, method="breadcrumbs", parameters={"density": 0.6, "gamma": 0.1}),
    "breadcrumbs-ties": exact(ws.merge, **THREE, method="breadcrumbs_ties", parameters={"density": 0.7, "gamma": 0.05}),
    "model-stock": close(ws.merge, **THREE, method="model_stock"),
    "model-stock-by-row": close(ws.merge, **TWO, method="model_stock", parameters={"filter_wise": True}),
    "tsv": close(ws.merge, **TWO, method="tsv", weights=[1, 0.6]),
    "iso-c": close(ws.merge, **THREE, method="iso_c", parameters={"lambda": 0.8}),
    "merge-added-tokens": exact(ws.merge, **merging("llama", "chat", "tools", suffix=""), method="task_arithmetic"),
    "merge-new-heads": exact(
        ws.merge, **merging("llama", "classifier", "second-classifier", suffix=""), method="task_arithmetic"
    ),
}

BANKS = {
    "bank-single": close(build_from_new_bank, **BANK, names=["band"], scale=0.5, align="project"),
    "bank-sum": close(build_from_new_bank, **BANK),
    "bank-dare": close(build_from_new_bank, **BANK, method="dare_linear", parameters={"density": 0.5}, seed=2),
    "bank-each": close(build_from_new_bank, **BANK, each=True),
    "bank-classes": close(build_from_new_bank, source="detr", target="detr-target", residuals=["detr-bus", "detr-van"]),
}

JOBS = METHODS | DTYPES | NAMES | FOLDERS | ADAPTERS | EMITTED | MERGES | BANKS
