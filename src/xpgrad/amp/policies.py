"""The precision in which each op runs under autocast. It is PyTorch's for CUDA, on every device.

An op that is not named here runs in the promoted dtype of its operands.
"""

# Products, which tensor cores speed up. They accumulate in float32.
HALF = frozenset({
    "matmul", "affine", "attention", "dropped_attention", "convolution", "transposed_convolution",
})  # fmt: skip

# Ops that overflow in float16, or whose result needs more digits than their operand.
FLOAT32 = frozenset({
    "exp", "expm1", "log", "log1p", "log2", "log10", "pow", "square", "reciprocal",
    "acos", "asin", "tan", "cosh", "sinh", "softplus",
    "sum", "prod", "cumsum", "cumprod",
    "softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm",
    "class_loss", "smoothed_class_loss", "logistic_loss", "squared_distance", "huber_distance",
    "label_loss",
})  # fmt: skip

# Ops that take half-precision activations with float32 parameters, so nothing is cast.
MIXED = frozenset({"batch_norm"})
