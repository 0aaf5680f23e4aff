"""Loops and branches on PyTorch's tensors, and all that `graphed` must notice in a body."""

import random
import types

import pytest

import unigraph as ug
from unigraph.driver import api, conditionals

torch = pytest.importorskip("torch")
MOST = 40


def compare(function, calls, replays=None, **options):
    """Gives the graphed function. Each side gets its own copy of the arguments."""
    fast = ug.graphed(function, **({"fallback": "raise"} if replays is None else {}) | options)
    for arguments in calls:
        ours, theirs = ([torch.clone(each) for each in arguments] for _ in range(2))
        torch.testing.assert_close((fast(*ours), ours), (function(*theirs), theirs), rtol=0, atol=0)
    assert fast.stats().replays == (len(calls) - 1 if replays is None else replays)
    return fast


def counts(device, *arrays, values=(3, 0, 1, 2, 6, 5)):
    return [(torch.tensor(n, device=device), *arrays) for n in values]


def repeat(n, body, state):
    return ug.while_loop(
        lambda s: s[0] < n, lambda s: (s[0] + 1, body(s[1])), (torch.zeros_like(n), state), MOST
    )[1]


def stays_eager(function, calls, reason):
    with pytest.warns(ug.UnigraphWarning, match=reason):
        compare(function, calls, replays=0)


def test_conjugate_gradients_stop_at_eagers_round(device, rand):
    m = rand(32, 32)
    matrix = m @ m.T + 4 * torch.eye(32, device=device)

    def step(s):
        image = matrix @ s["p"]
        alpha = s["rs"] / (s["p"] @ image)
        r = s["r"] - alpha * image
        rs = r @ r
        p = r + rs / s["rs"] * s["p"]
        return {"x": s["x"] + alpha * s["p"], "r": r, "p": p, "rs": rs, "n": s["n"] + 1}

    def solve(b):
        state = {"x": torch.zeros_like(b), "r": b, "p": b, "rs": b @ b, "n": b.new_zeros(())}
        return ug.while_loop(lambda s: s["rs"] > 1e-6, step, state, max_steps=200)

    calls = [(rand(32) * scale,) for scale in (1, 100, 0, 1e-3, 1)]
    fast = compare(solve, calls)
    assert len({int(fast(*each)["n"]) for each in calls}) > 2


@pytest.mark.paths("parallel")
def test_bodies_are_fused(device, rand):
    def function(n, x):
        y = repeat(n, lambda y: (y * 0.5 + x).tanh() - y * y, x * 2 + 1)
        return ug.cond(n > 2, lambda: (y + 1).relu() * 3, lambda: (y - 1).abs() / 3)

    nodes = ug.describe(compare(function, counts(device, rand(8, 8)))).nodes
    holders = {
        nodes[each.parent].name for each in nodes if each.parent and "tanh" in str(each.operator)
    }
    assert holders == {"if", "while"}
    assert all("sub" in each.operator for each in nodes if "tanh" in str(each.operator))


@pytest.mark.parametrize(
    "body",
    [
        lambda a, b: (a.T, b.T + a),
        lambda a, b: (b[0].expand(4, 4), a * 2),
        lambda a, b: torch.stack([a + 1, b * a]).unbind(),
        lambda a, b: (c := a.add_(1) + b, c.T),
        lambda a, b: (torch.cat([a, b], 1)[:, 1::2], b.mul_(0.5)),
        lambda a, b: (b.add_(a.sum(0)), a),
    ],
)
def test_a_state_keeps_eagers_views_and_aliases(device, rand, body):
    compare(lambda n, *s: repeat(n, lambda s: body(*s), s), counts(device, rand(4, 4), rand(4, 4)))


def test_a_body_may_return_and_write_what_it_encloses(device, rand):
    def function(n, a, b, outer):
        return repeat(n, lambda s: (s[1].add_(1) * outer, outer), (a, b))

    compare(function, counts(device, rand(4), rand(4), rand(4)))


