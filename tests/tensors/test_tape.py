"""The tape: `backward` and its options, hooks, grad mode, and what the graph keeps alive."""

import gc
import itertools
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xpgrad as xg


def leaf(*numbers):
    return xg.tensor(numbers or [1.0, 2.0], requires_grad=True)


def test_gradients_accumulate_in_the_same_tensor_until_cleared():
    x = leaf()
    (x * x).sum().backward()
    gradient, earlier = x.grad, x.grad.detach()
    x.sum().backward()
    assert (x.grad is gradient, gradient.tolist(), earlier.tolist()) == (True, [3, 5], [2, 4])
    x.grad = None
    x.sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_leaves_that_get_one_cotangent_do_not_share_their_gradient():
    x, y, seed = leaf(), leaf(), np.ones(2)
    (x + y).backward(seed)
    x.grad[0] = 5
    seed[:] = 9
    assert (x.grad.tolist(), y.grad.tolist()) == ([5, 1], [1, 1])


def test_a_gradient_that_is_a_view_accumulates_in_its_base():
    x, y, flat = leaf(), leaf(), xg.zeros(3)
    x.grad, y.grad = flat[1:], xg.broadcast_to(flat[:1], (2,))
    (x * y).sum().backward()
    assert (flat.tolist(), y.grad.tolist()) == ([0, 1, 2], [1, 2])


def test_only_leaves_get_gradients():
    x, constant = leaf(), xg.ones(2)
    y = x * constant
    y.sum().backward()
    assert (x.is_leaf, constant.is_leaf, y.is_leaf) == (True, True, False)
    assert (y.requires_grad, y.grad, constant.grad) == (True, None, None)


def test_gradient_argument_takes_the_results_dtype(device):
    x = xg.tensor([1, 2], "float32", device=device, requires_grad=True)
    (x * x).backward([1, 10])
    assert (x.grad.tolist(), x.grad.dtype, x.grad.device) == ([2, 40], xg.float32, device)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: (x * 2).backward(), xg.GradientError, r"one real number.*\(2,\)"),
        (lambda x: (x * 1j).sum().backward(), xg.GradientError, "complex128"),
        (lambda x: (x * 2).backward([1.0]), xg.ShapeError, r"\(2,\), not \(1,\)"),
        (lambda x: (x * 2).backward([1j, 1j]), TypeError, "complex128"),
        (lambda x: x.detach().sum().backward(), xg.GradientError, "requires grad"),
        (lambda x: (x * 2).requires_grad_(False), xg.GradientError, "detach"),
        (lambda x: xg.tensor([1], requires_grad=True), TypeError, "int64"),
        (lambda x: setattr(x, "grad", xg.ones(3)), xg.ShapeError, r"\(3,\)"),
        (lambda x: xg.ones(2).retain_grad(), xg.GradientError, "requires grad"),
        (lambda x: xg.grad(lambda y: (x * y).sum().backward())(1.0), xg.GradientError, "xg.grad"),
        (lambda x: xg.vmap((x * 2).backward)(np.eye(2)), xg.GradientError, "xg.vmap"),
    ],
)
def test_misuse_raises_and_changes_no_gradient(misuse, error, message):
    x = leaf()
    with pytest.raises(error, match=message):
        misuse(x)
    assert x.grad is None


def test_a_freed_graph_raises_before_any_gradient_changes():
    x = leaf()
    hidden = x * x
    hidden.sum().backward()
    newer = leaf()  # its gradient is complete before the freed node is reached
    with pytest.raises(xg.GradientError, match=r"multiply.*retain_graph"):
        (hidden * newer).sum().backward()
    assert (x.grad.tolist(), newer.grad) == ([2, 4], None)


def test_a_failing_hook_changes_no_gradient():
    x, y = leaf(), leaf()
    x.register_hook(lambda g: g[:1])
    with pytest.raises(xg.ShapeError, match="hook"):
        (x * y).sum().backward()
    assert (x.grad, y.grad, xg.is_grad_enabled()) == (None, None, True)


def test_retain_graph_allows_another_pass():
    x = leaf()
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    assert not x.grad.requires_grad
    loss.backward()
    assert x.grad.tolist() == [4, 8]


