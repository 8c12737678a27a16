"""Everyday PyTorch programs, run in both libraries from one source and compared at each step."""

import copy

import numpy as np
import pytest
import torch

import xpgrad as xg

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


class Library:
    """One of the two, with random numbers that are the same for both."""

    def __init__(self, lib):
        self.lib, self.nn, self.F, self.optim = lib, lib.nn, lib.nn.functional, lib.optim
        self.rng = np.random.default_rng(0)

    def normal(self, *shape):
        return self.lib.tensor(self.rng.standard_normal(shape))

    def labels(self, classes, *shape):
        return self.lib.tensor(self.rng.integers(classes, size=shape))

    def filled(self, model):
        model.double()
        state = {name: 0.4 * self.normal(*p.shape) for name, p in model.named_parameters()}
        model.load_state_dict(state, strict=False)
        return model


def u_net(t):
    nn, F = t.nn, t.F

    def block(a, b):
        layers = nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU(inplace=True)
        return nn.Sequential(*layers, nn.Conv2d(b, b, 3, padding="same", padding_mode="reflect"))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.down = block(1, 4), nn.Sequential(nn.MaxPool2d(2), block(4, 6))
            self.up, self.last = nn.ConvTranspose2d(6, 4, 2, stride=2), block(8, 3)

        def forward(self, x):
            skip = self.first(x)
            x = self.up(self.down(skip))
            x = F.pad(x, [0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]])
            x = self.last(t.lib.concat([skip, x], 1))
            return F.interpolate(x, size=(10, 12), mode="bilinear", align_corners=True)

    model = t.filled(UNet())
    optimizer = t.optim.RMSprop(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-2)
    schedule = t.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
    for _ in range(3):
        logits, masks = model(t.normal(2, 1, 9, 7)), t.labels(3, 2, 10, 12)
        overlap = F.softmax(logits, dim=1) * F.one_hot(masks, 3).swapaxes(1, 3).swapaxes(2, 3)
        loss = F.cross_entropy(logits, masks, ignore_index=2) + 1 - overlap.mean()
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        yield nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step(-loss.detach())
    yield model.eval()(t.normal(1, 1, 8, 8))
    yield from model.state_dict().values()


def autoencoder(t):
    nn, F = t.nn, t.F
    encoder = nn.Sequential(nn.Conv1d(2, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.Flatten())
    decoder = nn.Sequential(
        nn.Linear(3, 16),
        nn.Unflatten(1, (4, 4)),
        nn.ConvTranspose1d(4, 2, 3, 2, 1, 1),
        nn.Sigmoid(),
    )
    parts = {"encoder": encoder, "head": nn.Linear(16, 6), "decoder": decoder}
    model = t.filled(nn.ModuleDict(parts))
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = t.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(6):
        x = F.sigmoid(t.normal(3, 2, 8))
        code = model["head"](model["encoder"](x))
        mean, log_variance = code[:, :3], code[:, 3:]
        z = mean + t.lib.exp(0.5 * log_variance) * t.normal(3, 3)
        loss = F.binary_cross_entropy(model["decoder"](z), x, reduction="sum")
        loss += -0.5 * t.lib.sum(1 + log_variance - mean**2 - t.lib.exp(log_variance))
        loss /= 2
        loss.backward()
        yield loss
        if step % 2:  # gradients add up over two batches
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            for kept, current in zip(average.parameters(), model.parameters(), strict=True):
                kept.data *= 0.9
                kept.data += 0.1 * current.data
    yield from average.parameters()


def adversaries(t):
    nn = t.nn
    maker = nn.Sequential(nn.ConvTranspose2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True))
    maker.extend([nn.Upsample(scale_factor=2), nn.Conv2d(4, 1, 3, 1, 1), nn.Tanh()])
    judge = nn.Sequential(
        nn.Conv2d(1, 3, 4, 2, 1), nn.InstanceNorm2d(3, affine=True), nn.LeakyReLU(0.2, True)
    )
    judge.append(nn.Conv2d(3, 1, 3)).append(nn.Flatten(0))
    maker, judge, criterion = t.filled(maker), t.filled(judge), nn.BCEWithLogitsLoss()
    making, judging = (t.optim.SGD(m.parameters(), 0.05, momentum=0.5) for m in (maker, judge))
    label = t.normal(4)
    for _ in range(3):
        judge.zero_grad()
        label[...] = 1
        criterion(judge(t.normal(4, 1, 6, 6)), label).backward()
        fake = maker(t.normal(4, 3, 1, 1))
        label[...] = 0
        criterion(judge(fake.detach()), label).backward()
        judging.step()
        for parameter in judge.parameters():
            parameter.data = parameter.data.clip(-0.5, 0.5)
        maker.zero_grad()
        label[...] = 1
        (loss := criterion(judge(fake), label)).backward()
        making.step()
        yield loss
    yield from [*maker.parameters(), *judge.parameters()]


