"""Finds the syntax tree of a function, and the variables that are live in its loops.

A file may have changed since it was imported. So its tree counts only if compiling it again gives
the very code that is running.
"""

import __future__

import ast
import functools
import linecache
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from xpgrad.compiler.loops.ir import UnsupportedError

Definition = ast.FunctionDef | ast.Lambda
Names = frozenset[str]

COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, *COMPREHENSIONS


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


@functools.lru_cache(maxsize=32)
def _compiled(text: str, flags: int, line: int | None) -> tuple[ast.Module, set[CodeType]]:
    """With a `line`, only the statement around it is compiled, as a notebook does."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        if line is not None:
            tree.body = [x for x in tree.body if line <= (x.end_lineno or 0)][:1]
        return tree, set(_codes(compile(tree, "", "exec", flags, dont_inherit=True)))


def contains(node: Any, line: int, column: int) -> bool:
    return (node.lineno, node.col_offset) <= (line, column) < (node.end_lineno, node.end_col_offset)


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(x.lineno for x in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    if not isinstance(node, ast.Lambda) or (code.co_name, code.co_firstlineno) != (
        "<lambda>",
        node.lineno,
    ):
        return False
    parts: list[Any] = [x for x in own_nodes([node.body]) if isinstance(x, ast.expr)]
    spans = {(x.lineno, x.end_lineno, x.col_offset, x.end_col_offset) for x in parts}
    return not spans.isdisjoint(code.co_positions())


@functools.lru_cache(maxsize=256)
def _definition(code: CodeType, text: str) -> Definition | None:
    flags = code.co_flags & __future__.annotations.compiler_flag
    for line in (None, code.co_firstlineno):
        try:
            tree, codes = _compiled(text, flags, line)
        except SyntaxError:
            continue
        found: list[Any] = [x for x in ast.walk(tree) if code in codes and _defines(x, code)]
        if len(found) == 1:
            return found[0]
    return None


@functools.lru_cache(maxsize=256)
def definition(code: CodeType, filename: str) -> Definition:
    text = "".join(linecache.getlines(filename))
    if filename == "<string>" and sys.argv[:1] == ["-c"] and len(sys.argv) <= len(sys.orig_argv):
        text = sys.orig_argv[-len(sys.argv)]  # the program that `python -c` was given
    if (found := _definition(code, text)) is None:
        raise UnsupportedError(f"the source of {code.co_name} is missing, or has changed")
    return found


def find_loop(function: Definition, line: int, column: int, is_for: bool) -> tuple[Any, bool]:
    """The loop whose header is the instruction at this position, and whether its test has passed.

    Up to Python 3.13, a while loop repeats its test at the bottom, and jumps back to its body.
    """
    nodes: list[Any] = [x for x in ast.walk(function) if hasattr(x, "end_col_offset")]
    around = [x for x in nodes if contains(x, line, column)]
    loops = [x for x in around if isinstance(x, ast.For | ast.While)]
    if loops and not any(isinstance(x, COMPREHENSIONS) for x in around):
        loop = loops[-1]
        starts = [(x.lineno, x.col_offset) for x in (loop, getattr(loop, "iter", loop))]
        if is_for and isinstance(loop, ast.For) and (line, column) in starts:
            return loop, False
        has_handler = any(isinstance(x, ast.Try | ast.TryStar | ast.With) for x in ast.walk(loop))
        if not is_for and isinstance(loop, ast.While) and not has_handler:
            if contains(loop.test, line, column) or contains(loop.body[0], line, column):
                return loop, contains(loop.body[0], line, column)
            if (line, column) in starts and isinstance(loop.test, ast.Constant):
                return loop, False
    raise UnsupportedError("it is a comprehension, or a while loop with try or with")


def is_test_of(loop: ast.While, line: int, column: int) -> bool:
    return contains(loop.test, line, column) or (line, column) == (loop.lineno, loop.col_offset)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and those below them, without entering another scope."""
    for node in nodes:
        yield node
        if not isinstance(node, _SCOPES):
            yield from own_nodes(ast.iter_child_nodes(node))


