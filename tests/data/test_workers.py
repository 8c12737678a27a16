"""The loader's worker processes: their batches, their random numbers, and their ends."""

import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import data
from xpgrad.data import shared_memory, worker_pool

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="these tests look into /proc"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]


class Computed(data.Dataset):
    def __init__(self, length, function):
        self.length, self.function = length, function

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


class Counting(data.IterableDataset):
    def __init__(self, shares=True):
        self.shares = shares

    def __iter__(self):
        info = data.get_worker_info() if self.shares else None
        return iter(range(11)[slice(info.id * 8, info.id * 8 + 8) if info else slice(None)])


def loader(dataset, batch_size=1, **options):
    defaults = {"num_workers": 2, "multiprocessing_context": "fork"}
    return data.DataLoader(dataset, batch_size, **defaults | options)


def image(index):
    return np.full((3, 60, 60), index, np.float32)


def segments():
    return Path("/proc/self/maps").read_text().count("xpgrad-batch")


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before
    assert not segments()


def test_batches_come_in_order_in_memory_that_is_used_again():
    xg.ones((300, 300), xg.float32) @ xg.ones((300, 300), xg.float32)  # starts the C threads
    weight = xg.ones((60, 60), xg.float32)
    dataset = Computed(90, lambda i: {"x": xg.asarray(image(i)) @ weight, "y": (i, str(i))})
    for number, batch in enumerate(loader(dataset, 3)):
        indices = [3 * number, 3 * number + 1, 3 * number + 2]
        assert (batch["y"][0].tolist(), batch["y"][1]) == (indices, list(map(str, indices)))
        np.testing.assert_array_equal(batch["x"], [60 * image(i) for i in indices])
        batch["x"] += 1
        assert 0 < segments() <= 8
    assert number == 29


def test_hoarded_batches_keep_their_values_and_few_descriptors():
    before = len(os.listdir("/proc/self/fd"))
    growing = loader(Computed(120, lambda i: np.full(9000 + 200 * i, i)), collate_fn=list)
    kept = [batch[0] for _ in range(2) for batch in growing]
    assert len(os.listdir("/proc/self/fd")) <= before + shared_memory.MAX_LENT
    assert all((array == n % 120).all() and array.flags.writeable for n, array in enumerate(kept))


def test_a_batch_outlasts_its_loader_in_a_forked_child():
    batches = iter(loader(Computed(12, image), num_workers=1))
    kept, (ours, theirs) = [next(batches)], multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: theirs.send(theirs.recv() and kept[0].max().item())
    )
    child.start()
    kept.clear()
    assert sum(1 for _ in batches) == 11
    ours.send(True)
    assert ours.recv() == 0
    child.join()


def test_tasks_and_answers_larger_than_the_pipe(monkeypatch):
    monkeypatch.setattr(shared_memory, "CAN_SHARE", False)
    batches = loader(data.TensorDataset(np.arange(400_000)), 80_000, num_workers=1)
    np.testing.assert_array_equal(xg.concat([x for (x,) in batches]), np.arange(400_000))


def noise(index):
    return np.array([xg.random.random().item(), np.random.random(), random.random()])


class NoiseStream(data.IterableDataset):
    def __iter__(self):
        return map(noise, range(3))


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", [Computed(6, noise), NoiseStream()])
def test_random_numbers_never_repeat_yet_follow_the_seed(dataset, persistent):
    def draws(seed):
        xg.manual_seed(seed)
        batches = loader(dataset, persistent_workers=persistent)
        return np.ravel([batch.numpy() for _ in range(2) for batch in batches]).tolist()

    first = draws(0)
    assert len(set(first + draws(1))) == 72
    assert draws(0) == first


def test_the_number_of_workers_changes_no_batch():
    def run(count):
        xg.manual_seed(0)
        dataset = Computed(6, lambda i: noise(i) + i)
        return [batch.tolist() for batch in loader(dataset, shuffle=True, num_workers=count)]

    assert run(1) == run(3)


def test_a_generator_that_worker_init_fn_seeds_is_left_to_it():
    draws = np.concatenate(list(loader(Computed(4, noise), worker_init_fn=np.random.seed)))
    expected = np.transpose([np.random.RandomState(number).random(2) for number in range(2)])
    assert draws[:, 1].tolist() == expected.ravel().tolist()


