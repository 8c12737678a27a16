"""The instructions of a native loop: `core.graph`'s, on scalars, with memory and control flow.

Arithmetic uses the pointwise ops, and so has their derivative rules. A register is assigned once.
Whatever changes lives in a place, which is a slot (a C variable) or a buffer.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from xpgrad.core.adapters import ExtraKernel
from xpgrad.core.devices import host
from xpgrad.core.dtypes import DType, bool_, float64, int64
from xpgrad.core.graph import Instruction, Var
from xpgrad.core.op import OPS, Op
from xpgrad.ops.pointwise import Comparison, Logical

SMALL = 16  # lengths up to this one are constants of the C code, and longer ones are inputs
MAX_LOCAL = 64  # arrays up to this size are C variables, unless they outlive their block
FOREVER = 2**62  # the count of a while loop


class UnsupportedError(Exception):
    """This code has no native translation. The message reads like "it calls print"."""

    origin = ""


class Statement(Op):
    """An instruction that is not arithmetic. It is unregistered, as only native loops have it."""

    differentiable = False

    def __init__(self, name: str) -> None:
        self.name = name


LOAD = Statement("load")  # (place, index)
STORE = Statement("store")  # (place, index, value)
ADD_TO = Statement("add_to")  # (place, index, value)
BUFFER = Statement("buffer")  # a buffer of `site` to which none of the arguments points
RESERVE = Statement("reserve")  # (pointer, size): make room, and keep the contents
KEEP = Statement("keep")  # (pointer, size): backward may read the present contents again
CALL = Statement("call")  # (pointer, three integers): Python applies a linear map in place
CHECK = Statement("check")  # (condition): if it is false, leave this iteration to Python
FLAG = Statement("flag")  # like CHECK, but tested later, so that a vector loop needs no branch
IF = Statement("if")  # (condition), with two `blocks`
LOOP = Statement("loop")  # (count), with one block and a `counter`. It gives the number of trips.
STOP = Statement("stop")  # (condition), last in a loop's block
QUERY = Statement("query")  # a C expression, `text`, about the state of the run
IS_ACTIVE = Statement("is_active")  # whether a register or buffer has a derivative


class Reg(Var):
    """A register. A pointer is a register that holds the number of a buffer of `element`s."""

    source: Instruction | None = None
    fact: Hashable = None  # the assumption under which a new translation finds a constant here

    def __init__(self, dtype: DType, element: DType | None = None) -> None:
        super().__init__((), dtype, host())
        self.element = element


class ScalarSlot(Reg):
    """A scalar variable, which starts as zero."""


Operand = Any  # a `Reg`, or a Python number


@dataclass(eq=False)
class BufferSite:
    """An input, or a place in the code that makes arrays. It owns `copies` buffers."""

    dtype: DType
    number: int = -1  # of its first buffer
    copies: int = 1
    size: int | None = None  # if it is a constant
    is_input: bool = False

    @property
    def is_small(self) -> bool:
        return self.size is not None and self.size <= MAX_LOCAL


class Block(list[Instruction]):
    def __init__(self, steps: Iterable[Instruction] = (), is_vector: bool = False) -> None:
        super().__init__(steps)
        self.is_vector = is_vector  # a loop's body whose iterations are independent
        self.known: dict[Hashable, Reg] = {}  # for common subexpressions
        self.saved: list[Reg] = []  # what forward pushes at the end, and backward pops first


@dataclass
class BlockBuilder:
    """The blocks that are being written, innermost last."""

    blocks: list[Block] = field(default_factory=lambda: [Block()])
    origin: str = ""
    pending: list[Any] = field(default_factory=list)  # see `values.Lazy`
    facts: set[Hashable] = field(default_factory=set)  # see `RestartError`
    marks: Reg | None = None  # see `lists`
    size: int = 0


class RestartError(Exception):
    """Translation has learnt a fact, such as that a loop must be unrolled, and starts again."""


builder: ContextVar[BlockBuilder] = ContextVar("builder")


def assume(*facts: Hashable) -> None:
    if not builder.get().facts.issuperset(facts):
        builder.get().facts.update(facts)
        raise RestartError


@contextmanager
def inside(block: Block) -> Iterator[Block]:
    blocks = builder.get().blocks
    blocks.append(block)
    try:
        yield block
    finally:
        blocks.pop()


@contextmanager
def building(new: BlockBuilder) -> Iterator[BlockBuilder]:
    token = builder.set(new)
    try:
        yield new
    finally:
        builder.reset(token)


def emit(op: Op | ExtraKernel, *args: Operand, out: Any = None, **params: Any) -> Any:
    state = builder.get()
    state.size += 1
    state.blocks[-1].append(step := Instruction(op, args, params, out, state.origin))
    if out is not None:
        out.source = step
    return out


def _once(op: Op, args: tuple[Operand, ...], result: DType, scope: int, **params: Any) -> Reg:
    """Emit an instruction, unless the blocks from `scope` on have it already."""
    key = op, result, *params.values(), *(x if isinstance(x, Reg) else repr(x) for x in args)
    blocks = builder.get().blocks
    for block in blocks[scope:]:
        if key in block.known:
            return block.known[key]
    blocks[-1].known[key] = out = emit(op, *args, out=Reg(result), **params)
    return out


_FOLDED: dict[str, Any] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "minimum": min,
    "maximum": max, "less": operator.lt, "less_equal": operator.le, "equal": operator.eq,
    "not_equal": operator.ne, "greater": operator.gt, "greater_equal": operator.ge,
    "logical_not": operator.not_, "negative": operator.neg,
    "floor_divide": lambda a, b: b and a // b, "remainder": lambda a, b: b and a % b,
}  # fmt: skip
_EXACT = {"negative", "multiply", "less", "less_equal"}  # which are also folded for floats
_NEUTRAL = {"add": 0, "multiply": 1, "logical_and": True, "logical_or": False}
_ABSORBING = {"multiply": 0, "logical_and": False, "logical_or": True}


def same(a: Operand, b: Operand) -> bool:
    return a is b or (not isinstance(a, Reg) and not isinstance(b, Reg) and repr(a) == repr(b))


def _simplified(name: str, args: tuple[Operand, ...]) -> Operand:
    """The result of an op on integers or truth values, if it needs no instruction."""
    if name in _FOLDED and not any(isinstance(x, Reg) for x in args):
        result = _FOLDED[name](*args)
        return result if abs(result) < 2**63 else None
    if name in _NEUTRAL:
        for a, b in (args, args[::-1]):
            if a == _NEUTRAL[name]:
                return b
            if a == _ABSORBING.get(name):
                return a
    if name == "equal" and args[0] is args[1]:
        return True
    return args[0] if (name, args[-1]) in (("subtract", 0), ("floor_divide", 1)) else None


def apply(name: str, *args: Operand, dtype: DType | None = None) -> Operand:
    """A pointwise op on operands of one dtype, which is `dtype` if all of them are constants."""
    op, typed = OPS[name], args[name == "where" :]
    if dtype is None:
        kind = max(map(type, typed), key=lambda kind: (kind is float, kind is int))
        default = DType(float if kind is float else int64 if kind is int else bool_)
        dtype = next((x.dtype for x in typed if isinstance(x, Reg)), default)
    if name == "where" and (not isinstance(args[0], Reg) or same(args[1], args[2])):
        return args[1] if args[0] else args[2]
    if dtype.kind != "f" and (result := _simplified(name, args)) is not None:
        return result
    if dtype == float64 and name in _EXACT and not any(isinstance(x, Reg) for x in args):
        return _FOLDED[name](*map(float, args))
    is_test = isinstance(op, Comparison | Logical) or name.startswith("is") or name == "signbit"
    return _once(op, args, bool_ if is_test else dtype, 0, takes=dtype)


def convert(x: Operand, dtype: DType) -> Operand:
    if not isinstance(x, Reg):
        return dtype.type(x).item()
    return x if x.dtype == dtype else _once(OPS["convert"], (x,), dtype, 0, takes=x.dtype)


def add(*terms: Operand) -> Operand:
    return apply("add", add(*terms[:-1]), terms[-1]) if len(terms) > 1 else (*terms, 0)[0]


def times(*factors: Operand) -> Operand:
    if len(factors) < 2:
        return (*factors, 1)[0]
    return apply("multiply", times(*factors[:-1]), factors[-1])


def load(place: Any, index: Operand = 0) -> Reg:
    if isinstance(place, ScalarSlot):
        return emit(LOAD, place, 0, out=Reg(place.dtype, place.element))
    if builder.get().blocks[-1].is_vector:  # such a block stores only after its loads
        return _once(LOAD, (place, index), place.element, -1)
    return emit(LOAD, place, index, out=Reg(place.element))


def check(condition: Operand, reason: str, later: bool = False) -> None:
    if condition is False:
        raise UnsupportedError(reason)
    blocks = builder.get().blocks
    if condition is not True and not any((condition, later) in block.known for block in blocks):
        blocks[-1].known[condition, later] = condition
        emit(FLAG if later else CHECK, condition, reason=reason)


def constant(x: Operand, what: str) -> Any:
    """The value of an operand that must be known now. It may take another translation."""
    facts, pending, seen = [], [x], set()
    while pending:
        if not isinstance(part := pending.pop(), Reg) or part in seen:
            continue
        seen.add(part)
        if part.fact is not None:
            facts.append(part.fact)
        elif part.source is None or isinstance(part.source.op, Statement):
            raise UnsupportedError(f"{what} changes as the loop runs")
        else:
            pending += part.source.args
    assume(*facts)
    if isinstance(x, Reg):
        raise UnsupportedError(f"{what} is not a constant")
    return x


@contextmanager
def loop(count: Operand, is_vector: bool = False, is_outer: bool = False) -> Iterator[Operand]:
    """Repeat the instructions that the `with` block emits. It gets the counter.

    The iterations of a vector loop are independent. An outer one holds nothing but the next.
    """
    counter = Reg(int64)
    with inside(Block(is_vector=is_vector and not is_outer)) as body:
        yield counter
    emit(
        LOOP, count, out=Reg(int64), blocks=[body], counter=counter, is_outer=is_vector and is_outer
    )


def walk(block: Block) -> Iterator[Instruction]:
    for step in block:
        yield step
        for inner in step.params.get("blocks", ()):
            yield from walk(inner)


class LoopProgram:
    """A finished block, with the buffers to which each of its pointers may point."""

    def __init__(self, block: Block, count: int = 0) -> None:
        """`count` is the number of buffers, or 0 if those that are no inputs lack numbers yet."""
        self.block, self.steps, self.count = block, list(walk(block)), count
        self.targets: dict[Var, set[BufferSite]] = defaultdict(set)
        copies = []
        for step in self.steps:
            if step.op is BUFFER:
                self.targets[step.out].add(step.params["site"])
            elif step.op in (LOAD, STORE) and isinstance(slot := step.args[0], ScalarSlot):
                pair = (step.out, slot) if step.op is LOAD else (slot, step.args[2])
                copies += [pair] * (slot.element is not None)
        self.sites = [step.params["site"] for step in self.steps if step.op is BUFFER]
        while stale := [(a, b) for a, b in copies if not self.targets[b] <= self.targets[a]]:
            for a, b in stale:
                self.targets[a] |= self.targets[b]
        self.escaping = {site for a, _ in copies for site in self.targets[a]}
        stores = [step.args[0] for step in self.steps if step.op in (STORE, ADD_TO)]
        self.written = {site for place in stores for site in self.targets.get(place, ())}
        if not count:
            self.count = sum(site.is_input for site in self.sites)
            self._number(block, [])

    def _number(self, block: Block, pointers: list[Reg]) -> None:
        """A site needs one buffer more than there are variables that may still hold its arrays."""
        for step in block:
            if step.op is LOAD and step.out.element is not None:
                pointers = [*pointers, step.out]
            elif step.op is BUFFER and not (site := step.params["site"]).is_input:
                step.args = tuple(x for x in pointers if site in self.targets[x])
                site.number, site.copies = self.count, len(step.args) + 1
                self.count += site.copies
            for inner in step.params.get("blocks", ()):
                self._number(inner, pointers)

    def is_constant_input(self, pointer: Reg) -> bool:
        sites = self.targets[pointer]
        return all(site.is_input for site in sites) and not sites & self.written

    def traced_results(self, traced: Iterable[int]) -> set[Any]:
        """The written sites, and the subjects of IS_ACTIVE, that Python gets with derivatives."""
        asked = {step.params["of"] for step in self.steps if step.op is IS_ACTIVE}
        return self.activity(traced, is_exact=True) & (asked | self.written)

    def activity(self, traced: Iterable[int], is_exact: bool = False) -> set[Any]:
        """The registers, slots and sites that depend on the inputs with these numbers.

        Unless `is_exact`, all sites of an active pointer count, as each needs room for derivatives.
        """
        flows: dict[Any, list[Any]] = defaultdict(list)
        for step in self.steps:
            for source, result in _flows(step):
                flows[source] += [result, *self.targets.get(result, ())]
        for pointer, sites in self.targets.items():
            for site in sites:
                flows[site].append(pointer)
                flows[pointer] += [] if is_exact else [site]
        numbers, active = set(traced), set()
        pending: list[Any] = [site for site in self.sites if site.number in numbers]
        while pending:
            if (x := pending.pop()) not in active:
                active.add(x)
                pending += flows[x]
        return active


def _flows(step: Instruction) -> Iterator[tuple[Any, Any]]:
    if step.op in (STORE, ADD_TO):
        place, _, value = step.args
        if isinstance(value, Reg) and value.dtype.kind == "f":
            yield value, place
            # A sum that starts as a plain 0.0 can then share its C with one that starts traced.
            if value.fact is not None and step.params.get("is_initial"):
                yield place, value.source.args[0]  # type: ignore[union-attr]
    elif (
        step.op is LOAD or getattr(step.op, "differentiable", False)
    ) and step.out.dtype.kind == "f":
        yield from ((x, step.out) for x in step.reads)
