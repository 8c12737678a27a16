"""Compiled steps beside eager ones, while all that they depend on changes."""

import copy
import functools
import random
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from op_cases import CASES
from support.compiled_cases import EXHAUSTIVE, with_gradients

import xpgrad as xg
from xpgrad import amp, nn, optim
from xpgrad.core.trees import tree_leaves
from xpgrad.nn import functional as F
from xpgrad.optim import lr_scheduler


def agree(scenario):
    """Run a generator plainly and compiled. What it yields is compared only at the end."""
    runs = []
    for wrap in (lambda f: f, xg.compile):
        xg.manual_seed(0)
        runs.append([*tree_leaves(list(scenario(wrap))), xg.get_rng_state()["offset"]])
    for place, (wanted, found) in enumerate(zip(*runs, strict=True)):
        assert type(found) is type(wanted), place
        if isinstance(wanted, xg.Tensor):
            assert (found.requires_grad, found.dtype) == (wanted.requires_grad, wanted.dtype)
            wanted, found = (x.numpy().astype(complex) for x in (wanted, found))
        np.testing.assert_allclose(found, wanted, rtol=2e-4, atol=2e-5, err_msg=str(place))


def batch(seed, size=6):
    rng = np.random.default_rng(seed)
    return xg.tensor(rng.normal(size=(size, 4)), "float32"), xg.tensor(rng.integers(3, size=size))


def network():
    layers = nn.Linear(4, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Linear(5, 3))


def training(model, optimizer, between=lambda: None, after=lambda: None):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        between()
        optimizer.step()
        after()
        return loss

    return step


def state_of(model, optimizer):
    gradients = [p.grad for p in model.parameters()]
    return model.state_dict(), gradients, optimizer.state_dict()


def recordings(step):
    return step.explain().recordings if hasattr(step, "explain") else 0


OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1),
    "momentum": lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.2, weight_decay=0.1),
    "nesterov": lambda p: optim.SGD(p, 0.1, momentum=0.5, nesterov=True, maximize=True),
    "adam": lambda p: optim.Adam(p, 0.05, amsgrad=True),
    "adamw": lambda p: optim.AdamW(p, 0.05),
    "rmsprop": lambda p: optim.RMSprop(p, momentum=0.5, centered=True),
    "adagrad": lambda p: optim.Adagrad(p, lr_decay=0.1),
    "adadelta": optim.Adadelta,
}


@pytest.mark.parametrize("name", [*OPTIMIZERS, *["generated"] * EXHAUSTIVE])
def test_hyperparameters_change_without_a_new_recording(name):
    def scenario(wrap):
        model = network()
        optimizer = OPTIMIZERS.get(name, optim.AdamW)(model.parameters())
        clip = functools.partial(nn.utils.clip_grad_norm_, list(model.parameters()), 0.5)
        step = wrap(training(model, optimizer, clip))
        for i in range(9):
            optimizer.param_groups[0] |= {"lr": 0.1 / (i + 1), "weight_decay": 0.1 * (i % 2)}
            yield step(*batch(i)), state_of(model, optimizer) if i % 3 else None
        assert recordings(step) <= 3

    agree(scenario)


SCHEDULES = [
    lambda o: lr_scheduler.StepLR(o, 4),
    lambda o: lr_scheduler.OneCycleLR(o, 0.2, total_steps=20),
    lambda o: lr_scheduler.LambdaLR(o, lambda i: 1 / (1 + i)),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.8)], [5]
    ),
]


@pytest.mark.parametrize(
    ("schedule", "when"), [*((x, "after") for x in SCHEDULES), (SCHEDULES[-1], "between")]
)
def test_a_scheduler_steps_inside(schedule, when):
    def scenario(wrap):
        model = network()
        optimizer = optim.Adam(model.parameters(), 0.1)
        scheduler = schedule(optimizer)
        step = wrap(training(model, optimizer, **{when: scheduler.step}))
        for i in range(9):
            x, y = batch(i)
            if i == 6:
                with pytest.raises(IndexError):
                    step(x, y + 7)
            yield step(x, y), scheduler.get_last_lr(), scheduler.last_epoch
        assert recordings(step) <= 4  # one more, as the error left no gradients

    agree(scenario)


