"""ABRA's eq. 9 in plain torch, with two float64 SVDs a layer: SOURCE TARGET RESIDUAL OUT."""

import sys

import torch
from safetensors.torch import load_file, save_file

source, target, residual = map(load_file, sys.argv[1:4])
for key, band in residual.items():
    name = key.removeprefix("band/")
    u_s, _, vt_s = torch.linalg.svd(source[name].double(), full_matrices=False)
    signs = u_s.gather(0, u_s.abs().argmax(0, keepdim=True)).sign()
    u_s, vt_s = u_s * signs, vt_s * signs.T
    u_t, _, vt_t = torch.linalg.svd(target[name].double(), full_matrices=False)
    index = torch.arange(len(vt_s))
    core = torch.zeros(len(index), len(index), dtype=torch.float64)
    core[(index[:, None] - index).abs() <= 2] = band.double()
    target[name] = target[name] + (u_t @ ((u_t.T @ u_s) @ core @ (vt_s @ vt_t.T)) @ vt_t).float()
save_file(target, sys.argv[4])