@pytest.mark.parametrize("seed", range(25))
def test_generated_loops_are_like_eager(device, rand, seed):
    choices = random.Random(seed)

    def generate(depth):
        kinds = ["new", "write", "view", "copy"] + ["loop", "cond", "switch"] * (depth < 2)
        steps = []
        for _ in range(choices.randint(1, 3)):
            kind = choices.choice(kinds)
            inner = [
                generate(depth + 1) for _ in range({"loop": 1, "cond": 2, "switch": 3}.get(kind, 0))
            ]
            steps.append((kind, *choices.sample(range(3), 2), inner))
        order = (
            choices.choices(range(3), k=3)
            if choices.random() < 0.3
            else choices.sample(range(3), 3)
        )

        def run(n, state):
            state = list(state)
            for kind, i, j, inner in steps:
                if kind == "new":
                    state[i] = (state[i] + state[j]).sin()
                elif kind == "write":
                    state[i].add_(state[j].cos())
                elif kind == "view":
                    state[i] = state[i].T
                elif kind == "copy":
                    state[i] = state[j]
                elif kind == "loop":
                    state = list(repeat(n, lambda s, f=inner[0]: f(n - 1, s), tuple(state)))
                elif kind == "cond":
                    state = list(ug.cond(state[i].sum() > 0, *inner, n, state))
                else:
                    state = list(ug.switch(state[i].sum().long(), inner, n, state))
            return tuple(state[at] for at in order)

        return run

    body = generate(1)
    calls = counts(device, rand(3, 3), rand(3, 3), rand(3, 3), values=(2, 0, 1, 3, 4))
    compare(lambda n, *state: repeat(n, lambda s: body(n, s), state), calls)


def test_reads_draws_and_changing_numbers_may_surround_a_loop(device, rand):
    def function(n, x, scale):
        y = repeat(n, lambda y: y * 2, x + torch.rand_like(x)) * scale
        return (y if n.item() % 2 else -y) + torch.rand_like(x)

    fast, x = ug.graphed(function, fallback="raise"), rand(4)
    for call in range(16):
        results = []
        for each in (fast, function):
            torch.manual_seed(call)
            results.append(each(torch.tensor(call % 4, device=device), x, 1 + call / 8))
        assert torch.equal(*results)
    assert fast.stats().replays >= 8


def test_a_number_in_a_body_is_guarded(device, rand):
    def function(n, x, scale):
        return repeat(n, lambda y: y * scale, x) + scale

    fast, n, x = ug.graphed(function), torch.tensor(3, device=device), rand(4)
    for scale in (1.5, 2.5, 3.5) * 5:
        assert torch.equal(fast(n, x, scale), function(n, x, scale))
    assert fast.stats().replays >= 6


def test_a_branch_that_no_warm_up_ran_is_guarded_and_may_upload(device, rand):
    settings = types.SimpleNamespace(scale=2.0)

    def rare(x):
        return x * settings.scale + torch.tensor([1.0, 2.0], device=x.device)

    fast = ug.graphed(lambda n, x: ug.cond(n > 4, rare, torch.neg, x), fallback="raise")
    x = rand(2)
    for settings.scale in (2.0, 3.0):
        for n, _ in counts(device, x):
            assert torch.equal(fast(n, x), rare(x) if n > 4 else -x)
    assert fast.stats().replays >= 9


def test_a_cast_that_autocast_caches_in_a_branch_is_not_used_after_it(device, rand):
    layer, x = torch.nn.Linear(8, 8, device=device), rand(2, 8)
    pred, cast = torch.tensor(False, device=device), torch.autocast(device.type, torch.bfloat16)

    def function():
        with cast:
            return layer(ug.cond(pred, layer, lambda y: y.bfloat16(), x))

    expected = function()
    with ug.graph(ug.CUDAGraph()) as graph:
        y = function()
    graph.replay()
    assert torch.equal(y, expected)


def test_a_training_step_may_skip_its_update_on_the_device(torch_device):
    def trainer():
        weight = torch.ones(4, device=torch_device, requires_grad=True)

        def step(x):
            (gradient,) = torch.autograd.grad((weight * x).square().sum(), weight)
            with torch.no_grad():
                update = lambda: weight.sub_(gradient / 8) is None or None  # noqa: E731
                ug.cond(gradient.isfinite().all(), update, lambda: None)

        return weight, step

    (ours, step), (theirs, eager) = trainer(), trainer()
    fast = ug.graphed(step, fallback="raise")
    for value in (1.0, 0.5, torch.inf, 0.25, torch.nan, 1.0):
        for each in (fast, eager):
            each(torch.full((4,), value, device=torch_device))
        assert torch.equal(ours, theirs)
    assert fast.stats().replays >= 4


