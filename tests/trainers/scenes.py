"""Drawn detection data and tiny detectors of the real transformers classes."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

COLOURS = {"car": "red", "person": "blue", "sign": "yellow", "Bus": "lime", "st. bernard": "white"}


def draw_scenes(folder, count=12, seed=0):
    """Coloured blocks on grey, in two sizes. The first three classes are the common ones. Returns the COCO file."""
    folder, rng, names = Path(folder), np.random.default_rng(seed), list(COLOURS)
    (folder / "images").mkdir(parents=True)
    images, annotations = [], []
    for index in range(count):
        size = (96, 64) if index % 3 else (64, 80)
        image = Image.new("RGB", size, "grey")
        for place, label in enumerate((index % 3, (index + 1) % 3, 3 + index // 2 % 2)[: 3 - index % 2]):
            box = [2 + place * size[0] // 3, int(rng.integers(2, 30)), size[0] // 4, int(rng.integers(18, 30))]
            ImageDraw.Draw(image).rectangle([*box[:2], box[0] + box[2], box[1] + box[3]], COLOURS[names[label]])
            note = {"id": len(annotations) + 1, "image_id": 100 + index, "category_id": 2 * label + 1, "bbox": box}
            annotations.append(note | {"area": box[2] * box[3], "iscrowd": 0})
        image.save(folder / "images" / f"{index}.png")
        images.append({"id": 100 + index, "file_name": f"{index}.png", "width": size[0], "height": size[1]})
    categories = [{"id": 2 * index + 1, "name": name} for index, name in enumerate(names)]
    (folder / "train.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return folder / "train.json"


def bert_tokenizer():
    """With BERT's own ids for the tokens that Grounding DINO treats specially."""
    tokens = [f"[unused{index}]" for index in range(1030)]
    for index, token in {
        0: "[PAD]",
        100: "[UNK]",
        101: "[CLS]",
        102: "[SEP]",
        103: "[MASK]",
        1012: ".",
        1029: "?",
    }.items():
        tokens[index] = token
    tokens += ["object", "car", "person", "sign", "bus", "st", "bernard"]
    return transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})


def save_tiny(kind, folder):
    torch.manual_seed(0)
    small = {
        "d_model": 32,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 2,
        "encoder_ffn_dim": 48,
        "decoder_ffn_dim": 48,
    }
    small |= {"encoder_layers": 2, "decoder_layers": 2, "num_queries": 10}
    if kind == "detr":
        backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_indices=[2])
        labels = dict(enumerate(["N/A", "person", "car", "N/A", "N/A", "N/A"]))
        model = transformers.DetrForObjectDetection(
            transformers.DetrConfig(backbone_config=backbone, id2label=labels, **small)
        )
    else:
        swin = transformers.SwinConfig(
            embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[2, 3, 4]
        )
        bert = transformers.BertConfig(
            hidden_size=16, num_hidden_layers=1, num_attention_heads=1, intermediate_size=16, vocab_size=1037
        )
        config = transformers.AutoConfig.for_model(
            kind, backbone_config=swin, text_config=bert, max_text_len=20, **small
        )
        model = transformers.AutoModelForZeroShotObjectDetection.from_config(config)
        bert_tokenizer().save_pretrained(folder)
    with torch.no_grad():  # As initialised, several layers are zero, and pass no gradient to those before them.
        for name, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) * (0.3 if name.endswith("_param") else 0.05)
    model.save_pretrained(folder)
    size = {"shortest_edge": 64, "longest_edge": 96}
    Path(folder, "preprocessor_config.json").write_text(json.dumps({"size": size}))
    return Path(folder)
