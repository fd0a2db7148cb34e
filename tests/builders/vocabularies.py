"""Tiny tokenizers, and models saved with them."""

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
