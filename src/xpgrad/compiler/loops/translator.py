"""Translates a loop's syntax tree into instructions, by running it on symbolic values.

Calls of the user's functions are inlined. Nothing here runs the user's code or changes an object.
"""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from xpgrad.compiler.loops import functions, ir, merging, source
from xpgrad.compiler.loops.control import (
    BREAK,
    CONTINUE,
    JUMP,
    NO_JUMP,
    RESULT,
    RETURN,
    Control,
    Key,
)
from xpgrad.compiler.loops.inputs import BoundMethod, Function, Inputs, Object
from xpgrad.compiler.loops.ir import Operand, UnsupportedError
from xpgrad.compiler.loops.objects import Objects
from xpgrad.compiler.loops.values import (
    UNBOUND,
    Array,
    Items,
    Scalar,
    Stream,
    Symbolic,
    flush,
    stored,
    truth,
)
from xpgrad.core.dtypes import int64

MAX_DEPTH = 12  # of inlined calls
_serials = itertools.count()


@dataclass(eq=False)
class CallScope:
    """The variables of one call. Other names belong to `parent`, or else to `function`."""

    names: source.Names
    definition: source.Definition
    function: Function
    parent: CallScope | None = None
    calls: tuple[Hashable, ...] = ()  # the calls that lead here
    has_closures: bool = False
    serial: int = field(default_factory=_serials.__next__)


@dataclass(eq=False)
class Closure:
    """A function that the loop defines."""

    definition: source.Definition
    scope: CallScope
    defaults: list[Symbolic] = field(default_factory=list)


