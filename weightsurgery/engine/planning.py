"""Makes the plan for a target with a delta on it: the result's tensors, and side files that agree with them.

The result stays the target's kind of model. Its layout and settings change only as its new tensors, tokens, labels
and ties require.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from weightsurgery.delta.delta import Delta
from weightsurgery.delta.finetune import NewRows
from weightsurgery.delta.low_rank import AdapterLayer
from weightsurgery.documents import Document
from weightsurgery.engine.plan import Output, Plan
from weightsurgery.engine.work import PlannedUpdate
from weightsurgery.model import configs, labels, side_files, ties
from weightsurgery.model.configs import Files
from weightsurgery.model.model import Model
from weightsurgery.model.roles import is_class_head
from weightsurgery.model.structure import Structure
from weightsurgery.model.vocabulary import Table, read_vocabulary
from weightsurgery.model.weight import Role, Weight
from weightsurgery.tensors.rows import pick_rows, row_count


def plan_for(
    delta: Delta,
    updates: Mapping[str, PlannedUpdate],
    record: Document,
    stem: str,
    exact: Collection[str] = (),
    layers: Mapping[str, AdapterLayer] | None = None,
) -> Plan:
    """`updates` are what a method made of the delta's own, by the same names and in the target's order of rows.

    `exact` and `layers` give the outputs' fields of those names.
    """
    target, structure = delta.model, delta.structure
    untied = {name: structure.named[name].root for name in sorted(delta.untied)}
    outputs = {}
    for name in (*structure.weights, *untied):
        weight, entry = structure.named[name], delta.weights.get(name)
        if entry and entry.replacement:
            outputs[name] = Output(entry.replacement)
            continue
        new_rows, layer = entry.new_rows if entry else None, (layers or {}).get(name)
        outputs[name] = Output(weight.tensor, weight, updates.get(name), None, new_rows, name in exact, layer)
        if weight.role is Role.TOKEN_TABLE or outputs[name].new_rows:
            outputs[name] = _with_tokens(outputs[name], target, delta.files)
    added = Structure.of(target.label, delta.added, {}, split=False, on_disk=True)
    outputs |= {name: Output(weight.tensor) for name, weight in added.weights.items()}

    layout, config = structure.layout, configs.config_of(delta.files, "the output")
    if untied:
        layout, config = ties.untied(structure, config or target.config)
    files = configs.with_config(delta.files, _agreeing(config, outputs, structure))
    return Plan(
        target,
        outputs,
        {**layout, **added.layout},
        record,
        stem,
        files,
        side_files.changes(target.files, delta.files),
        untied,
        frozenset(delta.saved_whole),
        name=delta.finetune.name,
        inputs=(*target.paths, *delta.finetune.origin.paths),
        opened=delta.opened,
        claims=delta.claims,
        notes=delta.notes,
    )


def _with_tokens(output: Output, target: Model, files: Files) -> Output:
    """A token table with its rows in the order of the output's tokenizer, and the fine-tune's new rows among them."""
    own, new = Table(row_count(output.base.shape), target.files, target.label), output.new_rows
    count = _row_count(own, files, new)
    rows = own.rows_for(Table(count, files, "the output"))
    if rows is None and new is None:
        return output
    if rows is None:
        rows = np.where(np.arange(count) < own.rows, np.arange(count), -1)
    choices = [(output.base, rows)]
    if new is not None:
        picks = np.full(count, -1)
        picks[new.ids], rows[new.ids] = np.arange(new.ids.size), -1
        choices.append((new.rows, picks))
    return replace(output, base=pick_rows(*choices), rows=rows)


def _row_count(own: Table, files: Files, new: NewRows | None) -> int:
    count = own.rows
    if own.rows_for(Table(count, files, "the output")) is not None:
        was, now = read_vocabulary(own.files, own.label), read_vocabulary(files, "the output")
        if was and now and now.size < was.size:  # The vocabulary was pruned.
            count = min(count, now.size)
    return count if new is None else max(count, int(new.ids.max(initial=-1)) + 1)


def _agreeing(config: Document, outputs: Mapping[str, Output], target: Structure) -> Document:
    """The merged config, set right where the output's tensors decide."""
    if target.config:
        config = configs.take(config, target.config, ("dtype", "torch_dtype"))
    table = next((weight for weight in target.weights.values() if weight.role is Role.TOKEN_TABLE), None)
    if table is not None:
        config = _with_vocabulary_size(config, target.config, table, row_count(outputs[table.name].base.shape))
    brought = [each.base for name, each in outputs.items() if each.original is None and _is_last_layer(name, each)]
    return labels.fitting(config, brought[-1].shape[0]) if len({head.shape[0] for head in brought}) == 1 else config


def _is_last_layer(name: str, output: Output) -> bool:
    return is_class_head(name) and len(output.base.shape) == 2 and ("classif" in name or "score" in name)


def _with_vocabulary_size(config: Document, target: Document, table: Weight, rows: int) -> Document:
    """Wherever the target's config states the size of its table."""
    if target.get("vocab_size") == row_count(table.shape):
        config = config | {"vocab_size": rows}
    if inner := configs.text_config(config):
        return config | {configs.TEXT: _with_vocabulary_size(inner, configs.text_config(target), table, rows)}
    return config
