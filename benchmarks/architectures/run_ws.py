"""Does a job with `ws`."""

import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

import weightsurgery as ws
from benchmarks.architectures.jobs import FULL_RANK, Job
from benchmarks.architectures.outcomes import Outcome, Verdict, one_line
from benchmarks.architectures.toys import Toy


def run_ws(toy: Toy, job: Job, out: Path) -> Outcome | None:
    """Write the job's result to `out`, or return the failure."""
    try:
        _call(toy, job, out)
    except ws.SurgeryError as error:
        return Outcome(Verdict.REFUSED, one_line(error))
    except Exception as error:
        return Outcome(Verdict.CRASHED, one_line(error))
    return None


def _call(toy: Toy, job: Job, out: Path) -> None:
    source, onto = toy.folder / "source", toy.folder / job.onto
    finetunes = [toy.folder / name for name in job.finetunes]
    if job.command == "merge":
        ws.merge(finetunes, method="task_arithmetic", base=onto, weights=list(job.finetunes.values()), out=out)
        return
    is_adapter = (finetunes[0] / "adapter_config.json").exists()
    finetune: dict[str, Any] = {"residual" if is_adapter else "tuned": finetunes[0]}
    if job.command == "analogy":
        ws.analogy(**finetune, source=source, target=onto, out=out)
    elif job.command == "emit":
        ws.analogy(**finetune, source=source, target=onto, out=out, emit="peft", rank=FULL_RANK)
    else:
        ws.teleport(**finetune, source=source, target=_float64_copy(onto, out.with_name("float64")), out=out)


def _float64_copy(model: Path, copy: Path) -> Path:
    """Widen the stored weights. The config still says float32, so the result loads as the other jobs' do."""
    shutil.copytree(model, copy, ignore=shutil.ignore_patterns("*.safetensors"))
    stored = load_file(model / "model.safetensors")
    wide = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in stored.items()}
    save_file(wide, copy / "model.safetensors", {"format": "pt"})
    return copy
