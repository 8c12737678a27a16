"""A walk over NumPy's own lists of what can be overridden."""

import inspect

import numpy as np
import pytest
from support.numpy_coverage import (
    PAGE,
    TESTED_APART,
    VERSION,
    documented,
    overridable,
    reached,
    statuses,
)

import xpgrad as xg
from xpgrad.dropin.numpy.protocols import apply_function
from xpgrad.dropin.numpy.registry import IMPLEMENTATIONS


def test_each_function_is_supported_or_refused_with_a_reason():
    assert len(statuses()) > 350
    assert [key for key, status in statuses().items() if status is None] == []


def test_each_supported_function_has_a_case():
    supported = {key: f for key, f in overridable().items() if f in IMPLEMENTATIONS}
    ours = {key: f for key, f in supported.items() if key[0] not in TESTED_APART}
    assert [key for key, function in ours.items() if function not in reached()] == []


def test_each_refusal_names_the_function_and_the_reason():
    for key, status in statuses().items():
        if status.startswith("Refused"):
            with pytest.raises(TypeError) as caught:
                apply_function(overridable()[key], (xg.ones(2, requires_grad=True),), {})
            assert key[1] in str(caught.value)
            assert status.removeprefix("Refused: ") in str(caught.value)


def test_arguments_have_numpys_names_and_places():
    """Where NumPy gives a signature. `like` is taken off before, and some are on their way out."""
    dropped = {"like", "interpolation"}
    for key, function in overridable().items():
        if function not in IMPLEMENTATIONS or isinstance(function, np.ufunc):
            continue
        try:
            theirs = inspect.signature(function).parameters
        except ValueError:
            continue
        ours = inspect.signature(IMPLEMENTATIONS[function]).parameters
        if any(p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL) for p in ours.values()):
            continue
        for place, (name, parameter) in enumerate(theirs.items()):
            if name in dropped or (key[1] == "corrcoef" and name in ("bias", "ddof")):
                continue
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                assert list(ours).index(name) == place, (key, name)
            elif parameter.kind is parameter.KEYWORD_ONLY:
                assert name in ours, (key, name)


def test_the_manual_has_the_table():
    """tests/support/numpy_coverage.py rewrites it. Other NumPy versions have other functions."""
    listed, current = documented(), statuses()
    shared = listed.keys() & current.keys()
    assert {key: listed[key] for key in shared} == {key: current[key] for key in shared}
    assert len(shared) > 350
    assert listed == current or VERSION not in PAGE.read_text()
