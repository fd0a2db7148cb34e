"""Move a fine-tune from one model to another. Each command of `ws` is one function here.

Names load on first use, so that `ws --help` imports no numerical library.
"""

import importlib
from typing import TYPE_CHECKING, Any

from weightsurgery.errors import SurgeryError
from weightsurgery.version import __version__

if TYPE_CHECKING:
    from weightsurgery.diagnostics.inspection import inspect
    from weightsurgery.methods.bank import Bank
    from weightsurgery.methods.decompose import decompose
    from weightsurgery.methods.experts import expand_experts, join_experts, list_experts, merge_experts, split_experts
    from weightsurgery.methods.extract import extract
    from weightsurgery.methods.merge.run import merge
    from weightsurgery.methods.move import analogy, apply, paramdelta, teleport
    from weightsurgery.methods.options import Options
    from weightsurgery.methods.summary import Summary
    from weightsurgery.residual.load import load_residual
    from weightsurgery.residual.model import Residual

__all__ = [
    "Bank",
    "Options",
    "Residual",
    "Summary",
    "SurgeryError",
    "__version__",
    "analogy",
    "apply",
    "decompose",
    "expand_experts",
    "extract",
    "inspect",
    "join_experts",
    "list_experts",
    "load_residual",
    "merge",
    "merge_experts",
    "paramdelta",
    "split_experts",
    "teleport",
]

_HOMES = {
    "methods.experts": ("expand_experts", "join_experts", "list_experts", "merge_experts", "split_experts"),
    "diagnostics.inspection": ("inspect",),
    "methods.bank": ("Bank",),
    "methods.merge.run": ("merge",),
    "methods.decompose": ("decompose",),
    "methods.extract": ("extract",),
    "methods.move": ("analogy", "apply", "paramdelta", "teleport"),
    "methods.options": ("Options",),
    "methods.summary": ("Summary",),
    "residual.load": ("load_residual",),
    "residual.model": ("Residual",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
