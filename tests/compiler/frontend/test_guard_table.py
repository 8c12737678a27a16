"""The guards' table in C, against Python running the same lines."""

import gc
import itertools
import math
import sys
import weakref
from collections import OrderedDict, defaultdict

import pytest

from xpgrad.adapters.numpy.native import library
from xpgrad.autodiff.reverse import TAPE, ReverseBox
from xpgrad.compiler.frontend.guards.table import HAS_GIL, GuardTable
from xpgrad.compiler.frontend.python_source import Script, define
from xpgrad.compiler.frontend.variant import HELPERS
from xpgrad.ops.indexing import Cell

pytestmark = pytest.mark.skipif(not (HAS_GIL and library()), reason="guards are checked in Python")


class Overridden(Cell):
    value = property(lambda self: 2, lambda self, value: None)


def reordered():
    entries = OrderedDict(two=2, one=1)
    entries.move_to_end("two")
    return entries


SHARED = [1, 2]
VALUES = [
    None, 0, 1, 2, 1.0, math.nan, "ab", (), (1, 2), SHARED, [1, 2, 3], {1, 2}, {},
    {"one": 1, "two": 2}, {"two": 2, "one": 1}, {"".join("one"): 1, "two": 2}, {"one": 1},
    reordered(), defaultdict(int, one=1, two=SHARED), Cell(1), Cell(SHARED), Overridden(1),
    object.__new__(Cell), ReverseBox(2, TAPE, None),
]  # fmt: skip
GUARDS = [
    "x is y", "x is not y", "not x", "x == y", "x >= 1", "x == (1, 2)", "0 < x < y", "x == -y + 2",
    "type(x) is dict", "not type(x) is int", "type(x) in (int, list)", "len(x) == 2",
    "x is None or same(x, y)", "x and y or x is None", "x is None or y and x", "x or y or x is y",
    "not x or (not y or x == y)", "has_keys(x, KEYS)", "x is y or has_keys(x, KEYS)",
    "are_distinct(x, y, KEYS)", "x.value == y", "x.get('one', 0) == y", "x[1] == y",
    "x[1:] == (2,)", "max(*x) == y", "dict() == x", "z = x.value", "z = x", "[z, w] = x", "[] = x",
    "[w, z] = x.values()", "z = [item for item in x]",
]  # fmt: skip
NAMES = HELPERS | {"KEYS": ["one", "two"]}


def script_of(*lines):
    script = Script("g", is_guards=True)
    for line in lines:
        script.add(line) if " = " in line else script.require(line, "")
    return script


def outcome(check, *args):
    try:
        return check(None, args, {})
    except Exception:
        return None


@pytest.mark.parametrize("guard", GUARDS)
def test_the_table_means_what_the_lines_mean(guard):
    script = script_of("[x, y] = args", "z = y", guard)
    in_c = GuardTable(script, (), NAMES).function(["x", "z"])
    in_python = define([*script.lines, "return x, z"], NAMES)
    references, passes = sys.getrefcount(SHARED), 0
    for pair in itertools.product(VALUES, repeat=2):
        assert outcome(in_c, *pair) == outcome(in_python, *pair), pair
        passes += outcome(in_c, *pair) is not None
    assert passes > 0 and sys.getrefcount(SHARED) == references


def test_any_two_of_many_objects_may_be_the_same():
    names = ", ".join(f"x{i}" for i in range(40))
    script = script_of(f"[{names}] = args", f"are_distinct({names})")
    check, objects = GuardTable(script, (), NAMES).function([]), [[] for _ in range(40)]
    assert check(None, objects, {}) == ()
    for i, j in itertools.combinations(range(40), 2):
        assert check(None, [*objects[:j], objects[i], *objects[j + 1 :]], {}) is None


def test_a_cycle_through_the_table_is_collected():
    owner = Cell(None)
    owner.value = GuardTable(script_of("args is OWNER"), (), {"OWNER": owner}).function([])
    alive = weakref.ref(owner)
    del owner
    gc.collect()
    assert alive() is None
