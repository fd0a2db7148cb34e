"""A private folder in which an output is drafted, and from which its files are swapped into the folder around it.

An area holds `new/`, the draft. During a swap it also holds `old/`, the files that were moved out, and a journal of
those that are to move in. As long as `old/` exists, the swap can be undone, by this run or by the next.
"""

import contextlib
import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

_PREFIX = ".ws-staging-"
_JOURNAL = "swap.json"


@contextlib.contextmanager
def staging_area(folder: Path) -> Iterator[Path]:
    """An area in `folder` that only its owner can enter. It is removed afterwards, and an unfinished swap undone."""
    from filelock import FileLock

    area = Path(tempfile.mkdtemp(prefix=f"{_PREFIX}{os.getpid()}-", dir=folder))
    try:
        with FileLock(area / "lock"):
            (area / "new").mkdir()
            try:
                yield area
            finally:
                _undo_swap(area)
    finally:
        if not (area / "old").exists():  # Otherwise undoing failed, and the next run tries again.
            shutil.rmtree(area, ignore_errors=True)


def clear_leftovers(folder: Path) -> None:
    """Undo and remove what runs that died left in `folder`. A living run holds its area's lock."""
    from filelock import FileLock

    for area in folder.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if area.is_symlink():
                continue
            # A run makes `new` only once it has the lock. Before that, its process id is all there is to go by.
            if (area / "new").exists() or not _is_running(area.name.removeprefix(_PREFIX).partition("-")[0]):
                with FileLock(area / "lock", timeout=0):
                    _undo_swap(area)
                shutil.rmtree(area, ignore_errors=True)


def is_vacant(folder: Path) -> bool:
    """Whether a folder holds nothing, once leftovers are cleared, but what a new volume has."""
    clear_leftovers(folder)
    return all(each.name.startswith(_PREFIX) or each.name in ("lost+found", ".DS_Store") for each in folder.iterdir())


def files_in(folder: Path) -> list[str]:
    """The relative names of all files and symbolic links, at any depth."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def subfolders_of(name: str) -> list[Path]:
    """The folders on the way to a relative name, outermost first."""
    return list(reversed(Path(name).parents[:-1]))


def is_own_file(folder: Path, name: str) -> bool:
    """Whether `name` is a file or a link that lies in `folder` itself, and not beyond `..`, a link or a mount."""
    if "\0" in name or Path(name).is_absolute() or ".." in Path(name).parts:
        return False
    try:
        if any(leads_elsewhere(folder / each) for each in subfolders_of(name)):
            return False
        return (folder / name).is_symlink() or (folder / name).is_file()
    except OSError:
        return False


def leads_elsewhere(path: Path) -> bool:
    """Whether it is a symbolic link, or another file system is mounted there."""
    return path.is_symlink() or os.path.ismount(path)


def swap(area: Path, draft: Path, *, old: Sequence[str], new: Sequence[str]) -> None:
    """Move the `old` files out of the folder around the area, and then the draft's `new` ones in, in these orders.

    Only files move, never folders, and nothing is written over.
    """
    folder = area.parent
    needed = {each.as_posix() for name in new for each in subfolders_of(name)}
    journal = {
        "draft": draft.name,
        "files": {name: _stamp(draft / name) for name in new},
        "folders": sorted(name for name in needed if not (folder / name).exists()),
    }
    (area / _JOURNAL).write_text(json.dumps(journal))
    sync(area / _JOURNAL)
    (area / "old").mkdir()
    sync(area)
    for name in old:
        _move(folder / name, area / "old" / name)
    for name in new:
        _move(draft / name, folder / name)
    for name in (*needed, "."):
        sync(folder / name)
    (area / "old").rename(area / "settled")
    sync(area)
    _remove_if_empty(folder, [each.as_posix() for name in old for each in subfolders_of(name)])


def sync(path: Path) -> None:
    """Have a file's data, or a folder's entries, reach the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some shared folders cannot.
            raise
    finally:
        os.close(descriptor)


def _undo_swap(area: Path) -> None:
    """Put back what an unfinished swap moved. A file that someone has written since stays."""
    folder = area.parent
    if not (area / "old").exists():
        return
    if (area / _JOURNAL).exists():
        journal = json.loads((area / _JOURNAL).read_text())
        draft = area / "new" / journal["draft"]
        for name, stamp in reversed(journal["files"].items()):
            if not os.path.lexists(draft / name) and is_own_file(folder, name) and _stamp(folder / name) == stamp:
                _move(folder / name, draft / name)
        _remove_if_empty(folder, journal["folders"])
    for name in files_in(area / "old"):
        with contextlib.suppress(FileExistsError):
            _move(area / "old" / name, folder / name)
    (area / "old").rename(area / "settled")


def _move(origin: Path, place: Path) -> None:
    if os.path.lexists(place):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(place))
    place.parent.mkdir(parents=True, exist_ok=True)
    origin.rename(place)


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _remove_if_empty(folder: Path, names: Sequence[str]) -> None:
    for name in sorted(set(names), reverse=True):
        with contextlib.suppress(OSError):
            (folder / name).rmdir()


def _is_running(process: str) -> bool:
    try:
        os.kill(int(process), 0)
    except (ProcessLookupError, ValueError, OverflowError):
        return False
    return True
