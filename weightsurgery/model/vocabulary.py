"""Which token each row of an embedding stands for, read from a tokenizer's files."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from weightsurgery import documents
from weightsurgery.documents import Document
from weightsurgery.errors import SurgeryError
from weightsurgery.model.configs import Files, document_in
from weightsurgery.model.tokenizer_files import VOCABULARY_FILES, named
from weightsurgery.tensors.precision import Values

_MOST_TOKENS = 1 << 24
_SENTENCEPIECE_FILES = (
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "sentencepiece.model",
    "spm.model",
)
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True, "special": False}


@dataclass(frozen=True)
class Vocabulary:
    tokens: dict[int, str]
    added: dict[str, Document]
    """The flags of those tokens that are matched as whole strings, before the tokenizer's model runs."""

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in self.tokens.items()}

    @cached_property
    def size(self) -> int:
        return max(self.tokens, default=-1) + 1

    def id_of(self, index: int, other: "Vocabulary") -> int | None:
        """Our id for the token that `other` has at `index`. A reserved token that one side renamed keeps its place."""
        token = other.tokens.get(index)
        if token is None:
            return None
        if self.tokens.get(index) == token:
            return index
        own = self.tokens.get(index)
        was_renamed = own in self.added and own not in other.ids
        return self.ids.get(token, index if was_renamed else None)

    def rows_for(self, other: "Vocabulary", *, count: int, available: int) -> Values:
        """For each of the first `count` rows in `other`'s order, which of our `available` rows it is, or −1.

        Rows past the last token are padding, and pair with padding in the same place.
        """
        rows = np.full(count, -1)
        for index in range(count):
            both_are_padding = index not in other.tokens and index not in self.tokens
            row = index if both_are_padding else self.id_of(index, other)
            if row is not None and row < available:
                rows[index] = row
        return rows


def _listing(files: Files, label: str) -> tuple[tuple[str, bytes], ...]:
    """All that decides the vocabulary: its files, and the tokens that the tokenizer's config adds."""
    settings = document_in(files, "tokenizer_config.json", label)
    added = documents.compact({"added_tokens_decoder": settings.get("added_tokens_decoder")}).encode()
    listed = {name: data for name, data in files.items() if named(name, VOCABULARY_FILES)}
    return tuple(sorted((listed | {"tokenizer_config.json": added}).items()))


def same_listing(first: Files, second: Files) -> bool:
    """A quick test that two tokenizers have one vocabulary. They may have one although it fails."""
    return first is second or _listing(first, "an input") == _listing(second, "an input")


@dataclass(frozen=True)
class Table:
    """A tensor with one row per token: how many rows it has, and the files of its tokenizer."""

    rows: int
    files: Files
    label: str

    def rows_for(self, other: "Table") -> Values | None:
        """Which of our rows each of `other`'s is, or −1. None if they line up already, or nothing can tell."""
        if self.rows == other.rows and same_listing(self.files, other.files):
            return None
        ours, theirs = read_vocabulary(self.files, self.label), read_vocabulary(other.files, other.label)
        if ours is None or theirs is None or (self.rows == other.rows and ours.tokens == theirs.tokens):
            return None
        rows = ours.rows_for(theirs, count=other.rows, available=self.rows)
        return None if self.rows == other.rows and np.array_equal(rows, np.arange(self.rows)) else rows


def read_vocabulary(files: Files, label: str) -> Vocabulary | None:
    """None if the files hold no vocabulary in a format that is read."""
    return _read(_listing(files, label), label)


