"""Convolution, pooling, resizing and padding against PyTorch's, with options drawn by chance."""

import numpy as np
import pytest
import torch
from nn.against_torch import compare, normal, over, pick, precisions, several

import xpgrad as xg
from xpgrad.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def sweep(count):
    """Each seed gets one dimension and one precision."""
    cases = [(seed, seed % 3 + 1, ("float32", "float64")[seed % 2]) for seed in range(count)]
    return pytest.mark.parametrize(("seed", "dims", "dtype"), cases)


def compare_or_refuse(name, *operands, dtype, **options):
    """What PyTorch refuses, we refuse too."""
    theirs = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in operands]
    try:
        getattr(torch.nn.functional, name)(*theirs, **options)
    except RuntimeError:
        with pytest.raises(ValueError, match=r"fit|nothing|exceeds|size|crops"):
            getattr(F, name)(*operands, **options)
    else:
        compare(name, *operands, dtype=dtype, **options)


def filters(rng):
    groups = pick(rng, 1, 1, 2, 3, 17)
    return groups, *(several(rng, 2, 1, pick(rng, 3, 9)) if groups < 17 else (1, pick(rng, 1, 2)))


@sweep(48)
def test_convolution(seed, dims, dtype):
    rng = np.random.default_rng(seed)
    (groups, inputs, outputs), size = filters(rng), several(rng, dims, 1, 3)
    padding = pick(rng, 0, 1, several(rng, dims, 0, 3), "same", "valid")
    stride = 1 if padding == "same" else pick(rng, 1, several(rng, dims, 1, 3))
    x = normal(*pick(rng, (), (1,), (3,)), groups * inputs, *several(rng, dims, 4, 7))
    w, b = normal(groups * outputs, inputs, *size), pick(rng, None, normal(groups * outputs))
    dilation = pick(rng, 1, several(rng, dims, 1, 2))
    compare_or_refuse(f"conv{dims}d", x, w, b, stride, padding, dilation, groups, dtype=dtype)


@sweep(72)
def test_transposed_convolution(seed, dims, dtype):
    rng = np.random.default_rng(seed)
    (groups, inputs, outputs), size = filters(rng), several(rng, dims, 1, 4)
    stride, dilation = several(rng, dims, 1, 3), several(rng, dims, 1, pick(rng, 1, 3))
    extra = tuple(rng.integers(np.maximum(stride, dilation)).tolist())
    x = normal(*pick(rng, (), (1,), (3,)), groups * inputs, *several(rng, dims, 2, 5))
    w, b = normal(groups * inputs, outputs, *size), pick(rng, None, normal(groups * outputs))
    padding = pick(rng, 0, several(rng, dims, 0, 2))
    options = stride, padding, extra, groups, dilation
    compare_or_refuse(f"conv_transpose{dims}d", x, w, b, *options, dtype=dtype)


