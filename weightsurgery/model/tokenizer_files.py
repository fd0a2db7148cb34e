"""Which of a model's side files make up its tokenizer."""

from fnmatch import fnmatch

from weightsurgery.model.configs import Files

VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model*", "vocab*", "merges.txt", "added_tokens.json", "tekken.json"),
    *("*.model", "*.spm", "*.tiktoken", "bpe.codes", "normalizer.json"),
)
TOKENIZER_FILES = (*VOCABULARY_FILES, "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")


def named(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def tokenizer_of(files: Files) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if "/" not in name and named(name, TOKENIZER_FILES)}