@lru_cache(maxsize=8)
def _read(listing: tuple[tuple[str, bytes], ...], label: str) -> Vocabulary | None:
    files = dict(listing)

    def document(name: str) -> Document:
        return documents.parse(files[name], f"{name} of {label}", check_depth=False) if name in files else {}

    try:
        whole, pieces = document("tokenizer.json"), list[str]()
        if whole:
            base = whole["model"]["vocab"]
            listed = base.items() if isinstance(base, dict) else ((token, i) for i, (token, _) in enumerate(base))
            tokens = {index: token for token, index in listed}
        elif "vocab.json" in files:
            tokens = {index: token for token, index in document("vocab.json").items()}
        elif "vocab.txt" in files:
            lines = files["vocab.txt"].decode("utf-8-sig").removesuffix("\n").split("\n")
            tokens = {index: line.removesuffix("\r") for index, line in enumerate(lines)}
        elif pieces := _sentencepiece_tokens(files, document("tokenizer_config.json")):
            tokens = dict(enumerate(pieces))
        else:
            return None
        entries = [{"id": index, "content": token} for token, index in document("added_tokens.json").items()]
        decoder = document("tokenizer_config.json").get("added_tokens_decoder") or {}
        entries += [{**entry, "id": int(index)} for index, entry in decoder.items()]
        entries += whole.get("added_tokens") or []
        if pieces:
            _require_own_ids(pieces, entries, label)
        tokens |= {entry["id"]: entry["content"] for entry in entries}
        if not all(isinstance(token, str) and 0 <= index < _MOST_TOKENS for index, token in tokens.items()):
            raise ValueError("a token is not text, or its id is out of range")
        return Vocabulary(
            tokens, {e["content"]: {flag: e.get(flag, on) for flag, on in _FLAGS.items()} for e in entries}
        )
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise SurgeryError(f"The tokenizer of {label} cannot be read ({error!r}). Save it again.") from None


def _sentencepiece_tokens(files: Files, settings: Document) -> list[str]:
    """The pieces of a SentencePiece model in the order of their ids, then T5's sentinels. Empty without a model."""
    stored = next((files[name] for name in _SENTENCEPIECE_FILES if name in files), None)
    if stored is None:
        return []
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=stored)
    pieces = model.id_to_piece(list(range(len(model))))
    sentinels = [f"<extra_id_{index}>" for index in reversed(range(settings.get("extra_ids") or 0))]
    return [*pieces, *(sentinels if sentinels and sentinels[0] not in pieces else [])]


def _require_own_ids(pieces: list[str], entries: list[Document], label: str) -> None:
    """XLM-R and its kin shift SentencePiece's ids by rules that are in their code, and in no file."""
    ids = {piece: index for index, piece in enumerate(pieces)}
    if any(ids.get(entry["content"], entry["id"]) != entry["id"] for entry in entries):
        raise SurgeryError(
            f"The tokenizer of {label} renumbers its SentencePiece model, so its rows cannot be matched by token. "
            "Load and save it with transformers, which adds a tokenizer.json."
        )


def with_added_tokens(files: Files, vocabulary: Vocabulary, added: dict[str, Document]) -> dict[str, bytes]:
    """The tokenizer's files with these tokens after its last one."""
    entries = {
        vocabulary.size + offset: {"content": token, **flags} for offset, (token, flags) in enumerate(added.items())
    }
    names = [name for name in ("tokenizer.json", "tokenizer_config.json", "added_tokens.json") if name in files]
    parsed = {name: documents.parse(files[name], name, check_depth=False) for name in names}
    if "tokenizer.json" in parsed:
        listed = parsed["tokenizer.json"].setdefault("added_tokens", [])
        listed += [{"id": index, **entry} for index, entry in entries.items()]
    if "added_tokens.json" in parsed or "tokenizer.json" not in parsed:
        parsed.setdefault("added_tokens.json", {}).update({entry["content"]: index for index, entry in entries.items()})
    if "added_tokens_decoder" in parsed.get("tokenizer_config.json", {}):
        parsed["tokenizer_config.json"]["added_tokens_decoder"] |= {
            str(index): entry for index, entry in entries.items()
        }
    return {**files, **{name: documents.readable(document) for name, document in parsed.items()}}
