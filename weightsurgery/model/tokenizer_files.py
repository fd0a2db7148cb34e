"""Which of a model's side files make up its tokenizer."""

from fnmatch import fnmatch

from weightsurgery.model.configs import Files

STANDARD_VOCABULARY_FILES = (
    *("tokenizer.model.v[0-9]", "spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("spm_char.model", "tiktoken.model", "source.spm", "target.spm"),
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"),
    *("tekken.json", "bpe.codes", "normalizer.json", "dict.txt", "alphabet.json"),
    *("vocab-src.json", "vocab-tgt.json", "target_vocab.json", "entity_vocab.json", "emoji.json", "byte_maps.json"),
    *("prophetnet.tokenizer", "word_shape.json", "word_pronunciation.json"),
)
# A model's own code may name others of these kinds.
VOCABULARY_FILES = (*STANDARD_VOCABULARY_FILES, "*.model", "*.spm", "*.tiktoken", "vocab*")
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
TOKENIZER_FILES = (*VOCABULARY_FILES, *TOKENIZER_SETTINGS)


def named(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def tokenizer_of(files: Files) -> dict[str, bytes]:
    return {name: data for name, data in files.items() if "/" not in name and named(name, TOKENIZER_FILES)}