def assigned(nodes: Iterable[ast.AST]) -> Names:
    own = list(own_nodes(nodes))
    names = [x.id for x in own if isinstance(x, ast.Name) and not isinstance(x.ctx, ast.Load)]
    names += [(x.asname or x.name).partition(".")[0] for x in own if isinstance(x, ast.alias)]
    return frozenset(names + [x.name for x in own if isinstance(x, ast.FunctionDef | ast.ClassDef)])


def mentioned(*nodes: ast.AST) -> Names:
    """The names in these nodes, apart from the parameters and targets of inner scopes."""
    names: set[str] = set()
    for node in nodes:
        inner = mentioned(*ast.iter_child_nodes(node))
        if isinstance(node, COMPREHENSIONS):
            inner -= assigned(part.target for part in node.generators)
            inner |= mentioned(node.generators[0].iter)
        elif isinstance(node, Definition):
            inner -= {x.arg for x in node.args.args}
            inner |= mentioned(node.args, *getattr(node, "decorator_list", ()))
        names |= {node.id} if isinstance(node, ast.Name) else inner
    return frozenset(names)


def _bound(target: ast.AST) -> Names:
    """The names that an assignment to this target replaces, without reading them."""
    if isinstance(target, ast.Tuple | ast.List):
        return frozenset().union(*map(_bound, target.elts))
    return frozenset([target.id] if isinstance(target, ast.Name) else [])


class Liveness:
    """For each loop of a function, the names that may be read before they are assigned again."""

    def __init__(self, function: Definition) -> None:
        self.at: dict[ast.AST, Names] = {}
        body = function.body if isinstance(function.body, list) else []
        inner = [
            x for x in own_nodes(body) if isinstance(x, _SCOPES) and type(x) is not ast.ListComp
        ]
        shared = [x.names for x in own_nodes(body) if isinstance(x, ast.Nonlocal | ast.Global)]
        inner += [
            x
            for node in body
            for x in ast.walk(node)
            if isinstance(x, ast.Lambda | ast.GeneratorExp)
        ]
        self.always = mentioned(*inner).union(*shared)
        self._block(body, frozenset(), (frozenset(), frozenset()))

    def _block(self, body: list[ast.stmt], live: Names, jumps: tuple[Names, Names]) -> Names:
        for node in reversed(body):
            live = self._statement(node, live, jumps) | self.always
        return live

    def _statement(self, node: Any, live: Names, jumps: tuple[Names, Names]) -> Names:
        match node:
            case ast.Assign(targets, value):
                stored = frozenset().union(*map(_bound, targets))
                parts = [
                    x
                    for t in targets
                    for x in ast.walk(t)
                    if isinstance(x, ast.Subscript | ast.Attribute)
                ]
                return live - stored | mentioned(value, *parts)
            case ast.If(test, body, orelse):
                either = self._block(body, live, jumps) | self._block(orelse, live, jumps)
                return either | mentioned(test)
            case ast.For() | ast.While():
                return self._loop(node, live, jumps)
            case ast.Break() | ast.Continue():
                return jumps[isinstance(node, ast.Continue)]
        live = live | mentioned(node)
        if loops := [x for x in own_nodes([node]) if isinstance(x, ast.For | ast.While)]:
            everything = live.union(self.always, *jumps)  # inside a try, with or match statement
            self.at |= dict.fromkeys(loops, everything)
        has_jump = any(isinstance(x, ast.Break | ast.Continue) for x in ast.walk(node))
        return live.union(*jumps) if has_jump else live

    def _loop(self, node: Any, after: Names, jumps: tuple[Names, Names]) -> Names:
        is_for = isinstance(node, ast.For)
        stored = _bound(node.target) if is_for else frozenset()
        header = after | self._block(node.orelse, after, jumps) | self.always
        header |= mentioned(node.target) - stored if is_for else mentioned(node.test)
        while not (more := self._block(node.body, header, (after, header)) - stored) <= header:
            header |= more
        self.at[node] = header
        return header | mentioned(node.iter) if is_for else header


liveness = functools.lru_cache(maxsize=256)(Liveness)
