"""Fetches a model from the Hugging Face Hub, or finds it in the cache: its side files and one copy of its weights.

huggingface_hub is slow to import, so each function imports what it needs of it.
"""

import glob
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from weightsurgery.errors import SurgeryError, quantized, some
from weightsurgery.formats.repository import gaps_in, model_files
from weightsurgery.model.loaded_files import WEIGHT_SUFFIXES

_PART = r"\w[\w.-]*"
_ID = re.compile(rf"(?P<repository>{_PART}(/{_PART})?)(?P<subfolder>(/{_PART})*)(@(?P<revision>[\w./-]+))?", re.ASCII)


@dataclass(frozen=True)
class _Address:
    text: str
    repository: str
    subfolder: str
    revision: str | None

    @classmethod
    def of(cls, text: str) -> "_Address | None":
        found = _ID.fullmatch(text)
        return cls(text, found["repository"], found["subfolder"][1:], found["revision"]) if found else None

    @property
    def prefix(self) -> str:
        return f"{self.subfolder}/" if self.subfolder else ""

    def inside(self, names: Iterable[str]) -> set[str]:
        """The repository's files that lie in the subfolder, by their names there."""
        return {name.removeprefix(self.prefix) for name in names if name.startswith(self.prefix)}


class _HubError(Exception):
    """A request failed. Its cause is the library's exception."""


@contextmanager
def _request() -> Iterator[None]:
    # The library passes on the exceptions of its HTTP and Xet clients, which share no narrower base.
    try:
        yield
    except Exception as error:
        raise _HubError(" ".join(str(error).split()) or type(error).__name__) from error


def could_be_id(text: str) -> bool:
    """Whether a path that does not exist may be meant for the Hub. `runs/fog` is not, if `runs` is a folder."""
    return bool(_ID.fullmatch(text)) and not text.endswith(WEIGHT_SUFFIXES) and not Path(text.split("/")[0]).exists()


def download(text: str) -> Path:
    """The cached folder of `owner/name`, with an optional `/subfolder` and `@revision`.

    If the Hub cannot be asked, or refuses access, a copy in the cache serves if it has the whole model.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.errors import GatedRepoError

    address = _Address.of(text)
    if address is None:
        raise SurgeryError(f"{text} is no Hub id. Write owner/name, then /subfolder and @revision if needed.")
    try:
        with _request():
            info = HfApi().model_info(address.repository, revision=address.revision, timeout=30)
            names = HfApi().list_repo_files(address.repository, revision=info.sha)
    except _HubError as error:
        return _from_cache(address, error)
    try:
        return _fetch(address, address.inside(names), info.sha)
    except _HubError as error:
        if isinstance(error.__cause__, GatedRepoError):
            return _from_cache(address, error)
        raise SurgeryError(
            f"{text}: the download from the Hugging Face Hub failed ({error}). "
            "Check the connection and the free space, and run the command again: finished files are kept."
        ) from None


def cached(text: str) -> Path | None:
    """The folder of a model whose weights and configs are all in the cache, found without the network; else None."""
    address = _Address.of(text)
    folder = _snapshot(address) if address else None
    if address is None or folder is None:
        return None
    try:
        return None if gaps_in(folder, _cached_listing(address), text).vital else folder
    except SurgeryError:
        return None


def _fetch(address: _Address, names: Collection[str], commit: str | None) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    def locate(name: str) -> Path:
        with _request():
            return Path(hf_hub_download(address.repository, address.prefix + name, revision=commit))

    files = model_files(names, locate, address.text)
    if not files.weights:
        raise _no_weights(address, names)
    if absent := sorted(name for name in files.weights if name not in names):
        raise SurgeryError(f"{address.text} lacks {some(absent)}, which its index names. Try another @revision.")
    # The weights come last, so that an interrupted download never leaves them without their settings.
    for batch in filter(None, (files.settings | files.licences, files.weights)):
        patterns = [glob.escape(address.prefix + name) for name in batch]
        with _request():
            snapshot = snapshot_download(address.repository, revision=address.revision, allow_patterns=patterns)
    folder = Path(snapshot, address.subfolder)
    # When the connection fails, the library may answer with whatever the cache has.
    if missing := sorted(name for name in files.settings | files.weights if not (folder / name).is_file()):
        raise _HubError(f"{some(missing)} did not arrive")
    return folder


def _no_weights(address: _Address, names: Collection[str]) -> SurgeryError:
    if not names and address.subfolder:
        return SurgeryError(f"{address.text}: {address.repository} has no folder {address.subfolder}. Check the name.")
    if any(name.endswith(".gguf") for name in names):
        return quantized(address.text, "GGUF")
    folders = sorted({name.rpartition("/")[0] for name in names if name.endswith(WEIGHT_SUFFIXES)} - {""})
    ids = [f"{address.repository}/{address.prefix}{folder}" for folder in folders]
    remedy = f"Name one of its folders: {some(ids)}." if ids else "Check the name."
    return SurgeryError(f"{address.text} has no safetensors or torch checkpoint. {remedy}")


def _snapshot(address: _Address) -> Path | None:
    """The cache's folder for this address, however little it holds."""
    from huggingface_hub import snapshot_download

    try:
        root = snapshot_download(
            address.repository, revision=address.revision, local_files_only=True, ignore_patterns="*"
        )
    except (OSError, ValueError):
        return None
    folder = Path(root, address.subfolder)
    return folder if folder.is_dir() else None


def _cached_listing(address: _Address) -> set[str] | None:
    """The names of all the repository's files, if a download recorded them. One of single files does not."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return address.inside(file.path for file in get_cached_repo_tree(address.repository, revision=address.revision))
    except CachedRepoTreeNotFoundError:
        return None


def _from_cache(address: _Address, error: _HubError) -> Path:
    """The cached copy of a model that the Hub did not serve."""
    from huggingface_hub.errors import GatedRepoError

    text, folder = address.text, _snapshot(address)
    gaps = gaps_in(folder, _cached_listing(address), text) if folder else None
    if folder and gaps and not gaps.vital:
        if gaps.minor:
            logging.getLogger(__name__).warning(f"{text} is read from the cache, which lacks {some(gaps.minor)}.")
        return folder
    if isinstance(error.__cause__, GatedRepoError):
        raise SurgeryError(
            f"{text} is a gated model ({error}). Accept its terms on its page, and run `hf auth login`."
        ) from None
    if gaps:
        raise SurgeryError(
            f"{text}: the cached copy lacks {some(gaps.vital)}, and the Hugging Face Hub did not serve it ({error}). "
            f"Run the command again online, or name {folder} to use only what is there."
        ) from None
    raise SurgeryError(
        f"{text}: no such file or folder, and the Hugging Face Hub did not serve a model of that name ({error}). "
        "Check the path and the connection; for a private model, run `hf auth login`."
    ) from None
