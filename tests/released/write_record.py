"""Writes `record.json`: what each job in `jobs.py` gives with the code that is imported.

To record a release, from the repository's root:

    git worktree add ../released 17dd3b4
    cp -r tests/released ../released/tests/
    cd ../released && python -m tests.released.write_record

and copy `tests/released/record.json` back. When a result changes on purpose, or to add a job, name the jobs, and the
rest of the record stays as it is:

    python -m tests.released.write_record JOB...
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import weightsurgery as ws
from tests.released.inputs import write_inputs
from tests.released.jobs import JOBS
from tests.released.results import RECORD, run_job


def as_text(record):
    """JSON with a line for each tensor, so that a diff shows which ones changed."""
    blocks = []
    for name, description in record.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in description.items())
        blocks.append(f"{json.dumps(name)}: {{\n{lines}\n}}")
    return "{\n" + ",\n".join(blocks) + "\n}\n"


def main(names):
    record = json.loads(RECORD.read_text()) if names else {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_inputs(Path(scratch))
        for name in names or JOBS:
            record[name] = run_job(JOBS[name], Path(tempfile.mkdtemp(dir=scratch)))
    RECORD.write_text(as_text({name: record[name] for name in JOBS}))


if __name__ == "__main__":
    print(f"Recording {ws.__file__}")
    main(sys.argv[1:])
