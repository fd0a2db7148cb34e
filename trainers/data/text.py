"""The text files of a data set: labels and lists of images."""

from pathlib import Path

from weightsurgery import SurgeryError
from weightsurgery.toolkit import read_small


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, by their numbers."""
    try:
        text = read_small(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SurgeryError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    return {number: line.strip() for number, line in enumerate(text.splitlines(), 1) if line.strip()}
