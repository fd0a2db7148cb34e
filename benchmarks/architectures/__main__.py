"""Checks `ws` on a toy of every architecture in transformers: python -m benchmarks.architectures WORK

Toys and mergekit's outcomes are cached in WORK/toys. Delete an architecture's folder there to make them again.
"""

import argparse
import os
from pathlib import Path


def main() -> None:
    # The Hub's client reads this when it is imported, and some configs would otherwise download a backbone's.
    os.environ["HF_HUB_OFFLINE"] = "1"
    from benchmarks.architectures import catalogue, jobs, sweep

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the toys and the results")
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE", help="by default, all")
    parser.add_argument("--peers", type=Path, help="a virtual environment with mergekit, to count its results too")
    parser.add_argument("--jobs", nargs="+", choices=list(jobs.JOBS), default=list(jobs.REQUIRED))
    arguments = parser.parse_args()
    unknown = [name for name in arguments.model_types if not catalogue.class_names(name)]
    if unknown:
        parser.error(f"transformers has no model of type {', '.join(unknown)}")
    arguments.work.mkdir(parents=True, exist_ok=True)
    peers = arguments.peers and arguments.peers.resolve()
    sweep.sweep(arguments.work.resolve(), arguments.model_types or catalogue.model_types(), arguments.jobs, peers)


if __name__ == "__main__":
    main()
