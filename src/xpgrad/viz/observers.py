"""`Observer`: a `with` block that sees each op, module call and backward pass of its thread."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from typing import Any, Self

from xpgrad.autodiff import backward
from xpgrad.autodiff.multiple_results import ResultCotangents
from xpgrad.autodiff.reverse import Node, ReverseTrace
from xpgrad.compiler.frontend.compiled import Compiled
from xpgrad.compiler.loops.entry import NativeLoop
from xpgrad.core.boxes import Value
from xpgrad.core.op import Op
from xpgrad.core.trees import tree_leaves
from xpgrad.core.user_code import UNKNOWN_LINE, SourceLine, user_line
from xpgrad.dropin.lift import callees
from xpgrad.nn.hooks import Hooked
from xpgrad.ops import linear, reductions
from xpgrad.ops.checks import UncertainCotangent
from xpgrad.ops.indexing import Cell, SparseCotangent
from xpgrad.ops.sparse import RowGradient
from xpgrad.tensors.tensor import Tensor
from xpgrad.viz.patching import intercept

Call = Callable[..., Any]

POINTS = {
    "on_op": (Op, "__call__"),
    "on_node": (ReverseTrace, "process"),
    "on_module": (Hooked, "__call__"),
    "on_compiled": (Compiled, "__call__"),
    "on_backward": (backward, "pull_back"),
    "on_hot_loop": (NativeLoop, "advance"),
    "on_scipy": (callees, "_call_scipy"),
    "on_matmul": (linear, "reshaped_matmul"),
    "on_stack": (linear, "stack"),
    "on_mean": (reductions, "mean"),
}


_observers: ContextVar[tuple["Observer", ...]] = ContextVar("observers", default=())


def _notify(point: str, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    for observer in _observers.get():
        if hasattr(observer, point):
            call = partial(getattr(observer, point), call)
    return call(*args, **kwargs)


_WRAPPERS = {point: partial(_notify, point) for point in POINTS}


class Observer:
    """A subclass defines some of the methods in `POINTS`, which wrap functions of the engine.

    Each method gets the wrapped function and its arguments, and must call that function.
    """

    def __enter__(self) -> Self:
        if self in _observers.get():
            raise RuntimeError(f"This {type(self).__name__}() block is open already.")
        _observers.set((*_observers.get(), self))
        self._count(1)
        return self

    def __exit__(self, *exception: object) -> None:
        self._count(-1)
        _observers.set(tuple(each for each in _observers.get() if each is not self))

    def on_compiled(self, call: Call, compiled: Compiled, /, *args: Any, **kwargs: Any) -> Any:
        """Generated code has no ops to see, so the plain function runs in its place."""
        return compiled.__wrapped__(*args, **kwargs)

    def _count(self, change: int) -> None:
        for point, (owner, name) in POINTS.items():
            if hasattr(self, point):
                intercept(owner, name, _WRAPPERS[point], change)


def watching_rules(wrapper: Call, options: dict[str, Any]) -> dict[str, Any]:
    """`pull_back`'s options, with `wrapper(rule, node, g, saved, parents)` around each step."""
    return {**options, "rule": partial(wrapper, options.get("rule") or backward.apply_rule)}


def unwrapped(cotangent: Any) -> Value:
    """The array inside a cotangent, whichever wrapper the backward pass has put around it."""
    wrappers = Cell, ResultCotangents, RowGradient, SparseCotangent, UncertainCotangent
    return cotangent.value if isinstance(cotangent, wrappers) else cotangent


def tensors_in(out: Any) -> list[Tensor]:
    """The tensors that a module returned, also as the fields of a dataclass."""
    found = []
    for x in tree_leaves(out):
        if isinstance(x, Tensor):
            found.append(x)
        elif is_dataclass(x) and not isinstance(x, type):
            parts = tree_leaves([getattr(x, each.name, None) for each in fields(x)])
            found += [part for part in parts if isinstance(part, Tensor)]
    return found


def name_of(op: Op) -> str:
    """The op's name, or for a `custom_vjp` or the like, the name of the user's function."""
    return getattr(getattr(op, "call", None), "name", op.name)


@dataclass(eq=False)
class Note:
    """What observers keep on a node of the tape. It lives as long as the node."""

    line: SourceLine = field(default_factory=lambda: user_line() or UNKNOWN_LINE)
    record: Any = None
    parents: list[Any] | None = None  # a copy, since backward clears `node.parents`
    name: str = ""  # the parameter's name, if the node is a parameter
    variable: str = ""  # the first of the user's variables that held the node's value


def note_on(node: Node) -> Note:
    if not hasattr(node, "note"):
        node.note = Note()
    return node.note


class ModuleNames:
    """The dotted names of modules, from the outermost one that was called."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, str]] = {}  # holds modules, so no id is reused

    def learn(self, module: Any) -> bool:
        """Name the module and its parts, and say whether it was new."""
        if id(module) in self._known:
            return False
        self._known |= {id(part): (part, name) for name, part in module.named_modules()}
        return True

    def of(self, module: Any) -> str:
        self.learn(module)
        return self._known[id(module)][1]
