"""Outputs appear whole or not at all: they are written beside their destination, then renamed."""

import contextlib
import ctypes
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from weightsurgery.errors import SurgeryError

_PREFIX = ".ws-staging-"


@dataclass(frozen=True)
class Destination:
    """Where an output goes. `precious` marks one that cannot be recomputed."""

    path: Path
    is_folder: bool = False
    force: bool = False
    precious: bool = False
    stale: str = ""
    """Replacing a folder replaces the files that are written anew, and those whose names fit this expression."""

    def check(self, inputs: Iterable[Path] = ()) -> Self:
        """Refuse to replace an input, or anything without `force`."""
        path = self.path
        if not path.exists():
            blocker = next(parent for parent in path.absolute().parents if parent.exists())
            if not blocker.is_dir():
                raise SurgeryError(f"{path} cannot be written, because {blocker} is a file. Choose another -o.")
            return self
        for used in inputs:
            if path.samefile(used) or any(path.resolve() in form.parents for form in (used.resolve(), used.absolute())):
                raise SurgeryError(
                    f"{path} is or holds the input {used}, which is never overwritten. Choose another -o."
                )
        if not (path.is_dir() if self.is_folder else path.is_file()):
            kind = "folder" if self.is_folder else "file"
            raise SurgeryError(f"{path} exists and is not a {kind}, but the output is one. Choose another -o.")
        if self.is_folder and Path.cwd().is_relative_to(path.resolve()):
            raise SurgeryError(f"{path} is or holds the working folder, which cannot be replaced. Choose another -o.")
        if self.is_folder and not any(path.iterdir()):
            return self
        if not self.force:
            raise SurgeryError(f"{path} already exists. Pass --force to replace it, or choose another -o.")
        return self

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """A path to write the output to. It becomes the destination if the block ends without an error."""
        from filelock import FileLock

        final = self.path.resolve()
        made = [parent for parent in final.parents if not parent.exists()]
        final.parent.mkdir(parents=True, exist_ok=True)
        _clear_leftovers(final.parent)
        area = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{os.getpid()}-", dir=final.parent))
        try:
            with FileLock(area / "lock"):
                draft = area / "new" / final.name
                (draft if self.is_folder else draft.parent).mkdir(parents=True)
                yield draft
                self.check()  # Another run may have finished meanwhile.
                self._publish(draft, final, area / "old")
        finally:
            _remove(area)
            with contextlib.suppress(OSError):
                for parent in made:
                    parent.rmdir()

    def replaced_files(self, old: Path, new: Path) -> set[str]:
        """The files of an earlier folder that do not survive its replacement."""
        written = {path.relative_to(new).as_posix() for path in new.rglob("*")}
        return written | {path.name for path in old.iterdir() if re.fullmatch(self.stale, path.name)}

    def _publish(self, draft: Path, final: Path, aside: Path) -> None:
        durable = self.precious or final.exists()
        if durable:
            for path in (*(draft.rglob("*") if self.is_folder else ()), draft):
                sync(path)
        if self.is_folder and final.exists():
            _keep_other_files(final, draft, self.replaced_files(final, draft))
            if not _exchange(draft, final):
                aside.mkdir()
                final.rename(aside / final.name)
                draft.rename(final)
        else:
            draft.replace(final)
        if durable:
            sync(final.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    working_folder, exchange = -100, 2
    return bool(
        renameat2 and renameat2(working_folder, os.fsencode(first), working_folder, os.fsencode(second), exchange) == 0
    )


def _keep_other_files(old: Path, new: Path, replaced: set[str]) -> None:
    """Link into the new folder everything of the old one that is not `replaced`."""
    for parent, folders, files in os.walk(old):
        home = new / Path(parent).relative_to(old)
        home.mkdir(exist_ok=True)
        shutil.copymode(parent, home)
        for name in (*files, *(name for name in folders if Path(parent, name).is_symlink())):
            if (home / name).relative_to(new).as_posix() not in replaced:
                (home / name).unlink(missing_ok=True)  # The user's README wins over the target's.
                try:
                    os.link(Path(parent, name), home / name, follow_symlinks=False)
                except OSError:
                    shutil.copy2(Path(parent, name), home / name, follow_symlinks=False)


def _clear_leftovers(parent: Path) -> None:
    """Remove the staging areas of runs that died. A living run holds its area's lock."""
    from filelock import FileLock

    for area in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            # A run makes `new` only once it has the lock. Before that, its process id is all there is to go by.
            if (area / "new").exists() or not _is_running(area.name.removeprefix(_PREFIX).partition("-")[0]):
                with FileLock(area / "lock", timeout=0):
                    _remove(area)


def _is_running(process: str) -> bool:
    try:
        os.kill(int(process), 0)
    except (ProcessLookupError, ValueError, OverflowError):
        return False
    return True


def _remove(area: Path) -> None:
    for earlier in area.glob("old/*"):  # The run died between its two renames: put the earlier output back.
        if not (area.parent / earlier.name).exists():
            earlier.rename(area.parent / earlier.name)
    shutil.rmtree(area, ignore_errors=True)
