"""Describes a bank: its residuals, and the side files that it holds."""

from pathlib import Path

from weightsurgery.diagnostics import side_files
from weightsurgery.diagnostics.report import Report, SideFile
from weightsurgery.formats.bank import BankManifest
from weightsurgery.formats.checkpoint.reader import open_weights


def describe_bank(folder: Path) -> Report:
    """From the manifest and the headers of the bank's files."""
    bank, name = BankManifest.read(folder), folder.absolute().name
    held = [SideFile(file, "the source") for file in side_files.of_bank_source(bank)]
    members = []
    for residual, entry in bank.residuals.items():
        files = side_files.in_residual(open_weights(folder / entry["file"], "residual"))
        held += [SideFile(file, residual) for file in files]
        members.append({"name": residual, "side_files": files})
    summary = f"{name} is a bank of {bank.source['name']}, with {len(members)} residuals and {len(held)} side files."
    about = {"name": name, "parent": {"name": bank.source["name"]}, "members": members}
    return Report("bank", (name,), summary, side_files=tuple(held), about=about)
