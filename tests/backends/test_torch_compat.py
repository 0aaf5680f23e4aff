"""`unigraph_torch.compat`, beside `torch.cuda` where that can run."""

import copy
import gc
import inspect
import weakref

import pytest

import unigraph as ug

torch = pytest.importorskip("torch")
compat = pytest.importorskip("unigraph_torch.compat")
UnhookedGraph = pytest.importorskip("unigraph_torch.private").UnhookedGraph


@pytest.fixture
def gpu(choose):
    choose("torch")
    return torch.device("cuda")


def test_it_takes_every_argument_that_pytorch_does():
    methods = [name for name in vars(compat.CUDAGraph) if name in vars(torch.cuda.CUDAGraph)]
    pairs = [(getattr(compat, name), getattr(torch.cuda, name)) for name in compat.__all__[1:]]
    pairs += (
        (getattr(compat.CUDAGraph, name), getattr(torch.cuda.CUDAGraph, name))
        for name in methods
        if not name.startswith("_")
    )
    assert len(pairs) >= 13
    for ours, theirs in pairs:
        mine, wanted = (
            [(each.name, each.default) for each in inspect.signature(function).parameters.values()]
            for function in (ours, theirs)
        )
        # PyTorch put this one before an older argument, whose released place we keep.
        wanted.sort(key=lambda each: each[0] == "annotation_config")
        assert mine[: len(wanted)] == wanted, theirs
    constructors = (compat.CUDAGraph.__init__, torch.cuda.CUDAGraph.__new__)
    mine, wanted = (list(inspect.signature(each).parameters)[1:] for each in constructors)
    assert mine[: len(wanted)] == wanted


def test_newer_options_work_or_are_refused(torch_device):
    x, graph = torch.zeros(2, device=torch_device), compat.CUDAGraph(num_rng_states=0)
    config = {"backend": "edge_walk"}
    with compat.graph(graph, annotation_config=config):
        x += 1
    graph.replay()
    assert x.tolist() == [1, 1]
    with pytest.raises(ug.UnsupportedError, match="enable_annotations"):
        compat.graph(graph, enable_annotations=True, annotation_config=config)
    with pytest.raises(ValueError, match="num_rng_states is -1"):
        compat.CUDAGraph(num_rng_states=-1)


def test_a_graph_may_draw_from_many_generators(torch_device):
    ours, theirs = ([torch.Generator(torch_device).manual_seed(n) for n in range(12)] for _ in "ab")
    draw = lambda each: torch.rand(2, device=torch_device, generator=each)  # noqa: E731
    graph = compat.CUDAGraph(num_rng_states=12)
    for generator in ours:
        graph.register_generator_state(generator)
    with compat.graph(graph):
        drawn = torch.stack(list(map(draw, ours)))
    for _ in range(2):
        graph.replay()
        assert torch.equal(drawn, torch.stack(list(map(draw, theirs))))


@pytest.mark.parametrize("end", ["reset", "drop"])
def test_what_a_graph_retains_is_released_once_with_it(torch_device, end):
    x, graph, seen = torch.zeros(2, device=torch_device), compat.CUDAGraph(), []
    kept, removed = torch.ones(1), torch.ones(1)
    alive = [weakref.ref(kept), weakref.ref(removed)]
    graph.register_destroy_callback(lambda: 1 / 0)
    graph.register_destroy_callback(lambda: seen.append("before"))
    with pytest.raises(ug.CaptureError), compat.graph(graph):
        x.sum().item()
    with compat.graph(graph):
        graph.retain_object(kept, synchronize_before_release=True)
        x += 1
    graph.register_destroy_callback(lambda: seen.append(alive[0]() is not None))
    graph.register_destroy_callback(lambda: seen.append("removed")).remove()
    graph.retain_object(removed).remove()
    del kept, removed
    graph.replay()
    assert not seen and [each() is not None for each in alive] == [True, False]
    if end == "reset":
        graph.reset()
        assert seen == ["before", True]
    del graph
    gc.collect()
    assert seen == ["before", True] and alive[0]() is None


def test_a_destroy_callback_waits_for_replays_in_flight(gpu):
    graph, stream, seen = compat.CUDAGraph(), torch.cuda.Stream(), []
    with compat.graph(graph):
        torch.cuda._sleep(100_000_000)
    graph.register_destroy_callback(lambda: seen.append(stream.query()))
    with torch.cuda.stream(stream):
        graph.replay()
    graph.reset()
    assert seen == [True]


def test_pools_lists_the_graphs_own_first(torch_device):
    x, graph = torch.zeros(2, device=torch_device), compat.CUDAGraph()
    with pytest.raises(ug.GraphStateError):
        graph.pools()
    with compat.graph(graph, handle := compat.graph_pool_handle()):
        x += 1
    assert graph.pools() == [handle]


def test_pools_lists_those_that_pytorchs_graph_has_retained(gpu, monkeypatch):
    x, graph, other = torch.zeros(2, device=gpu), compat.CUDAGraph(), (0, 1 << 40)
    monkeypatch.setattr(UnhookedGraph, "pools", lambda self: [self.pool(), other], raising=False)
    with compat.graph(graph):
        x += 1
    assert graph.pools() == [graph.pool(), other]