def counts_in_a_local(n, x):
    count = 0

    def body(y):
        nonlocal count
        count += 1
        return y + 1

    return repeat(n, body, x) * count


def appends_to_a_local(n, x):
    seen = [x]
    return repeat(n, lambda y: seen.append(y) or y + 1, x) + sum(seen)


def rebinds_an_attribute(n, x):
    box = types.SimpleNamespace(value=x)
    ug.cond(n > 2, lambda: setattr(box, "value", x * 2), lambda: None)
    return box.value + 1


def takes_from_an_iterator(n, x):
    scales = iter(range(1, 100))
    return repeat(n, lambda y: y * next(scales), x)


def takes_from_a_generator(n, x):
    scales = (each for each in range(1, 100))
    return repeat(n, lambda y: y * next(scales), x)


def draws_on_the_host(n, x):
    source = random.Random(0)
    return repeat(n, lambda y: y * source.random(), x)


def counts_in_an_outer_body(n, x):
    return repeat(n, lambda y: counts_in_a_local(n, y), x)


@pytest.mark.parametrize(
    "function",
    [
        counts_in_a_local,
        appends_to_a_local,
        rebinds_an_attribute,
        takes_from_an_iterator,
        takes_from_a_generator,
        draws_on_the_host,
        counts_in_an_outer_body,
    ],
)
def test_a_body_that_changes_the_calls_variables_runs_eagerly(device, rand, function):
    stays_eager(function, counts(device, rand(4)) * 2, "a body of ug.* changes Python's state")


@pytest.mark.parametrize("change", ["count", "log", "array"])
def test_a_body_that_changes_lasting_state_runs_eagerly(device, rand, change):
    class Model:
        def __init__(self):
            self.count, self.log, self.array = 0, [], torch.zeros(4, device=device)

        def body(self, y):
            if change == "count":
                self.count += 1
            elif change == "log":
                self.log.append(1)
            else:
                self.array = self.array + 1
            return y + 1

        def __call__(self, n, x):
            return repeat(n, self.body, x)

    ours, theirs = Model(), Model()
    fast = ug.graphed(ours)
    with pytest.warns(ug.UnigraphWarning, match="state"):
        for call in counts(device, rand(4)) * 3:
            assert torch.equal(fast(*call), theirs(*call))
            torch.testing.assert_close(vars(ours), vars(theirs), rtol=0, atol=0)


def test_a_counter_outside_the_body_still_replays(device, rand):
    state = types.SimpleNamespace(calls=0, scale=2)

    def function(n, x):
        state.calls += 1
        return repeat(n, lambda y: y * state.scale, x)

    fast, x = ug.graphed(function, fallback="raise"), rand(4)
    for n, _ in counts(device, x) * 2:
        assert torch.equal(fast(n, x), x * 2**n)
    assert state.calls == 12 and fast.stats().replays >= 8


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda y: y + y.sum().item(), "reads the device inside a body"),
        (ug.eager(lambda y: y + 1), "is called inside a body"),
        (lambda y: y + torch.rand_like(y) * 0, "draws random numbers inside a body"),
    ],
)
def test_what_a_body_cannot_hold_runs_eagerly(device, rand, body, reason):
    stays_eager(lambda n, x: repeat(n, body, x), counts(device, rand(4)), reason)


def test_a_python_counter_in_the_state_runs_eagerly(device, rand):
    def function(n, x):
        count, y = repeat(n, lambda s: (s[0] + 1, s[1] * 2), (0, x))
        return y + count

    stays_eager(function, counts(device, rand(4)), "Python int that changes")


@pytest.mark.parametrize("other", [lambda x: 1 / 0, lambda x: x[:2]])
def test_a_fault_in_a_branch_that_is_never_taken_raises_nothing(device, rand, other):
    def function(n, x):
        return ug.cond(n >= 0, torch.neg, other, x.add_(1))

    stays_eager(function, counts(device, rand(4)), "ZeroDivisionError|branches disagree")


def test_gradients_pass_through_a_body_eagerly(torch_device):
    weight = torch.full((4,), 0.5, device=torch_device, requires_grad=True)

    def function(n, x):
        return torch.autograd.grad(repeat(n + 1, lambda y: y * weight, x).sum(), weight)

    calls = counts(torch_device, torch.ones(4, device=torch_device))
    stays_eager(function, calls, "autograd records an operator inside a body")
    with pytest.raises(ug.CaptureError, match="no_grad"), ug.graph(ug.CUDAGraph()):
        function(*calls[0])