def test_create_graph_reaches_the_third_derivative_and_the_seed():
    x, seed = xg.tensor(2.0, requires_grad=True), xg.tensor(1.0, requires_grad=True)
    (x**4).backward(seed, create_graph=True)
    found = []
    for _ in range(2):
        derivative, x.grad = x.grad, None
        derivative.backward(create_graph=True)
        found.append(x.grad.item())
    assert (found, seed.grad.item()) == ([48, 48], 32 + 48)


def test_hooks_run_in_order_on_the_whole_gradient_until_removed():
    x, seen = leaf(), []
    y = x * 3
    doubling = y.register_hook(lambda g: g * 2)
    y.register_hook(lambda g: seen.append(g.tolist()))
    y.retain_grad()
    loss = y[0] + y.sum()
    loss.backward(retain_graph=True)
    assert (y.grad.tolist(), x.grad.tolist()) == ([4, 2], [12, 6])
    doubling.remove()
    loss.backward()
    assert seen == [[4, 2], [2, 1]]


def test_a_hook_that_writes_to_its_gradient_affects_no_other():
    x, y = leaf(), leaf()
    y.register_hook(lambda g: g.fill(0))
    (x + y).sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([1, 1], [0, 0])


def test_hooks_see_and_return_pytorchs_complex_gradient():
    z = xg.tensor(3 + 4j, requires_grad=True)
    y = z * 1
    y.register_hook(lambda g: g * 1j)
    abs(y).backward()
    assert z.grad.item() == pytest.approx((0.6 + 0.8j) * 1j)


def test_retain_grad_on_a_view():
    x = leaf(1.0, 2.0, 3.0)
    view = x[1:]
    view.retain_grad()
    (view[0] * 5 + view.sum() + x.sum()).backward()
    assert (view.grad.tolist(), x.grad.tolist()) == ([6, 1], [1, 7, 2])


@pytest.mark.parametrize("part", [lambda y: y, lambda y: y[:2]], ids=["whole", "view"])
def test_after_a_write_retain_grad_is_about_the_new_value(part):
    y = part(leaf() * 1)
    y.retain_grad()
    y *= 3
    y.sum().backward()
    assert y.grad.tolist() == [1, 1]


def test_a_view_of_a_parameter_keeps_its_hook_and_gradient_across_updates():
    x = leaf()
    view = x[:1]
    view.retain_grad()
    view.register_hook(lambda g: g * 10)
    x.data += 1
    (view * view).sum().backward()
    assert (view.grad.tolist(), x.grad.tolist()) == ([40], [40, 0])


