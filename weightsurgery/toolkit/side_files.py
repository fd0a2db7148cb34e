"""Reading and editing a model's side files."""

from weightsurgery.documents import Document
from weightsurgery.model import configs
from weightsurgery.model.model import Model
from weightsurgery.model.tokenizer_files import tokenizer_of


def json_side_file(model: Model, name: str) -> Document:
    """The document in one of the model's side files; empty if it has no such file."""
    return configs.document_in(model.files, name, model.label)


def has_tokenizer(model: Model) -> bool:
    return bool(tokenizer_of(model.files))


def with_labels_of(config: Document, donor: Document) -> Document:
    """`config` with the labels and the problem type of `donor`'s head."""
    return configs.take(config, donor, configs.TASK)
