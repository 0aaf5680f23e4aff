"""`torch.compile` around unigraph: Dynamo compiles the user's code, and none of unigraph's."""

import pytest
import torch
from torch import nn

import unigraph as ug
from processes import python
from twins import as_eager
from unigraph_torch import fx


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def compiled():
    """A `torch.compile` that runs its graphs as they are. `operators` names all that they hold."""

    def backend(gm, _):
        calls = (node for node in gm.graph.nodes if node.op.startswith("call"))
        compiled.operators.update(getattr(n.target, "__name__", n.target) for n in calls)
        return gm.forward

    def compiled(function):
        return torch.compile(function, backend=backend)

    compiled.operators = set()
    return compiled


def mlp(device):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)


@pytest.mark.parametrize("update", ["inside", "outside"])
@pytest.mark.parametrize("splits", [[], ["aten::tanh"]])
def test_the_backend_takes_a_step_that_calls_backward(device, rand, update, splits):
    made, models = [], []

    def backend(gm, inputs):
        forward = fx.compile_backend(gm, inputs, {"split_ops": splits})
        made.append(forward.__self__)
        return forward

    def train(wrap):
        torch.manual_seed(0)
        models.append(model := mlp(device))  # its graphs go with it
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            if update == "inside":
                optimizer.step()
            return loss.detach()

        for _ in range(6):
            yield step(rand(3, 4))
            if update == "outside":
                optimizer.step()
        yield model.state_dict()

    with torch.enable_grad():
        expected = list(train(lambda step: step))
        actual = list(train(torch.compile(backend=backend)))
        named = list(train(torch.compile(backend="unigraph", options={"split_ops": splits})))
    torch.testing.assert_close([actual, named], [expected] * 2)
    assert made[0].stats().replays >= 4 and made[0].stats().backward_replays >= 3


@pytest.mark.parametrize("called", ["directly", "from compiled code"])
@pytest.mark.parametrize("kind", ["function", "method", "module", "traced", "layer", "forward"])
def test_around_a_graphed_callable(device, rand, compiled, kind, called):
    def program(wrap):
        model = mlp(device)
        if kind == "function":
            fast = wrap(lambda x: model(x).exp())
        elif kind == "method":
            fast = type("Owner", (), {"run": wrap(lambda self, x: model(x).exp())})().run
        elif kind == "module":
            fast = wrap(model)
        elif kind == "traced":
            fast = wrap(torch.fx.symbolic_trace(model))
        elif kind == "layer":
            fast = nn.Sequential(nn.Identity(), wrap(model))
        else:
            model.forward, fast = wrap(model.forward), model
        outer = fast if called == "directly" else lambda x: fast(x.sin()).cos()
        if wrap.__name__ == "wrap":
            outer = compiled(outer)
        for call in range(8):
            if call == 4:
                torch.compiler.reset()
            yield outer(rand(3, 4))

    as_eager(program, replays=7)
    assert compiled.operators == (set() if called == "directly" else {"sin", "cos"})


def test_around_a_graphed_module_that_trains(device, rand, compiled):
    def program(wrap):
        fast = wrap(mlp(device))

        def step(x):
            fast(x).sin().sum().backward()

        step = compiled(step) if wrap.__name__ == "wrap" else step
        for _ in range(5):
            with torch.enable_grad():
                step(rand(3, 4))
            yield [each.grad for each in fast.parameters()]

    assert as_eager(program, replays=4).backward_replays == 3
    assert compiled.operators == {"sin", "sum"}


def test_compiled_code_uses_a_graphed_modules_attributes(device, rand, compiled):
    def program(wrap):
        linear, model = wrap(nn.Linear(4, 4).to(device)), wrap(mlp(device))

        def outer(x):
            y = linear(x) * linear.in_features + linear.bias * linear.training
            return model[0](y) * len(model) + sum(each.sum() for each in model.parameters())

        outer = compiled(outer) if wrap.__name__ == "wrap" else outer
        for call in range(8):
            linear.train(call < 4)
            yield outer(rand(3, 4))

    as_eager(program, replays=6)


