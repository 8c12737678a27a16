"""A run that is resumed from one file equals the unbroken run."""

import itertools
import random

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import data, nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


class Augmented(data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return np.array([xg.random.random().item(), np.random.random(), random.random(), index])


class Seeded(data.Dataset):
    """Samples and an order from generators of its own, which every run seeds alike."""

    def __init__(self):
        self.rng, self.old = np.random.default_rng(0), np.random.RandomState(1)
        self.python, self.ours = random.Random(2), own(3)

    def __len__(self):
        return 14

    def __getitem__(self, index):
        ours = next(iter(data.RandomSampler(range(1000), generator=self.ours))) / 1000
        return np.array([self.rng.random() + index, self.old.randn(), self.python.random(), ours])

    def __iter__(self):
        return iter(self.rng.permutation(14).tolist())


class SeededStream(data.IterableDataset):
    def __init__(self):
        self.source = Seeded()

    def __iter__(self):
        return map(self.source.__getitem__, self.source)


class Streamed(data.IterableDataset):
    def __iter__(self):
        return map(Augmented().__getitem__, np.random.permutation(14))


class Buckets:
    """A sampler that draws as it goes."""

    def __init__(self, generator=None):
        self.generator = generator

    def __iter__(self):
        for _ in range(7):
            yield list(data.RandomSampler(range(14), True, 2, self.generator))


def seed_numpy(_):
    np.random.seed(xg.initial_seed() % 2**32)


def own(seed):
    return xg.Generator().manual_seed(seed)


WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}
LOADERS = {
    "plain": lambda seed: data.DataLoader(Augmented(), 2, True),
    "generator": lambda seed: data.DataLoader(Augmented(), 2, True, generator=own(seed)),
    "persistent": lambda seed: data.DataLoader(
        Augmented(), 2, True, persistent_workers=True, **WORKERS
    ),
    "init": lambda seed: data.DataLoader(
        Augmented(), 2, True, worker_init_fn=seed_numpy, **WORKERS
    ),
    "buckets": lambda seed: data.DataLoader(
        Augmented(), batch_sampler=Buckets(own(seed)), **WORKERS
    ),
    "seeded": lambda seed: data.DataLoader(Seeded(), 2, sampler=Seeded()),
    "seeded in workers": lambda seed: data.DataLoader(Seeded(), 2, sampler=Seeded(), **WORKERS),
    "seeded stream": lambda seed: data.DataLoader(SeededStream(), 2),
    "stream": lambda seed: data.DataLoader(Streamed(), 4, **WORKERS),
}


class Run:
    def __init__(self, make_loader, seed):
        xg.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = optim.RMSprop(model.parameters(), momentum=0.5)
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 20)
        self.parts = model, optimizer, schedule, make_loader(seed)

    def train(self, epochs, folder=None):
        """The losses. A checkpoint is named after the number of those before it."""
        (model, optimizer, schedule, loader), losses = self.parts, []
        for epoch in range(epochs):
            for batch in loader:
                optimizer.zero_grad()
                loss = (model(batch) ** 2).mean()
                loss.backward()
                optimizer.step()
                schedule.step()
                losses.append(loss.item())
                if folder and not epoch and len(losses) in (2, 7):
                    xg.save([part.state_dict() for part in self.parts], folder / f"{len(losses)}")
            if folder and not epoch:
                xg.save([part.state_dict() for part in self.parts], folder / "between")
        return losses


@pytest.mark.parametrize("name", LOADERS)
def test_within_an_epoch_at_its_last_batch_and_between_epochs(name, tmp_path):
    losses = Run(LOADERS[name], 0).train(2, tmp_path)
    for file, epochs, done in [("2", 2, 2), ("7", 2, 7), ("between", 1, len(losses) // 2)]:
        resumed = Run(LOADERS[name], 1)
        for part, state in zip(resumed.parts, xg.load(tmp_path / file), strict=True):
            part.load_state_dict(state)
        assert resumed.train(epochs) == losses[done:]


def test_a_state_from_before_the_datasets_generators_were_saved_loads():
    first, second = (data.DataLoader(range(6), shuffle=True) for _ in range(2))
    next(batches := iter(first))
    state = first.state_dict()
    del state["random"]["found"], state["epoch"]["random_start"]["found"]
    second.load_state_dict(state)
    assert [x.item() for x in second] == [x.item() for x in batches]


def test_a_saved_generator_that_is_missing_is_named():
    with pytest.warns(UserWarning, match=r"generator at dataset\.rng"):
        dataset = Seeded()
        del dataset.rng
        data.DataLoader(dataset).load_state_dict(data.DataLoader(Seeded()).state_dict())


class Logged(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_finished_batches_are_not_read_again_however_often_it_resumes():
    dataset, seen, state = Logged(range(9)), [], None
    for _ in range(3):
        loader = data.DataLoader(dataset, shuffle=True)
        if state:
            loader.load_state_dict(state)
            loader.load_state_dict(loader.state_dict())
        seen += [batch.item() for batch in itertools.islice(loader, 3)]
        state = loader.state_dict()
    assert (sorted(seen), dataset.reads) == (list(range(9)), 9)


def test_a_batch_that_ctrl_c_cut_short_is_not_skipped():
    def interrupted(samples):
        if samples == [2]:
            raise KeyboardInterrupt

    first, second = data.DataLoader(range(4), collate_fn=interrupted), data.DataLoader(range(4))
    with pytest.raises(KeyboardInterrupt):
        list(first)
    second.load_state_dict(first.state_dict())
    assert [batch.item() for batch in second] == [2, 3]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"batch_size": 2}, {"batch_size": 3}),
        ({"batch_sampler": Buckets()}, {"batch_sampler": Buckets()}),
    ],
)
def test_an_order_that_cannot_be_repeated_is_refused(before, after):
    xg.manual_seed(0)
    first, second = data.DataLoader(range(14), **before), data.DataLoader(range(14), **after)
    for _ in itertools.islice(first, 3):
        xg.random.random()
    second.load_state_dict(first.state_dict())
    with pytest.raises(RuntimeError, match="other indices"):
        iter(second)
