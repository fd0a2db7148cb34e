"""Everything that tests build their inputs with, and the references that they share."""

from tests.builders import papers
from tests.builders.adapters import train_adapter
from tests.builders.checks import assert_same, assert_same_outputs, outputs, refused, reloaded
from tests.builders.devices import every_device, shrink_panels
from tests.builders.files import MOVE, load, save, save_folder, snapshot, trio
from tests.builders.models import shaken, tied_llama, tiny_gpt2, tiny_llama, tiny_vit
from tests.builders.routes import both_ways, move
from tests.builders.states import SHAPES, nudged, prefixed, summed, tuned_as, weights, with_spectrum
from tests.builders.vocabularies import WORDS, rows_by_token, word_tokenizer, write_model

__all__ = [
    "MOVE",
    "SHAPES",
    "WORDS",
    "assert_same",
    "assert_same_outputs",
    "both_ways",
    "every_device",
    "load",
    "move",
    "nudged",
    "outputs",
    "papers",
    "prefixed",
    "refused",
    "reloaded",
    "rows_by_token",
    "save",
    "save_folder",
    "shaken",
    "shrink_panels",
    "snapshot",
    "summed",
    "tied_llama",
    "tiny_gpt2",
    "tiny_llama",
    "tiny_vit",
    "train_adapter",
    "trio",
    "tuned_as",
    "weights",
    "with_spectrum",
    "word_tokenizer",
    "write_model",
]
