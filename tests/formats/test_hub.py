"""Models from a mock Hub, and from the cache that it leaves."""

import json
import threading
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download

from tests.builders import save, weights
from tests.builders.hub_server import GATE, Hub
from weightsurgery.errors import SurgeryError
from weightsurgery.formats import hub
from weightsurgery.formats.checkpoint.reader import open_weights

ID = "owner/model"
PLAIN = {"config.json": {}, "model.safetensors": weights(), "tokenizer_config.json": {}, "LICENSE": "MIT"}
SHARDED = {
    "config.json": {},
    "model.safetensors.index.json": {"weight_map": {"a": "layers[0].safetensors", "b": "outside.safetensors"}},
    "layers[0].safetensors": {"a": torch.ones(3)},
    "outside.safetensors": {"b": torch.ones(3)},
}
SENTENCES = PLAIN | {
    "modules.json": [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")],
    "1_Pooling/config.json": {},
    "2_Dense/config.json": {},
    "2_Dense/pytorch_model.bin": {"linear.weight": torch.ones(4, 3)},
}
ADAPTED = PLAIN | {"adapter_config.json": {}, "adapter_model.safetensors": {"a.lora_A.weight": torch.ones(1, 3)}}
FURTHER = PLAIN | {
    "colbert_linear.pt": {"weight": torch.ones(4, 3)},
    "non_lora_trainables.bin": {"projector.weight": torch.ones(4, 3)},
    "speech_tokenizer/config.json": {"model_type": "codec"},
    "speech_tokenizer/model.safetensors": {"codes": torch.ones(4, 3)},
}
PIPELINE = {
    "model_index.json": {"unet": ["diffusers", "UNet"], "vae": ["diffusers", "VAE"], "safety_checker": [None, None]},
    **{f"{part}/config.json": {} for part in ("unet", "vae")},
    **{f"{part}/diffusion_pytorch_model.safetensors": weights() for part in ("unet", "vae")},
}
UNREAD = ("README.md", "train.py", "onnx/model.onnx", "checkpoint-5/model.safetensors", "optimizer.pt")


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Hub(tmp_path / "hub")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(time, "sleep", lambda _: None)  # The library waits between its retries.
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def publish(files, unread=UNREAD):
    for name, content in (dict.fromkeys(unread, "unread") | files).items():
        path = Path("hub", ID, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str) or name.endswith(".json"):
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        elif name.endswith(".safetensors"):
            save(path, content)
        else:
            torch.save(content, path)


def cache(names, *, listed):
    """As transformers does, file by file; or as `snapshot_download` does, which records the repository's listing."""
    for name in names:
        hf_hub_download(ID, name)
    if listed:
        snapshot_download(ID, allow_patterns=list(names))


@pytest.mark.parametrize(
    ("files", "copies"),
    [
        (PLAIN, ["pytorch_model.bin", "tf_model.h5", "model.fp16.safetensors"]),
        (SHARDED, ["pytorch_model.bin"]),
        (SENTENCES, []),
        (ADAPTED, ["adapter_model.bin"]),
        (FURTHER, ["speech_tokenizer/pytorch_model.bin"]),
        (PIPELINE, ["unet/diffusion_pytorch_model.bin", "vae/diffusion_pytorch_model.fp16.safetensors", "v1.ckpt"]),
    ],
    ids=["plain", "sharded", "sentences", "adapted", "further", "pipeline"],
)
def test_what_a_loader_reads_is_fetched_once_and_then_opens_offline(server, go_offline, caplog, files, copies):
    publish(files, [*UNREAD, *copies])
    folder = hub.download(ID)
    assert sorted(server.served) == sorted(files)
    assert all((folder / name).read_bytes() == Path("hub", ID, name).read_bytes() for name in files)
    go_offline()
    assert hub.download(ID) == folder == hub.cached(ID) and "lacks" not in caplog.text


def test_a_subfolder(server, go_offline):
    publish(PLAIN | {f"runs/second/{name}": content for name, content in SHARDED.items()})
    assert set(open_weights(f"{ID}/runs/second@main", "source").tensors) == {"a", "b"}
    assert all(name.startswith("runs/second/") for name in server.served)
    with pytest.raises(SurgeryError, match="has no folder third"):
        hub.download(f"{ID}/third")
    with pytest.raises(SurgeryError, match=f"Name one of its folders: {ID}/runs/second"):
        hub.download(f"{ID}/runs")
    go_offline()
    assert hub.download(f"{ID}/runs/second").name == "second" and hub.cached(ID) is None


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("copy", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("fault", ["offline", "hangs up", "gated"])
def test_a_model_that_transformers_cached_opens_without_the_hub(server, go_offline, caplog, listed, copy, fault):
    publish(PLAIN | {"pytorch_model.bin": weights()})
    cache(["config.json", copy], listed=listed)
    server.hangs_up, server.gated = fault == "hangs up", fault == "gated"
    if fault == "offline":
        go_offline()
    assert open_weights(ID, "source").tensors.keys() == weights().keys()
    assert "lacks tokenizer_config.json" in caplog.text or not listed


@pytest.mark.parametrize(
    ("files", "absent", "word", "listed"),
    [
        *(
            (*case, listed)
            for listed in (False, True)
            for case in (
                (PLAIN, ["model.safetensors"], "the weights"),
                (SHARDED, ["outside.safetensors"], "outside.safetensors"),
                (SENTENCES, ["2_Dense/pytorch_model.bin"], "2_Dense/"),
                (SENTENCES, ["2_Dense/pytorch_model.bin", "2_Dense/config.json"], "2_Dense/"),
                (PIPELINE, ["unet/diffusion_pytorch_model.safetensors"], "unet/"),
                (ADAPTED, ["adapter_model.safetensors"], "adapter_model"),
            )
        ),
        (PLAIN, ["config.json"], "config.json", True),
        (ADAPTED, ["model.safetensors"], "model.safetensors", True),
        (FURTHER, ["model.safetensors"], "model.safetensors", True),
        (FURTHER, ["colbert_linear.pt"], "colbert_linear.pt", True),
        (FURTHER, ["speech_tokenizer/model.safetensors"], "speech_tokenizer/", True),
    ],
)
def test_a_cache_that_lacks_part_of_the_model_is_refused(server, go_offline, files, absent, word, listed):
    publish(files)
    cache([name for name in files if name not in absent], listed=listed)
    go_offline()
    with pytest.raises(SurgeryError, match=f"the cached copy lacks .*{word}"):
        hub.download(ID)
    assert hub.cached(ID) is None


def test_a_gated_models_reason_is_given_whole(server, cli):
    publish(PLAIN)
    server.gated = True
    message = " ".join(cli(f"inspect {ID}", fails=True).split())
    assert GATE in message and "hf auth login" in message


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "colbert_linear.pt"])
def test_a_dropped_download_is_an_error_and_leaves_no_partial_model(server, cli, name):
    publish(FURTHER)
    server.dropped = {name}
    assert "run the command again" in " ".join(cli(f"inspect {ID}", fails=True).split())
    assert hub.cached(ID) is None
    server.dropped = set()
    assert hub.download(ID) == hub.cached(ID)


@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_model_that_is_nowhere(server, cli, hangs_up):
    server.hangs_up = hangs_up
    assert "no such file or folder" in cli(f"inspect {ID}", fails=True)


def test_looking_in_the_cache_asks_no_server(server):
    publish(PLAIN)
    assert [hub.cached(text) for text in (ID, "/some/path", "", "a--b/c")] == [None] * 4 and not server.requests
    folder, asked = hub.download(ID), server.requests
    assert hub.cached(ID) == folder and server.requests == asked
