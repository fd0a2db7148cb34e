"""Outputs appear whole or not at all: they are drafted in a staging area, then renamed."""

import contextlib
import ctypes
import errno
import filecmp
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from weightsurgery.engine.permissions import Access, InputAccess, restrict
from weightsurgery.engine.staging_area import (
    clear_leftovers,
    files_in,
    is_own_file,
    is_vacant,
    leads_elsewhere,
    staging_area,
    subfolders_of,
    swap,
    sync,
)
from weightsurgery.errors import SurgeryError, require_posix, some


@dataclass(frozen=True)
class Destination:
    """Where an output goes. `precious` marks one that cannot be recomputed."""

    path: Path
    is_folder: bool = False
    force: bool = False
    precious: bool = False
    stale: str = ""
    """Replacing a folder replaces the files that are written anew, and those whose names fit this expression."""
    inputs: InputAccess = field(default=InputAccess.of(()), compare=False, repr=False)
    """Set by `check`."""

    def check(self, inputs: Iterable[Path] = ()) -> Self:
        """Refuse to replace an input, or anything without `force`.

        What the returned destination publishes is no more readable than the inputs.
        """
        require_posix()
        inputs = list(inputs)
        self._require_free(inputs)
        return replace(self, inputs=InputAccess.of(inputs))

    def check_draft(self, draft: Path) -> None:
        """Refuse a draft whose files, so far, would take the place of any that are not the earlier output's."""
        if self.is_folder and self.path.is_dir():
            self._changes(draft, self.path)

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """A path to write the output to. It becomes the destination if the block ends without an error."""
        final = Path(os.path.realpath(self.path))
        made = [parent for parent in final.parents if not parent.exists()]
        final.parent.mkdir(parents=True, exist_ok=True)
        # A folder that exists may be a mount point, or the only place that can be written.
        home = final if self.is_folder and final.is_dir() else final.parent
        for folder in {home, final.parent}:
            clear_leftovers(folder)
        try:
            with staging_area(home) as area:
                draft = area / "new" / final.name
                if self.is_folder:
                    draft.mkdir()
                yield draft
                self._require_free([])  # Another run may have finished meanwhile.
                self._publish(draft, final, area)
        finally:
            with contextlib.suppress(OSError):
                for parent in made:
                    parent.rmdir()

    def earlier_files(self, folder: Path, new: Sequence[str]) -> set[str]:
        """The names in an existing folder that are the earlier output's, given those of the new one."""
        return {*new, *(path.name for path in folder.iterdir() if re.fullmatch(self.stale, path.name))}

    def in_order(self, names: Iterable[str]) -> list[str]:
        """The order in which files enter an existing folder. They leave in the reverse."""
        return sorted(names)

    def limits(self, names: Sequence[str]) -> list[frozenset[Access]]:
        """For each file of the output, the limits of the input files that it is made from: by default, all."""
        return [self.inputs.limits(self.inputs.files)] * len(names)

    def _require_free(self, inputs: Sequence[Path]) -> None:
        path = self.path
        if not _exists(path):
            blocker = next(parent for parent in path.absolute().parents if parent.exists())
            if not blocker.is_dir():
                raise SurgeryError(f"{path} cannot be written, because {blocker} is a file. Choose another -o.")
            return
        real = path.resolve()
        for used in filter(Path.exists, inputs):
            # A link in the folder, as in the Hub's cache, counts as much as the file that it leads to.
            homes = (used.resolve().parent, used.parent.resolve())
            if path.samefile(used) or any(home.is_relative_to(real) for home in homes):
                raise SurgeryError(
                    f"{path} is or holds the input {used}, which is never overwritten. Choose another -o."
                )
        if not (path.is_dir() if self.is_folder else path.is_file()):
            kind = "folder" if self.is_folder else "file"
            raise SurgeryError(f"{path} exists and is not a {kind}, but the output is one. Choose another -o.")
        if not (self.is_folder and is_vacant(path)):
            self.require_replaceable()

    def require_replaceable(self) -> None:
        """Refuse, if it must stay, what is at the path already."""
        path = self.path
        if self.is_folder and Path.cwd().is_relative_to(path.resolve()):
            raise SurgeryError(f"{path} is or holds the working folder, which cannot be replaced. Choose another -o.")
        if not self.force:
            raise SurgeryError(f"{path} already exists. Pass --force to replace it, or choose another -o.")

    def _changes(self, draft: Path, folder: Path) -> tuple[set[str], set[str]]:
        """The files that leave the folder, and those that enter it."""
        new = files_in(draft)
        leaving = {name for name in self.earlier_files(folder, new) if is_own_file(folder, name)}
        entering = {name for name in new if name in leaving or not _same_bytes(draft / name, folder / name)}
        needed = {each for name in entering for each in subfolders_of(name)}
        taken = [each.as_posix() for each in needed if not _can_hold_files(folder / each)]
        taken += [name for name in entering - leaving if os.path.lexists(folder / name)]
        if taken:
            raise SurgeryError(
                f"{self.path} has its own {some(sorted(taken))}, where the output would write. --force replaces "
                "only an earlier output's files. Move what is in the way, or choose another -o."
            )
        return leaving, entering

    def _publish(self, draft: Path, final: Path, area: Path) -> None:
        names = files_in(draft) if self.is_folder else [draft.name]
        files = [(draft if self.is_folder else draft.parent) / name for name in names]
        for file, limits in zip(files, self.limits(names), strict=True):
            restrict(file, limits)
        durable = self.precious or final.exists()
        if durable:
            for path in (*(draft.rglob("*") if self.is_folder else ()), draft):
                if not path.is_symlink():
                    sync(path)
        if not (self.is_folder and final.exists()):
            draft.replace(final)
            if durable:
                sync(final.parent)
        elif area.parent == final:
            self._replace_files(draft, final, area)
        else:  # The folder was made while the run went on.
            with staging_area(final) as inner:
                self._replace_files(draft.rename(inner / "new" / final.name), final, inner)

    def _replace_files(self, draft: Path, final: Path, area: Path) -> None:
        leaving, entering = self._changes(draft, final)
        is_all_replaced = {path.name for path in final.iterdir()} <= {*leaving, area.name}
        if not (is_all_replaced and _replace_whole(draft, final)):
            swap(area, draft, old=self.in_order(leaving)[::-1], new=self.in_order(entering))


