"""ABRA's eq. 9 in plain torch, with two float64 SVDs a layer: SOURCE TARGET OUT RESIDUAL...

For one residual it writes the model. Several share the SVDs, and it writes each one's update into the folder OUT.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

source, target, out = load_file(sys.argv[1]), load_file(sys.argv[2]), Path(sys.argv[3])
residuals = list(map(load_file, sys.argv[4:]))
for key in residuals[0]:
    name = key.removeprefix("band/")
    u_s, _, vt_s = torch.linalg.svd(source[name].double(), full_matrices=False)
    signs = u_s.gather(0, u_s.abs().argmax(0, keepdim=True)).sign()
    u_s, vt_s = u_s * signs, vt_s * signs.T
    u_t, _, vt_t = torch.linalg.svd(target[name].double(), full_matrices=False)
    left, right, index = u_t.T @ u_s, vt_s @ vt_t.T, torch.arange(len(vt_s))
    for residual in residuals:
        core = torch.zeros(len(index), len(index), dtype=torch.float64)
        core[(index[:, None] - index).abs() <= 2] = residual[key].double()
        update = (u_t @ (left @ core @ right) @ vt_t).float()
        if len(residuals) == 1:
            target[name] = target[name] + update
        else:
            residual[key] = update
if len(residuals) == 1:
    save_file(target, out)
else:
    out.mkdir()
    for number, updates in enumerate(residuals):
        save_file(updates, out / f"{number}.safetensors")
