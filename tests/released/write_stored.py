"""Writes the files in `stored/`. They stand for what users have on disk, so only released code may write them.

From the repository's root, with the `train` extra installed:

    git worktree add ../released 17dd3b4
    cp -r tests/released ../released/tests/
    cd ../released && python -m tests.released.write_stored NEW_FOLDER

When a release brings a new format, add its files beside the old ones, and keep those.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import weightsurgery as ws
from tests.released.disk import read_metadata, read_model
from tests.released.inputs import write_inputs
from tests.released.pictures import write_picture
from trainers.samo.adapt import train_samo
from trainers.samo.source import train_source

NET = {"base": "net.safetensors", "tuned": "net-tuned.safetensors"}
BAND = {"kind": "svft", "off_diag": 1, "lossy": True}

# The arguments of `ws.extract` for each residual.
RESIDUALS = {
    "dense": NET,
    "dense-bf16": {"base": "bf16.safetensors", "tuned": "bf16-tuned.safetensors"},
    "band": NET | BAND,
    "lowrank": NET | {"rank": 2},
    "lowrank-adapter": NET | {"tuned": "net-lora", "kind": "lora"},
    "lowrank-conv1d": {"base": "gpt.safetensors", "tuned": "gpt-lora", "kind": "lora"},
    "lowrank-embedding": {"base": "llama", "tuned": "llama-lora", "kind": "lora"},
    "new": NET | {"tuned": "net-extra-layer.safetensors"},
    "replace": NET | {"tuned": "net-wide-head.safetensors", "copy": "out.weight"},
    "added-tokens": {"base": "llama", "tuned": "llama-chat"},
    "untied": {"base": "tied", "tuned": "tied-untied"},
    "tied-twice": {"base": "twice", "tuned": "twice-tuned"},
    "batchnorm": {"base": "cnn.safetensors", "tuned": "cnn-tuned.safetensors"},
    "convolution-band": {"base": "cnn.safetensors", "tuned": "cnn-tuned.safetensors", "include": "conv*"} | BAND,
    "class-bus": {"base": "detr", "tuned": "detr-bus"},
    "class-van": {"base": "detr", "tuned": "detr-van"},
    "fused-dense": {"base": "fused", "tuned": "fused-tuned"},
    "fused-lowrank": {"base": "fused", "tuned": "fused-tuned", "rank": 2},
    "fused-band": {"base": "fused", "tuned": "fused-tuned"} | BAND,
    "split-dense": {"base": "split", "tuned": "split-tuned"},
    "split-lowrank": {"base": "split", "tuned": "split-tuned", "rank": 2},
    "split-band": {"base": "split", "tuned": "split-tuned"} | BAND,
}


def write_banks(out):
    whole = ws.Bank.init(out / "bank", base="net.safetensors")
    whole.add([out / "residuals/band.safetensors", "net-lora"])
    whole.add(["net-tuned.safetensors"], name="Bus / night")
    narrowed = ws.Bank.init(out / "bank-narrowed", base="net.safetensors", include="*.up.*")
    narrowed.add(["net-up-only.safetensors"])
    with_side_files = ws.Bank.init(out / "bank-classes", base="detr")
    with_side_files.add(["detr-bus", "detr-van"])
    for lock in out.glob("*/.lock"):
        lock.unlink()


def write_samo_headers(out):
    """Train a detector and its experts for one step. They are large, so only their headers are kept."""
    write_picture(Path("images/picture.png"))
    annotations = {
        "images": [{"id": 1, "file_name": "images/picture.png", "width": 64, "height": 64}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [16, 16, 32, 32], "area": 1024}],
        "categories": [{"id": 1, "name": "car"}],
    }
    Path("boxes.json").write_text(json.dumps(annotations))
    small = {"backbone": "resnet18", "weights": "none", "image_size": 64, "rois": 8, "roi_size": 4}
    plain = train_source(data="boxes.json", out="plain.safetensors", max_steps=1, **small).out
    units = train_samo(plain, images="images", out="units.safetensors", max_steps=1, scores=(0.02, 0.01)).out
    for path in (plain, units):
        lines = [
            f"  {json.dumps(name)}: {json.dumps([str(tensor.dtype).removeprefix('torch.'), *tensor.shape])}"
            for name, tensor in sorted(read_model(path).tensors.items())
        ]
        metadata, tensors = json.dumps(read_metadata(path), sort_keys=True), ",\n".join(lines)
        (out / f"samo-{path.stem}.json").write_text(f'{{"metadata": {metadata},\n"tensors": {{\n{tensors}\n}}}}\n')


def main(out):
    (out / "residuals").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_inputs(Path(scratch))
        for name, arguments in RESIDUALS.items():
            ws.extract(**arguments, out=out / "residuals" / f"{name}.safetensors")
        ws.extract(base="llama", tuned="llama-long", emit="peft", rank=8, out=out / "adapter")
        write_banks(out)
        write_samo_headers(out)


if __name__ == "__main__":
    print(f"Writing with {ws.__file__}")
    main(Path(sys.argv[1]).resolve())