def test_streams_take_shares_and_warn_if_they_do_not():
    assert [x.tolist() for x in loader(Counting(), 3)] == [[0, 1, 2], [8, 9, 10], [3, 4, 5], [6, 7]]
    with pytest.warns(UserWarning, match="Each worker reads all of Counting"):
        assert len(list(loader(Counting(shares=False), 11))) == 2


def test_persistent_workers_stay_and_forget_an_epoch_that_was_left():
    batches = loader(Computed(6, lambda i: (i, os.getpid())), None, persistent_workers=True)
    first = list(batches)
    next(iter(batches))
    assert list(batches) == first
    pairs = [(a[0], b[0]) for a in itertools.islice(batches, 2) for b in batches]
    assert pairs == list(itertools.product(range(2), range(6)))


def test_out_of_order_batches_pass_a_slow_one():
    passed = multiprocessing.get_context("fork").Event()
    seen = []
    for index in loader(Computed(6, lambda i: i or passed.wait(30) - 1), None, in_order=False):
        seen.append(index)
        if len(seen) == 4:
            passed.set()
    assert seen == [1, 3, 4, 5, 0, 2]


class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (ValueError("no good"), ValueError),
        (KeyError("no good"), KeyError),
        (FileNotFoundError(2, "no good", "cat.png"), FileNotFoundError),
        (Picky("no ", "good"), RuntimeError),
        (StopIteration("no good"), RuntimeError),
    ],
)
def test_an_error_arrives_with_its_traceback_and_the_epoch_can_go_on(error, kind):
    def decode_picture(index):
        if index == 1:
            raise error
        return index

    batches = iter(loader(Computed(5, decode_picture), None))
    assert next(batches) == 0
    with pytest.raises(kind, match=r"(?s)worker 1.*in decode_picture.*no good"):
        next(batches)
    assert not multiprocessing.active_children()
    assert list(batches) == [2, 3, 4]


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (lambda i: os.kill(os.getpid(), signal.SIGKILL), {}, "killed by signal 9"),
        (lambda i: os._exit(3) if i else time.sleep(30), {}, "worker 1.*code 3"),
        (lambda i: time.sleep(30), {"timeout": 0.05}, "timed out"),
        (lambda i: (x for x in ()), {}, "pickle 'generator'"),
        (int, {"worker_init_fn": lambda _: [][0]}, "out of range"),
    ],
)
def test_a_failing_worker_raises(function, options, cause, monkeypatch):
    monkeypatch.setattr(worker_pool, "GRACE_SECONDS", 0.3)
    with pytest.raises((RuntimeError, TypeError, IndexError), match=cause):
        list(loader(Computed(4, function), None, **options))


NOTEBOOK = """
import collections, xpgrad as xg, numpy as np
Row, scale = collections.namedtuple("Row", "x y"), 2
class Broken(Exception): pass
class Rows(xg.data.Dataset):
    def __getitem__(self, i):
        if i == 2: raise Broken("row 2")
        return Row(np.full(9000, i * scale), i)
batches = iter(xg.data.DataLoader(
    Rows(), 2, sampler=range(3), num_workers=1, multiprocessing_context="{}",
    collate_fn=lambda rows: xg.data.default_collate(rows),
))
batch = next(batches)
assert type(batch) is Row and batch.x[1, -1] == 2
try: next(batches)
except Broken: print("fine")
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_classes_and_lambdas_without_a_file(method):
    command = [sys.executable, "-c", NOTEBOOK.format(method)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("fine\n", "")


SHARED_COUNTER = """
import multiprocessing.reduction, socket, sys
import numpy as np, xpgrad as xg
if sys.argv[1] != "forkserver":  # whose own start-up would break on either
    multiprocessing.reduction.ACKNOWLEDGE = True  # as on macOS
    socket.setdefaulttimeout(5)  # as in a script that downloads its data
class Counted:
    def __init__(self, reads):
        self.reads, self.rng = reads, np.random.default_rng(0)
    def __getitem__(self, i):
        with self.reads.get_lock():
            self.reads.value += 1
        return np.full(9000 * (1 + i % 3), i), self.rng.random()
