"""PEFT's LoRA adapters, with the meaning that the live PEFT model gives them."""

from weightsurgery.formats.format import Format
from weightsurgery.formats.peft.reader import read, recognises
from weightsurgery.formats.peft.writer import PeftSink

FORMAT = Format("peft", recognises, read, PeftSink)
