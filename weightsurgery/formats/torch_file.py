"""torch's own files (.pt, .pth, .bin): which of the state dicts in one is the model, and writing one."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from weightsurgery.errors import SurgeryError, need, some
from weightsurgery.formats.safetensors.reader import first_bytes
from weightsurgery.tensors.arrays import StateDict, is_torch

_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net", "params")
_TRAINING_STATE = re.compile(r"optim|^opt$|schedul|scaler|rng|random|callbacks|loops|message_hub|hyper_param", re.I)
_AVERAGED = re.compile(r"(^|[._-])(ema|EMA)($|[._A-Z-])|[a-z](Ema|EMA)($|[._A-Z-])")
_AVERAGED_TENSOR = re.compile(r"(model_ema|ema_model|ema)(\.module\.|\.|_)(.+)")
_DEEPEST = 4


class Chosen(NamedTuple):
    state: StateDict
    key: str = ""
    """Where it lies in the file, with dots between the levels."""
    notes: tuple[str, ...] = ()


def is_pickle(path: Path) -> bool:
    """Whether a file is in one of torch's own formats, whatever its suffix."""
    head = first_bytes(path)
    return head.startswith((b"PK\x03\x04", b"\x80")) and head[8:9] != b"{"


def read_pickle(path: Path, key: str | None = None) -> Chosen:
    """The state dict under `key`, or else the one that stands for the file. None of the file's code is run."""
    top = _load(path)
    found = dict(_state_dicts(top, "", _DEEPEST))
    if key is not None:
        if key not in found:
            _refuse(f"{path} has no state dict under {key!r}", path, found)
        return Chosen(found[key], key)
    if not found:
        raise SurgeryError(f"{path} holds no state dict, which maps names to tensors. Save one.")
    averaged = {name: state for name, state in found.items() if _AVERAGED.search(name)}
    raw = {name: state for name, state in found.items() if name not in averaged}
    if not raw:
        return _usual(found, path)
    chosen = _with_own_average(_usual(raw, path), path)
    # MMEngine swaps the two as it saves: its `state_dict` is the average.
    if "steps" in averaged.get("ema_state_dict", ()) and chosen.key == "state_dict":
        return chosen
    if not averaged:
        if any(_AVERAGED.search(str(name)) and _has_tensor_list(value) for name, value in top.items()):
            _refuse(f"{path} holds EMA weights without their names, which cannot be read", path, raw)
        return chosen
    average = _usual(averaged, path)
    note = f"Took the EMA weights of {path}, under {average.key}. For the raw ones, name {path}:{chosen.key}."
    return Chosen(_over(average.state, chosen.state), average.key, (note,))


def _with_own_average(chosen: Chosen, path: Path) -> Chosen:
    """Some trainers keep the average in the same state dict, under a prefix and perhaps without the names' dots."""
    averaged = {name: found for name in chosen.state if (found := _AVERAGED_TENSOR.fullmatch(name))}
    if not averaged:
        return chosen
    raw = {name: tensor for name, tensor in chosen.state.items() if name not in averaged}
    homes = {_letters(inner): name for name in raw for inner in (name.partition(".")[2], name)}
    pairs = {name: home for name, found in averaged.items() if (home := homes.get(_letters(found[3])))}
    pairs = {name: home for name, home in pairs.items() if raw[home].shape == chosen.state[name].shape}
    if 2 * len(pairs) <= len(averaged):
        return chosen  # A layer that happens to be called `ema`.
    # MMCV, whose prefix is `ema_`, swaps the two as it saves.
    average = {home: chosen.state[name] for name, home in pairs.items() if averaged[name][2] != "_"}
    note = f"Took the EMA weights of {path}." + f" For all of its tensors, name {path}:{chosen.key}." * bool(average)
    return Chosen(raw | average, chosen.key, (*chosen.notes, note))


def _letters(name: str) -> str:
    return re.sub(r"[._]", "", name)


def _load(path: Path) -> Any:
    torch = need("torch", extra="torch", purpose=f"Reading {path}")
    try:
        # Training scripts often save their options beside the weights; a Namespace is plain data.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise SurgeryError(
            f"{path} is corrupt or holds Python objects besides tensors, and unpickling those could run code. "
            "If you trust it, load it yourself and save only its state dict."
        ) from None
    except Exception as error:  # torch reports a damaged archive through many exception types.
        raise SurgeryError(f"{path} is truncated or is not a torch state dict ({error}). Save it again.") from None


def _state_dicts(value: object, key: str, depth: int) -> Iterator[tuple[str, StateDict]]:
    if not isinstance(value, Mapping) or depth < 0:
        return
    inner = [
        found
        for name, each in value.items()
        if isinstance(each, Mapping) and not _TRAINING_STATE.search(str(name))
        for found in _state_dicts(each, f"{key}.{name}".removeprefix("."), depth - 1)
    ]
    tensors = {str(name): each for name, each in value.items() if is_torch(each)}
    # Beside a nested state dict, a lone tensor is a score or a counter.
    if tensors and (not inner or any("." in name for name in tensors)):
        yield key, tensors
    yield from inner


def _has_tensor_list(value: object) -> bool:
    lists = value.values() if isinstance(value, Mapping) else [value]
    return any(isinstance(each, list | tuple) and any(map(is_torch, each)) for each in lists)


def _usual(found: Mapping[str, StateDict], path: Path) -> Chosen:
    """The only state dict, or the only one under a key that training scripts use for the model."""
    usual = [name for name in found if name.rpartition(".")[2] in _USUAL_KEYS]
    usual = [name for name in usual if name in _USUAL_KEYS] or usual
    if len(found) > 1 and (len(usual) != 1 or "" in found):
        _refuse(f"{path} holds several state dicts", path, found)
    key = usual[0] if usual else next(iter(found))
    others = [name for name in found if name != key]
    note = f"Took the weights under {key} in {path}, and not those under {some(others)}. {path}:KEY picks others."
    return Chosen(found[key], key, (note,) if others else ())


def _refuse(finding: str, path: Path, found: Mapping[str, StateDict]) -> NoReturn:
    keys = some(filter(None, found), 8) or "none"
    raise SurgeryError(f"{finding}. Choose with {path}:KEY, where the keys are: {keys}.")


def _over(average: StateDict, raw: StateDict) -> StateDict:
    """An average may lack the buffers and the frozen weights, and have a prefix and counters of its own."""
    prefixes = {"", *(name[: name.find(".") + 1] for name in average)} - {"online_model."}
    prefix = max(sorted(prefixes), key=lambda each: sum(each + name in average for name in raw))
    if not any(prefix + name in average for name in raw):
        return average
    return {name: average.get(prefix + name, tensor) for name, tensor in raw.items()}


@contextmanager
def converted_afterwards(path: Path, *, guest: bool) -> Iterator[Path]:
    """A place for a safetensors file that then becomes this torch file, for weights whose loader reads no other."""
    interim = path.with_name(f"{path.name}.safetensors")
    yield interim
    if not guest:
        torch = need("torch", extra="torch", purpose=f"Writing {path.name}")
        from safetensors.torch import load_file

        with path.open("wb") as file:
            torch.save(load_file(interim), file)
        interim.unlink()