@pytest.mark.parametrize("seed", [*range(10), "generated"] if EXHAUSTIVE else [0, 1])
@pytest.mark.filterwarnings("ignore:xg.compile runs")
def test_random_events_between_steps(seed, replays):
    def scenario(wrap):
        rng, model = random.Random(seed), network()
        optimizer = rng.choice(list(OPTIMIZERS.values()))(model.parameters())
        step, saved = wrap(training(model, optimizer)), copy.deepcopy(state_of(model, optimizer))
        size, handles = [6], []

        def bad_label():
            x, y = batch(0, size[0])
            with pytest.raises(IndexError):
                step(x, y + 3)

        events = [
            bad_label,
            lambda: model.load_state_dict(saved[0]),
            lambda: optimizer.load_state_dict(optimizer.state_dict()),
            lambda: xg.manual_seed(3),
            lambda: xg.random.random(3),
            lambda: model[0].weight.data.fill(0.3) or nn.init.normal_(model[0].weight),
            lambda: model[1].running_mean.fill(1),
            lambda: setattr(model[4].bias, "data", xg.ones(3, "float32")),
            lambda: optimizer.param_groups[0].update(lr=rng.random() / 20),
            lambda: optimizer.zero_grad(set_to_none=False),
            lambda: training(model, optimizer)(*batch(9)),
        ]
        reshaping = [
            lambda: model.train(not model.training),
            lambda: size.__setitem__(0, 11 - size[0]),
            lambda: model[4].weight.requires_grad_(not model[4].weight.requires_grad),
            lambda: setattr(model[3], "p", rng.choice([0.0, 0.5])),
            lambda: model.__setitem__(2, rng.choice([nn.ELU, nn.Sigmoid])()),
            lambda: handles.append(model[2].register_forward_hook(lambda m, x, y: y * 2)),
            lambda: handles.append(model[4].bias.register_hook(lambda g: -g)),
            lambda: handles and handles.pop().remove(),
            lambda: optimizer.load_state_dict(saved[2]),
            lambda: model.double(),
        ]
        events += reshaping * (seed != "generated")
        for i in range(12):
            for j in range(4):
                yield step(*batch(i + j, size[0]))
            yield state_of(model, optimizer) if rng.random() < 0.5 else None
            rng.choice(events)()

    agree(scenario)
    assert seed == "generated" or len(replays) > 12


class Sequences(nn.Module):
    def __init__(self):
        self.embed, self.lstm = nn.Embedding(5, 4), nn.LSTM(4, 4, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.conv = nn.Sequential(nn.Conv1d(3, 2, 1), nn.BatchNorm1d(2), nn.Flatten())

    def forward(self, tokens):
        x = self.embed(tokens) + np.arange(tokens.shape[1], dtype="float32")[:, None]
        return self.conv(self.lstm(self.encoder(x, src_key_padding_mask=tokens == 9))[0])


@pytest.mark.parametrize("lift", [True, False])
def test_a_step_of_training_on_numpy_batches(lift, replays):
    def scenario(wrap):
        model, rng = Sequences(), np.random.default_rng(0)
        optimizer, scaler = optim.SGD(model.parameters(), 0.1), amp.GradScaler(init_scale=4.0)

        def step(tokens, labels):
            optimizer.zero_grad()
            loss = F.cross_entropy(logits := model(tokens), labels)
            scaler.scale(loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 4.0)
            scaler.step(optimizer)
            scaler.update()
            return loss.detach(), (logits.argmax(1) == labels).mean(), labels.max()

        step = wrap(step, lift=lift) if wrap is xg.compile else step
        for _ in range(6):
            yield step(rng.integers(5, size=(2, 3)), rng.integers(8, size=2))
        yield model.state_dict()

    agree(scenario)
    assert len(replays) == 3


def test_generated_code_spares_gradients_that_are_kept():
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
        step = wrap(training(model, optim.SGD(model.parameters(), 0.1)))
        keeps = [lambda g: g, lambda g: g[1:], xg.Tensor.detach, xg.Tensor.numpy, lambda g: None]
        for i in range(20):
            step(*batch(i))
            yield keeps[i // 4](model[0].weight.grad), keeps[i % 5](model[2].weight.grad)
        yield model[2].bias.grad, model[0].weight.grad

    agree(scenario)


def test_autocast_and_a_loss_scale(replays):
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 3))
        optimizer = optim.SGD(model.parameters(), 0.1)
        scaler = amp.GradScaler(init_scale=2.0**21, growth_interval=3)

        @wrap
        def step(x, y):
            optimizer.zero_grad()
            with amp.autocast(dtype="float16"):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            return loss

        for i in range(25):
            yield step(*batch(i)), scaler.state_dict()
        assert recordings(step) <= 7

    agree(scenario)
    assert len(replays) > 15


