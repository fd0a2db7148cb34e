"""What files and methods mean, from the manual and in dense float64, without any of weightsurgery's code."""

import math
import re

import torch

from tests.released.adapters import PREFIX
from tests.released.disk import read_model, residual_entries


def as_matrix(tensor):
    """(out, ...) -> (out, rest), in float64."""
    return tensor.double().reshape(len(tensor), -1)


def band_update(band, source, off_diag):
    """U C Vᵀ, where C holds the band row by row, and the largest entry of each of the source's uᵢ is positive."""
    u, s, vt = torch.linalg.svd(as_matrix(source), full_matrices=False)
    index = torch.arange(len(s))
    signs = u[u.abs().argmax(0), index].sign()
    coefficients = torch.zeros(len(s), len(s), dtype=torch.float64)
    coefficients[(index[:, None] - index).abs() <= off_diag] = band.double()
    return (u * signs) @ coefficients @ (signs[:, None] * vt)


def residual_updates(path, source):
    """The update τ of each `band`, `lowrank` and `dense` entry in a residual file of format 1."""
    parts, updates = read_model(path).tensors, {}
    for name, entry in residual_entries(path).items():
        if entry["kind"] == "band":
            update = band_update(parts[f"band/{name}"], source[name], entry["off_diag"])
        elif entry["kind"] == "lowrank":
            update = parts[f"left/{name}"].double() @ parts[f"right/{name}"].double()
        else:
            update = parts[f"dense/{name}"].double()
        updates[name] = update.reshape(entry["shape"])
    return updates


def adapter_contents(adapter):
    """A plain LoRA's updates (α/r) B A in the orientation of their weights, their ranks, and its whole tensors."""
    config = adapter.files["adapter_config.json"]
    tensors = {name.removeprefix(PREFIX): tensor for name, tensor in adapter.tensors.items()}
    updates, ranks = {}, {}
    for name, down in tensors.items():
        module, _, part = name.partition(".lora_")
        if part not in ("A.weight", "embedding_A"):
            continue
        up = tensors[f"{module}.lora_{part.replace('A', 'B')}"]
        rank = _setting(config, "rank_pattern", module, config["r"])
        alpha = _setting(config, "alpha_pattern", module, config["lora_alpha"])
        assert rank == len(down), f"The config gives {module} another rank than its factors have"
        assert _is_target(config, module), f"{module} is not among the config's target_modules"
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        update = scale * (as_matrix(up) @ as_matrix(down)).reshape(len(up), *down.shape[1:])
        is_transposed = part == "embedding_A" or config.get("fan_in_fan_out")
        updates[f"{module}.weight"] = update.T if is_transposed else update
        ranks[module] = rank
    whole = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items() if ".lora_" not in name}
    return updates, ranks, whole


def _setting(config, patterns, module, default):
    for pattern, value in config.get(patterns, {}).items():
        if re.search(rf"(^|\.)({pattern})$", module):
            return value
    return default


def _is_target(config, module):
    targets = config["target_modules"]
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, module))
    return any(f".{module}".endswith(f".{target}") for target in targets)


def teleported(update, *, source, target):
    """τ + (Q_T polar(Q_Tᵀ Q_S) − Q_S) Q_Sᵀ τ for a tall matrix. A wide one is transposed, and a vector stays."""
    if update.ndim < 2:
        return update
    if update.shape[0] < update.shape[1]:
        return teleported(update.T, source=source.T, target=target.T).T
    source_basis, target_basis = (torch.linalg.qr(matrix.double()).Q for matrix in (source, target))
    u, _, vt = torch.linalg.svd(target_basis.T @ source_basis)
    return update + (target_basis @ u @ vt - source_basis) @ source_basis.T @ update


def added(tensors, updates):
    """The tensors with the updates added, each rounded to its own dtype."""
    return tensors | {name: (tensors[name] + update).to(tensors[name].dtype) for name, update in updates.items()}
