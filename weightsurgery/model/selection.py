"""The user's say in which tensors take part, and under which names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any

from weightsurgery.errors import nearest, refuse_all
from weightsurgery.options import Globs


def matches(globs: Globs, names: Iterable[str]) -> bool:
    listed = [globs] if isinstance(globs, str) else globs
    return bool(listed) and any(name == glob or fnmatchcase(name, glob) for name in names for glob in listed)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which tensors a job works on. A glob may use the name that a tensor has in any of the inputs."""

    include: Globs = ()
    exclude: Globs = ()
    copy: Globs = ()
    rename: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Selection":
        """The one that a command's options ask for."""
        return cls(**{item.name: options[item.name] for item in fields(cls) if options.get(item.name)})

    @property
    def has_globs(self) -> bool:
        return bool(self.include or self.exclude or self.copy)

    def keeps(self, *names: str) -> bool:
        return (not self.include or matches(self.include, names)) and not matches(self.exclude, names)

    def copies(self, *names: str) -> bool:
        return matches(self.copy, names)

    def check(self, *inputs: Iterable[str]) -> None:
        """Refuse a glob or rename that fits no tensor: it is a typing mistake, and would change the result unseen."""
        if not self.has_globs and not self.rename:
            return
        known = list(dict.fromkeys(name for names in inputs for name in names))
        problems = [
            f"--{option} {glob!r} matches no tensor. Nearest: {nearest(glob, known)}. A glob must fit the whole name, "
            "and a tied weight goes by the name that a file stores."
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