UNCHANGED = {
    "positive": lambda x: +x,
    "conj": xg.conj,
    "clip": xg.clip,
    "reshape": lambda x: xg.reshape(x, x.shape, copy=True),
    "einsum": lambda x: xg.einsum("->", x),
    "copy": lambda x: x.copy(),
    "astype": lambda x: x.astype(x.dtype),
    "tile": lambda x: xg.tile(x, ()),
    "sum": xg.sum,
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_function_that_changes_nothing_still_gives_a_result_of_its_own(name):
    x = xg.tensor(2.0, requires_grad=True)
    with xg.no_grad():
        assert not UNCHANGED[name](x).requires_grad
    y = UNCHANGED[name](x)
    y.retain_grad()
    y[...] = y * 3
    y.backward()
    assert (x.item(), x.grad.item(), y.grad.item()) == (2, 3, 1)


def test_detach_is_a_constant_snapshot():
    x = leaf()
    constant = x.detach()
    (constant * x).sum().backward()
    x.data += 1
    assert (x.grad.tolist(), constant.tolist(), constant.requires_grad) == ([1, 2], [1, 2], False)


def in_threads(*jobs):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            for future in [pool.submit(job) for job in jobs]:
                future.result()
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("in_a_buffer", [False, True])
def test_threads_lose_no_gradient_of_a_shared_graph(in_a_buffer):
    w, seen = xg.ones(5_000, requires_grad=True), []
    w.grad = xg.zeros(6_000)[:5_000] if in_a_buffer else None
    shared = w * 2
    shared.retain_grad()
    shared.register_hook(lambda g: seen.append(None))

    def work():
        for _ in range(50):
            shared[:100].sum().backward(retain_graph=True)

    in_threads(*[work] * 4)
    assert (w.grad[0].item(), shared.grad[0].item(), len(seen)) == (400, 200, 200)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_zero_grad_in_another_thread_is_not_undone(set_to_none):
    w = xg.ones(5_000, requires_grad=True)
    optimizer = xg.optim.SGD([w], lr=0.1)

    def clear():
        for _ in range(100):
            (w * 1e6).sum().backward()
            optimizer.zero_grad(set_to_none)
            assert (gradient := w.grad) is None or gradient[0] < 1e6

    in_threads(clear, lambda: [w.sum().backward() for _ in range(300)])


@pytest.mark.filterwarnings("ignore:xg.compile runs")
@pytest.mark.parametrize("part", ["forward", "step"])
def test_threads_lose_no_gradient_through_compile(part):
    w = xg.ones(5_000, requires_grad=True)
    forward, step = xg.compile(lambda: (w * w).sum()), xg.compile(lambda: (w * w).sum().backward())
    run = step if part == "step" else lambda: forward().backward()
    for _ in range(3):
        w.grad = None
        in_threads(*[lambda: [run() for _ in range(40)]] * 4)
        assert w.grad[0].item() == 320


def test_data_writes_reach_the_leaf_and_not_what_the_tape_saved():
    x = leaf()
    loss = (x * x).sum()
    x.data[0] = 10
    x.data -= 1
    loss.backward()
    assert (x.tolist(), x.grad.tolist(), x.is_leaf) == ([9, 1], [2, 4], True)


def test_assigning_data_replaces_the_value():
    x = leaf()
    old = x.data
    x.sum().backward()
    x.data = np.float32([1, 2, 3])
    assert (old.tolist(), x.grad, x.requires_grad) == ([1, 2], None, True)
    (x * x).sum().backward()
    assert (x.grad.tolist(), x.grad.dtype) == ([2, 4, 6], xg.float32)


def test_data_is_a_constant_for_transforms_too():
    assert xg.grad(lambda x: x * x.data)(3.0) == 3
    assert xg.jvp(lambda x: x * x.data, (3.0,), (1.0,))[1] == 3


def test_a_leaf_that_is_frozen_after_the_forward_pass_gets_no_gradient():
    x, y = leaf(), leaf()
    loss = (x * y).sum()
    x.requires_grad = False
    loss.backward()
    assert (x.grad, y.grad.tolist()) == (None, [1, 2])


def test_grad_modes_nest_and_end_with_an_error():
    x = leaf()
    with pytest.raises(KeyError), xg.no_grad():
        with xg.enable_grad():
            assert (x * 2).requires_grad
        assert not any(y.requires_grad for y in (x * 2, x[:1], x.T, x.reshape(2, 1)))
        raise KeyError
    assert xg.is_grad_enabled()


def test_a_view_keeps_the_mode_in_which_it_was_taken():
    x = leaf()
    followed = x[:1]
    with xg.no_grad():
        constant = x[:1]
        assert followed.shape == (1,)
    assert (followed.requires_grad, constant.requires_grad) == (True, False)


@pytest.mark.parametrize("decorator", [xg.no_grad, xg.no_grad()])
def test_no_grad_decorates_functions_and_generators(decorator):
    modes = []

    def steps():
        try:
            yield xg.is_grad_enabled()
        finally:
            modes.append(xg.is_grad_enabled())

    generator = decorator(steps)()
    modes += [decorator(xg.is_grad_enabled)(), next(generator), xg.is_grad_enabled()]
    generator.close()
    assert modes == [False, False, True, False]


def test_grad_mode_belongs_to_its_thread_even_with_a_shared_object():
    shared, inside, may_leave = xg.enable_grad(), threading.Event(), threading.Event()

    def worker():
        with shared:
            inside.set()
            may_leave.wait(10)
        return xg.is_grad_enabled()

    with ThreadPoolExecutor(1) as pool, xg.no_grad():
        assert pool.submit(xg.is_grad_enabled).result()
        with shared:
            future = pool.submit(worker)
            inside.wait(10)
        here = xg.is_grad_enabled()
        may_leave.set()
        assert (here, future.result()) == (False, True)


@pytest.fixture
def without_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def traced_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_graph_holds_no_reference_cycle(create_graph, without_collector):
    def step():
        x = leaf()
        x.register_hook(lambda g: g)
        y = xg.exp(x)
        y.retain_grad()
        y[:1] *= xg.grad(lambda z: xg.sin(z).sum())(y[1:])
        (y @ y).backward(create_graph=create_graph)
        return weakref.ref(x)

    step()  # the first call imports modules, which have cycles of their own
    gc.collect()
    assert step()() is None
    assert gc.collect() == 0


def test_the_tape_keeps_only_what_rules_read_and_backward_frees_it(traced_bytes, without_collector):
    x = xg.ones(100_000, requires_grad=True)
    start, size = traced_bytes(), 800_000
    loss = xg.sin(-(x + 1) * 2 - 3).sum()
    assert round((traced_bytes() - start) / size) == 1  # the argument of sin
    loss.backward()
    x.grad = None
    assert round((traced_bytes() - start) / size) == 0


def test_a_thousand_steps_hold_one_copy_of_a_raw_matrix(traced_bytes):
    matrix, x = np.eye(500), xg.ones(500, requires_grad=True)
    start, y = traced_bytes(), x
    for _ in range(1000):
        y = matrix @ y
    assert traced_bytes() - start < 3 * matrix.nbytes
    y.sum().backward()
    assert x.grad.tolist() == [1] * 500


@pytest.mark.parametrize("length", [3, 1000])
def test_changing_a_raw_operand_or_index_later_changes_no_gradient(length):
    x, factor = xg.ones(length, requires_grad=True), np.zeros(length)
    index, loss = np.zeros(length, int), 0
    for step in (1, 2):
        factor[:], index[:] = step, step
        loss = loss + (x * factor).sum() + x[index].sum()
    factor[:], index[:] = 0, 0
    loss.backward()
    assert x.grad[:3].tolist() == [3, 3 + length, 3 + length]


def test_deep_graphs_and_long_chains_of_views_do_not_recurse():
    x = leaf()
    y = x
    for _ in range(20_000):
        y = y + 1
    for _ in range(5000):
        y = y[::-1]
    y[0] = 0
    y.sum().backward(retain_graph=True)
    del y  # nor does freeing them
    assert x.grad.tolist() == [0, 1]


def test_freezing_and_thawing_keeps_hooks_and_recorded_graphs():
    x = xg.tensor([1.0, 2.0], requires_grad=True)
    x.register_hook(lambda g: 10 * g)
    loss = (x * x).sum()
    x.requires_grad_(False).requires_grad_(True)
    loss.backward()
    assert x.grad.tolist() == [20, 40]
    x.requires_grad_(False)
    x.data = xg.ones(3)
    x.requires_grad_(True).sum().backward()
    assert x.grad.tolist() == [10, 10, 10]


def test_a_leaf_that_was_converted_after_the_forward_pass_gets_its_gradient():
    x = xg.tensor([1.0, 2.0], xg.float32, requires_grad=True)
    loss = (x * x).sum()
    x.data = x.data.astype(xg.float64)
    loss.backward()
    assert (x.grad.tolist(), x.grad.dtype) == ([2, 4], xg.float64)


def test_an_interrupt_at_any_point_of_backward_leaves_the_tape_recording():
    def interrupt(frame, event, argument):
        if event == "c_call" and argument.__name__ == "__exit__":
            return  # Python runs no signal handler between a `with` block and its lock's release
        if next(events) == moment:
            raise KeyboardInterrupt

    for moment in itertools.count():  # noqa: B007
        loss, events = xg.tensor([1.0], requires_grad=True).sum(), itertools.count()
        try:
            sys.setprofile(interrupt)
            loss.backward()
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            assert xg.is_grad_enabled()
    assert moment > 50
    other = threading.Thread(target=xg.ones(1, requires_grad=True).backward, daemon=True)
    other.start()
    other.join(30)
    assert not other.is_alive(), "an interrupt left the gradient lock held"


@pytest.mark.parametrize("wrapper", [lambda f: f, xg.compile], ids=["eager", "compiled"])
def test_backward_can_pass_again_where_no_array_was_saved(wrapper):
    leaf = xg.tensor([1.0, 2.0], requires_grad=True)
    x = (xg.concat([leaf, -leaf]).astype("float32") * 2 + 1).reshape(2, 2)[0]
    for _ in range(3):
        (slope,) = xg.autograd.grad((x**3).sum(), x, create_graph=True)
        slope.sum().backward()
    assert leaf.grad.tolist() == [3 * 36, 3 * 60]

    @wrapper
    def step(w):
        linear, squares = (w * 3).sum(), (w * w).sum()
        (linear + squares).backward()
        return linear, squares

    for _ in range(5):
        leaf.grad = None
        linear, squares = step(leaf)
        linear.backward()
        assert leaf.grad.tolist() == [8, 10] and float(linear) == 9
        with pytest.raises(xg.GradientError, match="retain_graph"):
            squares.backward()