def pooling(rng, dims):
    size = several(rng, dims, 1, 4)
    return normal(*pick(rng, (), (2,)), pick(rng, 1, 3, 17), *several(rng, dims, 4, 8)), {
        "kernel_size": size,
        "stride": pick(rng, size, several(rng, dims, 1, 3)),
        "padding": tuple(int(rng.integers(n // 2 + 1)) for n in size),
        "ceil_mode": pick(rng, False, True),
    }


@sweep(36)
def test_max_pool(seed, dims, dtype):
    rng = np.random.default_rng(seed)
    x, options = pooling(rng, dims)
    options |= {"dilation": several(rng, dims, 1, 2), "return_indices": pick(rng, False, True)}
    compare_or_refuse(f"max_pool{dims}d", pick(rng, x.round(), x - 10), dtype=dtype, **options)


@sweep(60)
def test_avg_pool(seed, dims, dtype):
    rng = np.random.default_rng(seed)
    x, options = pooling(rng, dims)
    options["count_include_pad"] = pick(rng, False, True)
    if dims > 1:
        options["divisor_override"] = pick(rng, None, None, 5)
    compare(f"avg_pool{dims}d", x, dtype=dtype, **options)


@sweep(12)
def test_lp_pool(seed, dims, dtype):
    rng = np.random.default_rng(seed)
    x, options = pooling(rng, dims)
    del options["padding"]
    options["kernel_size"] = options["kernel_size"][0]
    compare(f"lp_pool{dims}d", abs(x) + 0.1, pick(rng, 1, 2, 3.5), dtype=dtype, **options)


@sweep(12)
def test_max_unpool(seed, dims, dtype):
    x = normal(*[2] * (seed % 2), 3, *[5] * dims)
    peaks, places = (t.numpy() for t in getattr(F, f"max_pool{dims}d")(x, 2, return_indices=True))
    compare(f"max_unpool{dims}d", peaks, places, 2, output_size=x.shape[-dims:], dtype=dtype)
    assert getattr(F, f"max_unpool{dims}d")(peaks, places * 0, 2).shape[-1] == 4


@sweep(36)
def test_adaptive_pools(seed, dims, dtype):
    rng = np.random.default_rng(seed)
    x = normal(*pick(rng, (), (2,)), 3, *several(rng, dims, 1, 8))
    size = pick(rng, 1, 2, several(rng, dims, 1, 9), (3, None, 2)[:dims])
    compare(f"adaptive_avg_pool{dims}d", x, size, dtype=dtype)
    compare(f"adaptive_max_pool{dims}d", x.round(), size, return_indices=seed > 9, dtype=dtype)


@precisions
def test_an_infinity_stays_in_its_own_cells(dtype):
    x = normal(1, 2, 7)
    x[0, 0, 2], x[0, 1, 6] = np.inf, -np.inf
    compare("adaptive_avg_pool1d", x, 5, dtype=dtype)
    compare("avg_pool1d", x, 3, 2, 1, dtype=dtype)


@sweep(150)
def test_interpolate(seed, dims, dtype):
    rng = np.random.default_rng(seed)
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][dims - 1]
    mode = pick(rng, "nearest", "nearest-exact", "area", *smooth * 3)
    x, options = normal(2, pick(rng, 1, 5), *several(rng, dims, 3, 9)), {"mode": mode}
    if rng.random() < 0.5:
        options["size"] = pick(rng, 1, 7, several(rng, dims, 1, 13))
    else:
        factors = tuple(rng.uniform(0.4, 2.5, dims).tolist())
        options["scale_factor"] = pick(rng, 2, 0.5, 1.05, 1.7, factors)
        options["recompute_scale_factor"] = pick(rng, None, True)
        if mode.startswith("nearest"):  # where a side stays or doubles, PyTorch's kernels disagree
            options["scale_factor"] = pick(rng, 2, 0.5, 1.7, (0.8, 3, 1.5)[:dims])
    if mode in smooth:
        options["align_corners"] = pick(rng, None, False, True)
        options["antialias"] = dims == 2 and pick(rng, False, True)
        if options["antialias"] and "size" in options:  # PyTorch's is wrong for a width of 1
            options["size"] = several(rng, 2, 2, 13)
    compare_or_refuse("interpolate", x, dtype=dtype, **options)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_rounds_as_pytorch_does(mode):
    for length in (14, 26, 41, 82):
        x = np.arange(length, dtype=np.float32)[None, None, None]
        for size in range(1, 100):
            expected = torch.nn.functional.interpolate(torch.tensor(x), (1, size), mode=mode)
            assert F.interpolate(x, (1, size), mode=mode).tolist() == expected.tolist()


def test_nearest_keeps_labels_exact():
    out = F.interpolate([[[2**60 + 1, 3]]], scale_factor=2)
    assert out.tolist() == [[[2**60 + 1, 2**60 + 1, 3, 3]]]


@sweep(60)
def test_pad(seed, dims, dtype):
    rng = np.random.default_rng(seed)
    mode = pick(rng, "constant", "reflect", "replicate", "circular")
    x = normal(*pick(rng, (), (2,)), 2, *several(rng, dims, 3, 5))
    widths = several(rng, 2 * dims, *pick(rng, (0, 4), (0, 2), (-1, 1)))
    value = pick(rng, None, -1.5) if mode == "constant" else None
    compare_or_refuse("pad", x, widths, mode, value, dtype=dtype)


REARRANGEMENTS = [
    ("pixel_shuffle", [normal(2, 18, 3, 2), 3], {}),
    ("pixel_shuffle", [normal(4, 1, 2), 2], {}),
    ("pixel_unshuffle", [normal(2, 1, 3, 6, 4), 2], {}),
    ("channel_shuffle", [normal(2, 6, 3), 2], {}),
    ("pad", [normal(3), (0, 0)], {}),
    ("pad", [normal(2, 0), (1, 1, 0, 2)], {"value": 2}),
    ("unfold", [normal(2, 3, 7, 5), (3, 2), (1, 2), 1, (2, 1)], {}),
    ("unfold", [normal(3, 4, 5), 2], {}),
    ("fold", [normal(2, 18, 20), (7, 5), (3, 2), (1, 2), 1, (2, 1)], {}),
    ("fold", [normal(12, 12), (4, 5), 2], {}),
    ("conv_transpose2d", [normal(0, 2, 3, 3), normal(2, 3, 2, 2), normal(3)], {"stride": 2}),
    ("avg_pool2d", [normal(0, 2, 4, 4), 2], {}),
    ("interpolate", [normal(0, 2, 4, 4), 3], {}),
]


@over(REARRANGEMENTS)
def test_rearranging_and_empty_batches(name, operands, options):
    compare(name, *operands, dtype="float32", **options)


@over(
    [
        ("conv_transpose2d", [normal(2, 4, 3, 2), normal(4, 3, 2, 3), normal(6), 2, 1, 1, 2], {}),
        ("avg_pool2d", [normal(2, 3, 6, 5), 3, 2, 1, True, False], {}),
        ("adaptive_avg_pool2d", [normal(2, 3, 6, 5), (4, 2)], {}),
        ("interpolate", [normal(2, 3, 6, 5), (4, 7)], {"mode": "bicubic"}),
        ("pad", [normal(2, 3, 4), (2, 3), "reflect"], {}),
    ]
)
def test_half_precision_and_second_order(name, operands, options):
    compare(name, *operands, dtype="bfloat16", **options)
    compare(name, *operands, dtype="float64", second_order=True, **options)


@pytest.mark.parametrize(
    "keep",
    [lambda x: F.pad(x, (0, 0)), lambda x: F.interpolate(x, 2), lambda x: F.max_pool1d(x, 1)],
)
def test_a_result_that_equals_the_input_is_still_a_copy(keep):
    x = xg.ones((1, 1, 2))
    keep(x)[...] = 0
    assert x.tolist() == [[[1, 1]]]


def test_one_hot():
    assert F.one_hot(np.uint8([[2, 0]])).tolist() == [[[0, 0, 1], [1, 0, 0]]]
    assert F.one_hot([], 3).shape == (0, 3)
    assert xg.vmap(lambda label: F.one_hot(label, 2))(np.array([1, 0])).tolist() == [[0, 1], [1, 0]]
    assert F.one_hot(1, 4).dtype == xg.int64


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "sides"),
    [("bilinear", (4, 5)), ("bilinear", (3, 1, 4)), ("nearest", (4, 5)), ("bicubic", (4, 5))],
)
def test_grid_sample(mode, sides, padding_mode, align_corners):
    grid = normal(2, *[3] * len(sides), len(sides), scale=1.5)
    options = mode, padding_mode, align_corners
    compare("grid_sample", normal(2, 3, *sides), grid, *options, dtype="float64")


@pytest.mark.parametrize("align_corners", [False, True])
def test_affine_grid(align_corners):
    compare("affine_grid", normal(2, 2, 3), (2, 1, 3, 4), align_corners, dtype="float32")
    compare("affine_grid", normal(1, 3, 4), (1, 5, 2, 3, 4), align_corners, dtype="float64")
