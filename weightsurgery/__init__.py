"""Move a fine-tune from one model to another. Each command of `ws` is one function here.

Names load on first use, so that `ws --help` imports no numerical library.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from weightsurgery.errors import SurgeryError, require_posix
from weightsurgery.version import __version__

if TYPE_CHECKING:
    from weightsurgery.delta.finetune import FineTune as Residual
    from weightsurgery.diagnostics.inspection import inspect
    from weightsurgery.formats.registry import load_residual
    from weightsurgery.model.model import Model
    from weightsurgery.ops.bank import Bank
    from weightsurgery.ops.decompose import decompose
    from weightsurgery.ops.experts import expand_experts, join_experts, list_experts, merge_experts, split_experts
    from weightsurgery.ops.extract import extract
    from weightsurgery.ops.in_memory import open_model
    from weightsurgery.ops.merge.run import merge
    from weightsurgery.ops.move import analogy, apply, paramdelta, teleport
    from weightsurgery.ops.summary import Summary
    from weightsurgery.ops.trained import save_trained
    from weightsurgery.options import Options

__all__ = [
    "Bank",
    "Model",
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
    "open_model",
    "paramdelta",
    "save_trained",
    "split_experts",
    "teleport",
]

_DEFINED_AT = {
    "Bank": "ops.bank:Bank",
    "Model": "model.model:Model",
    "Options": "options:Options",
    "Residual": "delta.finetune:FineTune",
    "Summary": "ops.summary:Summary",
    "analogy": "ops.move:analogy",
    "apply": "ops.move:apply",
    "decompose": "ops.decompose:decompose",
    "expand_experts": "ops.experts:expand_experts",
    "extract": "ops.extract:extract",
    "inspect": "diagnostics.inspection:inspect",
    "join_experts": "ops.experts:join_experts",
    "list_experts": "ops.experts:list_experts",
    "load_residual": "formats.registry:load_residual",
    "merge": "ops.merge.run:merge",
    "merge_experts": "ops.experts:merge_experts",
    "open_model": "ops.in_memory:open_model",
    "paramdelta": "ops.move:paramdelta",
    "save_trained": "ops.trained:save_trained",
    "split_experts": "ops.experts:split_experts",
    "teleport": "ops.move:teleport",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _DEFINED_AT:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        require_posix()
        return pkgutil.resolve_name(f"{__name__}.{_DEFINED_AT[name]}")

    def __dir__() -> list[str]:
        return __all__
