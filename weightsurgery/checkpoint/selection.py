"""The user's say in which tensors take part, and under which names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from weightsurgery.errors import nearest, refuse_all

Globs = str | Sequence[str]


def matches(globs: Globs, names: Iterable[str]) -> bool:
    listed = [globs] if isinstance(globs, str) else globs
    return any(name == glob or fnmatchcase(name, glob) for name in (names if listed else ()) for glob in listed)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A glob may use the name that a tensor has in any of the inputs."""

    include: Globs = ()
    exclude: Globs = ()
    copy: Globs = ()
    rename: Mapping[str, str] = field(default_factory=dict)

    def keeps(self, *names: str) -> bool:
        return (not self.include or matches(self.include, names)) and not matches(self.exclude, names)

    def copies(self, *names: str) -> bool:
        return matches(self.copy, names)

    def check(self, *inputs: Iterable[str]) -> None:
        """Refuse a glob or rename that fits no tensor: it is a typing mistake, and would change the result unseen."""
        known = list(dict.fromkeys(name for names in inputs for name in names))
        problems = [
            f"--{option} {glob!r} matches no tensor. Nearest: {nearest(glob, known)}. A glob must fit the whole name."
            for option, globs in (("include", self.include), ("exclude", self.exclude), ("copy", self.copy))
            for glob in ([globs] if isinstance(globs, str) else globs)
            if not matches(glob, known)
        ]
        problems += [
            f"--rename {old}={new} changes nothing: no tensor's name contains {old!r}."
            for old, new in self.rename.items()
            if not any(old in name for name in known)
        ]
        refuse_all(problems)
