"""Trees: nested tuples, lists and dicts. None is an empty tree; all else is a leaf."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

Tree: TypeAlias = Any
BRANCHES = (tuple, list, dict)  # tested by type: `isinstance` would ask a tensor for `__class__`


def _never(node: Tree) -> bool:
    return False


def tree_map(
    function: Callable[..., Any],
    tree: Tree,
    *others: Tree,
    is_leaf: Callable[[Any], bool] = _never,
) -> Any:
    """Apply `function` to each leaf, and to the matching items of the other trees."""
    if tree is None and not is_leaf(tree):
        return None
    if not issubclass(type(tree), BRANCHES) or is_leaf(tree):
        return function(tree, *others)
    for other in others:
        if not _alike(tree, other):
            raise ValueError(f"Expected {_outline(tree)}, but got {_outline(other)}.")
    keys = tree if isinstance(tree, dict) else range(len(tree))
    children = []
    for key in keys:
        matching = [other[key] for other in others] if others else ()
        children.append(tree_map(function, tree[key], *matching, is_leaf=is_leaf))
    if isinstance(tree, dict):
        return dict(zip(tree, children, strict=True))
    if hasattr(tree, "_fields"):
        return type(tree)(*children)
    return children if isinstance(tree, list) else tuple(children)


def tree_leaves(tree: Tree) -> list[Any]:
    if not issubclass(type(tree), BRANCHES):
        return [] if tree is None else [tree]
    leaves: list[Any] = []
    for child in tree.values() if isinstance(tree, dict) else tree:
        if issubclass(type(child), BRANCHES):
            leaves += tree_leaves(child)
        elif child is not None:
            leaves.append(child)
    return leaves


def tree_fill(tree: Tree, leaves: Iterable[Any]) -> Any:
    """A tree of the same structure, with these leaves."""
    remaining = iter(leaves)
    return tree_map(lambda _: next(remaining), tree)


def _alike(tree: Tree, other: Tree) -> bool:
    if isinstance(tree, dict):
        return isinstance(other, dict) and tree.keys() == other.keys()
    return isinstance(other, tuple | list) and len(other) == len(tree)


def _outline(node: Tree) -> str:
    if isinstance(node, dict):
        return f"a dict with keys {list(node)}"
    if isinstance(node, tuple | list):
        return f"a {type(node).__name__} of length {len(node)}"
    return f"a single {type(node).__name__}"
