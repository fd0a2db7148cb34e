"""The shape of a surgery's result: its tensors before any update is added, and side files that agree with them."""

import re
from collections.abc import Mapping

import numpy as np

from weightsurgery.checkpoint import configs, ties
from weightsurgery.checkpoint.documents import Document, edited
from weightsurgery.checkpoint.model import config_of
from weightsurgery.checkpoint.precision import Values
from weightsurgery.checkpoint.tensor import Tensor
from weightsurgery.checkpoint.views import Rows, row_count
from weightsurgery.checkpoint.vocabulary import Table, read_vocabulary
from weightsurgery.methods.plan import Surgery

_CLASSIFIER = re.compile(r"(classifier(\.out_proj|\.1)?|score|classification_head\.out_proj)\.weight")


class Landing:
    def __init__(self, surgery: Surgery, dtype: str | None) -> None:
        self._surgery = surgery
        target, baggage = surgery.target, surgery.baggage
        self.tensors = {**target.tensors, **{alias: surgery.base(alias) for alias in baggage.untied}}
        self._rows: dict[str, Values] = {}
        tables = [
            n for n, t in self.tensors.items() if n in baggage.new_rows or ties.is_token_table(n, t, target.config)
        ]
        for name in tables:
            self._lay_out(name)
        self.tensors |= baggage.whole
        self.files = dict(baggage.files)
        if "config.json" in self.files:
            config = _agreeing(config_of(self.files, "the output"), surgery, dtype)
            if tables and ties.text_setting(target.config, "vocab_size") is not None:
                holder = config if "vocab_size" in config else config.get("text_config", config)
                holder["vocab_size"] = row_count(self.tensors[tables[0]].shape)
            self.files["config.json"] = edited(self.files["config.json"], config)

    def _lay_out(self, name: str) -> None:
        """Put a token table's rows in the order of the output's tokenizer, with the fine-tune's new rows among them."""
        target, baggage = self._surgery.target, self._surgery.baggage
        tensor, new = self.tensors[name], baggage.new_rows.get(name)
        own = Table(row_count(tensor.shape), target.files, target.label)
        count = own.rows
        if own.rows_for(Table(count, baggage.files, "the output")) is not None:
            was, now = read_vocabulary(target.files, target.label), read_vocabulary(baggage.files, "the output")
            count = min(count, now.size) if was and now and now.size < was.size else count  # A pruned vocabulary.
        count = max(count, int(new.ids.max(initial=-1)) + 1 if new else 0)
        rows = own.rows_for(Table(count, baggage.files, "the output"))
        if rows is None and new is None:
            return
        if rows is None:
            rows = np.where(np.arange(count) < own.rows, np.arange(count), -1)
        choices = [(tensor, rows)]
        if new is not None:
            picks = np.full(count, -1)
            picks[new.ids], rows[new.ids] = np.arange(new.ids.size), -1
            choices.append((new.rows, picks))
        self.tensors[name], self._rows[name] = Rows(*choices), rows

    def place(self, name: str, update: Tensor) -> Tensor:
        """An update in the target's order of rows, in the output's."""
        return Rows((update, self._rows[name])) if name in self._rows else update


def _agreeing(config: Document, surgery: Surgery, dtype: str | None) -> Document:
    """The merged config, set right where the output's tensors decide."""
    config = configs.take(config, surgery.target.config, ("dtype", "torch_dtype")) if surgery.target.config else config
    if dtype:
        config = configs.rewritten(config, lambda key, value: dtype if key in ("dtype", "torch_dtype") else value)
    if surgery.baggage.untied:
        config["tie_word_embeddings"] = False
    labels = _label_count(surgery.baggage.whole)
    if labels and labels != len(config.get("id2label") or "01"):  # An adapter brings its head but no label names.
        names = [f"LABEL_{index}" for index in range(labels)]
        named = {
            "id2label": {str(i): name for i, name in enumerate(names)},
            "label2id": {n: i for i, n in enumerate(names)},
        }
        config = configs.take(config, named, ("id2label", "label2id", "num_labels"))
    return config


def _label_count(whole: Mapping[str, Tensor]) -> int | None:
    return next(
        (tensor.shape[0] for name, tensor in whole.items() if _CLASSIFIER.fullmatch(name) and tensor.shape), None
    )