def test_accumulation_with_a_counter_in_python(replays):
    def scenario(wrap):
        model, turn = network(), 0
        optimizer = optim.Adam(model.parameters())

        @wrap
        def step(x, y):
            nonlocal turn
            F.cross_entropy(model(x), y).backward()
            if (turn := (turn + 1) % 3) == 0:
                optimizer.step()
                optimizer.zero_grad()

        for i in range(15):
            step(*batch(i))
            yield turn, model.state_dict()

    agree(scenario)
    assert len(replays) == 9


GAIN = 2.0


def helper(x):
    return x * GAIN


def test_all_that_python_can_change(monkeypatch, replays):
    class Settings:
        shift = 1.0

        def __init__(self):
            self.inner, self.unnamed = SimpleNamespace(power=2), 0

        @property
        def slope(self):
            return self.inner.power + self.shift

    class Slotted:
        __slots__ = ("offset",)

    settings, slotted, sign = Settings(), Slotted(), 0.0
    slotted.offset, factors, table, matrix = 1, [1, 2], {"a": 1}, np.eye(3)
    weight, borrowed = xg.ones(3), np.ones(3)

    def plain(x, bias=0.5):
        y = helper(matrix @ x) * settings.slope + sum(factors) * sum(table.values()) + bias
        y = y * getattr(plain, "gain", 1)  # which does not make `unnamed` count
        return xg.sin(y * weight + slotted.offset) * xg.asarray(borrowed) + xg.copysign(1.0, sign)

    def rebind():
        nonlocal weight, sign
        weight, sign = weight * 3, -0.0

    f, x = xg.compile(plain), xg.tensor([0.1, 0.2, 0.3])
    for change in [
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: monkeypatch.setitem(globals(), "helper", lambda x: -x),
        lambda: monkeypatch.setattr(xg, "sin", xg.cos),
        lambda: monkeypatch.setitem(globals(), "sum", max),
        lambda: setattr(Settings, "shift", 5),
        lambda: setattr(settings, "shift", 7),
        lambda: setattr(settings.inner, "power", 3),
        lambda: setattr(slotted, "offset", 2),
        lambda: setattr(plain, "__defaults__", (4.0,)),
        lambda: setattr(plain, "gain", 3),
        lambda: factors.append(3),
        lambda: table.update(b=2),
        lambda: matrix.fill(2),
        lambda: borrowed.fill(3),
        lambda: weight.fill(0.5),
        rebind,
    ]:
        change()
        for _ in range(3):
            settings.unnamed += 1
            np.testing.assert_allclose(f(x).numpy(), plain(x).numpy())
    assert len(replays) >= 16


def test_attributes_with_computed_names():
    settings = SimpleNamespace(w0=1, w1=2)
    f = xg.compile(lambda x: x * sum(getattr(settings, "w" + str(i)) for i in range(2)))
    assert [f(xg.ones(())).item() for _ in range(3)] == [3, 3, 3]
    settings.w1 = 5
    assert f(xg.ones(())).item() == 6


def test_state_that_is_rebound_and_arguments_that_are_written(replays):
    def scenario(wrap):
        class Cell(nn.Module):
            def __init__(self):
                self.mix, self.hidden = nn.Linear(4, 4), None
                self.register_buffer("count", xg.zeros(()))

            @wrap
            def forward(self, x, total, log):
                y = self.mix(x) + (0 if self.hidden is None else self.hidden)
                self.hidden = xg.tanh(y).detach()
                self.count += 1
                total[1:] += self.hidden[1:]
                log["last"] = {"mean": y.mean().detach(), "n": 3}
                return SimpleNamespace(y=y, same=x).y, x

        cell, log, whole = Cell(), {}, xg.zeros((7, 4), "float32")
        for i in range(12):
            cell = copy.deepcopy(cell) if i == 6 else cell
            x = batch(i)[0]
            y, same = cell(x, whole[1:] if i < 9 else whole[:-1], log)
            assert same is x
            yield y, cell.hidden, dict(log), whole.copy(), cell.count.copy()

    agree(scenario)
    assert len(replays) == 5


