"""Finds the layers that a torch model uses without calling them, from the source of its forward pass.

A LoRA wraps a layer's call. Code that reads the layer's weight goes round the LoRA, and code that reads another
attribute may not find it on the wrapper.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

# What a wrapper answers as its layer would.
_HARMLESS = ("bias", "in_features", "out_features", "weight.dtype", "weight.device", "weight.shape", "weight.size")
_ONLY_LOOKING = ("isinstance", "hasattr", "len", "type")
_EMBEDDINGS = "get_input_embeddings"


def bypassed_layers(model: Any) -> set[str]:
    """Their names in the model."""
    names = {module: name for name, module in model.named_modules()}
    found = set()
    for module in names:
        kind: type = type(module)
        for path in _uses(kind):
            found |= {
                names[layer] for layer, rest in _resolved(module, path) if not _is_harmless(rest) and layer in names
            }
    return found


def _is_harmless(attributes: tuple[str, ...]) -> bool:
    return any((".".join(attributes) + ".").startswith(harmless + ".") for harmless in _HARMLESS)


def _resolved(module: Any, path: tuple[str, ...], *, inside: bool = False) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Each submodule that a path of attributes leads to, with the attributes that are then read from it."""
    children = [child for name, child in module.named_children() if path and fnmatchcase(name, path[0])]
    if path[:1] == (_EMBEDDINGS,) and path[1:2] == ("weight",):
        children = [module.get_input_embeddings()]
    for child in children:
        yield from _resolved(child, path[1:], inside=True)
    if inside and not children:
        yield module, path


@cache
def _uses(kind: type) -> frozenset[tuple[str, ...]]:
    """The paths from `self` that the forward pass uses other than by calling them. An index is `*`."""
    paths, pending, seen = set[tuple[str, ...]](), ["forward"], {_EMBEDDINGS}
    while pending:
        seen.add(name := pending.pop())
        tree = _parsed(getattr(kind, name, None))
        parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        for node in parents:
            if isinstance(node, ast.Name) and node.id == "self":
                path, user, is_called = _path_from(node, parents)
                if is_called and len(path) == 1 and path[0] not in seen:
                    pending.append(path[0])
                if path and not _only_looks(user) and not (is_called and "weight" not in path):
                    paths.add(path)
    return frozenset(paths)


def _parsed(method: Any) -> ast.AST:
    """Empty for what is not a method with source, and for torch's own."""
    if not inspect.isfunction(method) or method.__module__.startswith("torch."):
        return ast.Pass()
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(method)))
    except (OSError, SyntaxError):
        return ast.Pass()


def _path_from(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> tuple[tuple[str, ...], ast.AST, bool]:
    """The attributes and indices that follow a node, the expression that then uses them, and whether it calls them."""
    path: list[str] = []
    while True:
        parent = parents[node]
        is_called = isinstance(parent, ast.Call) and parent.func is node
        if isinstance(parent, ast.Attribute):
            path.append(parent.attr)
        elif isinstance(parent, ast.Subscript) and parent.value is node:
            path.append("*")
        elif not (is_called and path[-1:] == [_EMBEDDINGS]):
            return tuple(path), parent, is_called
        node = parent


def _only_looks(user: ast.AST) -> bool:
    """Whether an expression only asks what kind of thing a layer is, or whether there is one."""
    if isinstance(user, ast.Call):
        return isinstance(user.func, ast.Name) and user.func.id in _ONLY_LOOKING
    return isinstance(user, ast.Compare | ast.If | ast.BoolOp | ast.UnaryOp)
