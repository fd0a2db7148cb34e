"""Reads text samples: JSON Lines, or plain text with one a line."""

import json
from pathlib import Path

from weightsurgery import SurgeryError
from weightsurgery.toolkit import read_small, refuse_all

Sample = str | list[dict[str, str]]
"""A text, or a chat's messages."""


def read_samples(path: Path) -> list[Sample]:
    """The file's samples without repeats, which would otherwise lie on both sides of the hold-out."""
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx") or path.is_dir():
        raise SurgeryError(
            f"{path} must be JSON Lines of `prompt`, `text` or `messages`, or text with one sample a line."
        )
    try:
        text = read_small(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise SurgeryError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    lines = {number: line for number, line in enumerate(text.replace("\r\n", "\n").split("\n"), 1) if line.strip()}
    is_json_lines = path.suffix.lower() in (".jsonl", ".json", ".ndjson") or text.lstrip().startswith('{"')
    if not is_json_lines:
        return list(dict.fromkeys(lines.values()))
    samples, problems = {}, []
    for number, line in lines.items():
        try:
            sample = _sample(json.loads(line))
            samples[json.dumps(sample)] = sample
        except (ValueError, RecursionError) as error:
            problems.append(f"Line {number} of {path} is not a sample: {error}.")
    refuse_all(problems)
    return list(samples.values())


def _sample(record: object) -> Sample:
    given = [record[key] for key in ("prompt", "text", "messages") if key in record] if isinstance(record, dict) else []
    if len(given) != 1:
        raise ValueError("it needs one JSON object with one of `prompt`, `text` and `messages`")
    (sample,) = given
    if isinstance(sample, str) and sample.strip():
        return sample
    if isinstance(sample, list) and all(map(_is_message, sample)):
        while sample and sample[-1]["role"] == "assistant":  # The teacher writes the answer.
            sample = sample[:-1]
        if sample:
            return sample
    raise ValueError("it is empty, or is neither text nor a list of `role` and `content`")


def _is_message(turn: object) -> bool:
    return isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))
