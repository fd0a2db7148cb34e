"""Files as they really come: each gives the right result, or one clear message and no output."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import weightsurgery as ws
from tests.builders import MOVE, assert_same, load, nudged, refused, save, save_folder, summed, trio, weights


def framed(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, count=2):
    return {"dtype": "F32", "shape": [count], "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("content", "word"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "LFS"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"GGUF\3\0\0\0" + bytes(40), "GGUF"),
        (b"just some text in a file", "not a safetensors"),
        (framed({"a": entry(0, 8)}, bytes(5)), "truncated"),
        (framed({"a": entry(0, 8)})[:20], "truncated"),
        (framed({"a": entry(0, 8), "b": entry(4, 12)}, bytes(12)), "corrupt"),
        (framed({"a": entry(0, 2**62, 2**60)}, bytes(8)), "header"),
        ((200_000_000).to_bytes(8, "little") + b"{}", "100 MB"),
        (framed({}), "no tensors"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_named_for_what_it_is(cli, content, word):
    trio()
    Path("tgt.safetensors").write_bytes(content)
    refused(cli, f"teleport {MOVE}", "tgt.safetensors", word)


def test_missing_things(cli):
    source, _, _ = trio()
    line = "analogy --src src.safetensors --tuned tuned.safetensors --tgt"
    refused(cli, f"{line} tgtt.safetensors", "no such file", "tgt.safetensors")
    Path("bare").mkdir()
    refused(cli, f"{line} bare", "without weights")
    refused(cli, f"{line} bare/fog", "no such file")
    (save_folder("tgt", source, 2) / "model-00002-of-00002.safetensors").unlink()
    refused(cli, f"{line} tgt", "missing the shard model-00002")
    Path("tgt/model.safetensors.index.json").unlink()
    refused(cli, f"{line} tgt", "no index")


@pytest.mark.parametrize("shard", ["../src.safetensors", "/etc/passwd", "sub/a.safetensors", ".."])
def test_an_index_cannot_leave_its_folder(cli, shard):
    save_folder("tgt", trio()[0], files={"model.safetensors.index.json": {"weight_map": {"tall.weight": shard}}})
    Path("tgt/model.safetensors").unlink()
    refused(cli, "analogy --src src.safetensors --tuned tuned.safetensors --tgt tgt", "outside")


def test_other_copies_of_the_weights_are_neither_read_nor_copied():
    source, target, tuned = trio()
    torch.save(weights(5), save_folder("tgt", target, 2) / "pytorch_model.bin")
    save("tgt/stray.safetensors", weights(6))
    assert_same(load(ws.analogy(source=source, target="tgt", tuned=tuned).out), summed(source, target, tuned))


def test_inputs_in_the_wrong_role(cli):
    trio()
    cli("extract --base src.safetensors --tuned tuned.safetensors -o r.safetensors")
    refused(cli, "teleport --src src.safetensors --tgt tgt.safetensors --residual tuned.safetensors", "--tuned")
    refused(cli, "teleport --src src.safetensors --tgt r.safetensors --tuned tuned.safetensors", "--residual")
    refused(cli, "teleport --src src.safetensors --tgt tgt.safetensors", "either")
    refused(cli, f"teleport {MOVE} --scale nan", "finite")
    refused(cli, f"teleport {MOVE} --rank 3", "--emit peft")


def test_odd_offsets_scalars_empties_mixed_dtypes_and_symlinks():
    odd = {
        "scalar": torch.tensor(2.0),
        "none": torch.zeros(0, 4),
        "half": torch.ones(3).half(),
        "wide": torch.ones(2).double(),
    }
    source, target, tuned = trio(weights() | odd | {"flag": torch.tensor([True])})
    data = Path("tgt.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    Path("blob").write_bytes((length + 3).to_bytes(8, "little") + data[8 : 8 + length] + b"   " + data[8 + length :])
    Path("cache").mkdir(), Path("cache/model.safetensors").symlink_to("../blob")
    expected = summed(*({name: state[name] for name in (*weights(), *odd)} for state in (source, target, tuned)))
    result = ws.analogy(source="src.safetensors", target="cache", tuned="tuned.safetensors")
    assert_same(load(result.out), expected | {"flag": target["flag"]}, 1e-3)


@pytest.mark.parametrize(
    ("extra", "config", "word"),
    [
        ({"a.qweight": torch.zeros(2, 2, dtype=torch.int32)}, {}, "GPTQ or AWQ"),
        ({"a.codes": torch.zeros(2, 2, dtype=torch.int32)}, {"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        ({"a.weight.absmax": torch.ones(2)}, {}, "bitsandbytes"),
        ({"a.weight": torch.zeros(2, 2).to(torch.float8_e4m3fn)}, {}, "FP8"),
    ],
)
def test_quantized_models_are_refused_by_name(cli, extra, config, word):
    save_folder("tgt", trio()[1] | extra, files={"config.json": config})
    refused(cli, "analogy --src src.safetensors --tuned tuned.safetensors --tgt tgt", word, "unquantized")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("sound"), weights()
    save_folder(folder / "src", source, 2, {"config.json": {"a": 1}})
    save_folder(folder / "tuned", nudged(source, 2) | {"head": torch.ones(2)}, files={"config.json": {"a": 2}})
    for kind in ("dense", "svft", "lora"):
        ws.extract(
            base=folder / "src", tuned=folder / "tuned", kind=kind, lossy=True, out=folder / f"{kind}.safetensors"
        )
        ws.apply(folder / f"{kind}.safetensors", base=folder / "src", out=folder / kind)
    return folder


JUNK = st.sampled_from([None, -1, 0, 1, 2**70, 0.5, "", "x", "../x", [], [[]], [1, 1], {}, True])


def damaged(data, document):
    """The document with one value, at any depth, replaced or removed."""
    keys = list(document) if isinstance(document, dict) else list(range(len(document)))
    key, copy = data.draw(st.sampled_from(keys)), document.copy()
    if key == "weightsurgery":
        record = json.loads(document[key])
        copy[key] = json.dumps(record | {"residual": damaged(data, record["residual"])})
    elif isinstance(document[key], dict | list) and document[key] and data.draw(st.integers(0, 7)):
        copy[key] = damaged(data, document[key])
    elif data.draw(st.booleans()):
        copy[key] = data.draw(JUNK)
    else:
        del copy[key]
    return copy


@pytest.mark.parametrize("victim", ["residual", "record", "shard", "index"])
@given(data=st.data(), kind=st.sampled_from(["dense", "svft", "lora"]))
def test_damage_gives_the_right_result_or_a_clean_error(sound, victim, data, kind):
    (
        shutil.copytree(sound / "src", "src", dirs_exist_ok=True),
        shutil.copy(sound / f"{kind}.safetensors", "r.safetensors"),
    )
    shutil.rmtree("out", ignore_errors=True)
    path = Path(
        {"shard": "src/model-00001-of-00002.safetensors", "index": "src/model.safetensors.index.json"}.get(
            victim, "r.safetensors"
        )
    )
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    if victim != "record" and data.draw(st.integers(0, 5)) == 0:
        path.write_bytes(content[: data.draw(st.integers(0, len(content) - 1))])
    elif victim == "index":
        path.write_text(json.dumps(damaged(data, json.loads(content))))
    else:
        header = json.loads(content[8:end])
        part = {"__metadata__": damaged(data, header["__metadata__"])} if victim == "record" else None
        path.write_bytes(framed(header | part if part else damaged(data, header), content[end:]))
    try:
        ws.apply("r.safetensors", base="src", out="out")
    except ws.SurgeryError:
        assert not Path("out").exists()
    else:
        assert_same(load("out"), load(sound / kind))


def test_a_flipped_band_entry_fails_its_probe(sound):
    content = bytearray((sound / "svft.safetensors").read_bytes())
    end = 8 + int.from_bytes(content[:8], "little")
    content[end + json.loads(content[8:end])["band/tall.weight"]["data_offsets"][0] + 3] ^= 0x80
    Path("r.safetensors").write_bytes(content)
    with pytest.raises(ws.SurgeryError, match=r"tall\.weight.*corrupt"):
        ws.apply("r.safetensors", base=sound / "src")