class Translator:
    def __init__(self, inputs: Inputs, code: CodeType, loop: ast.For | ast.While) -> None:
        self.inputs, self.loop = inputs, loop
        self.control = Control(self._initial)
        self.objects = Objects(inputs, self.control, self.call)
        self.frame, self.root = (Object("dict", i, (i,)) for i in range(2))
        self.cells = {*code.co_cellvars, *code.co_freevars}
        function = Function(code, code.co_filename, Object("frame", 2, (2,)))
        names = frozenset(code.co_varnames) | self.cells
        self.scope = self.outermost = CallScope(
            names, source.definition(code, code.co_filename), function
        )
        self.node: ast.AST = loop

    def translate(self, has_passed_test: bool, can_end: bool) -> None:
        """Whole iterations of the loop. One that breaks or returns is left to Python.

        So is a while loop's last, unless the hook at its header `can_end` the loop.
        """
        loop, control = self.loop, self.control
        self._locate(loop)

        def iteration(item: Symbolic) -> None:
            if isinstance(loop, ast.For):
                self.assign(loop.target, item)
            elif not has_passed_test:
                ir.check(self._test(loop.test), "")
            self.block(loop.body)
            control.end_jump(CONTINUE)
            ir.check(control.jumped("equal", NO_JUMP), "")
            control.state |= {JUMP: NO_JUMP, RESULT: UNBOUND}
            if isinstance(loop, ast.While) and has_passed_test:
                goes_on = self._test(loop.test)
                ir.check(can_end or goes_on, "")
                jump = ir.apply(
                    "where", can_end and ir.apply("logical_not", goes_on), BREAK.value, 0
                )
                control.state[JUMP] = Scalar.of(jump)

        items = self.objects.iterator(self.inputs.read(self.root, "key", "iterator"))
        limit = ir.load(self.inputs.pointer(0, int64), 0)
        items = Stream(ir.apply("minimum", items.count, limit), items.item)
        control.repeat(items, iteration, loop, self._dead_in(loop, self.scope), is_outermost=True)

    def _locate(self, node: Any) -> None:
        if self.scope.function.filename != functions.library.__file__:
            ir.builder.get().origin = f"{self.scope.function.filename}:{node.lineno}"

    def _dead_in(self, loop: ast.AST, scope: CallScope) -> Callable[[Key], bool]:
        """Whether no later iteration reads a variable, as for those of the calls in the loop."""
        live, start = source.liveness(scope.definition).at[loop], next(_serials)
        return lambda key: (
            key[1] not in live if key[0] is scope else getattr(key[0], "serial", 0) > start
        )

    # Variables

    def _initial(self, key: Key) -> Symbolic:
        if key[0] is self.outermost:
            is_dead = self._dead_in(self.loop, self.outermost)(key)
            return UNBOUND if is_dead else self.inputs.read(self.frame, "key", key[1])
        return self.objects.initial(key) if isinstance(key[0], Object) else UNBOUND

    def _key(self, name: str, is_store: bool = False) -> Key:
        ir.check(not name.startswith("__"), "it uses a private name")
        scope: Any = self.scope
        while name not in scope.names and scope.parent is not None:
            scope = scope.parent
        if name in scope.names:
            return scope, name
        code, home = scope.function.code, scope.function.home
        if name in code.co_freevars:
            # This cell may be that of the loop's own function, which holds the variable separately.
            used = (source.mentioned if is_store else lambda x: source.assigned([x]))(self.loop)
            ir.check(name not in self.cells & used, f"a closure shares the variable {name}")
            cells = self.inputs.read(home, "attribute", "__closure__")
            return cells.items[code.co_freevars.index(name)], None
        table = self.inputs.read(home, "attribute", "__globals__")
        if self.control.get((table, name)) is UNBOUND:
            ir.check(not is_store, "it makes a new global variable")
            table = self.inputs.read(home, "attribute", "__builtins__")
        return table, name

    def assign(self, target: Any, value: Symbolic) -> None:
        match target:
            case ast.Name(name):
                self.control.state[self._key(name, is_store=True)] = stored(value)
            case ast.Tuple(parts) | ast.List(parts):
                for part, item in zip(parts, self.objects.unpack(value, len(parts)), strict=True):
                    self.assign(part, item)
            case ast.Subscript(owner, key):
                self.objects.set_item(self.value(owner), self.value(key), value)
            case ast.Attribute(owner, name):
                self.objects.set_attribute(self.value(owner), name, stored(value))
            case _:
                raise UnsupportedError("it assigns to a starred name")

    # Statements

    def block(self, body: list[ast.stmt]) -> None:
        if body and isinstance(body[-1], ast.Raise):  # as after a loop that should have returned
            self.block(body[:-1])
            self._locate(body[-1])
            is_ours = self.scope.function.filename == functions.library.__file__
            reason = "a NumPy function gets unusual arguments" if is_ours else "it raises an error"
            ir.check(self.control.jumped("not_equal", NO_JUMP), reason)
        else:
            self.control.in_turn([functools.partial(self._statement, node) for node in body])

    def _statement(self, node: ast.stmt) -> None:
        self._locate(node)
        self._rule(node)(node)
        flush()

    def _rule(self, node: ast.AST) -> Callable[[Any], Symbolic]:
        if (rule := getattr(self, f"_{type(node).__name__.lower()}", None)) is None:
            raise UnsupportedError(f"it uses Python's {type(node).__name__}")
        return rule

    def _pass(self, node: ast.stmt) -> None:
        pass

    _global = _nonlocal = _pass

    def _expr(self, node: ast.Expr) -> None:
        self.value(node.value)

    def _assert(self, node: ast.Assert) -> None:
        ir.check(not __debug__ or truth(self.value(node.test)), "an assertion fails")

    def _assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self.assign(target, stored(value) if len(node.targets) > 1 else value)

    def _annassign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.value(node.value))

    def _augassign(self, node: ast.AugAssign) -> None:
        def updated(old: Symbolic) -> Symbolic:
            return functions.in_place(node.op, stored(old), self.value(node.value))

        objects, target = self.objects, node.target
        if isinstance(target, ast.Name):
            self.assign(target, updated(self._name(target)))
        elif isinstance(target, ast.Attribute):
            owner = self.value(target.value)
            objects.set_attribute(
                owner, target.attr, updated(objects.attribute(owner, target.attr))
            )
        else:
            owner, key = stored(self.value(target.value)), stored(self.value(target.slice))
            objects.set_item(owner, key, updated(objects.get_item(owner, key)))

    def _if(self, node: ast.If) -> None:
        yes, no = (functools.partial(self.block, body) for body in (node.body, node.orelse))
        self.control.branch(self._test(node.test), yes, no)

    def _for(self, node: ast.For) -> None:
        def iteration(item: Symbolic) -> None:
            self.assign(node.target, item)
            self.block(node.body)

        self._repeat(node, self.objects.stream(self.value(node.iter)), iteration)

    def _while(self, node: ast.While) -> None:
        ir.check(not node.orelse, "a while loop has an else")

        def iteration(_: None) -> None:
            body, leave = (
                functools.partial(self.block, node.body),
                functools.partial(self._break, node),
            )
            self.control.branch(self._test(node.test), body, leave, may_exit=False)

        self._repeat(node, Stream(ir.FOREVER, lambda _: None), iteration)

    def _repeat(self, node: ast.For | ast.While, items: Stream, body: Callable[..., None]) -> None:
        control = self.control
        control.repeat(items, body, (*self.scope.calls, node), self._dead_in(node, self.scope))
        actions = [lambda: None, lambda: self.block(node.orelse)]
        if node.orelse:
            jumps = (
                x for x in source.own_nodes(node.orelse) if isinstance(x, ast.Break | ast.Continue)
            )
            ir.check(not any(jumps), "a loop's else jumps")
            control.in_turn(actions)
        control.end_jump(BREAK)

    def _break(self, node: ast.AST) -> None:
        self.control.state[JUMP] = BREAK

    def _continue(self, node: ast.Continue) -> None:
        self.control.state[JUMP] = CONTINUE

    def _return(self, node: ast.Return) -> None:
        ir.check(self.scope is not self.outermost, "")
        result = None if node.value is None else stored(self.value(node.value))
        self.control.state |= {RESULT: result, JUMP: RETURN}

    def _functiondef(self, node: ast.FunctionDef) -> None:
        ir.check(not node.decorator_list, "it defines a decorated function")
        self.control.state[self._key(node.name, is_store=True)] = self._lambda(node)

    # Expressions

    def value(self, node: ast.expr) -> Symbolic:
        return self._rule(node)(node)

    def _values(self, nodes: list[ast.expr], keeps: bool = True) -> list[Symbolic]:
        values = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += self.objects.unpack(self.value(node.value))
            else:
                values.append(stored(self.value(node)) if keeps else self.value(node))
        return values

    def _test(self, node: ast.expr) -> Operand:
        """The truth of an expression. `and` and `or` need not give one type here."""
        if not isinstance(node, ast.BoolOp):
            return self.objects.truth(self.value(node))
        return self._boolop(node, lambda part: Scalar.of(self._test(part))).value

    def _constant(self, node: ast.Constant) -> Symbolic:
        if node.value is None or node.value is ... or type(node.value) is str:
            return node.value
        ir.check(type(node.value) in (bool, int, float, complex), "it uses bytes")
        return Scalar.of(node.value)

    def _name(self, node: ast.Name) -> Symbolic:
        return merging.bound(self.control.get(self._key(node.id)))

    def _tuple(self, node: ast.Tuple | ast.List) -> Items:
        return Items(self._values(node.elts), list if isinstance(node, ast.List) else tuple)

    _list = _tuple

    def _slice(self, node: ast.Slice) -> slice:
        return slice(*(x and self.value(x) for x in (node.lower, node.upper, node.step)))

    def _subscript(self, node: ast.Subscript) -> Symbolic:
        return self.objects.get_item(self.value(node.value), self.value(node.slice))

    def _attribute(self, node: ast.Attribute) -> Symbolic:
        return self.objects.attribute(self.value(node.value), node.attr)

    def _binop(self, node: ast.BinOp) -> Symbolic:
        return functions.operate(node.op, self.value(node.left), self.value(node.right))

    def _unaryop(self, node: ast.UnaryOp) -> Symbolic:
        if isinstance(node.op, ast.Not):
            return Scalar.of(ir.apply("logical_not", self._test(node.operand)))
        return functions.operate(node.op, self.value(node.operand))

    def _namedexpr(self, node: ast.NamedExpr) -> Symbolic:
        ir.check(node.target.id in self.scope.names, "it uses := on another scope's variable")
        self.assign(node.target, value := stored(self.value(node.value)))
        return value

    def _ifexp(self, node: ast.IfExp) -> Symbolic:
        sides = (functools.partial(self.value, x) for x in (node.body, node.orelse))
        return self.control.choose(self._test(node.test), *sides)

    def _boolop(self, node: ast.BoolOp, value: Callable[..., Symbolic] | None = None) -> Symbolic:
        def rest(parts: list[ast.expr]) -> Symbolic:
            first = stored((value or self.value)(parts[0]))
            if len(parts) == 1:
                return first
            sides = [lambda: rest(parts[1:]), lambda: first][
                :: -1 if type(node.op) is ast.Or else 1
            ]
            return self.control.choose(self.objects.truth(first), *sides)

        return rest(node.values)

    def _compare(self, node: ast.Compare) -> Symbolic:
        def rest(left: Symbolic, k: int) -> Symbolic:
            right = self.value(node.comparators[k])
            if k + 1 == len(node.ops):
                return functions.compare(node.ops[k], left, right)
            result = stored(functions.compare(node.ops[k], left, right := stored(right)))
            return self.control.choose(truth(result), lambda: rest(right, k + 1), lambda: result)

        return rest(self.value(node.left), 0)

    def _comprehend(
        self, node: ast.ListComp | ast.GeneratorExp, use: Callable[..., None], unrolls: bool
    ) -> None:
        """Give each item of a comprehension to `use`."""
        outer = self.scope
        names = source.assigned(part.target for part in node.generators)
        scope = CallScope(names, outer.definition, outer.function, outer, outer.calls)

        def clause(k: int, iterable: Symbolic) -> None:
            part, name = node.generators[k], (*outer.calls, node.generators[k])

            def passed(tests: list[ast.expr]) -> None:
                if tests:
                    condition = self._test(tests[0])
                    condition = ir.constant(condition, "a list's length") if unrolls else condition
                    self.control.branch(condition, lambda: passed(tests[1:]), lambda: None)
                elif k + 1 < len(node.generators):
                    clause(k + 1, self.value(node.generators[k + 1].iter))
                else:
                    use(stored(self.value(node.elt)))

            def iteration(item: Symbolic) -> None:
                self.assign(part.target, item)
                passed(part.ifs)

            ir.builder.get().facts.update([name] * unrolls)
            is_dead = lambda key: key[0] is scope and key[1] in source.mentioned(part.target)  # noqa: E731
            self.control.repeat(self.objects.stream(iterable), iteration, name, is_dead)

        first = self.value(node.generators[0].iter)
        self._within(scope, lambda: clause(0, first))
        ir.check(not scope.has_closures, "a comprehension defines functions")

    def _listcomp(self, node: ast.ListComp | ast.GeneratorExp) -> Items:
        items: list[Symbolic] = []
        self._comprehend(node, items.append, unrolls=True)
        return Items(items, list)

    def _sum(self, node: ast.ListComp | ast.GeneratorExp) -> Symbolic:
        key, control = (None, object()), self.control
        control.state[key] = Scalar.of(0)

        def add(item: Symbolic) -> None:
            ir.check(
                not isinstance(item, Array) or isinstance(node, ast.GeneratorExp),
                "it sums a list of arrays",
            )
            control.state[key] = stored(
                functions.operate(ast.Add(), merging.bound(control.state[key]), item)
            )

        self._comprehend(node, add, unrolls=False)
        return merging.bound(control.state.pop(key))

    def _lambda(self, node: source.Definition) -> Closure:
        scope: CallScope | None = self.scope
        while scope is not None:
            scope.has_closures, scope = True, scope.parent
        ir.check(not node.args.kwonlyargs, "it defines a function with keyword-only arguments")
        return Closure(node, self.scope, self._values(node.args.defaults))

    def _call(self, node: ast.Call) -> Symbolic:
        function, nodes = self.value(node.func), node.args
        ir.check(all(word.arg is not None for word in node.keywords), "it calls with **")
        if (
            len(nodes) == 1
            and not node.keywords
            and isinstance(nodes[0], ast.GeneratorExp | ast.ListComp)
        ):
            if function is sum:
                return self._sum(nodes[0])
            if any(function is consumer for consumer in (min, max, tuple, list)):
                return self.call(function, [self._listcomp(nodes[0])], {})
        args = self._values(nodes, keeps=False)
        kwargs = {str(word.arg): self.value(word.value) for word in node.keywords}
        self.node = node
        result = self.call(function, args, kwargs)
        self._locate(node)
        return result

    # Calls

    def call(
        self, function: Symbolic, args: list[Symbolic], kwargs: dict[str, Symbolic]
    ) -> Symbolic:
        if isinstance(function, BoundMethod):
            return self.call(function.function, [function.owner, *args], kwargs)
        if isinstance(function, Object) and function.kind == "instance":
            return self.call(self.objects.special(function, "__call__"), args, kwargs)
        if not isinstance(function, Function | Closure):
            return functions.call(self.objects, function, args, kwargs)
        flush()
        calls = (*self.scope.calls, self.node)
        ir.check(len(calls) <= MAX_DEPTH, "its calls nest too deeply")
        if isinstance(function, Closure):
            node, home, parent = function.definition, function.scope.function, function.scope
        else:
            node, home, parent = source.definition(function.code, function.filename), function, None
        given = self._arguments(function, node.args, list(map(stored, args)), kwargs)
        body: Any = (
            node.body
            if isinstance(node.body, list)
            else [ast.copy_location(ast.Return(node.body), node)]
        )
        own = list(source.own_nodes(body))
        ir.check(
            not any(isinstance(x, ast.Yield | ast.YieldFrom) for x in own), "it calls a generator"
        )
        ir.check(
            parent is None or not any(isinstance(x, ast.Global) for x in own), "it uses global"
        )
        shared = [x.names for x in own if isinstance(x, ast.Global | ast.Nonlocal)]
        scope = CallScope(
            source.assigned(body).union(given).difference(*shared), node, home, parent, calls
        )
        self.control.state |= {(scope, name): stored(x) for name, x in given.items()}
        self._within(scope, lambda: self.block(body))
        result, has_returned = self.control.state[RESULT], self.control.jumped("equal", RETURN)
        self.control.state |= {JUMP: NO_JUMP, RESULT: UNBOUND}
        if getattr(result, "value", result) is None or result is UNBOUND:
            return None
        ir.check(has_returned, "a function returns None on some paths")
        return merging.bound(result)

    def _within(self, scope: CallScope, action: Callable[[], None]) -> None:
        outer, self.scope = self.scope, scope
        try:
            action()
        finally:
            self.scope = outer
        if not scope.has_closures:
            self.control.state = {k: x for k, x in self.control.state.items() if k[0] is not scope}

    def _arguments(
        self,
        function: Function | Closure,
        spec: ast.arguments,
        args: list[Symbolic],
        kwargs: dict[str, Symbolic],
    ) -> dict[str, Symbolic]:
        names = [x.arg for x in (*spec.posonlyargs, *spec.args)]
        given, keywords = dict(zip(names, args, strict=False)), [x.arg for x in spec.kwonlyargs]
        allowed = {*names[len(spec.posonlyargs) :], *keywords} - {*given}
        fits = allowed >= {*kwargs} and (len(args) <= len(names) or spec.vararg is not None)
        ir.check(fits and spec.kwarg is None, "a call's arguments do not fit")
        given |= kwargs | ({spec.vararg.arg: Items(args[len(names) :])} if spec.vararg else {})
        if missing := [name for name in names if name not in given]:
            defaults = (
                function.defaults
                if isinstance(function, Closure)
                else getattr(
                    self.inputs.read(function.home, "attribute", "__defaults__"), "items", []
                )
            )
            given = dict(zip(names[::-1], defaults[::-1], strict=False)) | given
        for name in set(keywords) - {*given} if isinstance(function, Function) else ():
            table = self.inputs.read(function.home, "attribute", "__kwdefaults__")  # type: ignore[union-attr]
            given[name] = self.objects.get_item(table, name)
        ir.check(all(name in given for name in missing), "a call lacks an argument")
        return given
