"""`partition`, and the `torch.compile` backend."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import unigraph as ug
from attention import TwoBlocks, attention, calls, plain_attention
from unigraph.testing.programs import on_thread
from unigraph_torch import fx

NAME = "unigraph_test::plain_attention"


def compiled(model, monkeypatch, **options):
    """Also gives the list that will hold each partitioned graph."""
    made, partition = [], fx.module.partition
    monkeypatch.setattr(
        fx.module, "partition", lambda *a, **k: made.append(partition(*a, **k)) or made[-1]
    )
    torch.compiler.reset()
    return torch.compile(model, backend="unigraph", **options), made


@pytest.mark.parametrize("way", ["eager", "split_ops", "partition", "compile"])
@pytest.mark.parametrize("operator", [attention, plain_attention])
def test_an_exported_model_equals_eager_by_all_four_ways(device, rand, way, operator, monkeypatch):
    model = TwoBlocks(operator).to(device)
    exported = torch.export.export(model, (rand(2, 5, 8),)).module()
    names = [NAME] if operator is plain_attention else []
    if way == "eager":
        for node in exported.graph.nodes:
            if "attention" in str(node.target):
                node.target = ug.eager(lambda *args, op=node.target: op(*args))
        exported.recompile()
    if way == "compile":
        fast, made = compiled(exported, monkeypatch, options={"split_ops": names})
    else:
        fast = (fx.partition if way == "partition" else ug.graphed)(exported, split_ops=names)
        made = [fast]
    for _ in range(6):
        expected = model(x := rand(2, 5, 8))
        calls.clear()
        assert torch.equal(fast(x), expected) and len(calls) == 2
    stats = made[-1].stats()
    assert (stats.replays, stats.captures) == (5, 1), stats


@pytest.mark.paths("native")
def test_each_split_has_a_reason_and_the_users_line(device, rand):
    parts = fx.partition(torch.export.export(TwoBlocks(attention).to(device), (rand(2, 5, 8),)))
    assert (len(parts.pieces), len(parts.splits)) == (3, 2)
    split = parts.splits[0]
    assert "attention" in split.reason and split.file.endswith("attention.py")
    with open(split.file) as source:
        assert "self.operator(" in source.readlines()[split.line - 1]


class Dynamic(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        h = self.first(x)
        peak, positive = h.max().item(), h[h > 0]
        self.total.add_(h[0])
        h = self.second(h).relu_()
        h = h * peak + positive.sum()
        return {"h": self.first(h) + self.total, "rest": [positive, peak]}


@pytest.mark.parametrize("tracer", ["trace", "export", "compile"])
def test_host_reads_and_dynamic_shapes_are_split_off(device, rand, tracer, monkeypatch):
    model, twin = Dynamic().to(device), Dynamic().to(device)
    twin.load_state_dict(model.state_dict())
    if tracer == "compile":
        fast, made = compiled(twin, monkeypatch, fullgraph=True)
    else:
        trace = torch.fx.symbolic_trace if tracer == "trace" else torch.export.export
        fast = fx.partition(trace(twin, *[(rand(3, 4),)] * (tracer == "export")))
        made = [fast]
    for _ in range(6):
        x = rand(3, 4)
        torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0)
    assert made[0].stats().replays == 5 and len(made[0].pieces) >= 3
    reasons = " ".join(split.reason for split in made[0].splits)
    assert "on the host" in reasons and "data" in reasons


def test_cpu_nodes_are_split_off(gpu):
    class Mixed(nn.Module):
        def forward(self, x, bias):
            return ((x * 2).cpu() + bias.sin()).to(x.device).exp()

    examples = [(torch.randn(4, device=gpu), torch.randn(4)) for _ in range(5)]
    fast = fx.partition(torch.export.export(Mixed(), examples[0]))
    assert all(torch.equal(fast(*each), Mixed()(*each)) for each in examples)
    assert fast.stats().replays == 4 and len(fast.pieces) == 2


@pytest.mark.paths("native", "python")  # a piece returns an empty array, whose bits vary
def test_an_engine_brings_its_own_wrapper(device, rand):
    model, seen = TwoBlocks(plain_attention).to(device), []

    def wrapper(submodule, count, index):
        seen.append((type(submodule).__mro__[1], count, index))
        return ug.graphed(submodule)

    exported = torch.export.export(model, (x := rand(2, 5, 8),))
    fast = fx.partition(exported, can_capture=lambda n: "attention" not in n.name, wrapper=wrapper)
    assert seen == [(torch.fx.GraphModule, 3, index) for index in range(3)]
    assert all(torch.equal(fast(x), model(x)) for _ in range(3))
    assert fast.stats().replays == 6 and "can_capture" in fast.splits[0].reason


def test_a_large_input_is_used_in_place_until_it_changes(device, rand):
    def function(x, cache, scale=2):
        cache[:4].add_(x)
        return cache[:4] * scale

    fast, cache = fx.partition(torch.fx.symbolic_trace(function)), rand(1 << 22)
    twin = cache.clone()
    for call in range(9):
        if call == 4:
            assert fast.stats().bytes < cache.nbytes
        cache = cache.clone() if call > 4 else cache
        assert torch.equal(fast(x := rand(4), cache=cache), function(x, twin))
    assert torch.equal(cache, twin) and fast.stats().replays == 7


def test_new_weights_and_sizes_reach_a_compiled_model(device, rand, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device).eval()
    fast, made = compiled(model, monkeypatch, dynamic=True)
    for call in range(12):
        if call == 6:
            model[0].weight = nn.Parameter(rand(4, 4))
            model[1].running_mean += 1
        assert torch.equal(fast(x := rand(2 + call % 2, 4)), model(x))
    assert sum(each.stats().replays for each in made) == 8


def test_pieces_train(device, rand):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)
    fast = fx.partition(torch.export.export(model, (rand(3, 4),)), split_ops=["aten::tanh"])
    for _ in range(4):
        x = rand(3, 4)
        with torch.enable_grad():
            got, want = (
                torch.autograd.grad(f(x).sum(), list(model.parameters())) for f in (fast, model)
            )
        torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert (fast.stats().replays, fast.stats().backward_replays) == (6, 4)


def test_arguments_are_bound_and_checked_as_the_exported_module_does(device, rand):
    class Difference(nn.Module):
        def forward(self, pair, scale):
            return (pair["p"] - pair["q"]) * scale

    p, q = rand(4), rand(4)
    exported = torch.export.export(Difference(), ({"p": p, "q": q}, 3))
    fast = fx.partition(exported.module(check_guards=False))
    assert all(torch.equal(fast({"q": q, "p": p}, 3), (p - q) * 3) for _ in range(3))
    for bad in [({"p": p, "other": q}, 3), ({"p": p, "q": q}, 5)]:
        with pytest.raises((ValueError, RuntimeError)):
            fast(*bad)
    assert fast.stats().replays == 2


@pytest.mark.parametrize("eager_layer", ["0.0", "1"])
def test_hooks_new_layers_and_copies_follow_the_module(device, rand, eager_layer):
    model, x = nn.Sequential(nn.Sequential(nn.Linear(4, 4)), nn.Tanh()).to(device), rand(4)
    traced = torch.fx.symbolic_trace(model)
    fast = fx.partition(traced, can_capture=lambda node: node.target != eager_layer)

    def check(module):
        replays = module.stats().replays
        assert all(torch.equal(module(x), module.module(x)) for _ in range(3))
        assert module.stats().replays >= replays + 2

    check(fast)
    traced.register_forward_hook(lambda module, args, result: result * (1 + (module is traced)))
    check(fast)
    traced.add_submodule("0.0", nn.Linear(4, 4).to(device))
    check(fast)
    twin = copy.deepcopy(fast.eval())
    for parameter in twin.parameters():
        parameter.add_(1)
    check(twin)
    assert not (twin.training or torch.equal(twin(x), fast(x)))


def test_a_result_shaped_by_data_reaches_an_outer_capture(device):
    fast = fx.partition(torch.fx.symbolic_trace(lambda x: x[x > 0]), fallback="silent")
    x, outer = torch.tensor([1.0, -1, 2], device=device), ug.graphed(lambda x: fast(x).sum())
    fast(x)
    with ug.graph(ug.CUDAGraph()) as graph:
        total = fast(x).sum()
    for expected in (30, 300, 3000):
        x.mul_(10)
        graph.replay()
        assert total.item() == outer(x).item() == expected
    assert outer.stats().replays == 2


def test_an_outer_graph_with_splits_replays_on_any_thread(device, rand):
    traced = torch.fx.symbolic_trace(lambda x: x.sin() * x.max().item() + 1)
    fast, x = fx.partition(traced), rand(4)
    outer = ug.graphed(lambda x: fast(x) * 2)
    results = [outer(x), outer(x), on_thread(torch.no_grad()(lambda: outer(x)))]
    assert all(torch.equal(each, traced(x) * 2) for each in results)
    assert outer.stats().replays == 2


@pytest.mark.paths("native")
def test_inputs_without_storage_run_eagerly(device, rand):
    traced, x = torch.fx.symbolic_trace(lambda x: x.sin().sum()), rand(2, 2)
    with pytest.warns(ug.UnigraphWarning, match=r"no plain layout \(.*(test_fx.py|pytest)"):
        assert torch.equal(torch.vmap(fx.partition(traced))(x), torch.vmap(traced)(x))


@pytest.mark.parametrize("alias", ["detach", "flatten"])
def test_a_write_after_a_split_reaches_views_and_not_detached_tensors(device, rand, alias):
    def function(x, w):
        y = x * 2
        other = getattr(y, alias)()
        y.add_(w * x.max().item())
        return other * w + y

    fast = fx.partition(torch.fx.symbolic_trace(function), fallback="silent")
    for _ in range(4):
        x, w = rand(1, 4), rand(4).requires_grad_()
        with torch.enable_grad():
            got, want = (torch.autograd.grad(f(x, w).sum(), w) for f in (fast, function))
        torch.testing.assert_close(got, want)
    assert fast.stats().replays >= 3


def test_graphs_go_with_the_module_without_a_collection(device, rand):
    pool, x = ug.graph_pool_handle(), rand(4)
    fast, held = (
        fx.partition(torch.fx.symbolic_trace(lambda x: x + 1), pool=pool),
        weakref.ref(pool),
    )
    assert all(torch.equal(fast(x), x + 1) for _ in range(3)) and fast.stats().replays == 2
    gc.collect()
    del fast, pool
    assert held() is None


@pytest.mark.paths("native")
def test_bad_input_is_named():
    traced = torch.fx.symbolic_trace(lambda x: x + 1)
    with pytest.raises(TypeError, match="export"):
        fx.partition(nn.Linear(1, 1))
    with pytest.warns(ug.UnigraphWarning, match="ns::nothing"):
        fx.partition(traced, ["ns::nothing"])
    with pytest.raises(ValueError, match="no mode 'max-autotune'"):
        fx.compile_backend(traced, [], mode="max-autotune")
