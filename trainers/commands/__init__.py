"""The trainers' commands, which join `ws` through an entry point. Until one runs, this imports only click."""

from trainers.commands import data, evaluation, refine, train

COMMANDS = (train.train, data.data, evaluation.evaluate, evaluation.detect, evaluation.sweep, refine.refine)