def test_capture_share_reset_and_dump(torch_device, tmp_path):
    x, first, second = torch.ones(4, device=torch_device), compat.CUDAGraph(), compat.CUDAGraph()
    with compat.graph(first):
        assert compat.is_current_stream_capturing()
        y = x * 2
    handle = first.pool()
    for scale in (3, 4):
        second.capture_begin(handle)
        z = y * scale
        second.capture_end()
        assert second.pool() == handle and second.unigraph.pool() is first.unigraph.pool()
        first.replay(), second.replay()
        assert z.tolist() == [2 * scale] * 4 and not compat.is_current_stream_capturing()
        second.debug_dump(tmp_path / "graph.dot")
        second.reset()
    del first
    gc.collect()
    with compat.graph(second, pool=handle):  # where PyTorch's own asserts
        z = x + 1
    second.replay()
    assert z.tolist() == [2] * 4 and "digraph" in (tmp_path / "graph.dot").read_text()


def test_misuse_is_an_error_and_harms_nothing(torch_device):
    x, graph = torch.ones(4, device=torch_device), compat.CUDAGraph()
    for call in (graph.capture_end, graph.replay, graph.pool, graph.instantiate):
        with pytest.raises(ug.GraphStateError):
            call()
    with pytest.raises(ug.CaptureError), compat.graph(graph):
        x.sum().item()
    graph.capture_begin()
    graph.reset()
    with pytest.raises(TypeError, match="not a pool"):
        graph.capture_begin(pool=3)
    with pytest.warns(UserWarning, match="The CUDA Graph is empty"), compat.graph(graph):
        pass


def test_it_captures_the_current_stream_and_shares_pytorchs_pools(gpu):
    x, stream, graph = torch.ones(1 << 22, device=gpu), torch.cuda.Stream(), compat.CUDAGraph()
    with torch.cuda.graph(own := torch.cuda.CUDAGraph(), stream=stream):
        address = (x + 1).data_ptr()
    with torch.cuda.stream(stream):
        graph.capture_begin(own.pool())
        assert torch.cuda.current_stream() == stream
        y = x + 2
        graph.capture_end()
    graph.replay()
    assert (y.data_ptr(), y[0].item()) == (address, 3)


def test_a_kept_graph_is_instantiated_after_its_edits(gpu):
    from cuda.bindings import driver

    x, graph = torch.zeros(4, device=gpu), compat.CUDAGraph(keep_graph=True)
    with compat.graph(graph):
        x.add_(1).add_(10)
    with pytest.raises(RuntimeError, match="until instantiate"):
        graph.raw_cuda_graph_exec()
    driver.cuGraphDestroyNode(driver.cuGraphGetNodes(graph.raw_cuda_graph(), 2)[1][1])
    graph.replay()
    assert x[0].item() == 1 and graph.raw_cuda_graph_exec()


def test_a_registered_generator_follows_eager(gpu):
    ours, theirs = (torch.Generator(gpu).manual_seed(7) for _ in range(2))
    graph = compat.CUDAGraph()
    graph.register_generator_state(ours)
    with compat.graph(graph):
        drawn = torch.rand(8, device=gpu, generator=ours)
    for _ in range(3):
        graph.replay()
        assert torch.equal(drawn, torch.rand(8, device=gpu, generator=theirs))


def test_graphed_callables_replay_from_their_first_call(torch_device):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh()).to(torch_device)
    twin, sample = copy.deepcopy(model), torch.ones(3, 4, device=torch_device)
    fast, loss = compat.make_graphed_callables(
        (model, nn.functional.mse_loss),
        ((sample,), (sample.clone().requires_grad_(), sample.clone())),
        pool=compat.graph_pool_handle(),
    )
    assert fast is model and model[0].weight.grad is None
    for step in range(3):
        x = torch.randn_like(sample)
        for module, function in ((fast, loss), (twin, nn.functional.mse_loss)):
            torch.manual_seed(step)
            function(module(x), x).backward()
        assert torch.equal(model[0].weight.grad, twin[0].weight.grad)
    for stats in (fast.forward.stats(), loss.stats()):
        assert (stats.replays, stats.backward_replays, stats.captures) == (5, 4, 1)
    other = copy.deepcopy(fast).eval()
    other[0].bias.data += 1
    assert not torch.equal(other(x), fast.eval()(x)) and other.forward.stats().calls == 1


def test_graphed_callables_refuse_what_pytorchs_do(torch_device):
    model, sample = torch.nn.Linear(2, 2).to(torch_device), (torch.ones(2, device=torch_device),)
    model.unused = torch.nn.Parameter(torch.ones(1, device=torch_device))
    with pytest.raises(RuntimeError, match="not have been used"):
        compat.make_graphed_callables(model, sample)
    with pytest.raises(RuntimeError, match="autocast caching"), torch.autocast(torch_device.type):
        compat.make_graphed_callables(model, sample)
    assert not isinstance(model.forward, ug.Graphed)
    assert compat.make_graphed_callables(model, sample, 3, True).forward.stats().replays == 2


def test_a_modules_hooks_run_around_its_graph_from_the_samples_on(torch_device):
    model, x = torch.nn.Linear(2, 2).to(torch_device), torch.randn(3, 4, device=torch_device)
    model.register_forward_pre_hook(lambda _, args: (args[0][:, :2].clone(),))
    expected = model(x).detach()
    fast = compat.make_graphed_callables(model, (x,))
    assert torch.equal(fast(x), expected) and fast.forward.stats().replays == 3
