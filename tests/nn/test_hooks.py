"""Each scenario runs on both libraries, and must leave the same record."""

import copy

import numpy as np
import pytest
import torch

import xpgrad as xg
from xpgrad import nn


def plain(value):
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def mixer(lib):
    class Mixer(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = lib.nn.Parameter(lib.tensor(np.float32(2)))

        def forward(self, x, y, shift=0):
            return self.gain * x * y + shift, x.sum()

    return Mixer()


def run(lib, module, needs=(True, True)):
    x, y = (
        lib.tensor(np.float32([1, n]), requires_grad=r) for n, r in zip((3, 5), needs, strict=True)
    )
    a, b = module(x, y, shift=1)
    (a.sum() + 7 * b).backward()
    return [a, b, x.grad, y.grad, module.gain.grad]


def forward_hooks(lib, module, log):
    module.register_forward_pre_hook(lambda m, args: (args[0] * 2, args[1]))
    module.register_forward_pre_hook(lambda m, args: log.append(args), prepend=True)
    module.register_forward_pre_hook(
        lambda m, a, k: (a, {"shift": k["shift"] + 1}), with_kwargs=True
    )
    module.register_forward_hook(lambda m, args, out: (out[0] * 3, out[1]))
    module.register_forward_hook(lambda m, a, k, out: log.append([a, k, out]), with_kwargs=True)
    return run(lib, module)


def removal(lib, module, log):
    once = module.register_forward_hook(lambda *_: (log.append("once"), once.remove())[1])
    with module.register_forward_pre_hook(lambda *_: log.append("inside")):
        run(lib, module)
    return run(lib, module)


def backward_hooks(lib, module, log):
    module.register_full_backward_pre_hook(lambda m, g: (g[0] * 10, g[1]))
    module.register_full_backward_hook(lambda m, g_in, g_out: (g_in[0], -g_in[1]))
    module.register_full_backward_hook(lambda m, g_in, g_out: log.append([g_in, g_out]))
    return run(lib, module)


def backward_hooks_with_constant_inputs(lib, module, log):
    module.register_full_backward_hook(lambda m, g_in, g_out: log.append([g_in, g_out[0]]))
    with lib.no_grad():
        module(lib.ones(1), lib.ones(1))
    return run(lib, module, (True, False)), run(lib, module, (False, False))


def failure(lib, module, log):
    module.register_forward_hook(lambda m, args, out: log.append("skipped"))
    module.register_forward_hook(lambda m, args, out: log.append(out), always_call=True)
    with pytest.raises(TypeError):
        module(None, None)


def copying(lib, module, log):
    module.register_forward_hook(lambda m, args, out: log.append(m is module))
    return run(lib, copy.deepcopy(module))


def state_hooks(lib, module, log):
    def rename(module, state, prefix, *_):
        old, new = ("gain", "scale") if f"{prefix}gain" in state else ("scale", "gain")
        state[prefix + new] = state.pop(prefix + old)

    module.register_state_dict_pre_hook(lambda m, prefix, keep_vars: log.append(prefix))
    module.register_state_dict_post_hook(rename)
    module.register_load_state_dict_pre_hook(rename)
    module.register_load_state_dict_post_hook(lambda m, keys: log.append(list(keys)))
    model = lib.nn.Sequential(module)
    state = model.state_dict()
    model.load_state_dict(state)
    return list(state)


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize(
    "scenario",
    [
        forward_hooks,
        removal,
        backward_hooks,
        backward_hooks_with_constant_inputs,
        failure,
        copying,
        state_hooks,
    ],
)
def test_hooks_act_as_in_pytorch(scenario):
    records = []
    for lib in (xg, torch):
        log = []
        records.append(plain([scenario(lib, mixer(lib), log), log]))
        assert log
    assert records[0] == records[1]


def test_a_backward_hook_sees_the_gradient_before_an_inplace_relu():
    model, seen = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True)), []
    model[0].register_full_backward_hook(lambda m, g_in, g_out: seen.append(g_out[0].tolist()))
    model(xg.tensor([-1.0, 2.0], requires_grad=True)).sum().backward()
    assert seen == [[0, 1]]


def test_a_backward_hook_that_would_not_run_is_refused():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda m, g_in, g_out: (-g_in[0],))
    with pytest.raises(xg.GradientError, match="backward hooks of Tanh"):
        xg.grad(lambda x: layer(x).sum())(np.ones(2))


def test_a_models_own_attributes_do_not_disturb_the_machinery():
    model = nn.Linear(1, 1)
    model._hooks, model._state, model.type = [], "warm", "dense"
    assert model.load_state_dict(model.state_dict()) == ([], [])
    assert model(np.ones(1)).shape == (1,)
