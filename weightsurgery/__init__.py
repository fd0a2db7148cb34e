"""Move a fine-tune from one model to another. Each command of `ws` is one function here.

Names load on first use, so that `ws --help` imports no numerical library.
"""

import importlib
from typing import TYPE_CHECKING, Any

from weightsurgery.errors import SurgeryError
from weightsurgery.version import __version__

if TYPE_CHECKING:
    from weightsurgery.delta.finetune import FineTune as Residual
    from weightsurgery.diagnostics.inspection import inspect
    from weightsurgery.formats.registry import load_residual
    from weightsurgery.ops.bank import Bank
    from weightsurgery.ops.decompose import decompose
    from weightsurgery.ops.experts import expand_experts, join_experts, list_experts, merge_experts, split_experts
    from weightsurgery.ops.extract import extract
    from weightsurgery.ops.merge.run import merge
    from weightsurgery.ops.move import analogy, apply, paramdelta, teleport
    from weightsurgery.ops.summary import Summary
    from weightsurgery.options import Options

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
    "diagnostics.inspection": ("inspect",),
    "delta.finetune": ("FineTune",),
    "formats.registry": ("load_residual",),
    "ops.bank": ("Bank",),
    "ops.decompose": ("decompose",),
    "ops.experts": ("expand_experts", "join_experts", "list_experts", "merge_experts", "split_experts"),
    "ops.extract": ("extract",),
    "ops.merge.run": ("merge",),
    "ops.move": ("analogy", "apply", "paramdelta", "teleport"),
    "ops.summary": ("Summary",),
    "options": ("Options",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        name = "FineTune" if name == "Residual" else name
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