def test_batch_norm_with_a_plain_mean(replays):
    def scenario(wrap):
        norm = wrap(nn.BatchNorm1d(4, momentum=None, affine=False))
        for i in range(5):
            yield norm(batch(i)[0]), norm.state_dict()

    agree(scenario)
    assert len(replays) == 3


def test_aliased_arguments_and_slices(replays):
    def scenario(wrap):
        @wrap
        def f(a, b):
            a += 1
            return a * b

        total = wrap(lambda x: x.sum(0))
        data = xg.arange(40.0).reshape(10, 4)
        for i in range(4):
            a = xg.ones(3)
            yield f(a, xg.ones(3)), f(a, a), f(a, a[::-1]), a, total(data[i : i + 3])
        assert recordings(total) <= 2

    agree(scenario)
    assert len(replays) == 8


@pytest.mark.parametrize("use", ["first", "both", "twice", "second order"])
def test_a_model_with_backward_outside(use, replays):
    class Heads(nn.Module):
        def __init__(self):
            self.body, self.a, self.b = network(), nn.Linear(3, 2), nn.Linear(3, 1)

        def forward(self, x):
            h = self.body(x)
            return {"a": self.a(h), "b": self.b(h), "best": h.argmax(1)}

    def scenario(wrap):
        model, before = wrap(Heads()), nn.Linear(4, 4)
        optimizer = optim.SGD([*model.parameters(), *before.parameters()], 0.1, weight_decay=0.1)
        for i in range(8):
            optimizer.zero_grad()
            out = model(before(batch(i)[0]))
            loss = (out["a"] ** 2).mean()
            if use != "first":
                loss = loss + (model(before(batch(9)[0])) if use == "twice" else out)["b"].mean()
            loss.backward(create_graph=use == "second order")
            if use == "second order":
                (before.weight.grad**2).sum().backward()
            optimizer.step()
            yield out, state_of(model, optimizer)
        with xg.no_grad():
            yield [model.eval()(batch(0)[0]) for _ in range(3)]

    agree(scenario)
    assert len(replays) >= 5


def energy(x):
    return np.sum(np.sin(x) * np.roll(x, 1) ** 2) if isinstance(x, np.ndarray) else None


def legacy(x):
    buffer = np.zeros(3)
    for i in range(3):
        buffer[i] = float(np.asarray(x)[i]) ** 3
    return float(buffer.sum())


cube = xg.custom_vjp(lambda x: x**3)
cube.defvjp(lambda x: (x**3, x * x), lambda square, g: (3 * square * g,))


@pytest.mark.parametrize(
    "function",
    [
        energy,
        xg.value_and_grad(energy),
        xg.hessian(energy),
        lambda x: xg.vmap(xg.grad(energy))(np.stack([x, 2 * x])),
        lambda x: xg.jvp(energy, (x,), (x * 2,)),
        lambda x: {"tensor": xg.sin(x), "array": [np.sin(x)], "plain": (3, np.ones(2))},
        xg.lift(legacy),
        xg.grad(xg.lift(legacy)),
        xg.grad(lambda x: cube(x).sum()),
        xg.grad(lambda x: xg.checkpoint(xg.sin)(x * x).sum()),
        xg.grad(lambda x: np.linalg.det(np.diag(x) + 1)),
        xg.grad(lambda x: np.linalg.eigh(np.diag(x) + 1)[0][0]),
        xg.grad(lambda x: np.linalg.norm(x)),
    ],
)
def test_functions_of_arrays(function, replays):
    def scenario(wrap):
        f, x = wrap(function), np.array([1.0, 2.0, 4.0])
        for _ in range(5):
            x += 0.5
            yield f(x)
        yield f(np.array([0.0, 0.0, 1.0]))

    agree(scenario)
    assert len(replays) >= 3


def test_an_array_among_tensors_is_still_an_array(replays):
    def scenario(wrap):
        model = network().eval()

        @wrap
        def predict(x):
            return model(xg.tensor(x) / 255 if isinstance(x, np.ndarray) else x)

        for seed in range(4):
            x = batch(seed)[0]
            yield predict(x), predict(x.numpy())

    agree(scenario)
    assert replays


