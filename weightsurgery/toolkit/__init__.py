"""What a package that builds on weightsurgery needs besides the commands. docs/python.md lists it.

`toolkit.detr` and `toolkit.samo` describe those two detectors' checkpoints.
"""

from weightsurgery import documents
from weightsurgery.documents import Document
from weightsurgery.engine.machine import machine_memory
from weightsurgery.engine.progress import progress_bar
from weightsurgery.engine.staging import Destination
from weightsurgery.errors import nearest, refuse_all, some, unknown_keys
from weightsurgery.formats.checkpoint.reader import ModelLike
from weightsurgery.formats.destination import destination as model_destination
from weightsurgery.formats.destination import user_path
from weightsurgery.formats.folder import read_small
from weightsurgery.formats.registry import FineTuneLike as ResidualLike
from weightsurgery.formats.registry import the_finetune
from weightsurgery.formats.yaml_file import read_yaml
from weightsurgery.model.configs import Files
from weightsurgery.model.record import RECORD_KEY, record
from weightsurgery.ops.in_memory import low_rank_residual, moved_model, moved_residual, moved_side_files
from weightsurgery.options import PathLike, finite_scale, one_of
from weightsurgery.toolkit.hardware import run_in_threads, torch_device
from weightsurgery.toolkit.side_files import has_tokenizer, json_side_file, with_labels_of

__all__ = [
    "RECORD_KEY",
    "Destination",
    "Document",
    "Files",
    "ModelLike",
    "PathLike",
    "ResidualLike",
    "documents",
    "finite_scale",
    "has_tokenizer",
    "json_side_file",
    "low_rank_residual",
    "machine_memory",
    "model_destination",
    "moved_model",
    "moved_residual",
    "moved_side_files",
    "nearest",
    "one_of",
    "progress_bar",
    "read_small",
    "read_yaml",
    "record",
    "refuse_all",
    "run_in_threads",
    "some",
    "the_finetune",
    "torch_device",
    "unknown_keys",
    "user_path",
    "with_labels_of",
]