def test_a_draw_in_a_body_is_an_error_by_hand(device, rand):
    ((n, x),) = counts(device, rand(4), values=[2])
    with pytest.raises(ug.CaptureError, match="random numbers"), ug.graph(ug.CUDAGraph()):
        repeat(n, torch.nn.functional.dropout, x)
    with ug.graph(ug.CUDAGraph()) as graph:
        y = repeat(n, lambda y: y * 2, torch.rand_like(x)) + torch.rand_like(x)
    torch.manual_seed(1)
    graph.replay()
    torch.manual_seed(1)
    assert torch.equal(y, torch.rand_like(x) * 4 + torch.rand_like(x))


@pytest.mark.paths("native")
def test_an_old_driver_is_named(gpu, monkeypatch):
    old = api.DriverInfo(api.Version(12, 4), 1)
    monkeypatch.setattr(conditionals, "driver_info", lambda: old)
    calls = counts(gpu, torch.ones(4, device=gpu))

    def function(n, x):
        return ug.switch(n, [torch.neg, torch.sin], x)

    with pytest.raises(ug.UnsupportedError, match=r"CUDA 12\.8"), ug.graph(ug.CUDAGraph()):
        function(*calls[0])
    stays_eager(function, calls, r"CUDA 12\.8")
    compare(lambda n, x: ug.while_loop(lambda y: y[0] < n, lambda y: y.add_(1), x, MOST), calls)


@pytest.mark.paths("native")
def test_libraries_work_in_a_body(gpu):
    conv, x = torch.nn.Conv2d(4, 4, 3, padding=1).to(gpu), torch.randn(1, 4, 16, 16, device=gpu)

    def body(y):
        y = torch.nn.functional.scaled_dot_product_attention(y, y, conv(y))
        return torch.fft.irfft2(torch.fft.rfft2(y @ y)).sort().values.tanh()

    body(x)  # the libraries set themselves up
    compare(lambda n, x: repeat(n, body, x), counts(gpu, x))


@pytest.mark.paths("native")
def test_pytorchs_own_capture_is_told_to_use_ours(gpu):
    ((n, x),) = counts(gpu, torch.ones(4, device=gpu), values=[2])
    with (
        pytest.raises(ug.GraphStateError, match=r"ug\.graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        repeat(n, torch.neg, x)


@pytest.mark.paths("native")
def test_pytorchs_own_cond_and_while_loop_replay(device, rand):
    settings, weight = types.SimpleNamespace(scale=2), rand(4)

    def function(n, x):
        y = torch.cond(n > 1, lambda x: x.sin() * weight, lambda x: x * settings.scale, (x,))
        start = torch.zeros_like(n), y
        return torch.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * 2), start)[1]

    fast, x = ug.graphed(function), rand(4)
    for settings.scale in (2, 3):  # for a float that changes, 2.16's cond raises in eager too
        before = fast.stats().replays
        for call in counts(device, x, values=(2, 0) * 6):
            assert torch.equal(fast(*call), function(*call))
        assert fast.stats().replays - before >= 6


@pytest.mark.paths("native")
def test_pytorchs_own_cond_keeps_its_gradients_and_survives_a_failed_capture(torch_device):
    weight = torch.ones(4, device=torch_device, requires_grad=True)

    def function(n, x):
        y = torch.cond(n > 1, torch.sin, torch.cos, (x * weight,))
        return torch.autograd.grad(y.sum(), weight)

    calls = counts(torch_device, torch.ones(4, device=torch_device))
    stays_eager(function, calls, "runs eagerly")
    with pytest.raises(ug.CaptureError), torch.no_grad(), ug.graph(ug.CUDAGraph()):
        torch.cond(calls[0][0] > 1, torch.sin, torch.cos, (weight,))
    assert torch.equal(function(*calls[0])[0], weight.cos())


def test_a_body_may_return_a_dicts_keys_in_any_order(device, rand):
    def function(n, x):
        return repeat(n, lambda s: {"b": s["a"] + 1, "a": s["b"] * 2}, {"a": x, "b": -x})

    calls = counts(device, rand(4))
    assert list(compare(function, calls)(*calls[0])) == ["a", "b"]
