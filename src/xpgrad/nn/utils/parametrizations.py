"""PyTorch's module of this name is not provided. Importing from it says what to use instead."""


def __getattr__(name: str) -> None:
    if name not in ("weight_norm", "spectral_norm", "orthogonal"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    other = "parametrize.register_parametrization" if name == "orthogonal" else name
    raise ImportError(f"xpgrad has no parametrizations.{name}: use nn.utils.{other}.")
