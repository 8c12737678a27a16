"""Our spelling for each method and attribute of PyTorch's tensor `x` that ours lacks.

A key may list several names, and {} in its value stands for the name.
"""

FUNCTIONS = {
    "abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan log "
    "log10 log1p log2 logical_not negative positive reciprocal rsqrt sign signbit sin sinh sqrt "
    "square tan tanh tril triu trunc diag diff count_nonzero bincount": "xg.{}(x)",
    "add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor copysign "
    "divide floor_divide greater greater_equal hypot less less_equal logaddexp logical_and "
    "logical_or logical_xor matmul maximum minimum multiply nextafter not_equal remainder "
    "subtract": "xg.{}(x, y)",
    "absolute amax amin angle arccos arccosh arcsin arcsinh arctan arctanh argwhere bitwise_not "
    "corrcoef cov deg2rad diagflat exp2 fliplr flipud frexp histogram isneginf isposinf "
    "isreal nan_to_num nanmean nansum rad2deg rot90 sinc unique": "np.{}(x)",
    "allclose arctan2 cross float_power fmax fmin fmod gcd heaviside inner isclose kron lcm "
    "logaddexp2 outer true_divide vdot": "np.{}(x, y)",
    "digamma erf erfc erfinv i0 logit": "xg.special.{}(x)",
    "cholesky det eig qr slogdet": "xg.linalg.{}(x)", "solve lstsq": "xg.linalg.{}(y, x)",
    "svd": "xg.linalg.svd(x, full_matrices=False)  # which gives V transposed",
    "median": 'np.quantile(x, 0.5, method="lower")', "ldexp": "x * 2.0**y",
    "nanmedian": 'np.nanquantile(x, 0.5, method="lower")',
    "hardshrink relu sigmoid": "F.{}(x)", "softmax log_softmax": "F.{}(x, axis)",
    "flip logsumexp": "xg.{}(x, axis)", "roll topk": "xg.{}(x, n, axis)",
    "quantile nanquantile": "np.{}(x, q, axis)", "dsplit hsplit vsplit": "np.{}(x, n)",
    "xlogy": "xg.special.xlogy(x, y)", "polygamma": "xg.special.polygamma(n, x)",
    "lgamma": "xg.special.gammaln(x)", "mvlgamma": "xg.special.multigammaln(x, n)",
    "igamma": "xg.special.gammainc(x, y)", "igammac": "xg.special.gammaincc(x, y)",
    "prelu": "F.prelu(x, weight)", "where": "xg.where(mask, x, y)", "equal": "(x == y).all()",
}  # fmt: skip
ARITHMETIC = {
    "sub": "x - y", "mul": "x * y", "div": "x / y", "pow": "x ** y", "neg": "-x",
    "eq": "x == y", "ne": "x != y", "lt": "x < y", "le": "x <= y", "gt": "x > y", "ge": "x >= y",
    "mm bmm mv": "x @ y", "addmm addmv baddbmm": "x + y @ z", "addbmm": "x + (y @ z).sum(0)",
    "ger": "np.outer(x, y)", "addr": "x + np.outer(y, z)", "lerp": "x + weight * (y - x)",
    "addcmul": "x + value * y * z", "addcdiv": "x + value * y / z", "sgn": "xg.sign(x)",
    "fix": "xg.trunc(x)", "frac": "x - xg.trunc(x)", "conj_physical": "x.conj()",
    "clamp": "x.clip(low, high)", "clamp_min": "x.clip(low)", "clamp_max": "x.clip(None, high)",
    "norm": "xg.linalg.vector_norm(x)", "dist": "xg.linalg.vector_norm(x - y)",
    "renorm": "x * (high / xg.linalg.vector_norm(x, axis=other_axes, keepdims=True)).clip(0, 1)",
    "aminmax": "x.min(), x.max()", "histc": "np.histogram(x, n)[0]", "msort": "xg.sort(x, 0)",
    "cummax": "np.maximum.accumulate(x, axis)", "cummin": "np.minimum.accumulate(x, axis)",
    "logcumsumexp": "np.logaddexp.accumulate(x, axis)", "sum_to_size": "x.sum(axis, keepdims=True)",
    "kthvalue": "xg.sort(x, axis).take(n - 1, axis)", "mode": "scipy.stats.mode(x.numpy(), axis)",
    "unique_consecutive": "x[np.append(True, x[1:] != x[:-1])]",
    "inverse": "xg.linalg.inv(x)", "pinverse": "xg.linalg.pinv(x)", "symeig": "xg.linalg.eigh(x)",
    "logdet": "xg.linalg.slogdet(x)[1]", "matrix_power": "xg.linalg.matrix_power(x, n)",
    "cholesky_inverse": "xg.linalg.inv(x @ x.mT)", "cholesky_solve": "xg.linalg.solve(y @ y.mT, x)",
    "triangular_solve": "xg.linalg.solve_triangular(y, x, upper=True)",
    "lu lu_solve": "xg.linalg.solve(y, x)", "geqrf orgqr ormqr": "xg.linalg.qr(x)",
    "matrix_exp": "xg.lift(scipy.linalg.expm)(x)", "istft": "xg.fft.irfft(x)  # then overlap-add",
    "stft": "xg.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, n)[::step] * window).T",
    "multinomial": "xg.multinomial(x, n)", "bernoulli": "xg.random.random(x.shape) < x",
}  # fmt: skip
SHAPES = {
    "permute": "x.transpose(axes)", "t": "x.T", "swapdims": "x.swapaxes(axis, other_axis)",
    "H mH adjoint": "x.mT.conj()", "moveaxis movedim": "xg.moveaxis(x, axis, other_axis)",
    "unsqueeze": "xg.expand_dims(x, axis)", "unflatten resize": "x.reshape(shape)",
    "view_as reshape_as resize_as": "x.reshape(y.shape)", "tile": "xg.tile(x, counts)",
    "expand broadcast_to": "xg.broadcast_to(x, shape)", "expand_as": "xg.broadcast_to(x, y.shape)",
    "chunk unsafe_chunk tensor_split": "np.array_split(x, n, axis)",
    "split unsafe_split": "xg.split(x, range(n, x.shape[axis], n), axis)",
    "split_with_sizes unsafe_split_with_sizes": "xg.split(x, np.cumsum(sizes)[:-1], axis)",
    "unbind": "xg.unstack(x, axis=axis)", "repeat_interleave": "x.repeat(n, axis)",
    "unfold": "np.lib.stride_tricks.sliding_window_view(x, n, axis)",
    "as_strided as_strided_scatter slice_inverse":
        "np.lib.stride_tricks.as_strided(x, shape, strides_in_bytes)",
    "diag_embed": "x[..., None] * xg.eye(x.shape[-1], dtype=x.dtype)",
}  # fmt: skip
INDEXING = {
    "select index_select": "x.take(index, axis)", "index": "x[index]",
    "narrow narrow_copy": "x.take(xg.arange(start, start + n), axis)",
    "gather take_along_dim": "xg.take_along_axis(x, index, axis)",
    "masked_fill": "xg.where(mask, value, x)", "nonzero_static": "np.argwhere(x)[:n]",
    "scatter_add": "xg.scatter_add(x, axis, index, y)", "masked_select": "x[mask]",
}  # fmt: skip
# Statements that change `x`. PyTorch's names for them end in an underscore, or else work on a copy.
WRITES = {
    "zero": "x[...] = 0", "fill": "x[...] = value", "copy": "x[...] = y", "set": "x.data = y",
    "add": "x += y", "sub": "x -= y", "mul": "x *= y", "div": "x /= y", "detach": "x = x.detach()",
    "clip": "x[...] = x.clip(low, high)", "cumsum cumprod": "x[...] = x.{}(axis)",
    "round": "x[...] = x.round()", "put": "x.put(index, y)", "squeeze": "x = x.squeeze(axis)",
    "swapaxes transpose": "x = x.swapaxes(axis, other_axis)",
    "normal uniform": "xg.nn.init.{}_(x)", "random": "x[...] = xg.random.integers(n, size=x.shape)",
    "exponential": "x[...] = -xg.log1p(-xg.random.random(x.shape))",
    "log_normal": "x[...] = xg.exp(xg.random.normal(1, 2, x.shape))",
    "cauchy": "x[...] = xg.tan(xg.pi * (xg.random.random(x.shape) - 0.5))",
    "geometric": "x[...] = xg.ceil(xg.log(xg.random.random(x.shape)) / np.log1p(-q))",
    "apply map map2": "x[...] = np.vectorize(function)(x.numpy())",
    "fill_diagonal": "np.fill_diagonal(x, value)", "masked_scatter": "x[mask] = y",
    "scatter": "np.put_along_axis(x, index, y, axis)", "index_put": "x[index] = y",
    "index_add": "np.add.at(x, index, y)  # for axis 0",
    "diagonal_scatter": "np.fill_diagonal(x, y)",
    "index_reduce": "np.maximum.at(x, index, y)  # for axis 0, or with another ufunc",
    "scatter_reduce": "np.maximum.at(x, (index, xg.arange(x.shape[1])), y)  # for amax on axis 0",
    "index_copy index_fill select_scatter slice_scatter": "x[index] = y  # for axis 0",
}  # fmt: skip
CONVERSIONS = {
    "float": "x.astype(xg.float32)", "double": "x.astype(xg.float64)",
    "half": "x.astype(xg.float16)", "long": "x.astype(xg.int64)", "int": "x.astype(xg.int32)",
    "short": "x.astype(xg.int16)", "char": "x.astype(xg.int8)", "byte": "x.astype(xg.uint8)",
    "cfloat chalf": "x.astype(xg.complex64)", "cdouble": "x.astype(xg.complex128)",
    "bool bfloat16": "x.astype(xg.{})",
    "type": "x.astype(dtype)", "type_as": "x.to(y)", "cpu cuda": 'x.to("{}")', "clone": "x.copy()",
    "new_zeros new_ones new_empty": "xg.{}(shape, x.dtype, device=x.device)",
    "new new_empty_strided": "xg.empty(shape, x.dtype, device=x.device)",
    "new_full": "xg.full(shape, value, x.dtype, device=x.device)",
    "new_tensor": "xg.tensor(data, x.dtype, device=x.device)", "as_subclass": "xg.nn.Parameter(x)",
    "contiguous resolve_conj resolve_neg to_dense coalesce dequantize pin_memory share_memory_ "
    "record_stream": "x  # as it is",
    "numel nelement": "x.size", "dim ndimension dense_dim": "x.ndim", "element_size": "x.itemsize",
    "stride dim_order": "x.strides  # in bytes", "is_contiguous": "x.flags.c_contiguous",
    "is_floating_point": 'xg.isdtype(x.dtype, "real floating")', "is_nonzero": "bool(x)",
    "is_complex": 'x.dtype.kind == "c"', "is_signed": 'x.dtype.kind not in "bu"',
    "is_same_size": "x.shape == y.shape", "is_set_to": "x.base is y", "grad_dtype": "x.dtype",
    "get_device is_cpu is_cuda is_ipu is_maia is_meta is_mps is_mtia is_vulkan is_xla is_xpu "
    "ipu mtia xpu is_pinned is_shared is_distributed": "x.device",
    "data_ptr const_data_ptr storage storage_offset storage_type untyped_storage": "x.array",
    "grad_fn output_nr name": "x.is_leaf, xg.viz.graph(x)", "retains_grad": "x.retain_grad()",
    "is_inference volatile": "x.requires_grad", "hash_tensor": "hash(x.tobytes())",
    "register_post_accumulate_grad_hook": "x.register_hook(function)",
    "module_load": "model.load_state_dict(state)", "reinforce": "(-reward * log_prob).backward()",
    "int_repr qscheme q_scale q_zero_point q_per_channel_axis q_per_channel_scales "
    "q_per_channel_zero_points": "xg.quantization  # which converts whole models",
    "values": "np.asarray(x)  # in place of pandas' .values; ours are never sparse",
    "is_nested to_padded_tensor": "xg.nn.utils.rnn.pad_sequence(tensors)",
    "is_conj is_neg is_quantized is_mkldnn to_mkldnn layout is_sparse_csr "
    "is_coalesced": "x  # which is always a plain dense array",
    "to_sparse to_sparse_bsc to_sparse_bsr to_sparse_coo to_sparse_csc to_sparse_csr indices "
    "ccol_indices col_indices crow_indices row_indices smm sspaddmm sparse_dim sparse_mask "
    "sparse_resize_ sparse_resize_and_clear_ resize_as_sparse_": "scipy.sparse  # ours are dense",
}  # fmt: skip


def _by_name(table: dict[str, str]) -> dict[str, str]:
    pairs = ((name, code) for names, code in table.items() for name in names.split())
    return {name: code.format(name.removeprefix("new_")) for name, code in pairs}


_values, _writes = _by_name(FUNCTIONS | ARITHMETIC | INDEXING), _by_name(WRITES)
SPELLINGS = {
    **{name: f"x = x.copy(); {code}" for name, code in _writes.items()},
    **{f"{name}_": f"x[...] = {code}" for name, code in _values.items()},
    **{f"{name}_": f"x = {code}" for name, code in _by_name(SHAPES).items()},
    **{f"{name}_": code for name, code in _writes.items()},
    **_values,
    **_by_name(SHAPES | CONVERSIONS),
}
