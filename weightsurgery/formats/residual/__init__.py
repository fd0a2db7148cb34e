"""The residual file, format version 1. docs/formats.md is its specification."""

from weightsurgery.formats.format import Format
from weightsurgery.formats.residual.reader import read, recognises
from weightsurgery.formats.residual.writer import ResidualSink

FORMAT = Format("residual", recognises, read, ResidualSink)
