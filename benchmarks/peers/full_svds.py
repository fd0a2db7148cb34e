"""The figures of `ws inspect A B`, from full torch SVDs and SciPy: A B DTYPE OUT."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from scipy.linalg import orthogonal_procrustes, subspace_angles

source, target = (load_file(Path(folder, "model.safetensors")) for folder in sys.argv[1:3])
layers = []
for name in (name for name, tensor in source.items() if tensor.ndim > 1):
    old, new = (state[name].flatten(1).to(getattr(torch, sys.argv[3])) for state in (source, target))
    (u_s, s_s, vt_s), (u_t, s_t, vt_t) = (torch.linalg.svd(matrix, full_matrices=False) for matrix in (old, new))
    left, right = [u[:, :32].numpy() for u in (u_s, u_t)], [vt[:32].T.numpy() for vt in (vt_s, vt_t)]
    layer = {
        "drift": (new - old).norm() / old.norm(),
        "cosine": (new * old).sum() / new.norm() / old.norm(),
        "max_angle_deg": np.degrees(subspace_angles(*left).max()),
        "right_max_angle_deg": np.degrees(subspace_angles(*right).max()),
        "procrustes_error": np.linalg.norm(left[0] - left[1] @ orthogonal_procrustes(left[1], left[0])[0]) / 32**0.5,
        "spectrum_change": (s_t - s_s).norm() / s_s.norm(),
    }
    layers.append({"name": name, **{key: float(value) for key, value in layer.items()}})
Path(sys.argv[4]).write_text(json.dumps(layers))