def translator(t):
    nn, F, rnn = t.nn, t.F, t.nn.utils.rnn

    class Translator(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(7, 4, padding_idx=0)
            self.encoder = nn.GRU(4, 2, num_layers=2, bidirectional=True, batch_first=True)
            self.decoder, self.out = nn.LSTMCell(8, 4), nn.Linear(4, 7)
            self.out.weight = self.words.weight

        def forward(self, source, lengths, target):
            packed = rnn.pack_padded_sequence(self.words(source), lengths, True, False)
            memory, last = self.encoder(packed)
            memory, _ = rnn.pad_packed_sequence(memory, batch_first=True)
            h = c = t.lib.concat([last[-2], last[-1]], 1)
            outputs = 0 * t.normal(*target.shape, 7)
            for i in range(target.shape[1]):
                scores = (memory @ h[:, :, None])[..., 0]
                scores[source == 0] = -np.inf
                context = (F.softmax(scores, dim=1)[:, None] @ memory)[:, 0]
                h, c = self.decoder(t.lib.concat([self.words(target[:, i]), context], 1), (h, c))
                outputs[:, i] = F.log_softmax(self.out(h), dim=-1)
            return outputs

    model = t.filled(Translator())
    optimizer, criterion = t.optim.Adadelta(model.parameters()), nn.NLLLoss(ignore_index=0)
    for _ in range(3):
        lengths = [2, 4, 3]
        source = rnn.pad_sequence([1 + t.labels(6, n) for n in lengths], batch_first=True)
        target = t.labels(7, 3, 4)
        loss = criterion(model(source, lengths, target[:, :-1]).swapaxes(1, 2), target[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
        yield loss
    yield from model.state_dict().values()


def fine_tuned_transformer(t):
    """A vision Transformer that thaws its first layer late, and is resumed at each step."""
    nn, schedulers = t.nn, t.optim.lr_scheduler

    class VisionTransformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches = nn.Conv2d(2, 4, 2, stride=2)
            self.token = nn.Parameter(t.lib.zeros((1, 1, 4)))
            self.places = nn.Parameter(t.lib.zeros((1, 5, 4)))
            layer = nn.TransformerEncoderLayer(
                4, 2, 6, 0, "gelu", batch_first=True, norm_first=True
            )
            self.blocks = nn.TransformerEncoder(layer, 2, nn.LayerNorm(4))
            self.head = nn.Linear(4, 3)

        def forward(self, x):
            x = self.patches(x).reshape(len(x), 4, -1).swapaxes(1, 2)
            x = t.lib.concat([t.lib.broadcast_to(self.token, (len(x), 1, 4)), x], 1)
            x += self.places
            return self.head(self.blocks(x)[:, 0])

    def start():
        model = t.filled(VisionTransformer())
        matrices = [p for p in model.parameters() if p.ndim > 1]
        vectors = [p for p in model.parameters() if p.ndim == 1]
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0, "lr": 0.02}]
        optimizer = t.optim.AdamW(groups, lr=0.01, eps=1e-4, weight_decay=0.1)
        phases = [schedulers.LinearLR(optimizer, 0.1), schedulers.CosineAnnealingLR(optimizer, 4)]
        return model, optimizer, schedulers.SequentialLR(optimizer, phases, [2])

    parts = start()
    for step in range(5):
        model, optimizer, schedule = parts
        model.patches.requires_grad_(step > 1)
        loss = t.F.cross_entropy(model(t.normal(3, 2, 4, 4)), t.labels(3, 3), label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        schedule.step()
        yield loss
        states, parts = [part.state_dict() for part in parts], start()
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    yield from parts[0].parameters()


@pytest.mark.parametrize(
    "program", [u_net, autoencoder, adversaries, translator, fine_tuned_transformer]
)
def test_a_ported_program_gives_the_same_numbers(program):
    for ours, theirs in zip(program(Library(xg)), program(Library(torch)), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-8, atol=1e-10)
