"""Nested tuples, lists and dicts as a flat list of leaves and a hashable structure. None has no leaves."""

from collections.abc import Iterable, Iterator
from typing import Any

Structure = Any
_LEAF = "*"
_NODE_TYPES = tuple, list, dict, type(None)


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _collect_leaves((tree,), leaves)[0]


def _collect_leaves(trees: Iterable[Any], leaves: list[Any]) -> tuple[Structure, ...]:
    structures: list[Structure] = []
    for tree in trees:
        if not issubclass(type(tree), _NODE_TYPES):  # faster than isinstance, which also looks up `__class__`
            leaves.append(tree)
            structures.append(_LEAF)
        elif isinstance(tree, (tuple, list)):
            structures.append((type(tree), None, _collect_leaves(tree, leaves)))
        else:
            structures.append(None if tree is None else (dict, tuple(tree), _collect_leaves(tree.values(), leaves)))
    return tuple(structures)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build_tree(structure, iter(leaves))


def _build_tree(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is _LEAF:
        return next(leaves)
    if structure is None:
        return None
    kind, keys, children = structure
    items = [next(leaves) if child is _LEAF else _build_tree(child, leaves) for child in children]
    if keys is not None:
        return dict(zip(keys, items, strict=True))
    return kind(items) if kind is tuple or not hasattr(kind, "_make") else kind._make(items)


def flatten_like(name: str, tree: Any, structure: Structure) -> list[Any]:
    """The leaves of `tree` in the order of `structure`. None for a subtree gives None for each of its leaves."""
    if structure is _LEAF:
        return [tree]
    if structure is None and tree is None:
        return []
    _, keys, children = structure or (None, None, ())
    if tree is None:
        items = [None] * len(children)
    elif keys is not None and isinstance(tree, dict) and tree.keys() == set(keys):
        items = [tree[key] for key in keys]
    elif structure and keys is None and isinstance(tree, (tuple, list)) and len(tree) == len(children):
        items = list(tree)
    else:
        raise ValueError(f"{name} has the structure {_describe(flatten(tree)[1])}; expected {_describe(structure)}")
    return [leaf for item, child in zip(items, children, strict=True) for leaf in flatten_like(name, item, child)]


def list_subclasses(structure: Structure) -> list[type]:
    """The types of the nodes that are no plain tuples, lists or dicts, such as named tuples."""
    if structure is None or structure is _LEAF:
        return []
    nested = [kind for child in structure[2] for kind in list_subclasses(child)]
    return nested if structure[0] in _NODE_TYPES else [structure[0], *nested]


def _describe(structure: Structure) -> str:
    return repr(unflatten(structure, iter(lambda: _LEAF, None))).replace(repr(_LEAF), "array")