def test_around_a_partitioned_module(device, rand, compiled):
    model = mlp(device)
    fast = fx.partition(torch.fx.symbolic_trace(model), can_capture=lambda n: n.target != "1")
    direct, outer = compiled(fast), compiled(lambda x: fast(x).cos())
    for _ in range(3):
        x = rand(3, 4)
        assert torch.equal(direct(x), model(x)) and torch.equal(outer(x), model(x).cos())
    assert fast.stats().replays >= 4 and compiled.operators == {"cos"}


def test_a_break_in_compiled_code_in_a_graphed_function(rand, compiled):
    scaled = ug.eager(lambda x: x / x.max().item())

    def program(wrap):
        def function(x):
            return scaled(x.sin()).cos()

        fast = wrap(compiled(function) if wrap.__name__ == "wrap" else function)
        yield [fast(rand(4)) for _ in range(8)]

    as_eager(program, replays=5)
    assert compiled.operators == {"sin", "cos"}


@pytest.mark.paths("native")
def test_a_replay_from_compiled_code(rand, compiled):
    given = rand(4)
    with ug.graph(ug.CUDAGraph()) as graph:
        result = given.exp()

    @compiled
    def step(x):
        given.copy_(x)
        graph.replay()
        return result.cos()

    assert all(torch.equal(step(x), x.exp().cos()) for x in rand(3, 4))
    assert compiled.operators == {"copy_", "cos"}


WRAP = "import unigraph as ug\nfast = ug.graphed(lambda x: x.exp())\n"


@pytest.mark.parametrize("start", [f"import torch\n{WRAP}", f"{WRAP}import torch\n"], ids=len)
@pytest.mark.paths("native")
def test_the_first_call_of_a_process_is_compiled(device, tmp_path, start):
    code = f"""{start}
outer = torch.compile(lambda x: fast(x.sin()).cos(), backend="eager")
batches = [torch.randn(4, device="{device}") for _ in range(4)]
print(all([torch.equal(outer(x), x.sin().exp().cos()) for x in batches]), fast.stats().replays)
"""
    result = python("-c", code, cwd=tmp_path, UNIGRAPH_BACKEND=ug.get_backend().name)
    assert result.stdout == "True 3\n", result.stderr


@pytest.mark.paths("native")
@pytest.mark.parametrize("is_buffer", [False, True])
def test_the_backend_replays_a_rebound_state_and_gives_its_stats(rand, is_buffer):
    class Recurrent(torch.nn.Module):
        def forward(self, x):
            self.h = (self.h + x).tanh()
            return self.h * 2

    plain, model, start = Recurrent(), Recurrent(), rand(4)
    for each in (plain, model):
        each.register_buffer("h", start) if is_buffer else setattr(each, "h", start)
    fast = torch.compile(model, backend="unigraph")
    assert all(torch.equal(fast(x := rand(4)), plain(x)) for _ in range(10))
    assert fx.compiled_modules()[-1].stats().replays >= 6


@pytest.mark.paths("native")
@pytest.mark.parametrize("casts", [False, True])
def test_a_capture_does_not_compile_again(gpu, casts):
    """On `cpu`, a capture runs no compiled code."""
    graphs, model = [], mlp(gpu)
    inner = torch.compile(model, backend=lambda gm, _: graphs.append(gm) or gm.forward)
    fast = ug.graphed(inner, fallback="raise")
    for _ in range(4):
        with torch.autocast("cuda", enabled=casts):
            assert torch.equal(fast(x := torch.randn(2, 4, device=gpu)), inner(x))
        model[0].weight.add_(1)
    assert len(graphs) == 1 and fast.stats().replays >= 2


def test_a_call_with_compiled_code_finishes_eagerly_under_autocast(device, rand, compiled):
    def program(wrap):
        layer, inner = nn.Linear(4, 4).to(device), compiled(lambda x: x + 1)
        effect = ug.eager(lambda y: None)

        @wrap
        def step(x, sign):
            y = layer(layer(inner(x)))
            effect(z := layer(y) * 2)
            return (-z if sign[0] < 0 else z) + y

        for turn in range(8):
            with torch.no_grad(), torch.autocast(torch.device(device).type, torch.bfloat16):
                result = step(rand(2, 4), rand(1).abs() * (-1) ** (turn == 6))
            yield result

    as_eager(program, replays=3)
