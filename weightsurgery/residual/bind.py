"""Binds a residual to its source: gives it the source's names, turns tuned values into updates, and checks the fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from weightsurgery.checkpoint import compare, configs, documents, sidefiles, ties
from weightsurgery.checkpoint.blueprint import blueprint
from weightsurgery.checkpoint.labels import labels_of
from weightsurgery.checkpoint.model import Checkpoint, config_of, is_weight
from weightsurgery.checkpoint.names import homeless
from weightsurgery.checkpoint.pairing import Pairing, in_style_of, look_alikes, nothing_matches, pair, shape_mismatch
from weightsurgery.checkpoint.precision import FLOATS
from weightsurgery.checkpoint.selection import Selection
from weightsurgery.checkpoint.tensor import Tensor, is_matrix
from weightsurgery.checkpoint.views import Difference, Rows, Updated, Zeros, filled_rows, row_count
from weightsurgery.checkpoint.vocabulary import Table
from weightsurgery.errors import SurgeryError, refuse_all, some
from weightsurgery.residual import peft
from weightsurgery.residual.model import NewRows, Residual
from weightsurgery.residual.parents import Claim, wrong_parents
from weightsurgery.residual.updates import Band, LowRank, Update, same_update

NO_TOKENIZERS = ", or give each input its tokenizer so that rows can be matched by token"


def bind(
    residual: Residual, source: Checkpoint, selection: Selection, also_called: Mapping[str, str] | None = None
) -> Residual:
    """The residual in the source's names. `also_called` has the target's names, which globs may use too."""
    return _Binder(residual, source, selection, also_called or {}).run()


def not_floats(tensor: Tensor, original: Tensor) -> str:
    return f"{tensor.label} holds integers, but {original.label} holds floats. It may be quantized."


class _Binder:
    def __init__(
        self, residual: Residual, source: Checkpoint, selection: Selection, also_called: Mapping[str, str]
    ) -> None:
        self.residual, self.source, self.selection, self.also_called = residual, source, selection, also_called
        self.problems: list[str] = []
        self.updates: dict[str, Update] = {}
        self.whole: dict[str, Tensor] = {}
        self.new_rows: dict[str, NewRows] = {}
        self.untied: dict[str, str] = {}
        self.replaced: set[str] = set()
        self.unchanged: set[str] = set()
        self.claims: list[Claim] = []
        self.left_out: set[Literal["tokens", "labels"]] = set()
        """What the side files describe but the selection leaves behind."""
        self.side = residual.side or sidefiles.changes(source.files, residual.origin.files)

    def run(self) -> Residual:
        residual, source = self.residual, self.source
        tuned = in_style_of(replace(residual.origin, tensors=residual.whole), source).tensors
        shapes = {name: Zeros(update) for name, update in residual.updates.items() if isinstance(update, Band)}
        listed = {name: new.rows for name, new in residual.new_rows.items()} | {**residual.updates, **shapes, **tuned}
        theirs = replace(residual.origin, tensors=listed)  # type: ignore[arg-type]
        required = [name for name in (*residual.updates, *residual.new_rows) if self.selection.keeps(name)]
        pairing = pair(theirs, source, self.selection.rename, needed=required or None)
        if not pairing.pairs and (residual.updates or residual.is_checkpoint):
            raise nothing_matches(residual.label, listed, source)
        homes = {name: found[0] for name, found in pairing.pairs.items()}
        homes |= {
            alias: homes.get(stored, stored) for alias, stored in residual.untied.items() if stored in source.tensors
        }
        updates = peft.settle(residual.updates, {n: source.tensors[home] for n, home in homes.items()}, source.config)
        added = []
        for name in sorted(listed, key=lambda name: name in pairing.tied):
            home = homes.get(name)
            names = (name, home or pairing.spell(name), self.also_called.get(home or name, name))
            if not self.selection.keeps(*names):
                self._leave_out(name, theirs.tensors[name], home)
            elif home is not None:
                self._place(name, home, updates.get(name), tuned.get(name), pairing, copy=self.selection.copies(*names))
            elif name in tuned:
                added.append(name)
                self.whole[names[1]] = Updated(tuned[name], updates[name]) if name in updates else tuned[name]  # type: ignore[arg-type]
                self.replaced |= {names[1]} if name in residual.replaced or self.selection.copies(*names) else set()
            else:
                self.problems += homeless([name], residual.label, source, ", fill in with --over,", len(self.problems))
        for name in sorted(source.tensors.keys() - homes.values()) if self.selection.copy else ():
            if self.selection.copies(name, self.also_called.get(name, name)):  # The fine-tune left it as it was.
                self.whole[name] = source.tensors[name]
                self.replaced.add(name)
        self.problems += wrong_parents(residual, self.claims)
        self._check_added(added, theirs, homes)
        self._follow_ties()
        refuse_all(self.problems)
        notes = (
            [f"Matched the names of {residual.label} to {source.label} through {pairing.how}."] if pairing.how else []
        )
        if aliases := [name for name in pairing.tied if pairing.spell(name) not in self.untied]:
            notes.append(f"Took {some(sorted(aliases))} of {residual.label} as tied to {homes[min(aliases)]}.")
        parents = {homes[name]: known for name, known in residual.parents.items() if name in homes}
        return replace(
            residual,
            updates=self.updates,
            whole=self.whole,
            replaced=frozenset(self.replaced),
            new_rows=self.new_rows,
            untied=self.untied,
            parents=parents,
            side=self._side_without_what_was_left_out(),
            notes=tuple(notes),
            is_checkpoint=False,
        )

    def _leave_out(self, name: str, tensor: Tensor, home: str | None) -> None:
        original = self.source.tensors.get(home or "")
        resized = original is None or tensor.shape not in (original.shape, original.shape[::-1], ())
        if original is not None and home and ties.is_token_table(home, original, self.source.config):
            self.left_out |= {"tokens"} if resized or name in self.residual.new_rows else set()
        else:
            labels = len(labels_of(config_of(self.side.after, self.residual.label)))
            is_head = labels > 0 and tensor.shape[:1] in ((labels,), (labels + 1,))
            self.left_out |= {"labels"} if is_head or resized else set()

    def _place(
        self, name: str, home: str, update: Update | None, tuned: Tensor | None, pairing: Pairing, *, copy: bool
    ) -> None:
        original = self.source.tensors[home]
        if tuned is not None and isinstance(update, Tensor):  # PEFT saves a resized embedding beside its factors.
            fits = update.shape == tuned.shape and not compare.same_values(tuned, original)
            tuned, update = (Updated(tuned, update), None) if fits else (None, update)
        if tuned is not None and (copy or name in self.residual.replaced):
            self.whole[home] = tuned
            self.replaced.add(home)
            return
        if tuned is not None and is_weight(home, original) and tuned.dtype not in FLOATS:
            self.problems.append(not_floats(tuned, original))
        if not is_weight(home, original):
            return
        new = self.residual.new_rows.get(name)
        if tuned is not None:
            update, new = self._difference(home, tuned, original)
        elif update is not None:
            update = self._checked(name, update, original)
        if copy and (new or isinstance(update, Band)):
            self.problems.append(
                f"--copy needs the tuned {home} whole, which a residual lacks. Use `ws apply`, then --tuned."
            )
        elif copy and isinstance(update, Tensor):
            self.whole[home] = Updated(original, update)
            self.replaced.add(home)
            return
        for place in pairing.pairs.get(name, [home]):
            if isinstance(update, LowRank) and update.layer and isinstance(earlier := self.updates.get(place), LowRank):
                self.updates[place] = LowRank.stacked([update, earlier])  # PEFT merges both into the tied weight.
            elif name in self.residual.untied or (name in pairing.tied and self._comes_apart(name, place, update)):
                self.untied[pairing.spell(name)] = place
                place, update = pairing.spell(name), update or Zeros(original)
            if update is None:
                self.unchanged.add(place)
            else:
                self.updates.setdefault(place, update)
            if new is not None:
                self.new_rows[place] = new

    def _comes_apart(self, alias: str, stored: str, update: Update | None) -> bool:
        """Whether the fine-tune gave its own values to a name that the source ties to `stored`."""
        if ties.text_setting(self.residual.origin.config, "tie_word_embeddings") is False:
            return True
        if stored in self.updates or stored in self.unchanged:
            return not same_update(update, self.updates.get(stored))
        return update is not None and self._saved_apart(alias)

    def _saved_apart(self, name: str) -> bool:
        """PEFT trains a copy of each module in `modules_to_save`, which is no longer tied to anything."""
        settings, module = peft.settings_of(self.residual.origin), name.rpartition(".")[0]
        listed = settings.get("modules_to_save") or []
        return not settings.get("ensure_weight_tying") and any(module.endswith(str(ending)) for ending in listed)

    def _difference(self, name: str, tuned: Tensor, original: Tensor) -> tuple[Tensor | None, NewRows | None]:
        new, table = None, ties.is_token_table(name, original, self.source.config)
        if table and row_count(tuned.shape) * original.size == row_count(original.shape) * tuned.size:
            theirs = Table(row_count(tuned.shape), self.residual.origin.files, self.residual.label)
            rows = theirs.rows_for(Table(row_count(original.shape), self.source.files, self.source.label))
            if rows is not None:
                ids = np.setdiff1d(np.arange(theirs.rows), rows)
                new = NewRows(ids, Rows((tuned, ids))) if ids.size else None
                tuned = filled_rows(tuned, rows, original)
        if tuned.shape != original.shape:
            remedy = NO_TOKENIZERS if table and len(original.shape) > 1 else ""
            remedy += f", or take the tuned one with --copy {name!r}"
            self.problems.append(shape_mismatch(name, original, self.source.label, tuned, self.residual.label, remedy))
            return None, None
        return None if compare.same_values(tuned, original) else Difference(tuned, original), new

    def _checked(self, name: str, update: Update, original: Tensor) -> Update:
        if isinstance(update, Band) and not update.shape and is_matrix(original.shape):
            return replace(update, shape=original.shape)
        if update.shape != original.shape:
            self.problems.append(shape_mismatch(name, original, self.source.label, update, self.residual.label))
        else:
            self.claims.append((name, original, update))
        return update

    def _check_added(self, added: Sequence[str], theirs: Checkpoint, homes: Mapping[str, str]) -> None:
        """A tensor that only seems new would leave its real counterpart untuned."""
        weights = [name for name in added if is_weight(name, theirs.tensors[name])]
        self.problems += [
            f"{name} of {theirs.label} has no counterpart by name, but seems to be {mine} of "
            f"{self.source.label}. Match them with --rename OLD=NEW, or install transformers, which knows its models' "
            f"renames. If it is a new tensor, say so with --copy {name!r}."
            for name, mine in look_alikes(weights, theirs, self.source, homes.values(), certain=True).items()
            if not self.selection.copies(name) and (self.residual.is_checkpoint or self.residual.side is None)
        ]
        # A counter or mask comes along only with a new module of its own.
        modules = {name.rpartition(".")[0] for name, tensor in self.whole.items() if is_weight(name, tensor)}
        self.whole = {n: t for n, t in self.whole.items() if n.rpartition(".")[0] in modules or n in self.replaced}

    def _follow_ties(self) -> None:
        """An update goes to every stored name of a tied tensor, unless the fine-tune itself set them apart."""
        for name in [name for name in self.updates if name in self.source.tensors]:
            tensor, apart = self.source.tensors[name], self._saved_apart(name)
            twins = ties.twins(self.source, name)
            for twin in twins:
                self.updates.setdefault(twin, Zeros(tensor) if apart or twin in self.unchanged else self.updates[name])
            config = self.source.config
            if apart and not twins and ties.ties_embeddings(config) and ties.is_token_table(name, tensor, config):
                alike = [other for other, saved in self.residual.whole.items() if saved.shape[1:] == tensor.shape[1:]]
                if sum(map(self._saved_apart, alike)) < 2:
                    self._untie_head(name, tensor)

    def _untie_head(self, name: str, tensor: Tensor) -> None:
        plan = blueprint(self.source.config)
        if plan is None:
            raise SurgeryError(
                f"{self.residual.label} trained {name} apart from the output head that {self.source.label} ties to it, "
                "and naming that head needs transformers. In weightsurgery's folder, run: pip install '.[train]'"
            )
        for alias in sorted(plan.tied(name)):
            self.untied[alias], self.updates[alias] = name, Zeros(tensor)

    def _side_without_what_was_left_out(self) -> sidefiles.SideChange:
        """Labels must not travel without their head, nor new tokens without their rows."""
        tokens, labels = "tokens" in self.left_out, "labels" in self.left_out
        gone = sidefiles.tokenizer_of({**self.side.before, **self.side.after}) if tokens else {}
        before, after = (
            {n: data for n, data in files.items() if n not in gone} for files in (self.side.before, self.side.after)
        )
        for name in after.keys() & {"config.json", "generation_config.json"} if self.left_out else ():
            was, now = (documents.parse(files.get(name, b"{}"), name) for files in (before, after))
            keys = [key for key in now if tokens and key.endswith("_token_id")]
            keys += [*configs.TASK, "architectures", "learnt_rows"] if labels else []
            after[name] = documents.readable(configs.take(now, was, tuple(keys)))
        return sidefiles.SideChange(before, after)