def _exists(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise SurgeryError(f"{path} leads into a loop of symbolic links. Choose another -o.") from None
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise
        return False
    return True


def _same_bytes(first: Path, second: Path) -> bool:
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def _can_hold_files(path: Path) -> bool:
    """Whether a subfolder can be made here, or is a plain one that can be written."""
    if not os.path.lexists(path):
        return True
    return not leads_elsewhere(path) and path.is_dir() and os.access(path, os.R_OK | os.W_OK | os.X_OK)


def _replace_whole(draft: Path, final: Path) -> bool:
    """Put a draft that lies inside `final` in its place in one step. If that cannot be done, nothing has changed."""
    owners = {(status.st_uid, status.st_gid) for status in (draft.stat(), final.stat())}
    if len(owners) > 1 or os.path.ismount(final) or final.samefile(Path.cwd()):
        return False
    with contextlib.ExitStack() as stack:
        try:
            shutil.copystat(final, draft)
            beside = draft.rename(stack.enter_context(staging_area(final.parent)) / "new" / final.name)
        except OSError:  # The parent cannot be written, or belongs to another mount.
            return False
        if not _exchange(beside, final):
            beside.rename(draft)
            return False
        sync(final.parent)
    return True


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system and the file system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    working_folder, exchange = -100, 2
    return bool(
        renameat2 and renameat2(working_folder, os.fsencode(first), working_folder, os.fsencode(second), exchange) == 0
    )
