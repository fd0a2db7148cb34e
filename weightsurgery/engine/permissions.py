"""Keeps an output from being open to anyone to whom the files that it was made from are closed."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Access:
    """What a file allows to those who do not own it, as `rwx` bits."""

    group_id: int
    group: int
    others: int

    def to_group(self, group_id: int) -> int:
        """What it allows to every member of a group. Those of another group than its own may be in either class."""
        return self.group if group_id == self.group_id else self.group & self.others


@dataclass(frozen=True)
class InputAccess:
    """Who could use the inputs when the run began."""

    files: dict[Path, frozenset[Access]]
    """Each file's own limit, and those of the input's folders that it lies in."""
    folders: frozenset[Path]

    @classmethod
    def of(cls, inputs: Iterable[Path]) -> "InputAccess":
        found = {}
        for path in inputs:
            with contextlib.suppress(OSError):
                found[path] = path.stat()
        folders = frozenset(path for path, status in found.items() if stat.S_ISDIR(status.st_mode))
        files = {}
        for path in found.keys() - folders:
            status = found[path]
            own = Access(status.st_gid, status.st_mode >> 3 & 0o7, status.st_mode & 0o7)
            around = [each for each in path.parents if each in folders or not folders.isdisjoint(each.parents)]
            files[path] = frozenset([own, *(_through(each.stat()) for each in around)])
        return cls(files, folders)

    def limits(self, files: Iterable[Path]) -> frozenset[Access]:
        """All that restricts these input files."""
        return frozenset(limit for path in files for limit in self.files[path])


def _through(folder: os.stat_result) -> Access:
    """A folder that cannot be entered closes all that is in it."""
    group, others = (0o7 if folder.st_mode & bit else 0 for bit in (stat.S_IXGRP, stat.S_IXOTH))
    return Access(folder.st_gid, group, others)


def restrict(file: Path, limits: Iterable[Access]) -> None:
    """Take from a file's group and others whatever one of `limits` denies them."""
    status = file.lstat()
    mode = before = stat.S_IMODE(status.st_mode)
    for limit in limits:
        mode &= 0o700 | limit.to_group(status.st_gid) << 3 | limit.others
    if mode != before and stat.S_ISREG(status.st_mode):
        try:
            file.chmod(mode)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):  # FAT and buckets have no modes.
                raise
