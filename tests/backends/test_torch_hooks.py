"""PyTorch 2.14's graph hooks see the drop-in module's graphs, and never a stand-in."""

import inspect

import pytest

import unigraph as ug

torch = pytest.importorskip("torch")
compat = pytest.importorskip("unigraph_torch.compat")
private = pytest.importorskip("unigraph_torch.private")

EVENTS = ["capture_start", "capture_end", "instantiate", "replay_start", "replay_end"]
needs_global_hooks = pytest.mark.skipif(
    not hasattr(torch.cuda.graphs, "register_graph_capture_start_hook"), reason="needs PyTorch 2.14"
)


def hook_all(graph, seen):
    return [
        getattr(graph, f"register_{event.replace('inst', 'post_inst')}_hook")(
            lambda given, event=event: seen.append((event, given))
        )
        for event in EVENTS
    ]


@pytest.mark.parametrize("keep", [False, True])
def test_a_graphs_hooks_run_in_order_until_removed(torch_device, keep):
    x, graph, seen = torch.zeros(2, device=torch_device), compat.CUDAGraph(keep), []
    handles = hook_all(graph, seen)
    graph.register_capture_start_hook(lambda _: x.add_(10))  # inside the capture
    with compat.graph(graph):
        x += 1
    assert [event for event, _ in seen] == EVENTS[: 2 if keep else 3]
    graph.replay()
    for handle in handles:
        handle.remove()
    graph.replay()
    assert seen == [(event, graph) for event in EVENTS] and x.tolist() == [22, 22]


def test_a_capture_that_is_dropped_does_not_end(torch_device):
    x, graph, seen = torch.zeros(2, device=torch_device), compat.CUDAGraph(), []
    hook_all(graph, seen)
    with pytest.raises(ug.CaptureError), compat.graph(graph):
        x.sum().item()
    graph.capture_begin()
    graph.reset()
    with pytest.raises(ug.GraphStateError):
        graph.replay()
    assert [event for event, _ in seen] == ["capture_start"] * 2 + EVENTS[3:]
    with pytest.raises(TypeError, match="takes the graph"):
        graph.register_replay_end_hook(None)


def test_an_end_hook_reads_the_real_graph(choose):
    choose("torch")
    x, graph, sizes = torch.zeros(2, device="cuda"), compat.CUDAGraph(), []
    graph.register_capture_end_hook(
        lambda given: sizes.append(len(ug.describe(given.raw_cuda_graph()).nodes))
    )
    with compat.graph(graph):
        x.add_(1).mul_(2).sub_(3)
    assert sizes == [3]
    with pytest.raises(ug.GraphStateError, match="keep_graph"):
        graph.raw_cuda_graph()


@needs_global_hooks
def test_global_hooks_see_only_the_drop_in_graph(torch_device, request):
    x, graph, seen = torch.zeros(2, device=torch_device), compat.CUDAGraph(), []
    for event in EVENTS:
        register = getattr(torch.cuda.graphs, f"register_graph_{event}_hook")
        request.addfinalizer(register(lambda _: 1 / 0).remove)
        hook = lambda given, event=event: seen.append((event, given))  # noqa: E731
        request.addfinalizer(register(hook).remove)
    fast = ug.graphed(torch.rand_like)
    for _ in range(3):
        fast(x)
    with compat.graph(graph):
        x += torch.rand_like(x)
    graph.replay()
    assert seen == [(event, graph) for event in EVENTS] and fast.stats().replays == 2


@needs_global_hooks
def test_a_stand_in_inherits_no_call_that_runs_hooks():
    running = {
        name
        for name, member in vars(torch.cuda.CUDAGraph).items()
        if inspect.isfunction(member) and "_run_global_hooks" in member.__code__.co_names
    }
    never_called = {"instantiate", "_post_instantiate"}
    assert running - never_called == {"capture_begin", "capture_end", "replay"}
    assert running - never_called <= vars(private.UnhookedGraph).keys()
