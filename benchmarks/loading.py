"""Epochs of the data loader beside PyTorch's, from the same datasets."""

import argparse
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from turns import race


class Images:
    """Stored bytes, which are cropped, flipped and scaled as they are read."""

    def __init__(self, length: int, side: int) -> None:
        self.length, self.side = length, side
        self.pixels = np.random.default_rng(0).integers(
            256, size=(16, 3, side + 8, side + 8), dtype="u1"
        )

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        top, left = np.random.randint(9, size=2)
        crop = self.pixels[index % 16, :, top : top + self.side, left : left + self.side]
        return crop[..., :: 1 - index % 2 * 2] * np.float32(1 / 255), index


def table(lib: ModuleType, data: ModuleType) -> Any:
    return data.TensorDataset(lib.ones((20_000, 100), dtype=lib.float32), lib.arange(20_000))


def records(lib: ModuleType, data: ModuleType) -> Any:
    return [({"tokens": np.arange(128), "weight": 0.5, "name": str(i)}, i) for i in range(8192)]


DATASETS = {
    "table": (table, 128),
    "records": (records, 32),
    "small images": (lambda *_: Images(8192, 32), 128),
    "large images": (lambda *_: Images(1024, 224), 32),
}
SETTINGS = {
    "none": {},
    "2": {"num_workers": 2},
    "2, persistent": {"num_workers": 2, "persistent_workers": True},
}


def make_epoch(lib: ModuleType, name: str, setting: str) -> Callable[[], int]:
    data, (build, size) = lib.utils.data if lib.__name__ == "torch" else lib.data, DATASETS[name]
    options = SETTINGS[setting]
    if options:  # this process was spawned, and its children would otherwise be so too
        options = options | {"multiprocessing_context": "fork"}
    loader = data.DataLoader(build(lib, data), size, shuffle=True, **options)

    def epoch() -> int:
        total = 0
        for inputs, indices in loader:
            if not isinstance(inputs, dict):
                inputs.numpy().reshape(-1)[::1024].sum()  # touches each page, as a model would
            total += int(indices.numpy().sum())
        return total

    return epoch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=list(DATASETS), help=", ".join(DATASETS))
    print("| Dataset | Workers | xpgrad, ms | PyTorch, ms | Speed-up |")
    print("|---|---|--:|--:|--:|")
    for name in parser.parse_args().datasets:
        for setting in SETTINGS:
            ours, theirs = race(make_epoch, name, setting)
            np.testing.assert_array_equal(ours.first_results, theirs.first_results)
            print(
                f"| {name} | {setting} | {ours.seconds * 1e3:.0f} | {theirs.seconds * 1e3:.0f} "
                f"| {theirs.seconds / ours.seconds:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