if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    dataset = Counted(context.Value("i"))
    options = dict(sampler=range(40), num_workers=2, multiprocessing_context=context, timeout=60)
    rows = list(xg.data.DataLoader(dataset, None, **options))
    assert [x[-1] for x, _ in rows] == list(range(40))
    print(dataset.reads.value, len({noise for _, noise in rows}))
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_large_batches_and_shared_values_under_every_start_method(method, tmp_path):
    (script := tmp_path / "script.py").write_text(SHARED_COUNTER)
    command = [sys.executable, "-W", "error::ResourceWarning", script, method]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("40 40\n", "")


ENDLESS = """
import os, time, xpgrad as xg, numpy as np, multiprocessing, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
class Slow:
    def __getitem__(self, i):
        time.sleep(0.05)
        return np.ones(9000)
options = dict(num_workers=2, persistent_workers=True, multiprocessing_context="fork")
for i, batch in enumerate(xg.data.DataLoader(Slow(), sampler=range(10**6), **options)):
    if i == 3: print(*(child.pid for child in multiprocessing.active_children()), flush=True)
"""


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.parametrize("how", ["ctrl-c", "kill"])
def test_no_worker_outlives_its_loader(how):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", ENDLESS], start_new_session=True, **pipes) as run:
        workers = run.stdout.readline().split()
        if how == "kill":
            run.kill()
        else:
            os.killpg(run.pid, signal.SIGINT)
        errors = run.communicate(timeout=60)[1]  # which waits until the workers close it too
    assert (len(workers), errors.count("Traceback")) == (2, how == "ctrl-c")
    deadline = time.monotonic() + 30
    while any(map(is_running, workers)):
        assert time.monotonic() < deadline


MODULE_RNG = np.random.default_rng(3)


class OwnNoise:
    shared = np.random.RandomState(1)

    def __init__(self, seed=0):
        hidden = random.Random(2)
        self.rng, self.twin = np.random.default_rng(seed), np.random.default_rng(seed)
        self.transforms = [lambda: hidden.random()]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        draws = [self.rng.random(), self.shared.rand(), self.transforms[0](), MODULE_RNG.random()]
        assert self.twin.random() == draws[0]
        return np.array(draws)


def test_generators_that_a_dataset_keeps_do_not_repeat_in_workers():
    def draws(workers, seed=0):
        xg.manual_seed(0)
        loader = data.DataLoader(data.Subset(OwnNoise(seed), range(4)), 2, num_workers=workers)
        return np.concatenate([batch.numpy() for _ in range(2) for batch in loader])

    first = draws(2)
    assert np.unique(first).size == first.size == 32
    np.testing.assert_array_equal(draws(1), first)
    assert (draws(1, seed=1)[:, 0] != first[:, 0]).all()


def test_a_kept_generator_that_worker_init_fn_seeds_is_left_to_it():
    def start(number):
        dataset = data.get_worker_info().dataset
        for rng in (dataset.rng, dataset.twin):
            rng.bit_generator.state = np.random.default_rng(7).bit_generator.state

    loader = data.DataLoader(OwnNoise(), 2, num_workers=1, worker_init_fn=start)
    drawn = np.concatenate([batch.numpy()[:, 0] for batch in loader])
    np.testing.assert_array_equal(drawn, np.random.default_rng(7).random(4))


class Slotted:
    __slots__ = ("rng", "unset")

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self):
        return self.rng.random()


def through_a_helper():
    return sum(MODULE_RNG.random() for _ in range(2))


class Record(int):
    def __call__(self):
        return through_a_helper()


@pytest.mark.parametrize(
    "make",
    [
        lambda: [*({"k": [i]} for i in range(3000)), Slotted()],
        lambda: [Record(i) for i in range(100)],
        lambda: collections.deque([random.Random(0).random]),
        lambda: np.array([None, np.random.default_rng(0).random]),
        lambda: [lambda: through_a_helper()],
        lambda: [lambda rng=np.random.RandomState(0): rng.rand()],  # noqa: B008
        lambda: [np.random.default_rng(seed).random for seed in range(200)],
    ],
)
def test_a_generator_is_found_wherever_it_lies(make):
    parts = make()
    batches = loader(Computed(4, lambda i: parts[-1]()))
    assert len({x.item() for _ in range(2) for x in batches}) == 8
