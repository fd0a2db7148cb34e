"""Tiny tokenizers, and models saved with them."""

import io
import json
from pathlib import Path

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [f"w{index}" for index in range(30)]


def word_tokenizer(tokens, added=(), **special):
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token=tokens[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)
    tokenizer.add_tokens(list(added))
    return tokenizer


def write_model(name, model, words=WORDS, added=(), rows=None, template=None, end=None):
    """Saves a model with its tokenizer, and returns each token's embedding and output rows."""
    tokenizer = word_tokenizer(words, added, eos_token=words[2])
    tokenizer.chat_template = template
    model.resize_token_embeddings(rows or len(tokenizer), mean_resizing=False)
    if end:
        tokenizer.eos_token = end
        model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(end)
    model.save_pretrained(name), tokenizer.save_pretrained(name)
    return rows_by_token(name)


def rows_by_token(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tables = torch.cat([model.get_input_embeddings().weight, model.lm_head.weight], 1).detach()
    return {
        token: tables[index] for token, index in transformers.AutoTokenizer.from_pretrained(folder).get_vocab().items()
    }


def save_sentencepiece(folder, added=None, symbols=()):
    """Trains a tokenizer of 30 pieces, and saves it without a tokenizer.json. `symbols` push the other pieces back."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the red bus stops in the fog", "the bus rests in the sun", "fog tints the street"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=30,
        user_defined_symbols=list(symbols),
        minloglevel=2,
        num_threads=1,
    )
    Path(folder, "tokenizer.model").write_bytes(model.getvalue())
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    if added:
        Path(folder, "added_tokens.json").write_text(json.dumps(added))


def rows_by_piece(folder):
    """As `rows_by_token`, for a SentencePiece tokenizer."""
    pieces = sentencepiece.SentencePieceProcessor(model_file=f"{folder}/tokenizer.model")
    ids = {pieces.id_to_piece(index): index for index in range(len(pieces))}
    added = Path(folder, "added_tokens.json")
    ids |= json.loads(added.read_text()) if added.exists() else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tables = torch.cat([model.get_input_embeddings().weight, model.lm_head.weight], 1).detach()
    return {piece: tables[index] for piece, index in ids.items()}
