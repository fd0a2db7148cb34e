"""Task Analogy in plain torch, shard by shard: SOURCE TARGET TUNED OUT."""

import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

source, target, tuned, out = map(Path, sys.argv[1:])
shutil.copytree(target, out, ignore=shutil.ignore_patterns("*.safetensors"))
for shard in sorted(target.glob("*.safetensors")):
    old, new, trained = (load_file(folder / shard.name) for folder in (source, target, tuned))
    result = {name: trained[name].float().sub_(old[name]).add_(own).to(own.dtype) for name, own in new.items()}
    save_file(result, out / shard.name, {"format": "pt"})
