"""A whole model: a file, a folder, a Hub id or a state dict."""

from weightsurgery.formats.checkpoint.writer import CheckpointSink
from weightsurgery.formats.format import Format

FORMAT = Format("checkpoint", sink=CheckpointSink)
