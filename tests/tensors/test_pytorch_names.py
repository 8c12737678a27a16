"""Each public name of PyTorch's tensor works or gives our spelling, and that spelling is right."""

import re
import warnings

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch

import xpgrad as xg
from xpgrad.tensors.pytorch_names import SPELLINGS

NAMES = [name for name in dir(torch.Tensor) if name[0] != "_"]
RNG = np.random.default_rng(0)
REALS = {name: RNG.uniform(0.1, 0.4, (4, 4)) + np.eye(4) / 2 for name in "xyz"}
ARRAYS = REALS | {"mask": REALS["x"] > 0.3, "index": np.argsort(REALS["y"], 1)}
NUMBERS = {"axis": 1, "other_axis": 0, "n": 2, "value": 0.5, "low": 0.2, "high": 0.3, "q": 0.3}
NUMBERS |= {"shape": (4, 4), "axes": (1, 0), "sizes": [1, 3], "counts": (2, 1), "start": 1}
NUMBERS |= {"weight": 0.25, "other_axes": 0}
# PyTorch's arguments, for the hints that do not simply take y and z.
ARGUMENTS = {
    "axis": "softmax log_softmax logsumexp unsqueeze unbind logcumsumexp cumsum cumprod",
    "n, axis": "chunk split tensor_split repeat_interleave roll topk",
    "n": "matrix_power hsplit vsplit",
    "axis, other_axis": "swapdims moveaxis movedim swapaxes transpose",
    "low, high": "clamp clip", "low": "clamp_min", "high": "clamp_max", "[axis]": "flip",
    "shape": "expand broadcast_to new_zeros new_ones", "shape, value": "new_full",
    "axes": "permute", "counts": "tile", "sizes, axis": "split_with_sizes",
    "q, axis": "quantile nanquantile", "y, weight": "lerp", "y, z, value=value": "addcmul addcdiv",
    "axis, index": "gather", "index, axis": "take_along_dim", "axis, start, n": "narrow",
    "axis, index, y": "scatter scatter_add", "mask, value": "masked_fill", "mask, y": "where",
    "value": "fill fill_diagonal", "2, axis, high": "renorm", "axis, n, 1": "unfold",
    "mask": "masked_select",
}  # fmt: skip
# PyTorch runs these too, but they are random, describe its storage, or need other operands.
NOT_COMPARED = """
    bernoulli normal uniform geometric cauchy exponential log_normal random data_ptr const_data_ptr
    stride dim_order get_device hash_tensor is_conj is_distributed is_neg is_pinned is_shared new
    sparse_dim storage storage_offset untyped_storage type cholesky_inverse cholesky_solve geqrf
    histogram histc mode slice_scatter slice_inverse squeeze triangular_solve svd qr
    unique_consecutive
""".split()  # noqa: SIM905


def hint(name):
    with pytest.raises(AttributeError, match="Use: ") as caught:
        getattr(xg.ones((2, 2)), name)
    return str(caught.value).partition("Use: ")[2]


def scope(convert):
    tools = {"xg": xg, "np": np, "F": xg.nn.functional, "scipy": scipy}
    return tools | NUMBERS | {name: convert(x) for name, x in ARRAYS.items()}


def run(code):
    """The value of an expression, or for a statement, what `x` is afterwards."""
    names = scope(xg.tensor)
    try:
        result = eval(code, names)
    except SyntaxError:
        result = exec(code, names)
    return names["x"] if result is None else result


def test_every_name_works_or_names_something_that_exists():
    x = xg.ones((2, 2))
    for name in NAMES:
        if not hasattr(x, name):
            compile(code := hint(name), name, "exec")
            for path in re.findall(r"\b(?:xg|np|F|scipy|x)(?:\.\w+)+", code):
                eval(path, scope(xg.tensor))


def test_the_hints_give_pytorchs_results():
    arguments = {name: given for given, names in ARGUMENTS.items() for name in names.split()}
    compared, wrong = [], []
    for name in sorted(SPELLINGS.keys() & NAMES):
        stem, code = name.rstrip("_"), SPELLINGS[name]
        given = arguments.get(stem, ", ".join(sorted(set(re.findall(r"\b[yz]\b", code)))))
        try:
            with warnings.catch_warnings(action="ignore"):
                wanted = eval(f"x.{name}({given})", scope(torch.tensor))
                wanted = [
                    np.asarray(x) for x in (wanted if isinstance(wanted, tuple) else [wanted])
                ]
        except Exception:
            assert stem not in arguments
            continue  # it needs other operands, such as integers or sparse tensors
        if stem in NOT_COMPARED or wanted[0].dtype == object:
            continue
        try:
            with np.errstate(all="ignore"):
                found = run(code)
            found = found if isinstance(found, tuple | list) else [found]
            for a, b in zip(found, wanted, strict=True):
                np.testing.assert_allclose(np.asarray(a) * 1.0, b * 1.0, 1e-6)
            compared.append(name)
        except Exception as error:
            wrong.append((name, str(error)[:80]))
    assert not wrong
    assert len(compared) > 340


@pytest.mark.parametrize("prepare", [lambda f: f, xg.compile])
def test_scatter_add_and_rsqrt(prepare):
    def step(lib, x, index, src):
        x.grad = src.grad = None
        out = lib.rsqrt(lib.scatter_add(x, -1, index, src[:2, :3] if lib is torch else src))
        out.sum().backward()
        return out.detach(), x.grad, src.grad

    ours = prepare(lambda *args: step(xg, *args))
    leaves = [[lib.tensor(REALS[k], requires_grad=True) for k in "xy"] for lib in (xg, torch)]
    for index in RNG.integers(4, size=(4, 2, 3)):
        found = ours(leaves[0][0], xg.tensor(index), leaves[0][1])
        wanted = step(torch, leaves[1][0], torch.tensor(index), leaves[1][1])
        np.testing.assert_allclose(found, wanted)
    assert prepare is not xg.compile or ours.explain().variants
    with pytest.raises(xg.ShapeError, match="no larger"):
        xg.scatter_add([0.0], 0, [0, 0], [1.0])


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial(replacement):
    xg.manual_seed(0), torch.manual_seed(0)
    weights = np.tile([0.0, 1, 2, 0, 5, 0], (4000, 1))
    draw = xg.compile(lambda weights: xg.multinomial(weights, 2, replacement))
    *_, before, found = (draw(weights).numpy() for _ in range(4))
    assert draw.explain().variants and (before != found).any()
    wanted = torch.multinomial(torch.tensor(weights), 2, replacement).numpy()
    pairs = [np.bincount(x @ [6, 1], minlength=36) / 4000 for x in (found, wanted)]
    np.testing.assert_allclose(*pairs, atol=0.04)
    assert (pairs[0] > 0).tolist() == (pairs[1] > 0).tolist()
    seeded = [
        xg.multinomial([1] * 9, 9, replacement, generator=xg.Generator().manual_seed(1))
        for _ in "ab"
    ]
    assert seeded[0].tolist() == seeded[1].tolist()
    for bad in ([1, -1, 1], [0, 0, 0], [1, np.nan, 1]):
        with pytest.raises(ValueError, match="eights"):
            xg.multinomial(bad, 2, replacement)