@pytest.mark.parametrize("record", [SimpleNamespace, make_dataclass("Fit", ["y"], frozen=True)])
def test_arrays_come_back_as_arrays_in_records(record, replays):
    def scenario(wrap):
        f = wrap(lambda x: record(y=(x * 2, x.sum())))
        return [f(np.full(2, x)).y for x in np.arange(6.0)]

    agree(scenario)
    assert replays


def test_a_function_that_cannot_run_twice_gives_scalars_from_the_first_call():
    def scenario(wrap):
        @wrap
        def decay(w):
            w *= 0.5
            return w.sum(), w + 1

        w = np.ones(3)
        return [decay(w) for _ in range(5)]

    agree(scenario)


def test_arrays_are_updated_in_place(replays):
    def scenario(wrap):
        @wrap
        def descend(x, others):
            x -= 0.1 * xg.grad(energy)(x)
            others["y"] = others["y"] + x

        x, others = np.ones(3), {"y": np.zeros(3)}
        for _ in range(6):
            descend(x, others)
            yield x.copy(), others["y"]

    agree(scenario)
    assert len(replays) == 3


def test_under_transforms_and_inside_each_other():
    def scenario(wrap):
        settings = {"gain": 2.0}
        inner = wrap(lambda x: xg.sin(x * settings["gain"]).sum())
        outer = wrap(lambda x: inner(x) * xg.grad(inner)(x))
        for i in range(8):
            settings["gain"] = 2.0 + i // 4
            x = xg.arange(3.0) + i
            yield inner(x), outer(x), xg.vmap(inner)(x), xg.grad(inner)(x)

    agree(scenario)


def test_blocks_around_the_call():
    def scenario(wrap):
        layer = nn.Linear(4, 2)
        f, x = wrap(lambda x: layer(x)), batch(0)[0]
        for _ in range(4):
            yield f(x)
            with xg.no_grad():
                yield f(x)
            with amp.autocast(dtype="float16"):
                yield f(x)

    agree(scenario)


def test_autocast_outside_does_not_cast_a_program_again(replays):
    @xg.compile
    def exact(x):
        with amp.autocast(enabled=False):
            return x @ x

    x = xg.tensor([[1.0001]], "float32")
    with amp.autocast(dtype="bfloat16"):
        found = [exact(x).item() for _ in range(3)]
    assert found == [(x @ x).item()] * 3
    assert len(replays) == 1


def test_two_optimizers_and_gradients_of_inputs(replays):
    def scenario(wrap):
        maker, critic = nn.Linear(4, 4), nn.Linear(4, 3)
        first, second = optim.Adam(maker.parameters()), optim.Adam(critic.parameters())

        @wrap
        def step(x, y, z):
            x.requires_grad = True
            critic.requires_grad_(False)
            first.zero_grad()
            F.cross_entropy(critic(maker(x)), y).backward()
            first.step()
            critic.requires_grad_(True)
            second.zero_grad()
            F.cross_entropy(critic(maker(x).detach()), z).backward()
            second.step()

        for i in range(8):
            x, y = batch(i)
            if i == 5:
                with pytest.raises(IndexError):
                    step(batch(0)[0], y, y + 5)
            step(x, y, y)
            yield x, x.grad, None if i < 6 else (state_of(maker, first), state_of(critic, second))

    agree(scenario)
    assert len(replays) == 4


def test_the_op_table(replays):
    """No rule may read a value while it is recorded, and go by it on replay."""
    cases = [c for c in CASES if not (c.no_vmap or c.name.endswith("-edges"))]
    chosen = cases if EXHAUSTIVE else [*cases[::40], *(c for c in cases if "dropped" in c.name)]
    for case in chosen:

        def scenario(wrap, case=case):
            f = wrap(case.function if case.no_derivative else with_gradients(case.function))
            with np.errstate(all="ignore"):
                return [f(*map(xg.tensor, case.arrays(seed))) for seed in range(3)]

        agree(scenario)
    assert len(replays) >= len(chosen) - 3


def test_seeds_inside_and_generators(replays):
    def scenario(wrap):
        @wrap
        def noisy(x):
            first = xg.random.normal(x, x * x)
            xg.manual_seed(5)
            return first, xg.random.random(3)

        for i in range(6):
            xg.manual_seed(i // 3 + 5)
            yield noisy(xg.ones(3) + i)

    agree(scenario)
    assert len(replays) == 4
